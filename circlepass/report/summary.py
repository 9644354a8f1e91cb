"""What a run did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from circlepass.formats.writer import model_pieces
from circlepass.ir import Model
from circlepass.ops.releases import min_runtime, parse_release
from circlepass.report.memory import Memory
from circlepass.report.quantization import Quantized
from circlepass.report.sketch import Example
from circlepass.rewrite.context import NearMiss
from circlepass.validate.labels import TopOne
from circlepass.validate.verdict import NOT_VALIDATED, Comparison

MAX_REASONS_SHOWN = 3


class Summary(NamedTuple):
    operators: Counter[str]
    size: int  # in bytes
    min_runtime: str

    @staticmethod
    def of(model: Model, format: str) -> Summary:
        """Of the file that the writer makes."""
        return Summary._of_size(model, sum(map(len, model_pieces(model, format))))

    @staticmethod
    def as_read(model: Model) -> Summary:
        """Of the file that the model came from, which other tools may have packed otherwise."""
        if model.stored is None or model.stored.format != model.format or model.edited:
            return Summary.of(model, model.format)
        return Summary._of_size(model, len(model.stored.whole))

    @staticmethod
    def _of_size(model: Model, size: int) -> Summary:
        return Summary(Counter(node.title for node in model.nodes()), size, min_runtime(model))


@dataclass
class Report:
    """Print it for the summary that the command gives."""

    before: Summary
    after: Summary
    requested: list[str] = field(default_factory=list)  # the passes that the user named
    applied: dict[str, int] = field(default_factory=dict)  # how often each pass fired
    near_misses: list[NearMiss] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # what the target still refuses
    validation: Comparison = field(
        default_factory=lambda: Comparison(NOT_VALIDATED, "validation is off")
    )

    notes: list[str] = field(default_factory=list)  # more lines of the summary
    memory: Memory | None = None  # for a microcontroller

    model: str = ""  # how messages name the original
    target: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the others that the run was given
    quantized: Quantized | None = None
    top_one: TopOne | None = None
    is_changed: bool = False  # as validation saw it, so never without validation
    examples: dict[str, Example] = field(default_factory=dict, repr=False)  # each pass's first

    def to_json(self) -> str:
        """What `--report FILE.json` writes."""
        from circlepass.report.file import report_text

        return report_text(self, None, is_json=True)

    def to_html(self) -> str:
        """What `--report FILE.html` writes."""
        from circlepass.report.file import report_text

        return report_text(self, None, is_json=False)

    def lines(self) -> list[str]:
        lines = [
            f"{name}: {count} rewrite{'' if count == 1 else 's'}"
            for name, count in self.applied.items()
        ]
        lines += [f"{name}: changed nothing: {why}" for name, why in self.idle().items()]
        lines += self.quantized.lines() if self.quantized else []
        before, after = self.before, self.after
        lines.append(
            f"operators: {before.operators.total():,} -> {after.operators.total():,}; "
            f"bytes: {before.size:,} -> {after.size:,}"
        )
        lines += self.notes + ([str(self.memory)] if self.memory else [])
        if parse_release(after.min_runtime or "0") > parse_release(before.min_runtime or "0"):
            lines.append(
                f"minimum runtime version: {before.min_runtime or 'none'} -> {after.min_runtime}"
            )
        return [*lines, *map(str, filter(None, [self.top_one])), str(self.validation)]

    def idle(self) -> dict[str, str]:
        """Why each pass that the user named changed nothing."""
        return {name: self._why_idle(name) for name in self.requested if name not in self.applied}

    def explanation(self) -> list[str]:
        return [
            f"{miss.pass_name} declined {miss.operator}: {miss.reason}" for miss in self.near_misses
        ]

    def _why_idle(self, name: str) -> str:
        reasons = Counter(miss.reason for miss in self.near_misses if miss.pass_name == name)
        shown = [
            f"{reason} ({count}x)" if count > 1 else reason
            for reason, count in reasons.most_common(MAX_REASONS_SHOWN)
        ]
        return "; ".join(shown) or "no operator matches its pattern"

    def __str__(self) -> str:
        notes = [f"warning: {warning}" for warning in self.warnings]
        return "\n".join(
            [*notes, *self.lines(), *(f"still refused: {each}" for each in self.refusals)]
        )
