"""What quantising did to each layer."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_NAMED = 4


class Layer(NamedTuple):
    operator: str
    tensor: str | None
    precision: str
    bytes_before: int  # of its constants
    bytes_after: int
    snr: float | None  # of its result, in decibels
    snr_alone: float | None  # of the model if only this were narrow; known where layers were ranked
    why_wide: str  # nothing if it has the mode's own precision


@dataclass
class Quantized:
    mode: str
    calibrated_on: int  # samples
    techniques: list[str]  # those that measured better
    layers: list[Layer]

    def lines(self) -> list[str]:
        counts = Counter(layer.precision for layer in self.layers)
        parts = ", ".join(f"{count:,} {precision}" for precision, count in counts.most_common())
        how = f"; calibrated on {self.calibrated_on:,} samples" * (self.calibrated_on > 0)
        how += f", with {', '.join(self.techniques).replace('_', ' ')}" * bool(self.techniques)
        return [f"quantize {self.mode}: operators in {parts or 'none'}{how}", *self._wide()]

    def _wide(self) -> list[str]:
        kinds: dict[tuple[str, str], Counter[str]] = {}
        for layer in (layer for layer in self.layers if layer.why_wide):
            kinds.setdefault((layer.precision, layer.why_wide), Counter())[layer.operator] += 1
        return [
            f"  in {precision}, {why}: "
            + ", ".join(f"{count} {name}" for name, count in counts.most_common(MAX_NAMED))
            + " and others" * (len(counts) > MAX_NAMED)
            for (precision, why), counts in kinds.items()
        ]

    def data(self) -> dict[str, Any]:
        return vars(self) | {"layers": [layer._asdict() for layer in self.layers]}
