"""Cuts a rewrite out of its graph, as two small models with the same inputs and outputs."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from circlepass.analysis.stated import restate
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copy import Copier
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.ops.constants import is_computed_from_constants
from circlepass.ops.table import PRODUCTS, has_effects
from circlepass.rewrite.commit import Rewrite
from circlepass.validate.inputs import is_index

MAX_LINK_DEPTH = 6
MAX_INDEX_NODES = 200
MAX_CONTEXT_BYTES = 256 << 20


class Region(NamedTuple):
    before: Model
    after: Model

    def fingerprint(self) -> bytes:
        """Equal for regions that differ only in names."""
        digest = hashlib.sha256()
        for model in self:
            references = [node.reference for node in model.nodes() if node.reference]
            graphs = {graph: at for at, graph in enumerate([*model.graphs(), *references])}
            for graph in graphs:
                values = {value: number for number, value in enumerate(graph.values())}
                for value in values:
                    digest.update(repr((value.type, value.is_variable, value.is_constant)).encode())
                    digest.update(value.data.view if value.data else b"")
                facts = [_facts(node, values, graphs) for node in graph.nodes]
                ends = len(graph.inputs), [values[value] for value in graph.outputs]
                digest.update(repr((facts, ends)).encode())
        return digest.digest()


def _facts(node: Node, values: dict[Value, int], graphs: dict[Graph, int]) -> Hashable:
    tensors = tuple(value and values[value] for value in (*node.inputs, *node.outputs))
    options = tuple(item for item in node.options.items() if item[0] not in SUBGRAPH_OPTIONS)
    return node.op, tensors, options, tuple(graphs[graph] for graph in node.subgraphs)


def cut(rewrite: Rewrite, format: str, context: int = 0, layers: bool = True) -> Region:
    """Call it from a guard. Both models also get up to `context` nodes that feed the region.

    They have the shapes that the file states, also where the graph holds those open.
    Without `layers`, a layer with weights is taken to give anything that its activation lets pass.
    """
    cutter = _Cutter(rewrite)
    cutter.link_sides()
    cutter.widen(context, layers)
    cutter.add_known_operands()
    sides = cutter.sides()
    inputs = list(dict.fromkeys(value for side in sides for value in side.inputs))
    before, after = (Model([_graph(side, inputs, rewrite.old, layers)], format) for side in sides)
    return Region(before, after)


class _Side(NamedTuple):
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]


class _Cutter:
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite = rewrite
        replaced = [value.producer for value in rewrite.old if value.producer is not None]
        self.inside = {*rewrite.removed, *rewrite.added, *replaced}

    def sides(self) -> tuple[_Side, _Side]:
        rewrite = self.rewrite
        return self._side(rewrite.old, rewrite.removed), self._side(rewrite.new, rewrite.added)

    def _side(self, outputs: list[Value], own: list[Node]) -> _Side:
        """What the outputs are computed from. Effects come first, since their order counts."""
        nodes = dict.fromkeys(node for node in own if has_effects(node))
        inputs: dict[Value, None] = {}
        pending = deque([*outputs, *(value for node in nodes for value in node.operands)])
        while pending:
            value = pending.popleft()
            node = value.producer
            if node is None or node not in self.inside:
                if value.opaque or not (value.is_constant or value.is_variable):
                    inputs[value] = None
            elif node not in nodes:
                nodes[node] = None
                pending += node.operands
        return _Side(list(nodes), list(inputs), outputs)

    def _inputs(self) -> list[Value]:
        return [value for side in self.sides() for value in side.inputs]

    def link_sides(self) -> None:
        """An input that only one side reads is usually computed from what the other side reads."""
        old, new = (set(side.inputs) for side in self.sides())
        inputs = old | new
        seen: dict[tuple[Node, int], bool] = {}

        def leads_to_input(value: Value, depth: int) -> bool:
            node = value.producer
            if node is None or depth == 0 or has_effects(node):
                return False
            if (node, depth) not in seen:
                paths = [
                    each in inputs or leads_to_input(each, depth - 1) for each in node.operands
                ]
                seen[node, depth] = any(paths)
            return seen[node, depth]

        for value in old ^ new:
            leads_to_input(value, MAX_LINK_DEPTH)
        self.inside.update(node for (node, _), leads in seen.items() if leads)

    def widen(self, count: int, layers: bool) -> None:
        """Take in the nearest nodes that feed the region."""
        pending, room = deque(self._inputs() if count else ()), MAX_CONTEXT_BYTES
        while pending and count > 0 and room > 0:
            value = pending.popleft()
            if (layers or not _is_from_layer(value)) and (operands := self._take(value)):
                pending += operands
                count -= 1
                room -= sum(len(value.data) for value in operands if value.data)

    def add_known_operands(self) -> None:
        """Shapes and indices must be real, and weights behind DEQUANTIZE must stay weights."""
        pending, count = deque(self._inputs()), MAX_INDEX_NODES
        while pending:
            value = pending.popleft()
            if count > 0 and is_index(value.type) and (operands := self._take(value)):
                pending += operands
                count -= 1
            elif is_computed_from_constants(value):
                pending += self._take(value)

    def _take(self, value: Value) -> list[Value]:
        """Take in the producer of a value, if it is new and pure. Returns its operands."""
        node = value.producer
        if node is None or node in self.inside or has_effects(node):
            return []
        self.inside.add(node)
        return node.operands


def _is_from_layer(value: Value) -> bool:
    return value.type.is_float and value.made_by(*PRODUCTS) is not None


def _graph(side: _Side, inputs: list[Value], named_like: Iterable[Value], layers: bool) -> Graph:
    copier = Copier()
    graph = Graph(map(copier.value, inputs), "main")
    for value in graph.inputs:
        value.opaque, value.data = False, None
    for value, raw in zip(inputs, graph.inputs):
        activation = (
            value.producer.activation if value.producer and _is_from_layer(value) else "NONE"
        )
        if activation != "NONE" and not layers:
            copier.values[raw] = raw  # so that it is restated too
            copier.values[value] = graph.add(Node(activation, [raw], [raw.clone()], {})).output
    for node in side.nodes:
        graph.add(copier.node(node))
    graph.set_outputs(map(copier.value, side.outputs))
    for value, old in zip(graph.outputs, named_like):
        value.name = value.name or old.name
    restate(copier.values.values())
    return graph
