"""Follows time through a graph of static shapes, to build the graph again for a single step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from circlepass.ir import Node, Shape, TensorType, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import strided_index
from circlepass.ops.table import BINARY, CONVERSIONS, REDUCTIONS, UNARY, VIEWS
from circlepass.rewrite import Declined, Operand, known, op, require
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied

ELEMENTWISE = UNARY | CONVERSIONS | BINARY | {"SELECT_V2"}
ON_LAST_AXIS = {"SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"}


class Streamed(NamedTuple):
    """A value of the original, in the graph for one step."""

    term: Operand
    # In the original, the elements from one step to the next. 0 if it has no steps.
    stride: int = 0
    is_final: bool = False  # it has no steps, and is right only once the last step is taken


class Timeline:
    def __init__(self, steps: int) -> None:
        self.steps = steps

    def axis(self, shape: Shape, stride: int) -> int:
        """The axis that holds time, perhaps flattened together with others."""
        for axis, dim in enumerate(shape):
            after = math.prod(shape[axis + 1 :])
            if stride % after == 0 and (after * dim) % (stride * self.steps) == 0:
                return axis
        raise Declined("a RESHAPE spreads the steps over several axes")

    def one_step(self, tensor: TensorType, stride: int) -> TensorType:
        axis = self.axis(tensor.shape, stride)
        return tensor.with_shape(
            dim // self.steps if i == axis else dim for i, dim in enumerate(tensor.shape)
        )

    def apply(self, node: Node, inputs: Sequence[Streamed | None]) -> list[Streamed]:
        """The node on one step. Declines if its result at a step depends on other steps."""
        given = [each for each in inputs if each is not None]
        terms = [each and each.term for each in inputs]
        is_final = any(each.is_final for each in given)
        if not any(each.stride for each in given):
            term = reapplied(node, *terms).typed(*(value.type for value in node.outputs))
            return [Streamed(result, 0, is_final) for result in term.results()]
        require(not is_final, f"{node.title} needs the last step's result at every step")
        require(all(value.type.is_static for value in node.outputs), "a shape in it is open")
        if node.op in ("SLICE", "STRIDED_SLICE"):
            return [self._slice(node, given[0])]
        strides = [self._stride(node, given, value.shape) for value in node.outputs]
        types = [self.one_step(value.type, s) for value, s in zip(node.outputs, strides)]
        if node.op in VIEWS:
            return [Streamed(reshaped(terms[0], types[0].shape), strides[0])]
        return list(map(Streamed, reapplied(node, *terms).typed(*types).results(), strides))

    def _stride(self, node: Node, given: Sequence[Streamed], result: Shape) -> int:
        if node.op in VIEWS:
            return given[0].stride
        places = {
            (position, *self._place(value.shape, each.stride))
            for position, (value, each) in enumerate(zip(node.operands, given))
            if each.stride
        }
        moved = {(_result_axis(node, at, axis, len(result)), inner) for at, axis, inner in places}
        axis, inner = moved.pop()
        if node.op == "FULLY_CONNECTED" and axis is not None:
            return given[0].stride // node.input(1).shape[1] * result[-1]
        problem = f"{node.title} mixes the steps"
        require(not moved, problem)
        axis = known(axis, problem)
        if node.op in ELEMENTWISE | {"CONCATENATION"}:
            still = [v.shape for v, each in zip(node.operands, given) if not each.stride]
            aligned = [(1,) * (len(result) - len(shape)) + shape for shape in still]
            require(all(s[axis] == 1 for s in aligned), f"{node.title} differs from step to step")
        return inner * math.prod(result[axis + 1 :])

    def _place(self, shape: Shape, stride: int) -> tuple[int, int]:
        """The axis of time, and the distance between two steps on it."""
        axis = self.axis(shape, stride)
        return axis, stride // math.prod(shape[axis + 1 :])

    def _slice(self, node: Node, x: Streamed) -> Streamed:
        """It may keep every step, or only the last."""
        shape, out = node.input(0).shape, node.output
        axis, inner = self._place(shape, x.stride)
        spans, dim = _spans(node), shape[axis]
        keeps_all = spans[axis] == range(dim)
        is_last = dim == self.steps and spans[axis] == range(dim - 1, dim)
        require(keeps_all or is_last, f"{node.title} picks among the steps")
        require(all(span.step == 1 for span in spans), f"{node.title} has strides")
        spans[axis] = range(dim // self.steps)
        sizes = [len(span) for span in spans]
        cut = op.SLICE(x.term, [span.start for span in spans], sizes)
        term = x.term if tuple(sizes) == x.term.type.shape else cut
        if is_last:
            return Streamed(reshaped(term, out.shape), is_final=True)
        stride = inner * math.prod(sizes[axis + 1 :])
        return Streamed(reshaped(term, self.one_step(out.type, stride).shape), stride)


def _result_axis(node: Node, position: int, axis: int, rank: int) -> int | None:
    """Where an axis of an operand lies in the result, if the node treats its entries apart."""
    shape = node.operands[position].shape
    is_last = axis == len(shape) - 1
    if node.op in ELEMENTWISE:
        return axis + rank - len(shape)
    if node.op == "CONCATENATION":
        return None if axis == node.options["axis"] % rank else axis
    if node.op == "SPLIT":
        return None if _axes(node.input(0), rank) == [axis] else axis
    if (node.op, position) == ("EMBEDDING_LOOKUP", 0):
        return axis
    if (node.op, position) == ("GATHER", 1) and not node.options["batch_dims"]:
        return axis + int(node.options["axis"]) % node.input(0).type.rank
    if position != 0:
        return None
    if node.op == "FULLY_CONNECTED":
        return axis if not is_last and shape[-1] == node.input(1).shape[1] else None
    if node.op == "BATCH_MATMUL" and node.input(1).type.rank == 2 and not node.options["adj_x"]:
        return None if is_last else axis
    if node.op in ON_LAST_AXIS:
        return None if is_last else axis
    if node.op == "TRANSPOSE":
        return _axes(node.input(1), rank).index(axis)
    if node.op in REDUCTIONS | {"ARG_MAX", "ARG_MIN"}:
        over = set(_axes(node.input(1), len(shape)))
        gone = sum(each < axis for each in over) if rank < len(shape) else 0
        return None if axis in over else axis - gone
    return None


def _axes(value: Value, rank: int) -> list[int]:
    return [axis % rank for axis in known(ints(value), "an axis in it is not constant")]


def _spans(node: Node) -> list[range]:
    """What a slice takes of each axis."""
    shape = node.input(0).shape
    bounds = [list(known(ints(v), "a slice in it is not constant")) for v in node.operands[1:]]
    if node.op == "SLICE":
        return [range(b, dim if n < 0 else b + n) for dim, b, n in zip(shape, *bounds)]
    begin, end, strides = bounds
    index = strided_index(len(shape), begin, end, strides, node.options)
    picked = [range(dim)[i] for dim, i in zip(shape, (i for i in index if i is not None))]
    return [each if isinstance(each, range) else range(each, each + 1) for each in picked]
