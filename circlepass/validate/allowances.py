"""How far beyond the tolerance an output may be: as far as the original is from itself.

    allowed = tolerance + min(a factor x the original's own noise, a bound)

The noise is the difference between the original on LiteRT's builtin kernels and on XNNPACK. On
generated inputs it is also how far the original moves when they move by a rounding error.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlepass.ir import Array, Model, TensorType
from circlepass.validate import traits
from circlepass.validate.cases import Case, Role
from circlepass.validate.measure import DEFAULT_RTOL, ROUNDED_RTOL, Difference
from circlepass.validate.pair import Failures, Pair, Results
from circlepass.validate.sandbox import RunError
from circlepass.validate.scores import Scorer, Scores, exceeding

NOISE_FACTOR = 4  # one sample of the noise may be this far below the next
GIVEN_NOISE_FACTOR = 2
# Bounds, as shares of the output's scale, or of its elements where they are whole numbers.
FLOAT_BOUND = 1e-3
ROUNDED_BOUND = 0.1  # one flipped step grows from layer to layer
LAST_BITS = 2.0**-20

Noise = dict[tuple[Case, Any], float]  # by case and output slot


@dataclass
class OwnNoise:
    """Measures the original against itself, on cases where the result is off."""

    model: Model
    pair: Pair
    score: Scorer
    seed: int
    is_heavy: bool
    rounds: bool
    # Where a model rounds or jumps, its noise can hide a small fault. So that noise counts only
    # if each rewrite is checked alone as well.
    has_audit: bool

    def unrepeatable(self, scores: Scores, expected: Results, delegated: bool) -> Failures:
        """The original may draw random numbers, and LiteRT 2.4 lets a builtin kernel overwrite a
        view of a tensor that is still needed."""
        cases = self._suspects(scores, expected)
        again, failures = self.pair.original(cases, delegated, unshared=not delegated)
        if failures:  # all its tensors may not fit in memory at once
            again, _ = self.pair.original(cases, delegated)
        differing = (case for case, _ in exceeding(self.score(expected, again)))
        return dict.fromkeys(differing, RunError("it gives other results each time"))

    def with_overflows(self, scores: Scores, expected: Results) -> Results:
        """The builtin kernels clamp infinity to the largest float, which a factor below 1 then
        disguises as a number. XNNPACK shows where an edge overflows."""
        has_edges = any(case.role is Role.EDGE for case, _ in exceeding(scores))
        if not (has_edges and self.pair.can_delegate_on(expected)):
            return expected
        others, _ = self.pair.original(self._suspects(scores, expected), True)
        return expected | {
            case: {slot: _overflowed(ours, other[slot]) for slot, ours in expected[case].items()}
            for case, other in others.items()
            if case.role is Role.EDGE
        }

    def allow(self, scores: Scores, expected: Results, delegated: bool) -> Scores:
        """The scores with their allowances. Those of generated cases drop out if the original is
        so noisy there that only the bound keeps its noise from explaining them."""
        noise: Noise = defaultdict(float)
        allowed = scores
        for source in (self._on_nudged_inputs, self._on_other_kernels):  # the cheaper one first
            if exceeding(allowed):
                again = source(self._suspects(allowed, expected), delegated)
                for (case, slot), own in self.score(expected, again).items():
                    if not own.mismatch:
                        noise[case, slot] = max(noise[case, slot], own.error)
                explained = _explained(exceeding(scores), noise)
                allowed = scores | {k: self._widened(scores, k, by) for k, by in explained.items()}
        for key in exceeding(allowed):
            score = scores[key]
            is_noise = not score.mismatch and score.error <= score.allowed + explained[key]
            if is_noise and key[0].role is not Role.GIVEN:
                del allowed[key]
        return allowed

    def _suspects(self, scores: Scores, expected: Results) -> list[Case]:
        """All cases, or of a heavy model only the worst, if no state links them."""
        if self.pair.has_state or not self.is_heavy:
            return list(expected)
        worst_last = sorted(exceeding(scores), key=lambda key: scores[key].severity)
        return list(dict.fromkeys({(c.peers, slot): c for c, slot in worst_last}.values()))

    def _widened(self, scores: Scores, key: tuple[Case, Any], by: float) -> Difference:
        score, output = scores[key], self.score.entries[key[0].key].outputs[key[1]]
        bound = ROUNDED_BOUND if output in self.score.rounded else FLOAT_BOUND
        return score._replace(allowed=score.allowed + min(by, bound * score.full_scale))

    def _on_nudged_inputs(self, cases: Iterable[Case], delegated: bool) -> Results:
        share, rng = self._nudge(), np.random.default_rng(self.seed)
        moved = {}
        for case in cases:
            if self._is_blank_for_a_norm(case):
                arrays = {slot: _off_zero(array, rng) for slot, array in case.arrays.items()}
                moved[replace(case, arrays=arrays)] = case
            elif share and case.role not in (Role.GIVEN, Role.EXACT):
                types = self.score.entries[case.key].input_types
                arrays = {s: _nudged(a, types[s], share, rng) for s, a in case.arrays.items()}
                moved[replace(case, arrays=arrays)] = case
        results, _ = self.pair.original(moved, delegated)
        return {moved[case]: outputs for case, outputs in results.items()}

    def _is_blank_for_a_norm(self, case: Case) -> bool:
        """Zeros leave only a layer's bias, and a norm magnifies the rounding of its mean."""
        is_blank = case.role is Role.EXACT and not any(map(np.any, case.arrays.values()))
        return is_blank and not self.score.is_region and traits.normalises(self.model)

    def _nudge(self) -> float:
        """The share by which inputs move: enough to flip some of the model's steps."""
        if self.rounds:
            return ROUNDED_RTOL if self.has_audit else 0.0
        return DEFAULT_RTOL if self.has_audit and traits.jumps_inside(self.model) else LAST_BITS

    def _on_other_kernels(self, cases: Iterable[Case], delegated: bool) -> Results:
        """A rewrite can move an operator into or out of XNNPACK, so that run always gets this."""
        is_due = delegated or self.has_audit or not self.rounds
        due = (case for case in cases if is_due or case.role is Role.GIVEN)
        cases = [case for case in due if self.pair.can_delegate_on([case])]
        return self.pair.original(cases, not delegated, delegated and not self.is_heavy)[0]


