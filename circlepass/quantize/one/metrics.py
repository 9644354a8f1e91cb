"""The figures of `--evaluate_result`, in the words of ONE's circle-eval-diff."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from circlepass.ir import Array, Model
from circlepass.quantize.running import Call, run


def _top_match(count: int, expected: Array, actual: Array) -> float:
    first, second = (np.argsort(-each, kind="stable")[:count] for each in (expected, actual))
    return len(np.intersect1d(first, second)) / min(count, expected.size)


# Each from one sample's outputs, flat: the float model's, and the other's.
METRICS: dict[str, tuple[str, Callable[[Array, Array], float]]] = {
    "mae": ("MAE", lambda a, b: float(np.abs(a - b).mean())),
    "mape": ("MAPE", lambda a, b: float(np.abs((a - b) / a).mean() * 100)),
    "mpeir": ("MPEIR", lambda a, b: float(np.abs(a - b).max() / np.ptp(a))),
    "top1_match": ("Mean Top-1 match ratio", partial(_top_match, 1)),
    "top5_match": ("Mean Top-5 match ratio", partial(_top_match, 5)),
    "mse": ("MSE", lambda a, b: float(np.square(a - b).mean())),
}


def evaluation(
    a: Model, b: Model, calls: Callable[[], Iterable[Call]], names: Sequence[str]
) -> list[str]:
    found = defaultdict(list)
    for (call, expected), (_, actual) in zip(run(a, calls(), True), run(b, calls(), True)):
        for output, *pair in zip(a.entries[call.entry].outputs, expected, actual):
            flat = [each.astype(np.float64).ravel() for each in pair]
            for name in names if flat[0].size else ():
                with np.errstate(all="ignore"):
                    found[name, output].append(METRICS[name][1](*flat))
    return [
        f"{METRICS[name][0]} for {output.name} is {np.mean(each):g}{'%' * (name == 'mape')}"
        for (name, output), each in found.items()
    ]
