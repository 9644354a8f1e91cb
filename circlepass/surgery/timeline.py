"""Follows time through a graph of static shapes, to build the graph again for a single step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from circlepass.analysis.tracing.axes import carried_axes
from circlepass.ir import Node, Shape, TensorType
from circlepass.ops.indexing import slice_index, taken_by
from circlepass.ops.table import SLICES, VIEWS
from circlepass.rewrite import Declined, Operand, known, op, require
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied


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
        if node.op in SLICES:
            return [self._slice(node, given[0])]
        strides = [self._stride(node, inputs, value.shape) for value in node.outputs]
        types = [self.one_step(value.type, s) for value, s in zip(node.outputs, strides)]
        if node.op in VIEWS:
            return [Streamed(reshaped(terms[0], types[0].shape), strides[0])]
        return list(map(Streamed, reapplied(node, *terms).typed(*types).results(), strides))

    def _stride(self, node: Node, inputs: Sequence[Streamed | None], result: Shape) -> int:
        strides = {position: each.stride for position, each in enumerate(inputs) if each}
        if node.op in VIEWS:
            return strides[0]
        problem = f"{node.title} mixes the steps"
        if node.op == "FULLY_CONNECTED":
            x, depth = node.input(0), node.input(1).shape[1]
            is_alone = sum(strides.values()) == strides[0] and x.shape[-1] == depth
            require(is_alone and self.axis(x.shape, strides[0]) < x.type.rank - 1, problem)
            return strides[0] // depth * result[-1]
        moved, still = set(), []
        for position, stride in strides.items():
            shape, carried = node.input(position).shape, carried_axes(node, position)
            if stride:
                own, inner = self._place(shape, stride)
                moved.add((known(carried.get(own), problem), inner))
            else:
                still += [at for own, at in carried.items() if shape[own] != 1]
        require(len(moved) == 1, problem)
        axis, inner = moved.pop()
        require(axis not in still, f"{node.title} differs from step to step")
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


def _spans(node: Node) -> list[range]:
    """What a slice takes of each axis."""
    index = known(slice_index(node), "a slice in it is not constant")
    entries = (entry for entry in index if entry is not None)
    return list(map(taken_by, entries, node.input(0).shape))
