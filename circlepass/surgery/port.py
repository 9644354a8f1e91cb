"""One input or output of a graph that is being edited."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.ir import Value


@dataclass(eq=False)
class Port:
    value: Value
    source: Value  # the tensor of the original that holds the same numbers
    axes: tuple[int, ...] | None = None  # it is `source` transposed by these
    was: Value | None = None  # the original's input or output whose place it takes
    new_name: str | None = None
