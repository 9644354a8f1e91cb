"""One change of layout, applied to tensors of different sizes.

A `View` fits one shape. A `Layout` says the same in terms of axes, so that it also fits the
broadcast operands, slices and reductions of a tensor of that shape.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from circlepass.analysis.strides.views import View
from circlepass.ir.dims import Dim, Dims, Open, is_open, product


class Part(NamedTuple):
    """A factor of an old axis. The outermost one takes up any difference in size."""

    axis: int
    stride: int  # in indices of that axis
    size: int | None  # None for the outermost


class Place(NamedTuple):
    """Where an old axis went: its index i is now index i * times / over of the new `axis`."""

    axis: int
    times: int
    over: int

    @property
    def is_whole(self) -> bool:
        return self.times == self.over == 1

    def scaled(self, index: int) -> int | None:
        return None if index % self.over else index // self.over * self.times


class Layout(NamedTuple):
    old_rank: int
    axes: tuple[tuple[Part, ...], ...]  # each new axis, as parts of old ones

    @staticmethod
    def permuting(order: Sequence[int]) -> Layout:
        return Layout(len(order), tuple((Part(axis, 1, None),) for axis in order))

    def view(self, shape: Dims) -> View | None:
        """A shape of lower rank is lined up as for broadcasting."""
        return _view(self, shape)

    def broadcasts(self, operand: Dims, result: Dims) -> bool:
        """Whether the operand still broadcasts to the result."""
        mine, theirs = _counts(self, operand), _counts(self, result)
        if mine is None or theirs is None:
            return False
        return all(a == b or _is_lone(a, b) or set(a) <= {1} for a, b in zip(mine, theirs))

    def place(self, axis: int, shape: Dims) -> Place | None:
        """None unless a range of the old axis is a range of one new axis."""
        for new_axis, (parts, counts) in enumerate(zip(self.axes, _counts(self, shape) or ())):
            for at, part in enumerate(parts):
                if part.axis == axis and part.size is None and product(counts[:at]) == 1:
                    times = product(counts[at + 1 :])
                    if not isinstance(times, Open) and shape[axis] % part.stride == 0:
                        return Place(new_axis, times, part.stride)
        return None

    def axes_holding(self, old_axes: Collection[int], shape: Dims) -> list[int] | None:
        """The new axes that hold these old ones. None if one of them holds more."""
        found = []
        for new_axis, (parts, counts) in enumerate(zip(self.axes, _counts(self, shape) or ())):
            is_held = {part.axis in old_axes for part, n in zip(parts, counts) if n != 1}
            if len(is_held) > 1:
                return None
            found += [new_axis] * (True in is_held)
        return found


def _is_lone(first: Dims, second: Dims) -> bool:
    """Whether the two new axes are just one old axis, the same, whatever its size."""
    return sum(a != 1 or b != 1 for a, b in zip(first, second)) == 1 and (
        is_open(max(first)) or is_open(max(second))
    )


@lru_cache(4096)
def _counts(layout: Layout, shape: Dims) -> tuple[Dims, ...] | None:
    """The size of each part for a tensor of this shape, or None if it does not fit."""
    if len(shape) > layout.old_rank:
        return None
    shape = (1,) * (layout.old_rank - len(shape)) + shape
    result = []
    for parts in layout.axes:
        counts = []
        for axis, stride, count in parts:
            dim = shape[axis]
            if count is None and dim != 1 and dim % stride:
                return None
            counts.append(1 if dim == 1 else count or dim // stride)
        # An open size may be 1 and broadcast, which it could not do once merged with another.
        if any(map(is_open, counts)) and len(counts) - counts.count(1) > 1:
            return None
        result.append(tuple(counts))
    return tuple(result)


@lru_cache(4096)
def _view(layout: Layout, shape: Dims) -> View | None:
    counts = _counts(layout, shape)
    if counts is None:
        return None
    full = (1,) * (layout.old_rank - len(shape)) + shape
    steps = [product(full[axis + 1 :]) for axis in range(len(full))]
    axes = [
        tuple((count, part.stride * steps[part.axis]) for part, count in zip(parts, sizes))
        for parts, sizes in zip(layout.axes, counts)
    ]
    return View.along(shape, axes)


@lru_cache(4096)
def layout_of(view: View) -> Layout | None:
    """None if the view cuts across the source's axes."""
    by_axis = view.axes()
    if by_axis is None or not view.shape or not view.source:
        return None
    axes: list[list[Part]] = []
    for runs in by_axis:
        axes.append([])
        for count, stride in runs:
            parts = _parts_of(count, stride, view.source)
            if parts is None:
                return None
            axes[-1] += parts
    for axis in reversed(range(len(view.source))):
        if view.source[axis] == 1:
            _place_unit(axis, axes, len(view.source))
    return Layout(len(view.source), tuple(map(tuple, axes)))


def _parts_of(count: Dim, stride: Dim, shape: Dims) -> list[Part] | None:
    parts = []
    for axis, dim in enumerate(shape):
        step = product(shape[axis + 1 :])
        low, high = max(stride, step), min(count * stride, dim * step)
        if low < high:
            if low % step or high % low or dim * step % high:
                return None
            inner, size = low // step, None if high == dim * step else high // low
            if isinstance(inner, Open) or isinstance(size, Open):
                return None
            parts.append(Part(axis, inner, size))
    return parts


def _place_unit(axis: int, axes: list[list[Part]], rank: int) -> None:
    """The view does not say where an axis of size 1 goes, but in other tensors it may be larger.

    It goes just before the axis that follows it, on a new axis of its own if one is free there.
    """
    unit = Part(axis, 1, None)
    if axis == rank - 1:
        axes[-1].append(unit)
        return
    for new_axis, parts in enumerate(axes):
        for at, part in enumerate(parts):
            if part.axis == axis + 1 and part.size is None:
                if at == 0 and new_axis and not axes[new_axis - 1]:
                    axes[new_axis - 1].append(unit)
                else:
                    parts.insert(at, unit)
                return
