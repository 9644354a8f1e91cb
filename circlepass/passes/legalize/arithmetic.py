"""Arithmetic, logic and reductions in terms of simpler operators."""

from __future__ import annotations

from functools import reduce

import numpy as np

from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.constants import uniform_value
from circlepass.ops.indexing import merged_size
from circlepass.ops.table import SELECTS
from circlepass.passes.legalize.pieces import sliced
from circlepass.passes.legalize.shaping import (
    axes_of,
    constant_ints,
    require_float,
    scaled_like,
    viewed,
)
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied

MAX_POWER = 8
L2_EPSILON = 1e-6  # the kernel's lower bound on the norm
_PAIRWISE = {"REDUCE_MAX": "MAXIMUM", "REDUCE_MIN": "MINIMUM", "REDUCE_PROD": "MUL", "SUM": "ADD"}


@rule(lambda x, y: op.SQUARED_DIFFERENCE(x, y))
def decompose_squared_difference(x: Value, y: Value) -> Operand:
    """Write SQUARED_DIFFERENCE as SUB and MUL."""
    difference = x - y
    return difference * difference


@rule(lambda x: op.SQUARE(x))
def decompose_square(x: Value) -> Operand:
    """Write SQUARE, and POW with a small whole or half exponent, with MUL and SQRT.

    Another fraction as the exponent takes LOG and EXP.
    """
    return x * x


@decompose_square.also(lambda x, y: op.POW(x, y))
def _power(x: Value, y: Value) -> Operand:
    require_float(x)
    exponent = known(uniform_value(y), "its exponent is not one constant")
    if (2 * exponent) % 1:  # then a negative base gives NaN either way
        return op.EXP(op.LOG(x) * exponent)
    require(0 < exponent <= MAX_POWER, f"its exponent is {exponent:g}")
    factors: list[Operand] = [x] * int(exponent) + ([op.SQRT(x)] if exponent % 1 else [])
    return reduce(op.MUL, factors)


@rule(lambda x: op.NEG(x))
def decompose_neg(x: Value) -> Operand:
    """Write NEG as MUL by -1, which also has integer kernels."""
    require_float(x)
    return x * -1.0


@rule(lambda: op.ADD_N(...))
def decompose_add_n(node: Node) -> Operand:
    """Write ADD_N as a chain of ADDs."""
    addends: list[Operand] = list(node.operands)
    return reduce(op.ADD, addends)


@rule(lambda x: op.L2_NORMALIZATION(x))
def decompose_l2_norm(x: Value) -> Operand:
    """Write L2_NORMALIZATION with MUL, SUM, SQRT, MAXIMUM and DIV."""
    require_float(x)
    require(x.type.rank, "its input is a scalar")
    norm = op.SQRT(op.SUM(x * x, [x.type.rank - 1], keep_dims=True))
    return x / op.MAXIMUM(norm, L2_EPSILON)


def _as_float(mask: Operand) -> Operand:
    if mask.array is not None:
        return Value.constant(mask.array.astype(np.float32))
    return op.CAST(mask, out_data_type="FLOAT32")


@rule(lambda x, axes: op(["REDUCE_ANY", "REDUCE_ALL"])(x, axes))
def decompose_logical(x: Value, axes: Value, node: Node) -> Operand:
    """Write REDUCE_ANY, REDUCE_ALL and the LOGICAL operators as float arithmetic."""
    require(0 not in x.shape, "its input is empty")
    extreme = op.REDUCE_MAX if node.op == "REDUCE_ANY" else op.REDUCE_MIN
    return op.GREATER(extreme(_as_float(x), axes, keep_dims=node.options["keep_dims"]), 0.5)


@decompose_logical.also(lambda x, y: op.LOGICAL_OR(x, y))
def _either(x: Value, y: Value) -> Operand:
    return op.GREATER(_as_float(x) + _as_float(y), 0.5)


@decompose_logical.also(lambda x, y: op.LOGICAL_AND(x, y))
def _both(x: Value, y: Value) -> Operand:
    return op.GREATER(_as_float(x) * _as_float(y), 0.5)


@decompose_logical.also(lambda x: op.LOGICAL_NOT(x))
def _negation(x: Value) -> Operand:
    return op.LESS(_as_float(x), 0.5)


