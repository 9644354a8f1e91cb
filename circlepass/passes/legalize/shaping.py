"""Terms that legalisations share."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from circlepass.ir import UNKNOWN, Shape, Value
from circlepass.ops.constants import ints, stored_constant
from circlepass.ops.table import VIEWS, has_effects
from circlepass.rewrite import Operand, known, op, require
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.terms import Apply


def viewed(x: Operand, shape: Iterable[int]) -> Operand:
    """`x` in another shape, read from before any RESHAPE that made it. A constant stays one."""
    dims = tuple(map(int, shape))
    if x.type.shape == dims:
        return x
    require(dims.count(UNKNOWN) <= 1, "it has more than one open dimension")
    require(0 not in dims, "a tensor of it is empty")
    require(not x.type.has_many_scales, "it has a scale per channel")
    if isinstance(x, Value) and x.array is not None:
        return Value.constant(x.array.reshape(dims), quant=x.type.quant)
    if isinstance(x, Value) and (stored := stored_constant(x)) is not x and stored.type.is_float:
        return op.DEQUANTIZE(viewed(stored, dims))
    return reshaped(before_views(x), dims)


def before_views(x: Operand) -> Operand:
    while isinstance(x, Value) and (node := x.made_by(*VIEWS)) and not has_effects(node):
        source = node.input(0).type
        if source.quant != x.type.quant or not source.ranked:
            break
        x = node.input(0)
    return x


def scaled_like(term: Apply, value: Operand) -> Apply:
    """The term, with the quantisation of `value` on each of its results."""
    return term.typed(*(each._replace(quant=value.type.quant) for each in term.types))


def with_rank(x: Operand, rank: int) -> Operand:
    return viewed(x, (1,) * (rank - x.type.rank) + x.type.shape)


def stretched(x: Operand, shape: Shape) -> Operand:
    """`x` broadcast to a static shape."""
    require(UNKNOWN not in shape and x.type.is_static, "its shapes are open")
    x = with_rank(x, len(shape))
    if x.type.shape == shape:
        return x
    if isinstance(x, Value) and x.array is not None:
        return Value.constant(np.broadcast_to(x.array, shape), quant=x.type.quant)
    return op.TILE(x, [wanted // dim for wanted, dim in zip(shape, x.type.shape)])


def constant_ints(value: Value, what: str) -> tuple[int, ...]:
    return known(ints(value), f"its {what} are computed at run time")


def axes_of(value: Value, rank: int) -> list[int]:
    axes = constant_ints(value, "axes")
    require(all(-rank <= axis < rank for axis in axes), "an axis is out of range")
    return sorted({axis % rank for axis in axes})


def require_float(*values: Value) -> None:
    require(all(value.type.dtype == "FLOAT32" for value in values), "it is not float32")


def require_one_scale(*values: Operand) -> None:
    require(len({value.type.quant for value in values}) == 1, "its tensors differ in scale")
