"""The difference in each output of each case."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from circlepass.ir import Array, Value
from circlepass.validate.cases import Case
from circlepass.validate.entries import Entry
from circlepass.validate.measure import Difference, Tolerance, measure, scale_of, unclamped
from circlepass.validate.pair import Results

FEW_NUMBERS = 2  # so few may all be near zero by chance, and get at least their usual scale

Scores = dict[tuple[Case, Any], Difference]  # by case and output slot


class Scorer(NamedTuple):
    entries: Mapping[str | None, Entry]
    tolerance: Tolerance
    rounded: set[Value]  # the outputs that follow from an operator that rounds
    is_region: bool  # it may get inputs that its model never gives it, so its NaNs bind nothing
    is_mixed: bool = False  # nor do those of NumPy, where kernels have their own

    def __call__(self, expected: Results, actual: Results) -> Scores:
        usual, scores = _usual_scales(expected), {}
        for case, outputs in actual.items():
            for slot, output in self.entries[case.key].outputs.items():
                ours, theirs = expected[case][slot], outputs[slot]
                if self.is_region or self.is_mixed or case.role.is_optional:
                    theirs = _with_specials_of(ours, theirs)
                tolerance = self.tolerance._replace(rounded=output in self.rounded)
                rows = zip(_rows(ours, case), _rows(theirs, case))
                scale = usual.get((case.peers, slot), 0.0)
                found = [
                    measure(a, b, output, tolerance, scale * (np.count_nonzero(a) <= FEW_NUMBERS))
                    for a, b in (rows if ours.shape == theirs.shape else [(ours, theirs)])
                ]
                scores[case, slot] = max(found, key=lambda each: each.severity)
        return scores


def _rows(array: Array, case: Case) -> list[Array]:
    """Each sample of a batch is measured against its own scale."""
    return list(array[:, None]) if case.rows > 1 and array.shape[:1] == (case.rows,) else [array]


def exceeding(scores: Scores) -> list[tuple[Case, Any]]:
    return [key for key, score in scores.items() if score.severity > 1]


def _usual_scales(expected: Results) -> dict[tuple[object, Any], float]:
    """The median, so that one sample with large outputs loosens nothing for the others."""
    scales: dict[tuple[object, Any], list[float]] = defaultdict(list)
    for case, outputs in expected.items():
        for slot, array in outputs.items():
            if array.dtype.kind == "f":
                scales[case.peers, slot] += map(scale_of, _rows(array, case))
    return {key: statistics.median_low(found) for key, found in scales.items()}


def _with_specials_of(ours: Array, theirs: Array) -> Array:
    if ours.dtype.kind != "f" or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return theirs
    finite = np.isfinite(unclamped(ours))
    return theirs if finite.all() else np.where(finite, theirs, ours)
