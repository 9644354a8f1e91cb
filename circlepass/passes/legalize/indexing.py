"""Operators that pick elements, in terms of SLICE, GATHER and RESHAPE."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import merged_size, slice_index, taken_by, takes_all
from circlepass.passes.legalize.pieces import joined, sliced
from circlepass.passes.legalize.shaping import axes_of, constant_ints, viewed
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.terms import Apply

MAX_SLICES = 1024


def gather_axis(node: Node) -> int:
    rank, axis = node.input(0).type.rank, int(node.options["axis"])
    require(not node.options["batch_dims"], "it has batch dimensions")
    require(-rank <= axis < rank, "its axis is out of range")
    return axis % rank


@rule(lambda x, indices: op.GATHER(x, indices), aliases=["convert_tensor_select"])
def gather_to_slice(x: Value, indices: Value, node: Node, out: Value) -> Operand:
    """Write GATHER with constant indices, and STRIDED_SLICE, as SLICE and RESHAPE.

    Each run of consecutive indices is one SLICE. A STRIDED_SLICE with real strides stays one, but
    loses its masks.
    """
    axis, picked = gather_axis(node), constant_ints(indices, "indices")
    require(picked and 0 <= min(picked) <= max(picked) < x.shape[axis], "an index is out of range")
    require(not x.type.has_many_scales, "it has a scale per channel")
    runs = np.split(picked, np.flatnonzero(np.diff(picked) != 1) + 1)
    require(len(runs) <= MAX_SLICES, f"it would take more than {MAX_SLICES} slices")
    parts = [sliced(x, axis, int(run[0]), len(run)) for run in runs]
    return viewed(joined(parts, axis), out.shape)


@gather_to_slice.also(lambda x: op.STRIDED_SLICE(x, ...))
def _strided_slice(x: Value, node: Node, out: Value) -> Operand:
    ranges = strided_ranges(node)
    has_masks = len(ranges) != node.input(1).type.size or any(
        node.options[key]
        for key in ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask", "offset")
    )
    result = strided_slice(x, ranges)
    is_other = has_masks or result.op == "SLICE" or ends_beyond_axis(node)
    require(is_other, "it has strides, and no masks to lose")
    return viewed(result, out.shape)


def ends_beyond_axis(node: Node) -> bool:
    """Whether a STRIDED_SLICE leaves it to the kernel to clip a bound."""
    return any(
        0 <= dim < abs(bound) and not node.options[mask] >> axis & 1
        for position, mask in ((1, "begin_mask"), (2, "end_mask"))
        for axis, (bound, dim) in enumerate(
            zip(ints(node.input(position)) or (), node.input(0).shape)
        )
    )


def strided_slice(x: Operand, ranges: Sequence[range | None]) -> Apply:
    """The plainest operator that takes these `strided_ranges`."""
    begin = [0 if each is None else each.start for each in ranges]
    steps = [1 if each is None else each.step for each in ranges]
    if set(steps) <= {1}:
        return op.SLICE(x, begin, [UNKNOWN if each is None else len(each) for each in ranges])
    # Only a mask can say that a backward slice includes element 0, or that an open axis is whole.
    end_mask = sum(
        1 << i for i, each in enumerate(ranges) if each is None or each[-1] == 0 > each.step
    )
    end = [0 if each is None else max(each[-1] + np.sign(each.step), 0) for each in ranges]
    return op.STRIDED_SLICE(x, begin, end, steps, end_mask=end_mask)


def strided_ranges(node: Node) -> list[range | None]:
    """The indices that a STRIDED_SLICE takes on each axis; None for the whole of an open one."""
    index = known(slice_index(node), "its bounds are computed at run time, or do not fit")
    ranges: list[range | None] = []
    for entry, length in zip((each for each in index if each is not None), node.input(0).shape):
        if length == UNKNOWN:
            require(takes_all(entry, length), "it cuts an open dimension")
            ranges.append(None)
            continue
        require(taken := taken_by(entry, length), "its result is empty")
        ranges.append(taken if len(taken) > 1 else range(taken[0], taken[0] + 1))
    return ranges


@rule(lambda x: op.STRIDED_SLICE(x, ...))
def decompose_strided_slice(x: Value, node: Node, out: Value) -> Operand:
    """Write STRIDED_SLICE as a SLICE or a GATHER for each axis that it cuts."""
    result: Operand = x
    for axis, taken in enumerate(strided_ranges(node)):
        if taken is not None and taken.step == 1:
            result = sliced(result, axis, taken.start, len(taken))
        elif taken is not None:
            result = op.GATHER(result, list(taken), axis=axis)
    return viewed(result, out.shape)


@rule(lambda x, begin, size: op.SLICE(x, begin, size))
def slice_to_strided_slice(x: Value, begin: Value, size: Value, out: Value) -> Operand:
    """Write SLICE as STRIDED_SLICE, whose result LiteRT plans even if a dimension is open."""
    starts, counts = constant_ints(begin, "bounds"), constant_ints(size, "bounds")
    ends = [start + count if count >= 0 else 0 for start, count in zip(starts, counts)]
    to_end = sum(1 << axis for axis, count in enumerate(counts) if count < 0)
    term = op.STRIDED_SLICE(x, list(starts), ends, [1] * len(starts), end_mask=to_end)
    return term.typed(out.type)


@rule(lambda x, axes: op.REVERSE_V2(x, axes))
def decompose_reverse(x: Value, axes: Value) -> Operand:
    """Write REVERSE_V2 as GATHER, which `gather_to_slice` can take further."""
    result: Operand = x
    for axis in axes_of(axes, x.type.rank):
        require(x.shape[axis] != UNKNOWN, "it reverses an open dimension")
        if x.shape[axis] > 1:
            result = op.GATHER(result, np.arange(x.shape[axis])[::-1], axis=axis)
    return result


@rule(lambda x, lengths: op.REVERSE_SEQUENCE(x, lengths))
def decompose_reverse_sequence(x: Value, lengths: Value, node: Node) -> Operand:
    """Write REVERSE_SEQUENCE as GATHER, with indices computed from the lengths."""
    batch_axis, time_axis = node.options["batch_dim"], node.options["seq_dim"]
    require({batch_axis, time_axis} == {0, 1}, "batch and time are not its first two axes")
    require(x.type.is_static, "its shapes are open")
    require(lengths.type.dtype == "INT32", "its lengths are not int32")
    grid = np.indices(x.shape[:2], np.int32)
    time, own = grid[time_axis], grid[0] * x.shape[1] + grid[1]
    left = viewed(lengths, np.where(np.arange(2) == batch_axis, x.shape[:2], 1)) - time
    is_inside = op.CAST(op.GREATER(left, 0), in_data_type="BOOL", out_data_type="INT32")
    shift: Operand = is_inside * (left - (time + 1))
    indices = (shift if time_axis == 1 else shift * x.shape[1]) + own
    rows = viewed(x, (own.size, merged_size(x.shape[2:])))
    return viewed(op.GATHER(rows, viewed(indices, [own.size])), x.shape)


@rule(lambda x, indices: op.GATHER(x, indices))
def flatten_gather(x: Value, indices: Value, node: Node, out: Value) -> Operand:
    """Give GATHER a vector of indices, and reshape its result."""
    require(indices.type.rank != 1, "its indices are a vector")
    flat = viewed(indices, [indices.type.size])
    return viewed(op.GATHER(x, flat, axis=gather_axis(node)), out.shape)


@rule(lambda x, indices: op.GATHER_ND(x, indices))
def decompose_gather_nd(x: Value, indices: Value, out: Value) -> Operand:
    """Write GATHER_ND as RESHAPE and GATHER, or as a slice if it takes evenly spaced rows.

    Indices that are computed at run time must pick along the first axis only, as an embedding's do.
    """
    require(indices.shape and 0 < indices.shape[-1] <= x.type.rank, "its indices do not fit")
    outer, inner = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if (table := indices.array) is None:
        require(len(outer) == 1, "its indices are computed at run time, for several axes")
        return op.GATHER(x, viewed(indices, indices.shape[:-1]), axis=0)
    require(table.size and ((table >= 0) & (table < outer)).all(), "an index is out of range")
    flat = np.asarray(np.ravel_multi_index(tuple(table.reshape(-1, len(outer)).T), outer))
    rows, step = viewed(x, (merged_size(outer), *inner)), int(np.diff(flat[:2]).sum()) or 1
    taken = range(flat[0], flat[-1] + 1, step)
    if step < 0 or UNKNOWN in inner or list(taken) != flat.tolist():
        return viewed(op.GATHER(rows, flat), out.shape)
    is_whole = len(taken) == rows.type.shape[0]
    return viewed(rows if is_whole else strided_slice(rows, [taken, *map(range, inner)]), out.shape)


@rule(lambda x, update, start: op.DYNAMIC_UPDATE_SLICE(x, update, start), quantized=True)
def decompose_update_slice(x: Value, update: Value, start: Value) -> Operand:
    """Write DYNAMIC_UPDATE_SLICE at a constant place as SLICE and CONCATENATION."""
    require(x.type.is_static and update.type.is_static, "its shapes are open")
    require(x.type.quant == update.type.quant, "its operands differ in scale")
    wanted = constant_ints(start, "indices")
    require(len(wanted) == x.type.rank == update.type.rank, "its operands differ in rank")

    def updated(whole: Operand, axis: int) -> Operand:
        if axis == x.type.rank:
            return update
        length, size = x.shape[axis], update.shape[axis]
        first = max(0, min(wanted[axis], length - size))
        before = [sliced(whole, axis, 0, first)] if first else []
        rest = length - first - size
        after = [sliced(whole, axis, first + size, rest)] if rest else []
        return joined([*before, updated(sliced(whole, axis, first, size), axis + 1), *after], axis)

    return updated(x, 0)
