"""Seeded inputs that make sense for their type and for what the model does with them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Shape, TensorType, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.node import RETURN
from circlepass.ops.table import BINARY, JOINS, MOVES_DATA, REDUCTIONS, SELECTS, UNARY, position_of
from circlepass.validate.entries import Entry

MAX_INPUT_ELEMENTS = 1 << 28
SMALL_INTEGERS = 8
MAX_TRACED_VALUES = 200
# With ADD and FLOOR_MOD exporters wrap negative indices.
_KEEP_INDICES = JOINS | {"CAST", "ADD", "FLOOR_MOD"}
WORDS = b"the a good bad model runs fast on small devices 42 movie".split()


class Sizes(NamedTuple):
    """What open dimensions are set to. Those of different inputs usually have to agree."""

    batch: int
    other: int
    is_uneven: bool = False  # of an input's other open dimensions, the last is twice as large


# Tried in turn until the original has run at two sizes of every open dimension.
SIZES = [
    Sizes(*pair) for pair in [(1, 11), (3, 6), (2, 32), (1, 64), (2, 1), (1, 1), (2, 224), (1, 256)]
]
# One call of each kind, in a row. Zeroed rows reach masks; positive numbers reach logarithms.
KINDS = ("normal", "sparse", "positive")
# The spread of floats, where it is not 1. Large numbers reach clamps, small ones epsilons.
SPREADS = {"large": 8.0, "small": 1 / 32}
EDGE_KINDS = ("zero", "saturating", "huge")
# Magnitudes that flatten a sigmoid and that EXP can still hold; and those of raw measurements.
MAGNITUDES = {"saturating": (10.0, 80.0), "huge": (1e3, 1e4)}
_SIGNED_KINDS = ("sparse", "large")  # integers too, where they are no size, index or divisor
_PARTIAL = {"DIV", "FLOOR_DIV", "FLOOR_MOD", "POW", "RIGHT_SHIFT"}  # fail on some second operands
_ANY_INTEGERS = (BINARY | JOINS | SELECTS | {RETURN}) - _PARTIAL
_ANY_FIRST_INTEGERS = UNARY | BINARY | REDUCTIONS | (MOVES_DATA - {"SPLIT"}) | {"CAST"}


class NoInputsError(Exception):
    pass


def open_axes(entry: Entry) -> set[str]:
    return {
        "batch" if axis == 0 else "other"
        for tensor in entry.input_types.values()
        for axis, dim in enumerate(tensor.shape if tensor.ranked else (1, UNKNOWN))
        if dim == UNKNOWN
    }


def sizes_to_try(entry: Entry, sizes: Sequence[Sizes]) -> Sequence[Sizes]:
    """With no open dimension, a smaller size only makes the indices smaller."""
    if open_axes(entry):
        return sizes
    return [sizes[0], Sizes(1, 1)] if any(map(is_index, entry.input_types.values())) else sizes[:1]


def may_be_uneven(entry: Entry) -> bool:
    return any(tensor.shape[1:].count(UNKNOWN) > 1 for tensor in entry.input_types.values())


def is_index(tensor: TensorType) -> bool:
    return tensor.dtype in ("INT32", "INT64") and tensor.quant is None


def whole_numbers(value: Value, dtype: np.dtype[Any], sizes: Sizes) -> range:
    """Those that an integer input can take without being a wrong index, size or divisor."""
    limit = None if value.type.quant else min(_index_limits(value, sizes), default=None)
    if limit is not None:
        return range(max(limit, 1))
    if value.type.quant or dtype.itemsize <= 2 or _is_only_a_number(value):
        return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    return range(1, min(SMALL_INTEGERS, sizes.other) + 1)


def generate(
    entry: Entry, sizes: Sizes, seed: int, kinds: Sequence[str] = KINDS
) -> list[dict[Any, Array]]:
    rng = np.random.default_rng([seed, sizes.batch, sizes.other])
    return [
        {
            slot: _sample(entry.inputs[slot], tensor, sizes, kind, rng)
            for slot, tensor in entry.input_types.items()
        }
        for kind in kinds
    ]


def _sample(
    value: Value, tensor: TensorType, sizes: Sizes, kind: str, rng: np.random.Generator
) -> Array:
    shape = _filled(tensor.shape, sizes)
    if tensor.shape[-1:] == (UNKNOWN,):
        shape = (*shape[:-1], next(_depths(value), shape[-1]))
    if not tensor.ranked:
        shape = (sizes.other,) if sizes.other > 1 else ()
    if math.prod(shape) > MAX_INPUT_ELEMENTS:
        raise NoInputsError(f"input '{value.name}' is too large to generate")
    if tensor.dtype == "STRING":
        texts = [
            b" ".join(rng.choice(np.array(WORDS), rng.integers(1, 5)))
            for _ in range(math.prod(shape))
        ]
        return np.array(texts, np.bytes_).reshape(shape)
    dtype = NUMPY_DTYPES.get(tensor.dtype)
    if dtype is None:
        raise NoInputsError(f"inputs of type {tensor.dtype} cannot be generated")
    array = np.asarray(_numbers(value, dtype, shape, sizes, kind, rng)).astype(dtype)
    if kind == "sparse" and len(shape) >= 2:
        steps = shape[:2] if len(shape) > 2 or dtype.kind != "f" else shape
        array[rng.random(steps) < 0.3] = _zero(tensor, dtype)
    return array


def _filled(shape: Shape, sizes: Sizes) -> Shape:
    axes = [axis for axis, dim in enumerate(shape) if axis and dim == UNKNOWN]
    chosen = {0: sizes.batch} | dict.fromkeys(axes, sizes.other)
    if sizes.is_uneven and len(axes) > 1:
        chosen[axes[-1]] *= 2
    return tuple(chosen[axis] if dim == UNKNOWN else dim for axis, dim in enumerate(shape))


def _depths(value: Value) -> Iterator[int]:
    """The sizes that layers with weights need the value's last axis to have."""
    for node, position in value.uses:
        if node.op in ("FULLY_CONNECTED", "CONV_2D") and position == 0 and not node.pinned:
            yield from (depth for depth in node.input(1).shape[-1:] if depth > 0)


