"""One operator computed in another type, where the consumer lacks the kernel for its own."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, TensorType, Value
from circlepass.ops.constants import real_values
from circlepass.ops.quantization import grid_of, with_scales
from circlepass.ops.table import (
    BINARY,
    MOVES_DATA,
    ON_LAST_AXIS,
    REDUCTIONS,
    SELECTS,
    UNARY,
    position_of,
)
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import altered, reapplied

_IN_FLOAT = (
    UNARY | BINARY | SELECTS | REDUCTIONS | MOVES_DATA | ON_LAST_AXIS | {
        "BATCH_MATMUL", "RESIZE_BILINEAR", "MIRROR_PAD", "ARG_MAX", "ARG_MIN", "SPACE_TO_BATCH_ND",
        "BATCH_TO_SPACE_ND",
    }
) - {"FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT"}  # fmt: skip
# In LiteRT these do not compute on the real numbers and round once, so floats give other results.
_OWN_ARITHMETIC = {
    "NEG": "LiteRT negates its stored numbers, whatever their scales",
    "REDUCE_PROD": "LiteRT rounds its product after each factor",
}
# Their int8 kernels take any scales, and round once.
_IN_INT8 = frozenset({
    "ABS", "ELU", "EXP", "GELU", "LEAKY_RELU", "LOG", "RELU", "RELU6", "SQUARE", "NEG", "ADD",
    "SUB", "MUL",
})  # fmt: skip


def _as_float(tensor: TensorType) -> TensorType:
    return TensorType("FLOAT32", tensor.shape)


@rule(lambda activation: any_activation(_IN_FLOAT, activation), quantized=True)
def compute_in_float(node: Node) -> Operand:
    """Compute a quantised operator between DEQUANTIZE and QUANTIZE.

    One that only moves booleans does so between CASTs, and a CAST from or to booleans becomes two.
    """
    if node.op in MOVES_DATA and node.output.type.dtype == "BOOL":
        return _moved_as_floats(node)
    scales = [value.type.quant for value in node.operands if value.type.quant]
    require(scales, "it is not quantised")
    require(node.op not in _OWN_ARITHMETIC, _OWN_ARITHMETIC.get(node.op, ""))
    require(all(each.per_tensor for each in scales), "runtimes disagree on its scale per channel")
    operands = {v: _dequantised(v) if v.type.quant else v for v in node.operands}
    types = [_as_float(v.type) if v.type.quant else v.type for v in node.outputs]
    term = reapplied(node, *(operands[value] for value in node.operands)).typed(*types)
    return [
        op.QUANTIZE(result).typed(value.type) if value.type.quant else result
        for value, result in zip(node.outputs, term.results())
    ]


@compute_in_float.also(lambda x: op.CAST(x))
def _cast_through_float(x: Value, out: Value) -> Operand:
    dtypes = {x.type.dtype, out.type.dtype}
    require(dtypes == {"BOOL", "INT32"}, "it is no cast between bool and int32")
    return op.CAST(op.CAST(x, out_data_type="FLOAT32"), out_data_type=out.type.dtype)


def _dequantised(value: Value) -> Operand:
    numbers = real_values(value)
    return op.DEQUANTIZE(value) if numbers is None else numbers


def _moved_as_floats(node: Node) -> Operand:
    floats = op.CAST(node.input(position_of(node.op, "x")), out_data_type="FLOAT32")
    term = altered(node, x=floats).typed(*(_as_float(value.type) for value in node.outputs))
    return [op.GREATER(result, 0.5) for result in term.results()]


@rule(
    lambda inner, activation: op.QUANTIZE(inner @ any_activation(_IN_INT8, activation)),
    quantized=True,
)
def compute_in_int8(inner: Value, out: Value) -> Operand:
    """Replace DEQUANTIZE, one float operator and QUANTIZE with the int8 operator.

    The converter leaves such islands where an operator, such as SQUARE, has no int8 kernel.
    """
    node = known(inner.producer, "nothing computes its input")
    require(_is_int8(out), "its result is not int8 with one scale")
    operands = [_quantised_source(value) for value in node.operands]
    if node.op == "SQUARE":
        return op.MUL(*operands * 2).typed(out.type)
    if node.op == "NEG":
        minus_one = Value.constant(np.array(-1, np.int8), quant=with_scales([1]))
        return op.MUL(operands[0], minus_one).typed(out.type)
    return reapplied(node, *operands).typed(out.type)


def _is_int8(value: Value) -> bool:
    return value.type.dtype == "INT8" and grid_of(value.type) is not None


def _quantised_source(value: Value) -> Value:
    node = known(value.made_by("DEQUANTIZE"), "an input of the float operator is not dequantised")
    require(not node.pinned and _is_int8(node.input(0)), "an input is not int8 with one scale")
    return node.input(0)
