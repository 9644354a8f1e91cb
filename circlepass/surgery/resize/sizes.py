"""Sizes that change, the formulas that constants become, and how a RESHAPE regroups axes."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from circlepass.ir import Shape, Value
from circlepass.rewrite import Operand, op, require


class Size(NamedTuple):
    """An axis of a tensor, at the file's input sizes and at the wanted ones."""

    old: int
    new: int
    value: Value
    axis: int

    @property
    def changes(self) -> bool:
        return self.old != self.new

    @property
    def term(self) -> Operand:
        return op.GATHER(op.SHAPE(self.value), self.axis)

    def shifted_to(self, number: int) -> Operand:
        """What is `number` at the old size, and keeps its distance from this size."""
        return self.term + (number - self.old) if number != self.old else self.term


Part = Size | int  # a factor of an axis: a size that changes, or a number
Parts = tuple[Part, ...]  # the outermost first


def old_size(parts: Sequence[Part]) -> int:
    return math.prod(part if isinstance(part, int) else part.old for part in parts)


def new_size(parts: Sequence[Part]) -> int:
    return math.prod(part if isinstance(part, int) else part.new for part in parts)


def product_term(parts: Parts) -> Operand:
    first, *others = (part for part in parts if isinstance(part, Size))
    term = first.term
    for size in others:
        term *= size.term
    factor = math.prod(part for part in parts if isinstance(part, int))
    return term if factor == 1 else term * factor


def regrouped(axes: Sequence[Parts], shape: Shape) -> list[Parts]:
    """The parts of each axis of `shape`, which holds the same elements at the old size."""
    pending = deque(part for parts in axes for part in parts if part != 1)
    groups: list[list[Part]] = []
    spare = sum(dim == 1 for dim in shape[1:])
    for axis, dim in enumerate(shape):
        units = _leading_units(pending)
        if dim == 1:
            is_last = shape[axis + 1 : axis + 2] != (1,)
            is_batch = axis == 0 and len(shape) > 1 and axes[:1] == [(1,)]
            count = 0 if is_batch else units if is_last else min(units, 1)
            groups.append([pending.popleft() for _ in range(count)])
        else:
            # Exporters write a TRANSPOSE that moves only axes of size 1 as a RESHAPE.
            require(not units or spare < units, _WHERE)
            groups.append(_taken(pending, dim))
    require(groups or not pending, _WHERE)
    require(not pending or spare < len(pending), _WHERE)
    return [(*group, *pending * (group is groups[-1])) for group in groups]


_WHERE = "an axis of size 1 grows, and its shape does not show where that axis goes"


def _leading_units(pending: deque[Part]) -> int:
    return next((at for at, part in enumerate(pending) if old_size([part]) > 1), len(pending))


def _taken(pending: deque[Part], dim: int) -> list[Part]:
    group: list[Part] = []
    while (missing := dim // old_size(group)) > 1:
        part = pending.popleft()
        while isinstance(part, int) and pending and isinstance(next_part := pending[0], int):
            part *= next_part
            pending.popleft()
        if missing % old_size([part]):
            is_divisible = isinstance(part, int) and part % missing == 0
            require(is_divisible, "it cuts an axis that changes, and either piece could follow")
            pending.appendleft(old_size([part]) // missing)
            part = missing
        group.append(part)
    return group
