"""What the samples show of the float model: each tensor's range, and the moments of layers' inputs.

The model measures its own ranges, so that only two numbers a tensor leave the interpreter. The
graphs of loops and branches keep theirs in variables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from circlepass.analysis.linear import Layer
from circlepass.ir import Array, Graph, Model, Node, TensorType, Value
from circlepass.ir.copy import Copier, copy_model
from circlepass.ops.integers import Range
from circlepass.ops.table import VIEWS
from circlepass.ops.windows import windows_of
from circlepass.quantize.running import Call, run
from circlepass.rewrite import op
from circlepass.rewrite.build import Builder, add_term

MAX_DEPTH = 4096  # of a layer whose second moments are kept
MAX_MOMENT_BYTES = 1 << 30  # of them all
MAX_ROWS_A_CALL = 1024
KEPT_ROWS = 256

# From [call, tensor, 2] to [tensor, 2], where a pair is minus the least number and the largest.
Summary = Callable[[Array], Array]


@dataclass
class Moments:
    """Of the rows that a layer's weights multiply: vectors, or a convolution's patches."""

    count: int = 0
    total: Array = field(default_factory=lambda: np.zeros(()))
    products: Array | None = None  # about `origin`, so that a large mean cancels nothing
    origin: Array | None = None
    rows: list[Array] = field(default_factory=list)  # a few of them

    def add(self, rows: Array, keeps_products: bool) -> None:
        self.count, self.total = self.count + len(rows), self.total + rows.sum(0, np.float64)
        if keeps_products:
            self.origin = rows.mean(0) if self.origin is None else self.origin
            centred = rows - self.origin
            product = centred.T @ centred
            self.products = product if self.products is None else self.products + product
        if sum(map(len, self.rows)) < KEPT_ROWS:
            self.rows.append(rows[:: max(1, len(rows) * 8 // KEPT_ROWS)].copy())

    @property
    def mean(self) -> Array:
        return np.asarray(self.total / self.count, np.float32)

    def covariance(self) -> Array | None:
        if self.products is None or self.origin is None:
            return None
        offset = self.mean - self.origin
        return np.asarray(self.products / self.count - np.outer(offset, offset))


def ranges_of(
    model: Model, calls: Iterable[Call], delegated: bool, summary: Summary | None = None
) -> dict[Value, Range]:
    """The least and the largest number of each float tensor that calls reach, or a `summary`."""
    copier = Copier()
    probe, graphs = copy_model(model, copier), _measured_graphs(model)
    watched = {graph: _floats(graph) for graph in graphs}
    extremes = {g: _extremes(copier.graph(g), [*map(copier.value, watched[g])]) for g in graphs}
    inner = [graph for graph in graphs if graph not in model.entries and watched[graph]]
    setup = Graph()
    for at, graph in enumerate(inner):
        _keep_in_variable(copier.graph(graph), setup, extremes[graph], at)
    for graph, twin in zip(model.entries, probe.entries):
        if inner:
            twin.add(
                Node("CALL_ONCE", [], [], {"init": setup}), before=next(iter(twin.nodes), None)
            )
        kept = [_read(twin, at, extremes[each].type) for at, each in enumerate(inner)]
        twin.set_outputs([extremes[graph], *kept])
    seen: dict[Graph, list[Array]] = {}
    for call, outputs in run(probe, calls, delegated and not inner):
        for graph, array in zip([model.entries[call.entry], *inner], outputs):
            kept_so_far = seen.setdefault(graph, [])
            kept_so_far.append(array.reshape(-1, 2))
            if summary is None:
                kept_so_far[:] = [np.max(kept_so_far, 0)]
    found = {graph: summary(np.array(each)) if summary else each[0] for graph, each in seen.items()}
    ranges = {
        value: (-float(negated), float(high))
        for graph, array in found.items()
        for value, (negated, high) in zip(watched[graph], array)
        if -negated <= high
    }
    for node in (node for graph in graphs for node in graph.nodes if node.op in VIEWS):
        if node.input(0) in ranges:
            ranges[node.output] = ranges[node.input(0)]
    return ranges


def _measured_graphs(model: Model) -> list[Graph]:
    """Runtimes need not run a composite's graph, so it stays in floats."""
    found = list(model.entries)
    for graph in found:
        called = (g for node in graph.callers if node.op in ("WHILE", "IF") for g in node.subgraphs)
        found += [each for each in dict.fromkeys(called) if each not in found]
    return found


def _floats(graph: Graph) -> list[Value]:
    results = (value for node in graph.nodes for value in node.outputs if not _is_view(value))
    return [v for v in (*graph.inputs, *results) if v.type.dtype == "FLOAT32"]


def _is_view(value: Value) -> bool:
    view = value.made_by(*VIEWS)
    return view is not None and not view.input(0).is_constant


