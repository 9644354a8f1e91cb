"""The difference in each output of each case."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from circlepass.ir import Array
from circlepass.validate.cases import Case
from circlepass.validate.entries import Entry
from circlepass.validate.measure import Difference, Tolerance, measure, scale_of, unclamped
from circlepass.validate.pair import Results

FEW_ELEMENTS = 16  # so few may all be near zero by chance, and get at least their usual scale

Scores = dict[tuple[Case, Any], Difference]  # by case and output slot


class Scorer(NamedTuple):
    entries: Mapping[str | None, Entry]
    tolerance: Tolerance
    is_region: bool  # it may get inputs that its model never gives it, so its NaNs bind nothing

    def __call__(self, expected: Results, actual: Results) -> Scores:
        usual, scores = _usual_scales(expected), {}
        for case, outputs in actual.items():
            for slot, output in self.entries[case.key].outputs.items():
                ours, theirs = expected[case][slot], outputs[slot]
                if self.is_region or case.role.is_optional:
                    theirs = _with_specials_of(ours, theirs)
                scale = usual.get((case.peers, slot), 0.0)
                scores[case, slot] = measure(ours, theirs, output, self.tolerance, scale)
        return scores


def exceeding(scores: Scores) -> list[tuple[Case, Any]]:
    return [key for key, score in scores.items() if score.severity > 1]


def _usual_scales(expected: Results) -> dict[tuple[object, Any], float]:
    """The median, so that one sample with large outputs loosens nothing for the others."""
    scales = defaultdict(list)
    for case, outputs in expected.items():
        for slot, array in outputs.items():
            if array.dtype.kind == "f" and array.size < FEW_ELEMENTS:
                scales[case.peers, slot].append(scale_of(array))
    return {key: statistics.median_low(found) for key, found in scales.items()}


def _with_specials_of(ours: Array, theirs: Array) -> Array:
    if ours.dtype.kind != "f" or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return theirs
    finite = np.isfinite(unclamped(ours))
    return theirs if finite.all() else np.where(finite, theirs, ours)
