"""Merges constants, or declines where float32 would lose what the graph's own order keeps."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array
from circlepass.rewrite import require

# x - c is exact near c, but x * s - c * s is off by a rounding of c * s: up to 2e-6 at this size.
MAX_SHIFT = 16
MAX_BIAS = 1024  # the same for a layer's bias, whose rounding is in the original's result too
MAX_FACTOR = 2.0**24  # a larger one can overflow on inputs that a smaller merged one does not
# How far the stored sum may be off, as a share of the addend: of one number, such as an epsilon,
# and of the largest of a number for each channel, such as a batch norm's.
MAX_EPSILON_ERROR, MAX_SHIFT_ERROR = 2e-5, 1e-3
MAX_EPSILON = 1e-4
TINY = float(np.finfo(np.float32).tiny)  # XNNPACK takes smaller numbers for 0


def as_float32(array: Array) -> Array:
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32, copy=False)
    require(np.isfinite(narrow).all(), "a constant would not be finite")
    return narrow


def require_small(shift: Array, limit: float = MAX_SHIFT) -> None:
    """A large addend cancels most digits of its operand, which it can do only in its own place."""
    require(shift.size and np.abs(shift).max() <= limit, "an addend is too large to move")


def require_no_epsilon(shift: Array) -> None:
    """As a bias it would be added ahead of sums that can round it away and then cancel."""
    is_epsilon = 0 < abs(shift.flat[0]) < MAX_EPSILON and (shift == shift.flat[0]).all()
    require(not is_epsilon, "an epsilon must be added last")


def added(first: Array, second: Array) -> Array:
    """The one addend for `(x + first) + second`, in float64.

    Where x cancels `first`, all that is left is `second`, so the stored sum must still hold it.
    """
    total = np.asarray(np.add(first, second, dtype=np.float64))
    kept = as_float32(total) - as_float32(np.asarray(first)).astype(np.float64)
    error = np.abs(as_float32(total) - total).max(initial=0)
    share = MAX_EPSILON_ERROR if (second == second.flat[0]).all() else MAX_SHIFT_ERROR
    is_held = not second.any() or error <= share * np.abs(second).max()
    require(is_held and ((kept != 0) | (second == 0)).all(), "an addend would be rounded away")
    return total


def multiplied(first: Array, second: Array) -> Array:
    """The product of two constants, if no element overflows or underflows in float32."""
    product = np.asarray(np.multiply(first, second, dtype=np.float64))
    is_lost = (np.abs(as_float32(product)) < TINY) & (product != 0)
    require(not is_lost.any(), "a constant would underflow")
    return product


def scaled_weights(weights: Array, factors: Array) -> Array:
    """In float32. The weights of a dead channel may underflow, as long as others do not."""
    with np.errstate(over="ignore", invalid="ignore"):
        product = as_float32(weights * as_float32(factors))
    largest = max(product.max(), -product.min())
    require(
        largest >= TINY / np.finfo(np.float32).eps or not weights.any(),
        "its weights would underflow",
    )
    return product
