"""Reads a SELECT in a loop's body as the choice between taking a step and skipping it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from circlepass.analysis.loops import FORWARDS, Loop, unviewed
from circlepass.analysis.tracing.elements import Elements, Tracer, is_plain
from circlepass.analysis.tracing.sequences import BATCH, TIME, UNIT, Layout, earliest
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.passes.recurrent.loop_limits import scanned
from circlepass.passes.recurrent.sweep import Mask
from circlepass.rewrite import require

# For each comparison: which operand is the time, and whether it is true within the length.
_COMPARISONS = {
    "LESS": (0, True),
    "GREATER": (1, True),
    "GREATER_EQUAL": (0, False),
    "LESS_EQUAL": (1, False),
}


class Choice(NamedTuple):
    mask: Mask
    taken: Elements
    skipped: Elements


class Masks:
    def __init__(self, loop: Loop, tracer: Tracer, x: Layout) -> None:
        self._loop, self._tracer, self._x = loop, tracer, x
        self._constants: dict[Value, Value] = {}

    @staticmethod
    def reads(mask: Mask | None) -> list[Value]:
        if mask is None:
            return []
        return [v for v in (mask.lengths, mask.sequence and mask.sequence.value) if v is not None]

    def choices(self, elements: Elements) -> Iterator[Choice]:
        """The ways to read the elements as a choice for each row of the batch."""
        for condition, holds, taken, skipped in self._tracer.selections(elements):
            if mask := self._mask(condition, holds):
                yield Choice(mask, taken, skipped)

    def _mask(self, condition: Elements, holds: bool) -> Mask | None:
        """The mask that lets a step count where the condition has this truth value."""
        origin = self._tracer.origin(condition)
        value, rows = origin.value, np.arange(len(origin.index))
        if node := value.made_by("LOGICAL_NOT"):
            return self._mask(Elements(node.input(0), origin.index), not holds)
        if self._tracer.size(value) != len(rows) or (origin.index != rows[:, None]).any():
            return None
        if scan := self._loop.scan(value):
            sequence = scanned(scan, (BATCH + UNIT)[: scan.sequence.type.rank - 1])
            for role in (TIME, BATCH):
                sizes = sequence.size(role), self._x.size(role)
                require(sizes[0] == sizes[1], "its mask and its input differ in size")
            return Mask(earliest(sequence), inverted=not holds)
        node = value.made_by(*_COMPARISONS)
        return self._lengths(node, holds) if node is not None and is_plain(node) else None

    def _outside(self, value: Value) -> Value | None:
        """What holds the numbers of an invariant or a constant outside the loop."""
        if value.array is not None:
            return self._constants.setdefault(value, value.clone())
        return self._loop.outer.get(value)

    def _lengths(self, comparison: Node, holds: bool) -> Mask | None:
        at, is_within = _COMPARISONS[comparison.op]
        lengths = self._outside(unviewed(comparison.input(1 - at)))
        if lengths is None or self._loop.count(comparison.input(at)) != FORWARDS:
            return None
        lengths, batch = unviewed(lengths), self._x.size(BATCH)
        fits = lengths.shape == (batch,) or (batch != UNKNOWN and lengths.shape == (UNKNOWN,))
        is_valid = fits and lengths.type.dtype == "INT32" and holds == is_within
        return Mask(lengths=lengths) if is_valid else None
