"""Runs two models on the same cases, with both sets of kernels, and keeps the score."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from circlepass.ir import Array, Model
from circlepass.ops.table import has_effects
from circlepass.validate import inputs, traits
from circlepass.validate.allowances import OwnNoise
from circlepass.validate.cases import Case, Role
from circlepass.validate.entries import Entry
from circlepass.validate.measure import DEFAULT_ATOL, DEFAULT_RTOL, Tolerance
from circlepass.validate.pair import DiffersError, Failures, Pair, Results
from circlepass.validate.runnable import Runnable
from circlepass.validate.runner import Runner, Runtime
from circlepass.validate.sandbox import RunError, RunTimeoutError
from circlepass.validate.scores import Scorer, Scores, exceeding
from circlepass.validate.sources import Record, Records
from circlepass.validate.tally import Tally

DEFAULT_MIN_SNR = 20.0
BASE_SECONDS = 60.0
BYTES_PER_SECOND = 4 << 20  # a large model gets more time


@dataclass(frozen=True)
class CompareSettings:
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    inputs: Records | tuple[Record, ...] = ()
    timeout: float | None = None
    runtime: Runtime | None = None  # the second model also runs there
    min_snr: float | None = DEFAULT_MIN_SNR
    approximate: Sequence[str] = ()  # passes whose error `min_snr` limits, and not the tolerance
    fixed_sizes: bool = False  # inputs are not resized
    has_audit: bool = False  # each rewrite is also checked alone
    reset_state: bool = False
    progress: Callable[[str], None] = lambda _: None


class Probe(NamedTuple):
    """What two models are fed, and how they are run."""

    kinds: Sequence[str] = inputs.KINDS
    sizes: Sequence[inputs.Sizes] = inputs.SIZES
    edges: bool = True
    xnnpack: bool = True  # if False, only where the builtin kernels cannot run the first model
    is_region: bool = False
    heavy_above: int = 1 << 23  # elements that a call reads: then calls are few, with XNNPACK
    cases: Sequence[Case] = ()  # these, and no others


WHOLE = Probe()


class Trial:
    def __init__(
        self,
        models: tuple[Model, Model],
        entries: list[Entry],
        first: Runnable,
        second: Runner,
        settings: CompareSettings,
        probe: Probe,
    ) -> None:
        self.model, self.entries = models[0], {entry.key: entry for entry in entries}
        self.settings, self.probe = settings, probe
        self.is_heavy = traits.work(self.model) > probe.heavy_above
        self.rounds = traits.rounds_inside(self.model)
        has_state = any(has_effects(node) for model in models for node in model.nodes())
        seconds = settings.timeout or BASE_SECONDS + first.size / BYTES_PER_SECOND
        self.pair = Pair(first, second, seconds, has_state, settings.reset_state)
        tolerance = Tolerance(
            DEFAULT_RTOL if settings.rtol is None else settings.rtol,
            DEFAULT_ATOL if settings.atol is None else settings.atol,
        )
        rounded = traits.rounded_values(self.model) if settings.rtol is None else set()
        self.score = Scorer(self.entries, tolerance, rounded, probe.is_region, first.is_mixed)
        self.noise = OwnNoise(
            self.model,
            self.pair,
            self.score,
            settings.seed,
            self.is_heavy,
            self.rounds,
            settings.has_audit,
        )
        self.names = {key: self._names(entry) for key, entry in self.entries.items()}
        self.tallies: dict[str, Tally] = {}
        self.gaps: list[str] = []  # what could not be compared
        self.notes: list[str] = []
        self.weakness = ""
        self.excess: tuple[str, list[Case]] | None = None  # the first error beyond what is allowed
        self.used_allowance = False
        self.is_cut_short = False  # a gap is no refusal by the interpreter

    def _names(self, entry: Entry) -> dict[Any, str]:
        prefix = f"{entry.key}/" if len(self.entries) > 1 and entry.key else ""
        return {slot: prefix + name for slot, name in entry.output_names().items()}

    def run(self, cases: list[Case]) -> Failures:
        """Compare on the cases, in a row. Returns those that no kernels ran the original on."""
        can_delegate = self.probe.xnnpack and self.pair.can_delegate_on(cases)
        if can_delegate and self.is_heavy:  # the builtin kernels would take ten times as long
            failures = self.pair.prepare(cases)
            failures |= self._compare([case for case in cases if case not in failures], True)
            again = [case for case in failures if not case.role.is_optional]
            return self._retry(failures, again, delegated=False)
        failures = self._compare(cases, delegated=False)
        both = can_delegate and self.pair.first != self.pair.second
        again = [c for c in cases if (c.role is not Role.RESIZED if c in failures else both)]
        return self._retry(failures, again, delegated=True)

    def _retry(self, failures: Failures, again: list[Case], delegated: bool) -> Failures:
        """Compare with the other kernels. Returns the failures that they do not make good."""
        if any(isinstance(error, RunTimeoutError) for error in failures.values()):
            return failures
        ran = set(again) - self._compare(again, delegated).keys()
        return {case: error for case, error in failures.items() if case not in ran}

    def _compare(self, cases: list[Case], delegated: bool) -> Failures:
        """Compare with one set of kernels."""
        pair = self.pair
        expected, failures = pair.original(cases, delegated)
        if self._is_vacuous(expected):
            return failures | dict.fromkeys(expected, RunError("it gives only empty tensors"))
        actual = expected if pair.first == pair.second else pair.result(expected, delegated)
        scores = self.score(expected, actual)
        if exceeding(scores) and not delegated:
            expected = self.noise.with_overflows(scores, expected)
            scores = self.score(expected, actual)
        if exceeding(scores):
            failures |= self.noise.unrepeatable(scores, expected, delegated)
            scores = {key: score for key, score in scores.items() if key[0] not in failures}
        if exceeding(scores) and self._has_allowances:
            scores = self._with_allowances(scores, expected, delegated)
        self._record(scores, expected, actual, delegated)
        return failures

    def _is_vacuous(self, results: Results) -> bool:
        """Some kernels answer a region's input of the wrong size with an empty result."""
        if not self.probe.is_region or all(v.type.is_static for v in self.model.main.outputs):
            return False
        return not any(array.size for outputs in results.values() for array in outputs.values())

    @property
    def _has_allowances(self) -> bool:
        settings = self.settings
        return settings.rtol is None and settings.atol is None and not settings.approximate

    def _with_allowances(self, scores: Scores, expected: Results, delegated: bool) -> Scores:
        allowed = self.noise.allow(scores, expected, delegated)
        for case, slot in exceeding(scores):
            if (case, slot) in allowed:
                self.used_allowance = True
            elif case.role is Role.ORDINARY:
                name = self.names[case.key][slot]
                self.gaps.append(f"the original's own rounding swamps '{name}'")
        return allowed

    def _record(self, scores: Scores, expected: Results, actual: Results, delegated: bool) -> None:
        ordinary: dict[str, list[Array]] = defaultdict(list)
        for (case, slot), score in scores.items():
            name, ours = self.names[case.key][slot], expected[case][slot]
            if name not in self.tallies:
                entry = self.entries[case.key]
                self.tallies[name] = Tally(entry.outputs[slot], slot not in entry.constant_outputs)
            self.tallies[name].add(case, ours, score, delegated)
            if score.severity > 1:
                allowed = "" if score.mismatch else f" (allowed: {score.allowed:.2g})"
                problem = f"'{name}' on {case.label}: {score}{allowed}"
                if score.mismatch:
                    raise DiffersError(problem, expected)
                self.excess = self.excess or (problem, list(expected))
            if self.settings.approximate and not case.role.is_optional:
                self.tallies[name].add_error(case, ours, actual[case][slot])
            if case.role is Role.ORDINARY and not self.probe.is_region:
                ordinary[name].append(ours)
        for name, results in ordinary.items():
            if not self.weakness and len(results) > 1 and (why := traits.says_little(results)):
                self.weakness = f"its output '{name}' {why}"