def _numbers(
    value: Value,
    dtype: np.dtype[Any],
    shape: Shape,
    sizes: Sizes,
    kind: str,
    rng: np.random.Generator,
) -> Any:
    if dtype.kind == "b":
        return np.zeros(shape) if kind == "zero" else _booleans(shape, kind, rng)
    limit = None if value.type.quant else min(_index_limits(value, sizes), default=None)
    if kind == "zero":
        is_allowed = dtype.kind not in "iu" or 0 in whole_numbers(value, dtype, sizes)
        return np.full(shape, _zero(value.type, dtype) if is_allowed else 1)
    if limit is not None:
        return rng.integers(0, max(limit, 1), shape)
    if dtype.kind in "iu":
        if value.type.quant or dtype.itemsize <= 2:
            return _quantized(value.type, dtype, shape, kind, rng)
        if kind in _SIGNED_KINDS and dtype.kind == "i" and _is_only_a_number(value):
            return rng.integers(-SMALL_INTEGERS, SMALL_INTEGERS + 1, shape)
        return rng.integers(1, min(SMALL_INTEGERS, sizes.other) + 1, shape)
    if dtype.kind == "c":
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    if kind == "positive":
        return rng.random(shape, np.float32) + 0.01
    if kind in MAGNITUDES:
        signs = np.resize([1, -1], math.prod(shape))  # both, however few the elements
        return rng.permutation(signs).reshape(shape) * rng.uniform(*MAGNITUDES[kind], shape)
    return rng.standard_normal(shape, np.float32) * SPREADS.get(kind, 1)


def _booleans(shape: Shape, kind: str, rng: np.random.Generator) -> Any:
    return rng.random(shape) < 0.5 if shape else kind != "sparse"


def _quantized(
    tensor: TensorType, dtype: np.dtype[Any], shape: Shape, kind: str, rng: np.random.Generator
) -> Any:
    """The whole range, or numbers near zero, as the whole range saturates most layers."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if kind in ("normal", "large"):
        return rng.integers(low, high, shape, dtype, endpoint=True)
    if kind in MAGNITUDES:
        return np.where(rng.random(shape) < 0.5, low, high)
    offsets = rng.standard_normal(shape) * (high - low) / (32 if kind == "small" else 8)
    if kind == "positive":
        offsets = np.abs(offsets) + 1
    return np.clip(np.rint(_zero(tensor, dtype) + offsets), low, high)


def _zero(tensor: TensorType, dtype: np.dtype[Any]) -> int:
    """The stored number that stands for 0, or the nearest one."""
    if dtype.kind not in "iu" or not tensor.quant or not tensor.quant.zero_point:
        return 0
    return int(min(max(tensor.quant.zero_point[0], np.iinfo(dtype).min), np.iinfo(dtype).max))


def _is_only_a_number(start: Value) -> bool:
    """Whether any integer will do for an input: all that follows from it is arithmetic."""
    pending, seen = [start], {start}
    while pending:
        for node, position in pending.pop().uses:
            takes_any = node.op in _ANY_INTEGERS or (
                node.op in _ANY_FIRST_INTEGERS and not position
            )
            if node.pinned or not takes_any or len(seen) > MAX_TRACED_VALUES:
                return False
            pending += [value for value in node.outputs if value not in seen]
            seen.update(node.outputs)
    return True


def _index_limits(start: Value, sizes: Sizes) -> Iterator[int]:
    """The sizes of what the input indexes, directly or after being moved and cast."""
    pending, seen = [start], {start}
    while pending and len(seen) < MAX_TRACED_VALUES:
        for node, position in pending.pop().uses:
            if node.pinned:
                continue
            if (limit := _index_limit(node, position)) is not None:
                yield sizes.other if limit <= 0 else limit
            elif node.op in _KEEP_INDICES or (
                node.op in MOVES_DATA and position == position_of(node.op, "x")
            ):
                if node.op == "ADD" and node.output.type.is_float:
                    continue
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)


def _index_limit(node: Node, position: int) -> int | None:
    def size(operand: int, axis: int) -> int:
        shape = node.input(operand).shape
        return shape[axis] if -len(shape) <= axis < len(shape) else UNKNOWN

    if (node.op, position) == ("GATHER", 1):
        return size(0, node.options["axis"])
    if (node.op, position) == ("EMBEDDING_LOOKUP", 0):
        return size(1, 0)
    if (node.op, position) == ("GATHER_ND", 1):
        return min(node.input(0).shape[: max(size(1, -1), 1)], default=UNKNOWN)
    if (node.op, position) == ("REVERSE_SEQUENCE", 1):
        return size(0, node.options["seq_dim"]) + 1
    if (node.op, position) == ("ONE_HOT", 0):
        return node.output.shape[node.options["axis"]] if node.output.shape else UNKNOWN
    return None
