"""What a model costs on a microcontroller."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class LiveTensor(NamedTuple):
    name: str | None
    type: str
    bytes: int


@dataclass(frozen=True)
class Footprint:
    arena: int | None  # None if it does not load
    arena_source: str | None  # "measured" in the wheel, our "estimate", or "vela" for its SRAM
    flash: int
    multiplications: int
    live: list[int] = field(repr=False)  # the bytes of tensors while each operator runs
    peak_operator: str | None
    peak_tensors: list[LiveTensor]

    def data(self) -> dict[str, Any]:
        return vars(self) | {"peak_tensors": [each._asdict() for each in self.peak_tensors]}


def costs_line(*sides: Footprint) -> str:
    """Of one model, or of one before and after."""

    def figures(name: str) -> str:
        numbers = (getattr(side, name) for side in sides)
        return " -> ".join(f"{number:,}" for number in numbers if number is not None)

    sources = {side.arena_source for side in sides}
    arena = f"{'SRAM in Vela' if 'vela' in sources else 'arena'}: {figures('arena')} bytes"
    arena += " (our estimate, not measured in tflite-micro)" * ("estimate" in sources)
    rest = f"flash: {figures('flash')}; multiplications: {figures('multiplications')}"
    return rest if sides[-1].arena is None else f"{arena}; {rest}"


@dataclass
class Memory:
    before: Footprint
    after: Footprint
    shortfall: str = ""  # why the result misses --max-ram

    def __str__(self) -> str:
        return costs_line(self.before, self.after)

    def data(self) -> dict[str, Any]:
        sides = {"before": self.before.data(), "after": self.after.data()}
        return sides | {"shortfall": self.shortfall or None}
