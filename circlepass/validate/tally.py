"""What the calls so far have shown of each output."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from circlepass.ir import Array, Value
from circlepass.validate.cases import Case, Role
from circlepass.validate.measure import DEFAULT_ATOL, DEFAULT_RTOL, Difference, scale_of, unclamped

NEAR_ZERO = 100 * DEFAULT_ATOL  # below it, the absolute tolerance lets a fault pass


@dataclass
class SignalToNoise:
    """The variance of the original's output over the mean square of the error, over all calls."""

    count: int = 0
    mean: float = 0.0
    signal: float = 0.0  # sums of squares
    noise: float = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.dtype.kind in "SO":
            self.noise += 0.0 if np.array_equal(expected, actual) else math.inf
            return
        finite = np.isfinite(unclamped(expected))
        wide = np.result_type(expected, np.float64)
        ours, theirs = expected[finite].astype(wide), actual[finite].astype(wide)
        if ours.size:
            total, shift = self.count + ours.size, ours.mean() - self.mean
            self.signal += float(ours.size * (ours.var() + abs(shift) ** 2 * self.count / total))
            self.noise += float((np.abs(ours - theirs) ** 2).sum())
            self.count, self.mean = total, self.mean + shift * ours.size / total

    @property
    def decibels(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf


@dataclass
class Tally:
    """Of one output."""

    output: Value
    is_data: bool  # it is computed from the inputs' numbers
    worst: Difference | None = None
    has_elements: bool = False
    has_numbers: bool = False  # more than NaN
    varies: bool = False
    largest: float = 0.0
    _first: dict[Hashable, bytes] = field(default_factory=dict)  # by kernels and input shapes
    _ratios: dict[Role, SignalToNoise] = field(default_factory=dict)

    def add(self, case: Case, expected: Array, score: Difference, delegated: bool) -> None:
        if self.worst is None or _rank(score) > _rank(self.worst):
            self.worst = score
        if self.largest <= NEAR_ZERO:
            self.largest = max(
                self.largest, scale_of(expected) if expected.dtype.kind == "f" else 1
            )
        if self.varies and self.has_numbers:
            return
        self.has_elements |= expected.size > 0
        if not expected.size or expected.dtype.kind != "f" or not np.isnan(expected).all():
            self.has_numbers |= expected.size > 0
            shapes = delegated, *(array.shape for array in case.arrays.values())
            digest = _digest(expected)
            self.varies |= self._first.setdefault(shapes, digest) != digest
            if case.role is Role.GIVEN and expected.size and expected.dtype.kind == "f":
                span = _digest(
                    np.array([expected.min(), expected.max()])
                )  # no two may share a size
                self.varies |= self._first.setdefault(delegated, span) != span

    def add_error(self, case: Case, expected: Array, actual: Array) -> None:
        self._ratios.setdefault(case.role, SignalToNoise()).add(expected, actual)

    @property
    def ratio(self) -> SignalToNoise:
        """On the user's samples if there are any."""
        return self._ratios.get(Role.GIVEN) or self._ratios.get(Role.ORDINARY) or SignalToNoise()

    @property
    def decibels(self) -> float:
        """An output within the tolerance that has no variance has lost nothing."""
        ratio = self.ratio
        is_exact = self.worst is None or self.worst.severity <= 1
        return math.inf if is_exact and not ratio.signal else ratio.decibels

    @property
    def silence(self) -> str:
        """Why agreement on this output shows nothing. Else nothing."""
        if not self.has_elements:
            return "empty tensors"
        if not self.has_numbers:
            return "NaN"
        if self.largest <= NEAR_ZERO and self.worst and self.worst.error > DEFAULT_RTOL:
            return "numbers near zero"
        return "" if self.varies else "constants"


def _rank(score: Difference) -> tuple[bool, float]:
    return score.severity > 1, score.error


def _digest(array: Array) -> bytes:
    if array.dtype.kind in "SO":
        return repr(array.tolist()).encode()
    numbers = array + 0 if array.dtype.kind == "f" else array  # -0.0 is 0.0
    return hashlib.sha256(numbers.tobytes()).digest()
