"""Runs the original and the result on cases. The original may fail; the result may not."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from circlepass.validate.cases import Case, Role
from circlepass.validate.runnable import Runnable
from circlepass.validate.runner import Call, Outputs, Runner
from circlepass.validate.sandbox import RunError, RunKilledError

SLOWDOWN = 10  # a call may take this many times as long as the original's slowest run
EDGE_SECONDS = 2.0  # an edge may keep a loop from ending, so it gets only this much more
MAX_DELEGATED_BYTES = 512 << 20  # XNNPACK holds a copy of all weights

Results = dict[Case, Outputs]
Failures = dict[Case, RunError]


class DiffersError(Exception):
    """The models differ in more than their numbers."""

    def __init__(self, message: str, cases: Iterable[Case], refusal: str = "") -> None:
        super().__init__(message)
        self.cases, self.refusal = list(cases), refusal


@dataclass
class Pair:
    first: Runnable
    second: Runner
    seconds: float  # for a call
    has_state: bool
    reset_state: bool
    slowest: float = 0.0

    def can_delegate_on(self, cases: Iterable[Case]) -> bool:
        """XNNPACK writes past the end of a variable that a resized input makes larger."""
        may_overflow = self.has_state and any(case.role is Role.RESIZED for case in cases)
        return self.first.size <= MAX_DELEGATED_BYTES and not may_overflow

    def original(
        self, cases: Iterable[Case], delegated: bool, unshared: bool = False
    ) -> tuple[Results, Failures]:
        cases, seconds, started = list(cases), self.seconds, time.monotonic()
        if all(case.role.is_optional for case in cases):
            seconds = min(seconds, EDGE_SECONDS + SLOWDOWN * self.slowest)
        outcomes = self.first.run(_calls(cases), delegated, seconds, self.reset_state, unshared)
        results, failures = _parted(cases, outcomes)
        for case, error in failures.items():
            if isinstance(error, RunKilledError) and not case.role.is_optional:
                raise error
        if not failures:
            self.slowest = max(self.slowest, time.monotonic() - started)
        elif results and self.has_state:  # a call that fails may still change it
            results, more = self.original(results, delegated, unshared)
            failures |= more
        return results, failures

    def result(self, cases: Iterable[Case], delegated: bool) -> Results:
        """Raises DiffersError unless it runs on all of them."""
        cases, seconds = list(cases), max(self.seconds, SLOWDOWN * self.slowest)
        outcomes = self.second.run(_calls(cases), delegated, seconds, self.reset_state)
        return _all_of(cases, outcomes, delegated)

    def prepare(self, cases: list[Case]) -> Failures:
        """Let the builtin kernels check each signature's shapes, and compute nothing.

        Returns the resized inputs that the original does not take.
        """

        def allocated(model: Runnable, cases: list[Case]) -> Sequence[Outputs | RunError]:
            return model.run(_calls(cases), False, self.seconds, False, dry=True)

        leading = list({case.key: case for case in reversed(cases)}.values())
        fitting, failures = _parted(leading, allocated(self.first, leading))
        if isinstance(self.second, Runnable):
            _all_of(list(fitting), allocated(self.second, list(fitting)), delegated=False)
        return {case: error for case, error in failures.items() if case.role is Role.RESIZED}


def _calls(cases: Iterable[Case]) -> list[Call]:
    return [(case.key, case.arrays) for case in cases]


def _parted(cases: list[Case], outcomes: Sequence[Outputs | RunError]) -> tuple[Results, Failures]:
    pairs = list(zip(cases, outcomes, strict=True))
    results = {case: each for case, each in pairs if not isinstance(each, RunError)}
    return results, {case: each for case, each in pairs if isinstance(each, RunError)}


def _all_of(cases: list[Case], outcomes: Sequence[Outputs | RunError], delegated: bool) -> Results:
    results, failures = _parted(cases, outcomes)
    for case, error in failures.items():
        if isinstance(error, RunKilledError):
            raise error
        kernels = "XNNPACK" if delegated else "the builtin kernels"
        problem = f"only the original runs with {kernels} on {case.label}: {error}"
        raise DiffersError(problem, cases, refusal=str(error))
    return results
