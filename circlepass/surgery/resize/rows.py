"""Gives a graph that was exported for one row a batch of them.

With a batch of 1 no shape shows where the batch went, and exporters turn its TRANSPOSEs into
RESHAPEs. So it is not looked for. Each tensor that follows from the batch holds its rows one after
the other along its first axis: [a, b] becomes [rows * a, b]. An operator that leaves that axis
alone stays as it is, one that works on it gets the rows as an axis of their own, and any other
runs once for each row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from circlepass.analysis.tracing.axes import carried_axes
from circlepass.ir import UNKNOWN, Graph, Node, Shape, TensorType, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import slice_index, taken_by
from circlepass.ops.table import (
    ELEMENTWISE,
    JOINS,
    KEEP_SHAPE,
    ON_IMAGES,
    ON_LAST_AXIS,
    PADS,
    REDUCTIONS,
    ROWS,
    SLICES,
    SPLITS,
    VIEWS,
    has_effects,
    position_of,
)
from circlepass.passes.legalize.pieces import joined, sliced
from circlepass.passes.recurrent.contract import from_composite, is_layer, to_composite
from circlepass.rewrite import Declined, Operand, op, require
from circlepass.rewrite.build import add_term, copy_of, reshaped
from circlepass.rewrite.commit import commit
from circlepass.rewrite.inline import reapplied, with_own_graphs
from circlepass.surgery.liveness import state_of

MAX_RANK = 5  # that every kernel below takes; TRANSPOSE takes one more
MAX_REPEATED = 100_000  # operators, over all the rows

Results = list[Operand] | None  # None: no form but one run for each row


def stacked(shape: Shape, rows: int) -> Shape:
    return (rows * shape[0], *shape[1:]) if shape else (rows,)


class Batch:
    """Raises Declined, with the operator's name, and then leaves the graph broken."""

    def __init__(self, graph: Graph, inputs: Collection[Value], rows: int) -> None:
        self.graph, self.rows = graph, rows
        self.one: dict[Value, TensorType] = {}  # the type of one row, of each tensor that has them
        self.repeated: Counter[str] = Counter()  # the operators that run once for each row
        self._room = MAX_REPEATED
        for value in inputs:
            self._stack(value)
        for node in graph.nodes:
            try:
                require(not state_of([node]), "it keeps state, which the rows would share")
                if any(value in self.one for value in node.operands):
                    self._convert(node)
            except Declined as declined:
                raise Declined(f"{node}: {declined}") from None

    def finish(self) -> list[Value]:
        """Returns the outputs that have rows. Vectors become the rows of a matrix."""
        graph = self.graph
        for value in dict.fromkeys(graph.outputs):
            one = self.type_of(value)
            if value in self.one and one.rank == 1 and one.shape != (1,) and value.producer:
                inner = add_term(graph, op.RESHAPE(value, [self.rows, *one.shape]))
                types = value.type, inner.type
                graph.swap_producers(value, inner)
                graph.redirect(value, inner)
                graph.retype(inner, types[0])
                graph.retype(value, types[1])
        return [value for value in graph.outputs if value in self.one]

    def _stack(self, value: Value) -> None:
        is_sized = value.type.ranked and value.shape[:1] != (UNKNOWN,)
        require(is_sized, _OPEN)
        self.one[value] = value.type
        self.graph.retype(value, value.type.with_shape(stacked(value.shape, self.rows)))

    def _convert(self, node: Node) -> None:
        require(node.op not in ("SHAPE", "RANK"), _OPEN)
        require(node.op == "CUSTOM" or not has_effects(node), "it has effects, or is unknown")
        is_known = node.op != "CUSTOM" or node.options["custom_code"] in _PURE_CUSTOM
        require(is_known, "nothing shows that it keeps no state from one row to the next")
        for value in node.outputs:
            if value.uses or len(node.outputs) == 1 or not node.subgraphs:
                self._stack(value)
        if self._stays(node):
            return
        results = _RULES.get(node.op, lambda *_: None)(self, node) or self._for_each_row(node)
        # Each result keeps a tensor of its own, since it has a row's type of its own.
        terms = {
            value: copy_of(term, value.type)
            if isinstance(term, Value)
            else _shaped(term, value.shape)
            for value, term in zip(node.outputs, results)
            if value.uses
        }
        commit("", self.graph, node, terms, erase=[node])

    def type_of(self, value: Value) -> TensorType:
        return self.one.get(value, value.type)

    def _stays(self, node: Node) -> bool:
        """Whether entry i of the first axis of its results needs only entry i of its operands."""
        having = [at for at, value in enumerate(node.inputs) if value in self.one]
        if node.op in ELEMENTWISE or node.op in ("SELECT", "ADD_N"):
            result = self.type_of(node.output)
            return all(self._lines_up(value, result, node.op) for value in node.operands)
        if node.op in JOINS:
            return len(having) == len(node.inputs) and self._carries_first_axis(node, 0)
        if node.op in VIEWS | SLICES or node.subgraphs or len(having) > 1:
            return False
        role = ROWS[node.op].operands[having[0]] if node.op in ROWS else ""
        rank = self.type_of(node.input(having[0])).rank
        if role == "indices":
            return rank > (node.op == "GATHER_ND") and node.options.get("axis", 0) in _axes_for(
                node
            )
        if role != "x":
            return False
        if node.op == "FULLY_CONNECTED":
            return rank > 1 or not node.options["keep_num_dims"]
        if node.op in _ON_EACH_IMAGE or node.op in _ON_LAST_AXIS:
            return rank > 1
        if node.op in PADS or node.op == "TILE":
            return (ints(node.input(1)) or ())[: 1 + (node.op in PADS)] == _NOTHING[node.op]
        return self._carries_first_axis(node, having[0])

    def _lines_up(self, value: Value, result: TensorType, operator: str) -> bool:
        own = self.type_of(value)
        if value in self.one:
            return (own.rank, own.shape[:1]) == (result.rank, result.shape[:1])
        return operator in ELEMENTWISE and (own.rank < result.rank or own.shape[:1] in ((), (1,)))

    def _carries_first_axis(self, node: Node, position: int) -> bool:
        return carried_axes(node, position, self.type_of).get(0) == 0

    def apart(self, value: Value, rank: int = 0) -> Operand:
        """With the rows as an axis of their own, before at least `rank` others."""
        shape = self.type_of(value).shape
        each = (1,) * (rank - len(shape)) + shape
        if value in self.one:
            return _shaped(value, (self.rows, *each))
        return joined([_shaped(value, (1, *each))] * self.rows, 0)

    def again(self, node: Node, *operands: Operand, **options: Any) -> list[Operand]:
        """The operator on operands whose rows are apart."""
        types = (v.type.with_shape((self.rows, *self.type_of(v).shape)) for v in node.outputs)
        return list(reapplied(node, *operands, **options).typed(*types).results())

    def _for_each_row(self, node: Node) -> list[Operand]:
        self.repeated[node.title] += 1
        self._room -= self.rows * (1 + sum(map(len, node.subgraphs)))
        require(self._room > 0, f"it would have to run once for each of {self.rows:,} rows")
        is_text = any(self.type_of(value).dtype == "STRING" for value in node.outputs)
        require(not is_text, "rows of strings cannot be joined")
        runs = [self._for_row(node, row) for row in range(self.rows)]
        return [
            joined([_shaped(part, stacked(part.type.shape, 1)) for part in parts], 0)
            if value.uses
            else None
            for value, parts in zip(node.outputs, zip(*runs))
        ]

    def _for_row(self, node: Node, row: int) -> list[Any]:
        operands = [
            row_of(value, self.one[value].shape, row) if value in self.one else value
            for value in node.inputs
        ]
        term = reapplied(node, *operands, **with_own_graphs(node))
        return term.typed(*map(self.type_of, node.outputs)).results()