def _explained(keys: list[tuple[Case, Any]], noise: Noise) -> Noise:
    """From each case's own noise, or the median of its peers' if that is more."""
    measured = defaultdict(list)
    for (case, slot), error in noise.items():
        measured[case.peers, slot].append(error)
    usual = {key: statistics.median_low(errors) for key, errors in measured.items()}
    return {
        (case, slot): (GIVEN_NOISE_FACTOR if case.role is Role.GIVEN else NOISE_FACTOR)
        * max(noise.get((case, slot), 0.0), usual.get((case.peers, slot), 0.0))
        for case, slot in keys
    }


def _overflowed(ours: Array, other: Array) -> Array:
    """Only infinity counts: where XNNPACK makes NaN of it, the clamp may give the right number."""
    is_alike = ours.dtype.kind == "f" and ours.shape == other.shape
    return np.where(np.isinf(other), other, ours) if is_alike else ours


def _off_zero(array: Array, rng: np.random.Generator) -> Array:
    if array.dtype.kind != "f":
        return array
    return np.asarray(DEFAULT_RTOL * rng.uniform(-1, 1, array.shape), array.dtype)


def _nudged(array: Array, tensor: TensorType, share: float, rng: np.random.Generator) -> Array:
    """Floats moved by up to a share of themselves, and quantised numbers by up to one step."""
    if array.dtype.kind == "f":
        return np.asarray(array * (1 + share * rng.uniform(-1, 1, array.shape)), array.dtype)
    if array.dtype.kind in "iu" and (tensor.quant or array.dtype.itemsize == 1):
        limits = np.iinfo(array.dtype)
        moved = array.astype(np.int64) + rng.integers(-1, 2, array.shape)
        return np.asarray(np.clip(moved, limits.min, limits.max), array.dtype)
    return array
