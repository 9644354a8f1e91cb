"""Reading the constant operands of float operators. Each helper declines what does not fit."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Value
from circlepass.rewrite import known, require


def floats(value: Value | None, role: str) -> Array:
    array = known(None if value is None else value.array, f"its {role} is not a plain constant")
    require(array.dtype == np.float32, f"its {role} is not float32")
    return array


def per_channel(value: Value, x: Value, role: str) -> Array:
    """A constant that varies only along the last axis of `x`, as one number for each channel."""
    array = floats(value, role)
    fits = x.type.rank >= max(array.ndim, 1) and x.shape[-1] > 0 and array.size in (1, x.shape[-1])
    require(fits and array.size == (array.shape or (1,))[-1], f"its {role} is not per channel")
    return np.broadcast_to(array.ravel(), x.shape[-1])
