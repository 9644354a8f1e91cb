"""Scales, zero points, and numbers that are stored in fewer bits than NumPy's types have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from circlepass.ir import Array, Buffer, Quantization, TensorType, Value
from circlepass.ir.dtypes import NUMPY_DTYPES

# Bits per element. In lower case, these are the names that ml_dtypes has for them.
_NARROW = {"INT2": 2, "INT4": 4, "UINT4": 4, "FLOAT8_E4M3FN": 8, "FLOAT8_E5M2": 8, "BFLOAT16": 16}


def stored_numbers(value: Value) -> Array | None:
    """Like `Value.array`, and also for narrow types. Bytes fill up from their low bits."""
    tensor, bits = value.type, _NARROW.get(value.type.dtype)
    if bits is None or value.data is None or value.opaque or value.is_variable or tensor.sparsity:
        return value.array
    if not 0 < tensor.size * bits <= len(value.data) * 8:
        return None
    raw = np.frombuffer(value.data.view, np.uint8)
    if bits < 8:
        raw = (raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.ndarray(tensor.shape, _numpy_type(tensor.dtype), raw.data)


def packed(array: Array, quant: Quantization | None) -> Value:
    """The constant whose `stored_numbers` these are."""
    dtype = array.dtype.name.upper()
    if (bits := _NARROW.get(dtype)) is None:
        return Value.constant(array, quant=quant)
    raw = np.frombuffer(array.tobytes(), np.uint8)
    if bits < 8:
        raw = np.packbits(np.unpackbits(raw[:, None], 1, bits, "little"), bitorder="little")
    return Value(TensorType(dtype, array.shape, quant), data=Buffer(raw.tobytes()))


def dequantized(value: Value) -> Array | None:
    """The real numbers of a constant of quantised integers. None if its scales do not fit it."""
    stored, quant = stored_numbers(value), value.type.quant
    if stored is None or quant is None or "INT" not in value.type.dtype:
        return None
    found = _per_block(value) if quant.details else _per_channel(quant, stored.shape)
    if found is None:
        return None
    scale, zero_point = found
    return np.asarray((stored.astype(np.int64) - zero_point) * scale, np.float32)


def _per_channel(quant: Quantization, shape: Sequence[int]) -> tuple[Array, Array] | None:
    count = len(quant.scale)
    along = [count if axis == quant.axis else 1 for axis in range(len(shape))]
    fits = count == 1 or (0 <= quant.axis < len(shape) and count == shape[quant.axis])
    if not fits or len(quant.zero_point) != count:
        return None
    return np.reshape(quant.scale, along), np.reshape(quant.zero_point, along)


def _per_block(value: Value) -> tuple[Array, int] | None:
    """Of the blockwise schemes, the one that kernels run: symmetric blocks along the last axis."""
    scheme, fields = (value.type.quant and value.type.quant.details) or ("", ())
    size, tensors = dict(fields).get("block_size", 0), value.scale_tensors
    if scheme != "BlockwiseQuantization" or dict(fields).get("block_shape") or not value.shape:
        return None
    scales = stored_numbers(tensors["scales"]) if tensors.keys() == {"scales"} else None
    if scales is None or scales.size * size != value.type.size or value.shape[-1] % size:
        return None
    return scales.astype(np.float32).repeat(size).reshape(value.shape), 0


def stored_as(array: Array, dtype: str, quant: Quantization | None) -> Value:
    """Floats may be rounded. Raises ValueError if the type cannot hold the numbers otherwise."""
    if dtype not in NUMPY_DTYPES and dtype not in _NARROW:
        raise ValueError(f"an array cannot be stored as {dtype.lower()}")
    with np.errstate(all="ignore"):
        stored = array.astype(_numpy_type(dtype), copy=False)
    if "FLOAT" in dtype or "COMPLEX" in dtype:
        is_kept = stored is array or np.array_equal(np.isfinite(stored), np.isfinite(array))
    else:
        is_kept = np.array_equal(stored.astype(array.dtype), array) and _is_within(array, dtype)
    if not is_kept:
        raise ValueError(f"its numbers do not fit {dtype.lower()}")
    return packed(stored, quant)


def _is_within(array: Array, dtype: str) -> bool:
    least, most = (0, 1) if dtype == "BOOL" else _limits(dtype)
    return not array.size or (least <= int(array.min()) and int(array.max()) <= most)


def quantized(real: Array, dtype: str, quant: Quantization) -> Value:
    """The nearest constant of these scales. Raises ValueError if they cannot hold its numbers."""
    found = _per_channel(quant, real.shape)
    if found is None:
        raise ValueError(f"its {len(quant.scale)} scales do not fit the shape {list(real.shape)}")
    return packed(_rounded(real, dtype, *found), quant)


def balanced(steps: Array) -> Array:
    """Rounds rows of weights to int8 so that each row's errors cancel, which they then do on any
    mean that its inputs share, as those after a RELU have. Those nearest a tie give way."""
    rounded = np.rint(steps)
    errors = rounded - steps
    excess = np.rint(errors.sum(1, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(excess), 1, "stable"), 1)
    rounded -= np.sign(excess) * (ranks < np.abs(excess))
    return np.asarray(np.clip(rounded, -127, 127), np.int8)


def requantized(real: Array, like: TensorType) -> Value:
    """In the type and the scheme of `like`, with scales that span the numbers."""
    quant, (least, most) = like.quant, _limits(like.dtype)
    assert quant is not None
    if quant.details:
        return _in_blocks(real, like.dtype, quant)
    is_split = len(quant.scale) > 1 and quant.axis < real.ndim
    rows = np.moveaxis(real, quant.axis, 0) if is_split else real[None]
    rows = rows.reshape(len(rows), -1)
    low, high = rows.min(1, initial=0), rows.max(1, initial=0)
    is_symmetric = quant.is_symmetric and least < 0
    steps = _usable(
        np.maximum(-low, high) / most if is_symmetric else (high - low) / (most - least)
    )
    zeros = np.zeros_like(steps) if is_symmetric else np.rint(least - low / steps)
    new = Quantization(tuple(steps.tolist()), tuple(map(int, zeros)), quant.axis * (len(rows) > 1))
    return quantized(real, like.dtype, new)


def _in_blocks(real: Array, dtype: str, quant: Quantization) -> Value:
    scheme, fields = quant.details or ("", ())
    old, size = dict(fields), dict(fields).get("block_size", 0)
    is_known = isinstance(old.get("scales"), Value) and not isinstance(
        old.get("zero_points"), Value
    )
    if (
        not (is_known and size and real.ndim and not old.get("block_shape"))
        or real.shape[-1] % size
    ):
        raise ValueError(f"its {scheme} cannot be made for the shape {list(real.shape)}")
    largest = np.abs(real).reshape(*real.shape[:-1], -1, size).max(-1)
    # Rounded up, since a 16-bit scale that is too small would clip.
    scales = _usable(largest / _limits(dtype)[1]).astype(_numpy_type(old["scales"].type.dtype))
    scales = np.nextafter(scales, np.array(np.inf, scales.dtype))
    details = scheme, tuple((old | {"scales": packed(scales, None)}).items())
    stored = _rounded(real, dtype, scales.astype(np.float32).repeat(size, -1), 0)
    return packed(stored, quant._replace(details=details))


def _usable(steps: Array) -> Array:
    """A channel of zeros takes the smallest step of the others, so that its bias still fits."""
    fallback = steps[steps > 0].min() if steps.any() else 1.0
    return np.where(steps > 0, steps, fallback).astype(np.float32)


def _rounded(real: Array, dtype: str, scale: Any, zero_point: Any) -> Array:
    steps, (least, most) = np.rint(real / np.float64(scale)) + zero_point, _limits(dtype)
    if not ((steps >= least - 1) & (steps <= most + 1)).all():  # a zero point is rounded too
        raise ValueError(f"its numbers do not fit {dtype.lower()} at the scale that it must have")
    return np.asarray(np.clip(steps, least, most)).astype(_numpy_type(dtype))


def _numpy_type(dtype: str) -> Any:
    if dtype in NUMPY_DTYPES:
        return NUMPY_DTYPES[dtype]
    import ml_dtypes  # slow to load, and few models need it

    return getattr(ml_dtypes, dtype.lower())


def _limits(dtype: str) -> tuple[int, int]:
    bits = _NARROW.get(dtype) or 8 * NUMPY_DTYPES[dtype].itemsize
    return (0, 2**bits - 1) if dtype.startswith("U") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


class Grid(NamedTuple):
    """The numbers that a tensor with one scale can hold."""

    step: float
    zero_point: int
    least: int  # as stored
    most: int

    @property
    def low(self) -> float:
        return (self.least - self.zero_point) * self.step

    @property
    def high(self) -> float:
        return (self.most - self.zero_point) * self.step

    def spans(self, other: Grid) -> bool:
        return self.low <= other.low and other.high <= self.high

    def saturated(self, steps: Any) -> Any:
        """The stored numbers for whole numbers of steps from 0."""
        return np.clip(steps + self.zero_point, self.least, self.most)


def grid_of(tensor: TensorType) -> Grid | None:
    quant, dtype = tensor.quant, NUMPY_DTYPES.get(tensor.dtype, np.dtype(float))
    if not (quant and quant.per_tensor and 0 < quant.scale[0] < math.inf and dtype.kind in "iu"):
        return None
    return Grid(quant.scale[0], quant.zero_point[0], np.iinfo(dtype).min, np.iinfo(dtype).max)


def with_scales(scales: Iterable[float], zero_point: int = 0) -> Quantization:
    """Rounded as a file stores them. Several lie along the first axis."""
    stored = tuple(np.fromiter(scales, np.float32).tolist())
    return Quantization(stored, (zero_point,) * len(stored))


def scales_at(quant: Quantization | None, index: Any, axis: int = 0) -> Quantization | None:
    """For what a slice, or an array of indices, takes of a tensor along `axis`."""
    if quant is None or len(quant.scale) <= 1 or quant.axis != axis:
        return quant
    scale, zero_point = (tuple(np.array(part)[index].ravel().tolist()) for part in quant[:2])
    return quant._replace(scale=scale, zero_point=zero_point)


def scales_after(quant: Quantization | None, permutation: Sequence[int]) -> Quantization | None:
    """For the TRANSPOSE of a tensor."""
    if quant is None or len(quant.scale) <= 1:
        return quant
    return quant._replace(axis=permutation.index(quant.axis))