@rule(lambda indices, depth, on, off: op.ONE_HOT(indices, depth, on, off))
def decompose_one_hot(indices: Value, depth: Value, on: Value, off: Value, node: Node) -> Operand:
    """Write ONE_HOT as EQUAL and SELECT_V2."""
    count, rank = constant_ints(depth, "classes")[0], indices.type.rank
    axis = node.options["axis"] % (rank + 1)
    column = viewed(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = np.arange(count).reshape([count] + [1] * (rank - axis))
    return op.SELECT_V2(op.EQUAL(column, classes), viewed(on, ()), viewed(off, ()))


@rule(lambda x, axes: op(_PAIRWISE)(x, axes))
def decompose_reduction(x: Value, axes: Value, node: Node, out: Value) -> Operand:
    """Write REDUCE_MAX, REDUCE_MIN, REDUCE_PROD and SUM as a tree of SLICEs and pairwise steps."""
    combine = op(_PAIRWISE[node.op])
    result: Operand = x
    for axis in axes_of(axes, x.type.rank):
        require(x.shape[axis] > 0, "the length of a reduced axis is open or zero")
        odd_ones = []
        while (length := result.type.shape[axis]) > 1:
            half = length // 2
            odd_ones += [sliced(result, axis, length - 1, 1)] * (length % 2)
            result = combine(sliced(result, axis, 0, half), sliced(result, axis, half, half))
        result = reduce(combine, odd_ones, result)
    return viewed(result, out.shape)


@rule(lambda x, axes: op(["MEAN", *_PAIRWISE])(x, axes), quantized=True)
def flatten_reduction(x: Value, axes: Value, node: Node, out: Value) -> Operand:
    """Reshape around a reduction of neighbouring axes, so that it reduces W of [1, H, W, C]."""
    reduced = axes_of(axes, x.type.rank)
    require(reduced and reduced[-1] - reduced[0] < len(reduced), "its axes are not neighbours")
    first, end = reduced[0], reduced[-1] + 1
    shape = (
        1,
        merged_size(x.shape[:first]),
        merged_size(x.shape[first:end]),
        merged_size(x.shape[end:]),
    )
    require((x.shape, reduced) != (shape, [2]), "it is in that form already")
    return viewed(scaled_like(reapplied(node, viewed(x, shape), [2]), out), out.shape)


def aligned_condition(node: Node) -> Operand:
    """The vector that SELECT takes for a condition picks rows, where broadcasting picks columns."""
    condition, rank = node.input(0), node.output.type.rank
    picks_rows = node.op == "SELECT" and condition.type.rank == 1
    return viewed(condition, condition.shape + (1,) * (rank - 1)) if picks_rows else condition


@rule(lambda condition, x, y: op.SELECT(condition, x, y), quantized=True)
def select_to_v2(x: Value, y: Value, node: Node, out: Value) -> Operand:
    """Replace SELECT with SELECT_V2."""
    require(x.shape == y.shape or UNKNOWN in x.shape + y.shape, "its branches differ in shape")
    return op.SELECT_V2(aligned_condition(node), x, y).typed(out.type)


@rule(lambda condition, x, y: op(SELECTS)(condition, x, y), quantized=True)
def decompose_select(x: Value, y: Value, node: Node, out: Value) -> Operand:
    """Write SELECT and SELECT_V2 on integers or booleans as arithmetic.

    A quantised one needs a constant condition. Floats are left alone, since a NaN in the branch
    that is not taken would come through.
    """
    condition = aligned_condition(node)
    require(not out.type.is_float, "a NaN in the branch that is not taken would come through")
    if out.type.dtype == "BOOL":
        otherwise = op.LOGICAL_AND(op.LOGICAL_NOT(condition), y)
        return op.LOGICAL_OR(op.LOGICAL_AND(condition, x), otherwise)
    if out.type.quant is None:
        require(out.type.dtype in ("INT32", "INT64"), f"ADD does not take {out.type.dtype.lower()}")
        taken = op.CAST(condition, out_data_type=out.type.dtype)
        return taken * x + (1 - taken) * y
    require(x.type.quant == y.type.quant == out.type.quant, "its branches differ in scale")
    mask = known(condition.array, "it is quantised, and its condition is computed at run time")
    limits = np.iinfo(NUMPY_DTYPES[out.type.dtype])

    def kept(branch: Value, where: Operand) -> Operand:
        ceiling = np.where(where, limits.max, limits.min).astype(limits.dtype)
        return scaled_like(op.MINIMUM(branch, Value.constant(ceiling, quant=out.type.quant)), out)

    return op.MAXIMUM(kept(x, mask), kept(y, ~mask))