def _extremes(graph: Graph, values: list[Value]) -> Value:
    """[-least, largest] of each, measured as soon as it is made so that its memory is freed."""
    builder, scalar, ends = Builder(), TensorType("FLOAT32", ()), []
    for value in values:
        flat = (
            value
            if value.type.ranked
            else op.RESHAPE(value, [-1]).typed(TensorType("FLOAT32", (-1,)))
        )
        axes, known = list(range(flat.type.rank)), len(builder.nodes)
        least, largest = (op(f"REDUCE_{end}")(flat, axes).typed(scalar) for end in ("MIN", "MAX"))
        ends += builder.values([-least, largest])
        place = value.producer.after if value.producer else next(iter(graph.nodes), None)
        for node in builder.nodes[known:]:
            graph.add(node, before=place)
    return add_term(graph, op.PACK(*ends, axis=0) if ends else op.ABS(np.zeros(2, np.float32)))


def _keep_in_variable(graph: Graph, setup: Graph, extremes: Value, number: int) -> None:
    start = Value.constant(np.full(extremes.shape, -np.inf, np.float32))
    setup.add(Node("ASSIGN_VARIABLE", [_handle(setup, number), start], [], {}))
    larger = add_term(graph, op.MAXIMUM(_read(graph, number, extremes.type), extremes))
    graph.add(Node("ASSIGN_VARIABLE", [_handle(graph, number), larger], [], {}))


def _read(graph: Graph, number: int, tensor: TensorType) -> Value:
    return graph.add(Node("READ_VARIABLE", [_handle(graph, number)], [Value(tensor)], {})).output


def _handle(graph: Graph, number: int) -> Value:
    options = {"container": "circlepass", "shared_name": f"range_{number}"}
    return add_term(graph, op.VAR_HANDLE(**options).typed(TensorType("RESOURCE", ())))


def moments_of(
    model: Model, layers: Iterable[Node], calls: Iterable[Call], delegated: bool
) -> dict[Node, Moments]:
    """For those in entry graphs. Layers that read the same rows, or weights, share theirs."""
    shared: dict[object, Moments] = {}
    found: dict[Node, Moments] = {}
    readers: dict[Graph | None, dict[object, Node]] = {}
    for node in (node for node in layers if node.graph in model.entries and _has_rows(node)):
        layer = Layer(node)
        rows = layer.x, layer.weights.shape[1:], node.op != "FULLY_CONNECTED" and node
        moments = shared.get(layer.weights.data) or shared.get(rows) or Moments()
        found[node] = shared[rows] = shared[layer.weights.data] = moments
        readers.setdefault(node.graph, {}).setdefault((rows, id(moments)), node)
    copier = Copier()
    probe, nodes = (
        copy_model(model, copier),
        [list(readers.get(g, {}).values()) for g in model.entries],
    )
    for twin, own in zip(probe.entries, nodes):
        twin.set_outputs([copier.value(Layer(node).x) for node in own] or twin.outputs)
    deepest = _deepest([_depth(node) for node in {id(m): n for n, m in found.items()}.values()])
    for call, outputs in run(probe, calls, delegated) if found else ():
        for node, x in zip(nodes[call.entry], outputs):
            found[node].add(_rows(node, x), _depth(node) <= deepest)
    return {node: moments for node, moments in found.items() if moments.count}


def _deepest(depths: list[int]) -> int:
    """The largest depth whose second moments fit in memory, with those of all smaller ones."""
    fitting = (d for d in depths if 4 * sum(e * e for e in depths if e <= d) <= MAX_MOMENT_BYTES)
    return min(max(fitting, default=0), MAX_DEPTH)


def _has_rows(node: Node) -> bool:
    layer = Layer(node)
    is_whole = node.op == "FULLY_CONNECTED" or layer.x.shape[-1:] == layer.weights.shape[-1:]
    return node.op in ("FULLY_CONNECTED", "CONV_2D") and is_whole and not layer.x.is_constant


def _depth(node: Node) -> int:
    return int(np.prod(node.input(1).shape[1:]))


def _rows(node: Node, x: Array) -> Array:
    if node.op == "FULLY_CONNECTED":
        rows = x.reshape(-1, _depth(node))
        return rows[:: -(-len(rows) // MAX_ROWS_A_CALL) or 1]
    windows, padding = windows_of(node), node.options["padding"]
    margins = [w.padding(size, w.places(size, padding)) for w, size in zip(windows, x.shape[1:3])]
    padded = np.pad(x, [(0, 0), *margins, (0, 0)])
    views = np.lib.stride_tricks.sliding_window_view(padded, [w.extent for w in windows], (1, 2))
    down, across = windows
    views = views[:, :: down.stride, :: across.stride, :, :: down.dilation, :: across.dilation]
    count = int(np.prod(views.shape[:3]))
    chosen = np.unravel_index(
        np.linspace(0, count - 1, min(count, MAX_ROWS_A_CALL), dtype=int), views.shape[:3]
    )
    return np.asarray(views[chosen].transpose(0, 2, 3, 1).reshape(len(chosen[0]), -1))
