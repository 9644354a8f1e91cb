"""Loops written out step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np

from circlepass.analysis.loops import Loop
from circlepass.ir import UNKNOWN, Array, Graph, Node, TensorType, Value
from circlepass.ir.copy import Copier
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.ops.infer import infer
from circlepass.ops.kernels import evaluate
from circlepass.passes.legalize.pieces import Pieces, whole
from circlepass.rewrite import Declined, Operand, op, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied

MAX_OPERATORS = 500_000  # nested loops multiply
MAX_ELEMENTS = 64  # counters, indices and shapes are small; weights are left alone
MAX_DEPTH = 64  # of the operators before a loop that make one of those


@rule(lambda: op.WHILE(...), quantized=True)
def unroll_loops(node: Node, *, max_steps: int = 1024) -> list[Operand]:
    """Write out each WHILE that is known to run at most `max_steps` times.

    The steps share their weights. Counters are folded away, and with them the slices that they
    steer, so that shapes become static.
    """
    body = node.options["body"]
    arity = {len(node.inputs), len(node.outputs), len(body.inputs), len(body.outputs)}
    require(arity == {len(node.options["cond"].inputs)}, "it does not fit the graphs that it calls")
    require(node.options["cond"].outputs, "its condition has no result")
    # Most loops show their length, which saves writing out the steps of one that is too long.
    limits = Loop(node).limits() or [0]
    _require_room(min(each if isinstance(each, int) else 0 for each in limits), body, max_steps)
    unroller, condition = _Unroller(body), _Unroller(node.options["cond"])
    state: list[Operand] = [unroller.operand(value) for value in node.operands]
    steps = 0
    while _holds(condition.step(state)[0]):
        steps += 1
        _require_room(steps, body, max_steps)
        state = unroller.step(state)
    return list(map(whole, state))


def _require_room(steps: int, body: Graph, max_steps: int) -> None:
    require(steps <= max_steps, f"it runs more than max_steps={max_steps} times")
    require(steps * len(body) <= MAX_OPERATORS, f"it would take over {MAX_OPERATORS:,} operators")


def _holds(condition: Operand) -> bool:
    is_known = condition.array is not None and condition.array.size == 1
    require(is_known, "its trip count is known only at run time")
    return bool(condition.array.item())


class _Unroller:
    """Makes the terms of one iteration after another. An operand may also be `Pieces`."""

    def __init__(self, body: Graph) -> None:
        self.body = body
        self.constants = {value: value.clone() for value in body.values() if value.is_constant}
        self._before: dict[Value, Value] = {}
        self._small: dict[tuple[object, ...], Value] = {}
        self._pieces: dict[tuple[Operand, int], Pieces | None] = {}
        self._latest: dict[Node, tuple[list[Operand], list[Operand]]] = {}

    def operand(self, value: Value, depth: int = MAX_DEPTH) -> Value:
        """As a constant, if it is small and follows from constants and static shapes."""
        node = value.producer
        if node and depth and value.type.size <= MAX_ELEMENTS and value not in self._before:
            given = [v if node.op == "SHAPE" else self.operand(v, depth - 1) for v in node.operands]
            self._before.update(zip(node.outputs, self._folded(node, given) or node.outputs))
        return self._before.get(value, value)

    def step(self, state: Sequence[Operand]) -> list[Operand]:
        terms: dict[Value | None, Operand] = dict(zip(self.body.inputs, state))
        terms.update(self.constants.items())
        for node in self.body.nodes:
            inputs = [terms.get(value, value) for value in node.inputs]
            # What no iteration changes, such as a DEQUANTIZE of weights, is made once.
            if node not in self._latest or self._latest[node][0] != inputs:
                self._latest[node] = inputs, self._apply(node, inputs)
            terms.update(zip(node.outputs, self._latest[node][1]))
        return [terms.get(value, value) for value in self.body.outputs]

    def _apply(self, node: Node, inputs: list[Operand]) -> list[Operand]:
        given = [each for each in inputs if each is not None]
        if constants := self._folded(node, given):
            return constants
        if node.op in _ON_PIECES and _only_moves(node, given):
            result = _ON_PIECES[node.op](node, given, self._cut)
            if result is not None:
                return [result]
        inputs = [whole(each) for each in inputs]
        # Each copy of an inner loop gets its own graphs, so that a pass may specialise them.
        own = {k: Copier().graph(v) for k, v in node.options.items() if k in SUBGRAPH_OPTIONS}
        return reapplied(node, *inputs, **own).typed(*_types(node, inputs)).results()

    def _folded(self, node: Node, operands: Sequence[Operand]) -> list[Value]:
        """The node's results, if they are small and known."""
        if node.op == "SHAPE" and operands[0].type.is_static:
            dtype = NUMPY_DTYPES[node.output.type.dtype]
            return [self._constant(np.array(operands[0].type.shape, dtype))]
        arrays = [each.array for each in operands]
        is_quantized = any(value.type.quant for value in (*node.operands, *node.outputs))
        if node.pinned or is_quantized or not _are_small(arrays):
            return []
        results = evaluate(node, arrays) or []
        return list(map(self._constant, results)) if _are_small(results) else []

    def _constant(self, array: Array) -> Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._small:
            self._small[key] = Value.constant(array)
        return self._small[key]

    def _cut(self, x: Operand, axis: int) -> Pieces | None:
        if isinstance(x, Pieces):
            return Pieces.of(x, axis)
        if (x, axis) not in self._pieces:
            self._pieces[x, axis] = Pieces.of(x, axis)
        return self._pieces[x, axis]


