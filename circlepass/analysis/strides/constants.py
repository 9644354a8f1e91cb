"""Constants that broadcast over a tensor, and how they lie on the far side of a view."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Shape
from circlepass.ops.constants import ints
from circlepass.ops.indexing import inverse_permutation, permutation_of, reduced_axes
from circlepass.ops.table import SLICES, VIEWS


def with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def compact(array: Array) -> Array:
    """The same constant under broadcasting, with size 1 on each axis along which it is uniform."""
    for axis, size in enumerate(array.shape):
        if size > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            array = first if (array == first).all() else array
    return array


def trimmed(array: Array) -> Array:
    """Without the leading axes of size 1, which broadcasting puts back."""
    axes = varying_axes(array, array.ndim)
    return array.reshape(array.shape[axes[0] :] if axes else ())


def varying_axes(array: Array, rank: int) -> list[int]:
    return [axis + rank - array.ndim for axis, size in enumerate(array.shape) if size > 1]


def carried(array: Array, chain: Sequence[Node], backwards: bool = False) -> Array | None:
    """A constant that broadcasts over one end of a chain, as it lies over the other.

    The links are views, slices, pools or MEANs.
    """
    for node in reversed(chain) if backwards else chain:
        moved = array.reshape(()) if array.size == 1 else _across(array, node, backwards)
        if moved is None:
            return None
        array = moved
    return array


def _across(array: Array, node: Node, backwards: bool) -> Array | None:
    start, end = node.input(0).shape, node.output.shape
    start, end = (end, start) if backwards else (start, end)
    array, varying = with_rank(array, len(start)), varying_axes(array, len(start))
    if node.op in VIEWS:
        return regrouped(array, start, end)
    if node.op == "TRANSPOSE":
        if (order := permutation_of(node)) is None:
            return None
        return array.transpose(inverse_permutation(order) if backwards else order)
    if node.op in SLICES:
        is_whole = _keeps_axes(node) and all(start[axis] == end[axis] for axis in varying)
        return array if is_whole else None
    pooled = reduced_axes(node) if node.op == "MEAN" else {1, 2}
    if backwards or pooled is None or pooled.intersection(varying):
        return None
    return array if len(end) == len(start) else array.squeeze(tuple(pooled))


def _keeps_axes(node: Node) -> bool:
    """Whether a slice leaves each axis in its place and direction, whatever its bounds."""
    if node.op == "STRIDED_SLICE":
        masks = [node.options[f"{name}_mask"] for name in ("new_axis", "shrink_axis")]
        if any(masks) or min(ints(node.input(3)) or (0,)) <= 0:
            return False
    return node.input(0).type.rank == node.output.type.rank


def regrouped(array: Array, start: Shape, end: Shape) -> Array | None:
    """A constant that broadcasts over `start`, once that is reshaped to `end`."""
    axes = varying_axes(array, len(start))
    if not axes:
        return array.reshape(())
    cuts = [
        (i, j)
        for i in range(len(start) + 1)
        for j in range(len(end) + 1)
        if _same_size(start[:i], end[:j]) or _same_size(start[i:], end[j:])
    ]
    first, new_first = max(cut for cut in cuts if cut[0] <= axes[0])
    last, new_last = min(cut for cut in cuts if cut[0] > axes[-1])
    span, new_span = start[first:last], end[new_first:new_last]
    if not _same_size(span, new_span) or 0 in span:
        return None
    block = array.reshape(with_rank(array, len(start)).shape[first:last])
    moved = np.broadcast_to(block, span).reshape(new_span + (1,) * (len(end) - new_last))
    return compact(with_rank(moved, len(end)))


def _same_size(a: Shape, b: Shape) -> bool:
    return UNKNOWN not in a and UNKNOWN not in b and math.prod(a) == math.prod(b)
