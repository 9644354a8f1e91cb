"""How far apart two results are: shape and type first, then values."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from circlepass.ir import Array, Value
from circlepass.ops.quantization import grid_of
from circlepass.ops.table import source_of

# Of the output's largest magnitude: some 800 roundings of a float32, and 1/500 of a 5% fault.
DEFAULT_RTOL = 1e-4
DEFAULT_ATOL = 1e-8
# Where floats are rounded to 8 bits inside the model, the last bit of a sum can flip a whole step.
ROUNDED_RTOL = 1 / 127
MAX_STEPS = 1
# Rounding moves numbers both ways. If this share of them moves one way, a zero point is wrong.
SHIFTED_SHARE = 0.9
MIN_LEVELS_FOR_SHIFT = 16


class Tolerance(NamedTuple):
    rtol: float = DEFAULT_RTOL
    atol: float = DEFAULT_ATOL
    rounded: bool = False  # floats get ROUNDED_RTOL


class Difference(NamedTuple):
    error: float
    allowed: float
    unit: str  # "relative", "steps" or "elements"
    mismatch: str = ""  # of shape, type or NaNs, which no tolerance excuses
    full_scale: float = 1.0  # the whole output, in the unit

    @property
    def severity(self) -> float:
        """Above 1, the results differ."""
        if self.mismatch or (self.error and not self.allowed):
            return math.inf
        return self.error / self.allowed if self.error else 0.0

    def __str__(self) -> str:
        if self.mismatch or not self.error:
            return self.mismatch or "0"
        if self.unit == "relative":
            return f"{self.error:.1e} of the output's scale"
        unit = "quantisation step" if self.unit == "steps" else "element"
        return f"{self.error:g} {unit}{'' if self.error == 1 else 's'}"


def measure(
    expected: Array, actual: Array, output: Value, tolerance: Tolerance, min_scale: float = 0.0
) -> Difference:
    if expected.shape != actual.shape:
        return _mismatch(f"shape {list(expected.shape)} became {list(actual.shape)}")
    if expected.dtype.kind not in "SO" and expected.dtype != actual.dtype:
        return _mismatch(f"type {expected.dtype} became {actual.dtype}")
    if expected.dtype.kind in "fc":
        return _measure_floats(expected, actual, _step_behind(output), tolerance, min_scale)
    if (quant := output.type.quant) and quant.scale and expected.dtype.kind in "iu":
        centred = expected.astype(np.int64) - (quant.zero_point or (0,))[0]
        scale = scale_of(centred)
        allowed = tolerance.rtol * scale + tolerance.atol / (max(quant.scale) or 1.0)
        return _measure_steps(expected, actual, max(MAX_STEPS, allowed))._replace(full_scale=scale)
    differing = float(np.count_nonzero(expected != actual))
    return Difference(differing, 0, "elements", full_scale=expected.size)


def unclamped(array: Array) -> Array:
    """Builtin arithmetic turns infinity into the largest float, and other kernels do not."""
    if array.dtype != np.float32:
        return array
    is_clamped = np.abs(array) == np.finfo(np.float32).max
    return np.where(is_clamped, np.copysign(np.inf, array), array) if is_clamped.any() else array


def scale_of(array: Array) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(unclamped(array))
    largest = float(sizes.max(initial=0))
    return largest if math.isfinite(largest) else float(sizes[np.isfinite(sizes)].max(initial=0))


def _measure_steps(expected: Array, actual: Array, allowed: float) -> Difference:
    moves = actual.astype(np.int64) - expected
    error = float(np.abs(moves).max(initial=0))
    if error == allowed == MAX_STEPS:
        free = (expected > expected.min()) & (expected < expected.max())  # not at a clamp
        is_varied = len(np.unique(expected[free])) >= MIN_LEVELS_FOR_SHIFT
        if is_varied and abs(moves[free].mean()) >= SHIFTED_SHARE:
            allowed = SHIFTED_SHARE
    return Difference(error, allowed, "steps")


def _measure_floats(
    expected: Array, actual: Array, step: float | None, tolerance: Tolerance, min_scale: float
) -> Difference:
    expected, actual = unclamped(expected), unclamped(actual)
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return _mismatch("NaN or infinity in other places")
    if not finite.all():
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            return _mismatch("NaN or infinity in other places")
        expected, actual = expected[finite], actual[finite]
    with np.errstate(over="ignore"):
        error = float(np.abs(expected - actual).max(initial=0))
    scale = max(scale_of(expected), min_scale)
    if step is not None:
        allowed = max(MAX_STEPS, (tolerance.atol + tolerance.rtol * scale) / step)
        return Difference(round(error / step, 2), allowed, "steps", full_scale=scale / step)
    rtol = ROUNDED_RTOL if tolerance.rounded else tolerance.rtol
    unit = scale or scale_of(actual) or 1.0
    return Difference(error / unit, (tolerance.atol + rtol * scale) / unit, "relative")


def _step_behind(output: Value) -> float | None:
    """The step of a float output that is only a dequantised tensor."""
    node = source_of(output)
    if node is None or node.op != "DEQUANTIZE" or node.pinned:
        return None
    grid = grid_of(node.input(0).type)
    return grid.step if grid else None


def _mismatch(what: str) -> Difference:
    return Difference(math.inf, 0, "elements", what)