def _are_small(arrays: Sequence[Array | None]) -> bool:
    return all(array is not None and array.size <= MAX_ELEMENTS for array in arrays)


def _types(node: Node, inputs: Sequence[Operand]) -> list[TensorType]:
    """The types that the body states, with the shapes of this iteration."""
    stated = [value.type for value in node.outputs]
    try:
        found = infer(node.op, inputs, node.options)
    except ValueError as error:
        raise Declined(f"a step of it cannot run: {error}") from None
    if found is not None and len(found) == len(stated):
        return [old.with_shape(new.shape) if new.ranked else old for old, new in zip(stated, found)]
    pairs = zip(node.inputs, inputs)
    if all(old is None or old.type.admits_shape(new.type) for old, new in pairs):
        return stated
    return [each._replace(shape=(UNKNOWN,) * each.rank) for each in stated]


def _only_moves(node: Node, inputs: Sequence[Operand]) -> bool:
    data = inputs if node.op == "CONCATENATION" else inputs[:1]
    same_scale = all(each.type.quant == node.output.type.quant for each in data)
    return same_scale and node.activation == "NONE" and all(each.type.ranked for each in inputs)


Cut = Callable[[Operand, int], Pieces | None]


def _slice(node: Node, inputs: Sequence[Operand], cut: Cut) -> Operand:
    x, begin, size = inputs
    if begin.array is None or size.array is None or not begin.array.size == x.type.rank > 0:
        return None
    spans = [
        (start, dim if count < 0 else start + count, dim)
        for start, count, dim in zip(begin.array.tolist(), size.array.tolist(), x.type.shape)
    ]
    axes = [axis for axis, (start, stop, dim) in enumerate(spans) if (start, stop) != (0, dim)]
    if len(axes) != 1:
        return None if axes else x
    start, stop, dim = spans[axes[0]]
    pieces = cut(x, axes[0]) if 0 <= start <= stop <= dim else None
    return pieces and pieces.cut(start, stop)


def _gather(node: Node, inputs: Sequence[Operand], cut: Cut) -> Operand:
    x, indices = inputs[0], inputs[1].array
    if indices is None or indices.ndim > 1 or not indices.size or node.options["batch_dims"]:
        return None
    axis = node.options["axis"] % max(x.type.rank, 1)
    start, stop = int(indices.flat[0]), int(indices.flat[0]) + indices.size
    is_span = indices.ravel().tolist() == list(range(start, stop))
    if not (is_span and x.type.rank and start >= 0 and stop <= x.type.shape[axis]):
        return None
    pieces = cut(x, axis)
    if pieces is None or indices.ndim:
        return pieces and pieces.cut(start, stop)
    shape = (*x.type.shape[:axis], *x.type.shape[axis + 1 :])
    return reshaped(pieces.cut(start, stop).term, shape) if shape.count(UNKNOWN) <= 1 else None


def _concatenation(node: Node, inputs: Sequence[Operand], cut: Cut) -> Operand:
    axis = node.options["axis"] % max(inputs[0].type.rank, 1)
    if not any(isinstance(each, Pieces) and each.axis == axis for each in inputs):
        return None
    parts = [pieces for each in inputs if (pieces := cut(each, axis))]
    return reduce(add, parts) if len(parts) == len(inputs) else None


def _update(node: Node, inputs: Sequence[Operand], cut: Cut) -> Operand:
    x, update, start = inputs
    if start.array is None or not (x.type.is_static and update.type.is_static):
        return None
    axes = [axis for axis, dim in enumerate(x.type.shape) if update.type.shape[axis] != dim]
    if len(axes) != 1:
        return None if axes else update
    old, new = cut(x, axes[0]), cut(update, axes[0])
    if old is None or new is None:
        return None
    # The kernel moves a start that would overrun.
    first = max(0, min(int(start.array[axes[0]]), len(old.layers) - len(new.layers)))
    return old.cut(0, first) + new + old.cut(first + len(new.layers), None)


_ON_PIECES = {
    "SLICE": _slice,
    "GATHER": _gather,
    "CONCATENATION": _concatenation,
    "DYNAMIC_UPDATE_SLICE": _update,
}
