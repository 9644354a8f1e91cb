"""The outcome of a comparison."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from circlepass.ir import Model
from circlepass.validate.cases import Case
from circlepass.validate.measure import Difference

VALIDATED = "validated"
PARTLY_VALIDATED = "partly validated"
NOT_VALIDATED = "not validated"
DIFFERENT = "outputs differ"

MAX_GAPS_SHOWN = 2


class Evidence(Enum):
    """What a run of two whole models showed."""

    AGREES = auto()  # everything ran, and agreed
    CLOSE = auto()  # the same, but only within the accuracy budget, or a rounding model's noise
    PART = auto()  # some of it did, and the rest could not be compared
    SILENT = auto()  # nothing: it needs another runtime, or its outputs are empty or constant
    REFUSED = auto()  # nothing: it has only builtins, and yet LiteRT does not run it
    FAILED = auto()  # nothing: it gives only NaN, or the run was cut short, as by lack of memory
    DIFFERS = auto()


_STATUS = {
    Evidence.AGREES: VALIDATED,
    Evidence.CLOSE: VALIDATED,
    Evidence.PART: PARTLY_VALIDATED,
    Evidence.DIFFERS: DIFFERENT,
}


def worst_of(differences: Iterable[Difference | None]) -> Difference | None:
    return max(filter(None, differences), key=lambda each: each.severity, default=None)


@dataclass
class Coverage:
    """Which rewrites were validated alone."""

    checked: Counter[str] = field(default_factory=Counter)  # by pass
    unchecked: Counter[tuple[str, str]] = field(default_factory=Counter)  # by pass and reason
    cases: int = 0  # the distinct ones that were run
    worst: Difference | None = None

    def __str__(self) -> str:
        done, total = self.checked.total(), self.checked.total() + self.unchecked.total()
        text = f"{done:,} of {total:,} rewrite{'' if total == 1 else 's'} checked alone"
        gaps = [f"{name} ({why})" for (name, why), _ in self.unchecked.most_common(MAX_GAPS_SHOWN)]
        more = ["others"] if len(self.unchecked) > MAX_GAPS_SHOWN else []
        return f"{text}, but not {', '.join(gaps + more)}" if gaps else text


@dataclass
class Fault:
    """The first rewrite that changed a result."""

    pass_name: str
    problem: str
    operator: str = ""  # these two are unknown for an edit that has no region
    tensor: str = ""
    example: Model | None = field(default=None, repr=False)  # the pass does the same to this one

    def __str__(self) -> str:
        place = f" at {self.operator}, tensor '{self.tensor}'" if self.operator else ""
        return f"the pass {self.pass_name} is at fault{place}: {self.problem}"


class Outcome(Enum):
    """What became of a result in a target's runtime. The values stand in the JSON report."""

    AGREES = "agrees"
    COMPILED = "compiled"  # whole, by a runtime that computes nothing
    DIFFERS = "differs"
    REFUSED = "refused"  # or it crashed, hung, or left a part to the CPU
    UNKNOWN = "unknown"  # the run showed nothing, as when memory ran out
    BROKEN = "broken"  # the installation fails on any model
    MISSING = "missing"


_PHRASES = {
    Outcome.AGREES: "also in {runtime}",
    Outcome.COMPILED: "{runtime} compiles all of it for the NPU, but computes no values",
    Outcome.DIFFERS: "{runtime} gives other values: {detail}",
    Outcome.REFUSED: "{runtime} does not run it: {detail}",
    Outcome.UNKNOWN: "the run in {runtime} settles nothing: {detail}",
    Outcome.BROKEN: "not run in {runtime}, whose installation is broken: {detail}",
    Outcome.MISSING: "only the table was consulted, since {runtime} is not installed ({detail})",
}


@dataclass(frozen=True)
class DeviceRun:
    """The result in a target's runtime, against the original in LiteRT."""

    runtime: str
    outcome: Outcome
    detail: str = ""  # the cause; for a missing runtime, the command that installs it
    is_float16: bool = False
    snr: float | None = None  # in decibels, of the worst output, if it is held to that
    tensors: tuple[str, ...] = ()  # first results of the operators that the runtime itself blames

    @property
    def is_good(self) -> bool:
        return self.outcome in (Outcome.AGREES, Outcome.COMPILED)

    @property
    def blames_the_model(self) -> bool:
        return self.outcome in (Outcome.DIFFERS, Outcome.REFUSED)

    def __str__(self) -> str:
        has_numbers = self.outcome in (Outcome.AGREES, Outcome.DIFFERS)
        runtime = self.runtime + " with 16-bit floats" * (self.is_float16 and has_numbers)
        text = _PHRASES[self.outcome].format(runtime=runtime, detail=self.detail)
        has_ratio = self.is_good and self.snr is not None and math.isfinite(self.snr)
        return f"{text}, at {self.snr:.1f} dB" if has_ratio else text


@dataclass
class Comparison:
    """Whether two models compute the same thing."""

    status: str
    reason: str = ""
    evidence: Evidence = Evidence.FAILED
    outputs: dict[str, Difference] = field(default_factory=dict)  # the worst of each output
    coverage: Coverage | None = None  # if rewrites were validated alone
    by_rewrite: bool = False  # the status rests on them, and not on the whole model
    fault: Fault | None = None
    diverges_at: str = ""  # the first inner tensor that differs, if it was looked for
    weakness: str = ""  # why outputs that agree may still hide a fault
    only_numbers: bool = False  # they differ, but both models run and give the same shapes
    refusal: str = ""  # why the second model does not run, if that is the difference
    samples: int = 0  # how many of the user's ran
    snr: float | None = None  # in decibels, of the worst output, where a pass approximates
    runs: list[DeviceRun] = field(default_factory=list)  # in a target's runtime
    witness: list[Case] = field(default_factory=list, repr=False, compare=False)  # that differed

    @staticmethod
    def of(evidence: Evidence, reason: str, **details: Any) -> Comparison:
        """With the status that the whole models alone give."""
        return Comparison(_STATUS.get(evidence, NOT_VALIDATED), reason, evidence, **details)

    @property
    def equal(self) -> bool:
        """True only if everything was checked, and agreed."""
        return self.status == VALIDATED

    @property
    def worst(self) -> Difference | None:
        return worst_of(self.outputs.values())

    def __str__(self) -> str:
        if self.status == DIFFERENT:
            place = self.diverges_at and f"the first tensor that diverges is {self.diverges_at}"
            parts = [self.reason, *map(str, self.runs), place, str(self.fault or "")]
        else:
            worst = self.worst or (self.coverage and self.coverage.worst)
            ran = f"{self.samples:,} sample{'' if self.samples == 1 else 's'} ran"
            parts = [self.reason, *map(str, self.runs), ran * (self.samples > 0)]
            parts.append(str(self.coverage or ""))
            parts += [f"worst error {worst}"] if worst else []
        how = " rewrite by rewrite" if self.by_rewrite else ""
        return f"{self.status}{how}: {'; '.join(filter(None, parts))}"
