"""Index arithmetic that type inference, kernels and rules share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from circlepass.ir import UNKNOWN, Node, Shape, Value
from circlepass.ops.constants import ints
from circlepass.ops.table import PADS, SLICES, SPLITS, position_of

Index = int | slice | None
Amounts = tuple[int, int]  # before and after


def strided_index(
    rank: int,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    options: Mapping[str, Any],
) -> tuple[Index, ...]:
    """What a STRIDED_SLICE means, as a NumPy index with an entry for every axis."""
    index: list[Index] = []
    ellipsis_at = None
    for i, (first, last, step) in enumerate(zip(begin, end, strides)):
        flag = {name: options[f"{name}_mask"] >> i & 1 for name in _MASKS}
        if flag["ellipsis"]:
            ellipsis_at = len(index)
        elif flag["new_axis"]:
            index.append(None)
        elif flag["shrink_axis"]:
            index.append((0 if step > 0 else -1) if flag["begin"] else first)
        else:
            start = None if flag["begin"] else first
            stop = _offset_end(start, last, step) if options["offset"] else last
            index.append(slice(start, None if flag["end"] else stop, step))
    untouched = [slice(None)] * (rank - sum(entry is not None for entry in index))
    at = len(index) if ellipsis_at is None else ellipsis_at
    return (*index[:at], *untouched, *index[at:])


_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def _offset_end(start: int | None, length: int, step: int) -> int | None:
    if start is None:
        start = 0 if step > 0 else -1
    return None if start < 0 <= start + length and step > 0 else start + length


def slice_index(node: Node, given: Sequence[Shape | None] = ()) -> tuple[Index, ...] | None:
    """The NumPy index of a SLICE, a STRIDED_SLICE or a GATHER of one index, if it is constant.

    `given` stands for the content of the operands after the first.
    """
    x, arguments = node.input(0).type, given or [ints(value) for value in node.inputs[1:]]
    known = [argument for argument in arguments if argument is not None]
    if not x.ranked or len(known) < len(arguments) or len(set(map(len, known))) != 1:
        return None
    index: tuple[Index, ...] = ()
    if node.op == "SLICE" and min(known[0], default=0) >= 0 and min(known[1], default=0) >= -1:
        index = tuple(slice(at, None if n < 0 else at + n) for at, n in zip(*known))
    elif node.op == "STRIDED_SLICE" and 0 not in known[2]:
        index = strided_index(x.rank, known[0], known[1], known[2], node.options)
    elif node.op == "GATHER" and x.rank and len(known[0]) == 1 and not node.options["batch_dims"]:
        at, rank, axis = known[0][0], node.input(1).type.rank, node.options["axis"] % x.rank
        if at >= 0 and rank <= 1:
            entry = slice(at, at + 1) if rank else at
            index = tuple(entry if i == axis else slice(None) for i in range(x.rank))
    return index if index and len(index) - index.count(None) == x.rank else None


def takes_all(entry: Index, dim: int) -> bool:
    """Whether this entry of an index keeps an axis of this size as it is."""
    if not isinstance(entry, slice):
        return False
    if dim == UNKNOWN:
        return not entry.start and entry.stop is None and entry.step in (None, 1)
    return range(dim)[entry] == range(dim)


def taken_by(entry: Index, dim: int) -> range:
    """The places that this entry of an index takes. Empty if it adds an axis, or `dim` is open."""
    if entry is None:
        return range(0)
    return range(dim)[entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)]


def cuts_of(value: Value) -> dict[int, range] | None:
    """For a result of a slice or a split: the block that it takes, along each axis that is cut."""
    node = value.made_by(*SLICES, *SPLITS, "GATHER", "UNPACK")
    if node is None:
        return None
    if node.op in SPLITS or node.op == "UNPACK":
        return _split_part(node, node.outputs.index(value))
    index = slice_index(node)
    pairs = enumerate(zip(index or (), node.input(0).shape))
    cuts = {axis: taken_by(*pair) for axis, pair in pairs if not takes_all(*pair)}
    is_block = all(taken and taken.step == 1 for taken in cuts.values())
    return cuts if index and None not in index and is_block else None


def _split_part(node: Node, position: int) -> dict[int, range] | None:
    rank = node.input(position_of(node.op, "x")).type.rank
    if node.op == "UNPACK":
        return {node.options["axis"] % rank: range(position, position + 1)} if rank else None
    given = ints(node.input(position_of(node.op, "axis")))
    if not given or not rank or any(part.type.rank != rank for part in node.outputs):
        return None
    *before, size = (part.shape[given[0] % rank] for part in node.outputs[: position + 1])
    if UNKNOWN in (size, *before):
        return None
    return {given[0] % rank: range(sum(before), sum(before) + size)}


def margins_of(node: Node) -> list[Amounts] | None:
    """For each axis, what a PAD or a slice adds before and after it. A cut is negative."""
    shape = node.input(0).shape
    if node.op in PADS:
        amounts = ints(node.input(1))
        if amounts is None or len(amounts) != 2 * len(shape):
            return None
        return list(zip(amounts[::2], amounts[1::2]))
    cuts = cuts_of(node.output)
    if cuts is None or node.output.type.rank != len(shape):
        return None
    return [
        (-cuts[axis].start, cuts[axis].stop - dim) if axis in cuts else (0, 0)
        for axis, dim in enumerate(shape)
    ]


def permutation_of(node: Node) -> Shape | None:
    """The order of a TRANSPOSE, counted from the front, if it is constant and valid."""
    rank, given = node.input(0).type.rank, ints(node.input(1))
    order = tuple(axis + rank if axis < 0 else axis for axis in given or ())
    return order if given is not None and sorted(order) == list(range(rank)) else None


def reduced_axes(node: Node) -> set[int] | None:
    """The axes of a reduction, counted from the front, if they are constant and valid."""
    rank, given = node.input(0).type.rank, ints(node.input(1))
    if given is None or not all(-rank <= axis < rank for axis in given):
        return None
    return {axis % rank for axis in given}


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Raises ValueError if they cannot broadcast."""
    rank = max(map(len, shapes))
    result = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        known = set(dims) - {1, UNKNOWN}
        if len(known) > 1:
            raise ValueError(f"shapes {shapes} do not broadcast")
        result.append(known.pop() if known else min(dims))
    return tuple(result)


def merged_size(dims: Sequence[int]) -> int:
    """The size of one axis that stands for all of these."""
    return UNKNOWN if UNKNOWN in dims else math.prod(dims)


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside rank {rank}")
    return axis % rank


def inverse_permutation(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
