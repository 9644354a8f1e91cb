"""What `check` found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from circlepass.report.memory import Footprint, costs_line

NAMED_PER_KIND = 5  # an unrolled loop has thousands of one kind; the JSON has them all
MAX_NAME = 100  # converters join the names of all that they fused


class Finding(NamedTuple):
    operator: str
    tensor: str | None  # the name of its first result
    reason: str
    mend: str | None  # the pass, or the option, that legalises it
    advice: str = ""  # that, in words


@dataclass(frozen=True)
class Check:
    """Print it for what the command prints."""

    target: str
    operators: int
    file: list[str]  # what the target holds against the file as a whole
    refusals: list[Finding]
    register: list[str] | None  # the kernels that an application must register, if it must
    memory: Footprint | None = None  # on TFLite Micro
    is_table_only: bool = False  # no run of circlepass can ask the target itself

    @property
    def accepted(self) -> bool:
        return not self.refusals and not self.file

    @property
    def arena(self) -> int | None:
        """Bytes with which TFLite Micro loads the model."""
        return self.memory.arena if self.memory else None

    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        refusals = [dict(zip(Finding._fields[:4], each)) for each in self.refusals]
        return {
            "accepted": self.accepted,
            "file": self.file,
            "refusals": refusals,
            "register": self.register,
        } | (self.memory.data() if self.memory else {})

    def lines(self) -> list[str]:
        kinds: dict[Finding, list[str]] = {}
        for each in self.refusals:
            kinds.setdefault(each._replace(tensor=None), []).append(each.tensor or "(unnamed)")
        lines = list(self.file)
        for kind, tensors in kinds.items():
            lines.append(f"{kind.operator} ({len(tensors)}x): {kind.reason}; {kind.advice}")
            lines += [f"    {_shortened(name)}" for name in tensors[:NAMED_PER_KIND]]
            if len(tensors) > NAMED_PER_KIND:
                lines.append(f"    and {len(tensors) - NAMED_PER_KIND:,} more")
        if self.register is not None:
            lines.append(
                f"operators to register ({len(self.register)}): {', '.join(self.register)}"
            )
        lines += [costs_line(self.memory)] if self.memory else []
        verdict = f"refuses {len(self.refusals):,} of" if self.refusals else "takes all"
        caveat = "; only a table was consulted" * self.is_table_only
        return [*lines, f"{self.target} {verdict} {self.operators:,} operators{caveat}"]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def _shortened(name: str) -> str:
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 3]}..."
