"""Reading constants as the numbers that they stand for."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Value
from circlepass.ops.quantization import dequantized
from circlepass.ops.table import has_effects

MAX_CONSTANT_DEPTH = 8


def stored_constant(value: Value) -> Value:
    """What the file holds for weights: the value itself, or the constant behind a DEQUANTIZE."""
    node = value.made_by("DEQUANTIZE")
    return node.input(0) if node and not node.pinned and node.input(0).is_constant else value


def real_values(value: Value | None) -> Array | None:
    """A constant's numbers: dequantised, and also where it lies behind a DEQUANTIZE."""
    if value is None:
        return None
    stored = stored_constant(value)
    array = dequantized(stored) if stored.type.is_quantized else stored.array
    return array if array is None or stored is value else array.astype(np.float32, copy=False)


def ints(value: Value | None) -> tuple[int, ...] | None:
    """A constant integer operand, flattened."""
    array = None if value is None else value.array
    return None if array is None or array.dtype.kind not in "iu" else tuple(array.ravel().tolist())


def uniform_value(value: Value | None) -> float | None:
    """The number that every element of a constant holds."""
    array = real_values(value)
    if array is None or array.size == 0 or array.dtype.kind == "c":
        return None
    first = array.flat[0]
    is_uniform = array.size == 1 or (array.flat[-1] == first and (array == first).all())
    return float(first) if is_uniform else None


def is_computed_from_constants(value: Value, depth: int = MAX_CONSTANT_DEPTH) -> bool:
    """True for a constant, also behind DEQUANTIZE, DENSIFY, TRANSPOSE and the like."""
    node = value.producer
    if node is None or depth == 0:
        return value.is_constant
    return not has_effects(node) and all(
        is_computed_from_constants(operand, depth - 1) for operand in node.operands
    )