def row_of(value: Value, shape: Shape, row: int) -> Operand:
    """One row, of this shape, of a tensor that holds several along its first axis."""
    (length, *_) = stacked(shape, 1)
    part = sliced(value, 0, row * length, length)
    return part if shape else op.RESHAPE(part, [])


def _shaped(x: Operand, shape: Shape) -> Operand:
    if x.type.shape == shape:
        return x
    require(shape.count(UNKNOWN) <= 1, _OPEN)
    return reshaped(x, shape)


def _axes_for(lookup: Node) -> tuple[int, ...]:
    """The settings of `axis` at which the indices' first axis is that of the result."""
    if lookup.op == "ONE_HOT":
        return (-1,)
    return () if lookup.options.get("batch_dims") else (0,)


def _broadcast(batch: Batch, node: Node) -> Results:
    """A first axis of size 1 makes way for the rows, so the rank seldom grows."""
    result = batch.type_of(node.output)
    is_spare = result.shape[:1] == (1,) and (node.op != "BATCH_MATMUL" or result.rank > 2)
    rank = result.rank - is_spare
    if rank >= MAX_RANK:
        return None

    def operand(value: Value) -> Operand:
        shape = (1,) * rank + batch.type_of(value).shape
        own = shape[len(shape) - rank :]
        return _shaped(value, (batch.rows, *own)) if value in batch.one else value

    shape = (batch.rows, *result.shape[is_spare:])
    return [reapplied(node, *map(operand, node.operands)).typed(result.with_shape(shape))]


def _along_axes(batch: Batch, node: Node) -> Results:
    """Every axis that the operator names is now one further on."""
    is_join = node.op in JOINS
    data = node.operands if is_join else [node.input(position_of(node.op, "x"))]
    rank = batch.type_of(data[0]).rank
    has_others = any(value in batch.one and value not in data for value in node.operands)
    is_too_high = rank + (node.op == "PACK") >= MAX_RANK + (node.op == "TRANSPOSE")
    if has_others or is_too_high or not rank or node.options.get("batch_dims"):
        return None
    operands: list[Operand] = list(map(batch.apart, data)) if is_join else []
    for role, value in zip(() if is_join else ROWS[node.op].operands, node.inputs):
        moved = _MOVED.get(role)
        if moved and value is not None:
            if value.array is None:
                return None
            operands.append(Value.constant(moved(value.array, rank).astype(value.array.dtype)))
        else:
            operands.append(batch.apart(value) if role == "x" and value else value)
    axis = node.options.get("axis")
    options = {} if axis is None else {"axis": axis % (rank + (node.op == "PACK")) + 1}
    return batch.again(node, *operands, **options)


