"""Checks that a loop takes exactly one step for each step of its sequence."""

from __future__ import annotations

from circlepass.analysis.loops import (
    FORWARDS,
    Count,
    Loop,
    Scan,
    integer_at,
    list_operation,
    unviewed,
)
from circlepass.analysis.tracing.elements import filled_with, is_plain
from circlepass.analysis.tracing.sequences import TIME, Layout, family
from circlepass.ir import UNKNOWN, Value
from circlepass.ops.constants import ints
from circlepass.rewrite import known, require

Size = int | tuple[Value, int] | None  # see `integer_at`


def is_backwards(position: Count, steps: int) -> bool:
    """Declines unless the positions are all the steps, in one direction or the other."""
    orders = (FORWARDS, Count(steps - 1, -1)) if steps != UNKNOWN else (FORWARDS,)
    require(position in orders, "it does not go through the sequence one step at a time")
    return position != FORWARDS


def scanned(scan: Scan, roles: str) -> Layout:
    """The sequence of a scan, whose other axes have these roles."""
    shape = scan.sequence.shape
    require(len(shape) > scan.axis and scan.sequence.type.ranked, "its sequence has no known rank")
    require(len(shape) <= len(roles) + 1, "its sequence has too many axes")
    others = list(roles[len(roles) + 1 - len(shape) :])
    axes = [*others[: scan.axis], TIME, *others[scan.axis :]]
    return Layout.of(scan.sequence, axes, is_backwards(scan.position, shape[scan.axis]))


class Extent:
    """Declines unless the loop covers `x`, or at least every step within `lengths`."""

    def __init__(self, loop: Loop, x: Layout, lengths: Value | None) -> None:
        self.steps = x.size(TIME)
        self._lengths = lengths
        self._family = family(x, lengths=lengths)
        limits = known(loop.limits(), "its condition is not a count of steps")
        self.stops_early = False
        is_bounded = False
        while limits:
            limit = limits.pop()
            node = None if isinstance(limit, int) else unviewed(limit).made_by("MINIMUM")
            size = limit if isinstance(limit, int) else integer_at(limit)
            if node is not None and is_plain(node):
                limits += node.operands
            elif self._is_length(size):
                is_bounded = True
            elif self._covers_lengths(size if isinstance(size, int) else limit):
                self.stops_early = True
            else:
                is_slack = isinstance(size, int) and size > self.steps != UNKNOWN
                require(is_slack, "its trip count is not the length of its sequence")
        require(is_bounded or self.stops_early, "its trip count is not the length of its sequence")

    def _is_length(self, size: Size) -> bool:
        if isinstance(size, tuple):
            layout = self._family.get(size[0])
            return layout is not None and layout.axes[size[1]] == TIME
        return size == self.steps != UNKNOWN

    def _covers_lengths(self, limit: int | Value) -> bool:
        if isinstance(limit, int):
            return max(ints(self._lengths) or (self.steps,)) <= limit < self.steps
        node = unviewed(limit).made_by("MAXIMUM", "REDUCE_MAX")
        if node is None or node.output.type.size != 1 or self._lengths is None:
            return False
        if node.op == "MAXIMUM":
            return any(map(self._covers_lengths, node.operands))
        return unviewed(node.input(0)) is self._lengths

    def capacity(self, buffer: Value) -> Size:
        """How many steps a tensor or a TensorList holds."""
        node = buffer.producer
        if node is not None and list_operation(node) == "Reserve":
            return integer_at(node.input(1))
        if buffer.type.rank and buffer.shape[0] != UNKNOWN:
            return buffer.shape[0]
        return integer_at(node.input(0)) if node is not None and node.op == "FILL" else None

    def require_fit(self, buffer: Value) -> None:
        require(self._is_length(self.capacity(buffer)), "its output is not as long as its input")
        is_blank = list_operation(buffer.producer) == "Reserve" or filled_with(buffer) == 0
        require(is_blank or not self.stops_early, "the steps that it leaves out are not zero")