def _on_a_vector(batch: Batch, node: Node) -> Results:
    x, *others = node.inputs
    is_alone = x in batch.one and not any(value in batch.one for value in others)
    return batch.again(node, batch.apart(node.input(0)), *others) if is_alone else None


def _slice(batch: Batch, node: Node) -> Results:
    x = node.input(0)
    one = batch.type_of(x)
    index = slice_index(node.clone([Value(one), *node.inputs[1:]], []))
    if index is None or not one.is_static:
        return None
    spans = list(map(taken_by, (entry for entry in index if entry is not None), one.shape))
    if spans[0] == range(one.shape[0]):
        source, spans[0] = x, range(x.shape[0])
    else:
        source, spans = batch.apart(x), [range(batch.rows), *spans]
    if len(spans) > MAX_RANK or not all(spans):
        return None
    starts, stops, steps = zip(*((span.start, span.stop, span.step) for span in spans))
    if set(steps) == {1}:
        return [op.SLICE(source, starts, list(map(len, spans)))]
    to_the_front = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
    return [op.STRIDED_SLICE(source, starts, stops, steps, end_mask=to_the_front)]


def _transposed_convolution(batch: Batch, node: Node) -> Results:
    if [value for value in node.operands if value in batch.one] != [node.input(2)]:
        return None
    require(node.output.type.is_static, _OPEN)
    return [reapplied(node, list(node.output.shape), *node.inputs[1:]).typed(node.output.type)]


def _layer(batch: Batch, node: Node) -> Results:
    """For a recurrent layer of one sequence, the rows are its sequences."""
    layer = from_composite(node) if is_layer(node) else None
    if layer is None or any(v not in batch.one for v in node.operands if not v.is_constant):
        return None
    *steps, features = batch.type_of(layer.x).shape
    if steps.pop(layer.time_major) != 1:
        return None
    x = _shaped(layer.x, (batch.rows, *steps, features))
    mask = layer.mask and _shaped(layer.mask, (batch.rows, *steps))
    return list(to_composite(replace(layer, x=x, mask=mask, time_major=False)))


def _view(batch: Batch, node: Node) -> Results:
    require(node.input(0) in batch.one, "its shape depends on the data")
    require(node.output.type.unknown_dims <= 1, _OPEN)
    return [node.input(0)]


# Those that LiteRT has, and that are functions of their operands.
_PURE_CUSTOM = (
    "TFLite_Detection_PostProcess", "Convolution2DTransposeBias", "MaxPoolingWithArgmax2D",
    "MaxUnpooling2D", "Mfcc", "AudioSpectrogram",
)  # fmt: skip
_OPEN = "a size is known only at run time; pin the open ones with --input-shape"
_ON_EACH_IMAGE = (
    ON_IMAGES
    - {"SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"}
    - {
        "TRANSPOSE_CONV",
        "CONV_3D_TRANSPOSE",
    }
)
_ON_LAST_AXIS = KEEP_SHAPE - {"CUMSUM", "ROPE"} | {"TOPK_V2", "REAL", "IMAG", "COMPLEX_ABS"}
_NOTHING = {"TILE": (1,), **dict.fromkeys(PADS, (0, 0))}  # on the first axis
_MOVED: dict[str, Callable[[Any, int], Any]] = {
    "axes": lambda axes, rank: axes % rank + 1,
    "axis": lambda axis, rank: axis % rank + 1,
    "permutation": lambda order, rank: np.append(0, order % rank + 1),
    "paddings": lambda amounts, _: np.vstack([(0, 0), amounts]),
    "multiples": lambda counts, _: np.append(1, counts),
}
_ALONG_AXES = REDUCTIONS | JOINS | SPLITS | PADS
_ALONG_AXES |= {
    "ARG_MAX",
    "ARG_MIN",
    "CUMSUM",
    "GATHER",
    "REVERSE_V2",
    "TILE",
    "TRANSPOSE",
    "UNPACK",
}
_RULES: dict[str, Callable[[Batch, Node], Results]] = {
    **dict.fromkeys([*ELEMENTWISE, "BATCH_MATMUL"], _broadcast),
    **dict.fromkeys([*ON_LAST_AXIS, "TOPK_V2"], _on_a_vector),
    **dict.fromkeys(_ALONG_AXES, _along_axes),
    **dict.fromkeys(SLICES, _slice),
    **dict.fromkeys(VIEWS, _view),
    "STABLEHLO_COMPOSITE": _layer,
    **dict.fromkeys(["TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"], _transposed_convolution),
}
