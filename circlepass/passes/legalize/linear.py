"""The forms of FULLY_CONNECTED, convolutions and BATCH_MATMUL that consumers disagree on."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.indexing import merged_size
from circlepass.ops.quantization import scales_at
from circlepass.ops.table import CONVOLUTIONS, position_of
from circlepass.ops.windows import windows_of
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.passes.legalize.pieces import joined, sliced
from circlepass.passes.legalize.shaping import require_float, scaled_like, viewed
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import altered, reapplied

MAX_PRODUCTS = 64  # that one operator is cut into


def _rows(node: Node) -> tuple[int, int]:
    """The matrix as which a FULLY_CONNECTED reads its input."""
    x, weights = node.input(0).type, node.input(1).type
    require(len(node.outputs) == 1 and weights.rank == 2, "its weights are no plain matrix")
    require(weights.shape[1] > 0, "the depth of its weights is open")
    return x.size // weights.shape[1] if x.is_static else UNKNOWN, weights.shape[1]


@rule(
    lambda activation: any_activation("FULLY_CONNECTED", activation),
    quantized=True,
    aliases=["insert_reshape_linear"],
)
def fc_to_rank2(node: Node, out: Value) -> Operand:
    """Put RESHAPEs around FULLY_CONNECTED, in place of `keep_num_dims` or implicit flattening."""
    x, rows = node.input(0), _rows(node)
    is_matrix = x.type.rank == 2 and x.shape[1] in (rows[1], UNKNOWN)
    require(node.options["keep_num_dims"] or not is_matrix, "it takes a matrix already")
    flat = reapplied(node, viewed(x, rows), *node.inputs[1:], keep_num_dims=False)
    return viewed(scaled_like(flat, out), out.shape)


@rule(lambda activation: any_activation("FULLY_CONNECTED", activation), quantized=True)
def fc_to_conv(activation: str, node: Node, out: Value) -> Operand:
    """Replace FULLY_CONNECTED with a 1x1 CONV_2D between RESHAPEs."""
    x, weights, (count, depth) = node.input(0), node.input(1), _rows(node)
    require(node.options["weights_format"] == "DEFAULT", "its weights are shuffled")
    require(x.type.dtype == weights.type.dtype, "its inputs and its weights differ in type")
    require(not weights.type.sparsity, "its weights are sparse")
    shape = (weights.shape[0], 1, 1, depth)
    if (quant := weights.type.quant) is None:
        kernel = viewed(weights, shape)
    else:
        is_usual = quant.per_tensor if weights.type.dtype == "UINT8" else quant.is_symmetric
        require(is_usual, "CONV_2D cannot read its weights' scales")
        stored = known(weights.array, "its quantised weights are not constant")
        kernel = Value.constant(stored.reshape(shape), quant=quant)
    bias = node.optional_input(2) or _zero_bias(node)
    image = viewed(x, (1, 1, count, depth))
    result = op.CONV_2D(
        image, kernel, viewed(bias, shape[:1]), fused_activation_function=activation
    )
    return viewed(scaled_like(result, out), out.shape)


def _zero_bias(node: Node) -> Value:
    return known(Layer(node).zero_bias(), "the type or the size of its bias is not settled")


@rule(lambda activation: any_activation(LAYERS, activation), quantized=True)
def add_zero_bias(node: Node) -> Operand:
    """Give FULLY_CONNECTED and convolutions that have no bias one of zeros."""
    require(Layer(node).bias is None, "it has a bias")
    return altered(node, bias=_zero_bias(node))


@rule(lambda activation: any_activation(LAYERS, activation))
def decompose_bias(activation: str, node: Node, out: Value) -> Operand:
    """Move the bias of a float FULLY_CONNECTED or convolution into an ADD."""
    at = position_of(node.op, "bias")
    bias = known(node.optional_input(at), "it has no bias")
    require_float(bias)
    require(activation == "NONE" or activation.startswith("RELU"), f"it has a fused {activation}")
    stays = {"FULLY_CONNECTED": [None], "TRANSPOSE_CONV": []}.get(node.op)
    require(stays is not None or uniform_value(bias) != 0, "its bias is zero")
    operands = [*node.inputs[:at], *([_zero_bias(node)] if stays is None else stays)]
    bare = reapplied(node, *operands, fused_activation_function="NONE").typed(out.type)
    return op.ADD(bare, viewed(bias, [bias.type.size]), fused_activation_function=activation)


@rule(lambda activation: any_activation(CONVOLUTIONS, activation), quantized=True)
def decompose_stride(node: Node, out: Value) -> Operand:
    """Move the stride of a 1x1 convolution into a STRIDED_SLICE."""
    x, (down, across) = node.input(0), windows_of(node)
    require(down.size == across.size == 1 < down.stride * across.stride, "it has no 1x1 stride")

    def picked(image: Operand) -> Operand:
        strides = [1, down.stride, across.stride, 1]
        return op.STRIDED_SLICE(image, [0] * 4, [0] * 4, strides, end_mask=0b1111)

    if x.type.dtype == node.input(1).type.dtype:
        return altered(node, x=picked(x), stride_h=1, stride_w=1)
    # A dynamic-range kernel rounds its input by the range of all of it.
    return picked(scaled_like(reapplied(node, *node.inputs, stride_h=1, stride_w=1), out))


def _channels(value: Value, first: int, count: int) -> Operand:
    """Some output channels of weights or of a bias."""
    quant, part = value.type.quant, slice(first, first + count)
    if value.array is None:
        require(quant is None, "its quantised weights are not constant")
        return sliced(value, 0, first, count)
    return Value.constant(value.array[part], quant=scales_at(quant, part))


@rule(lambda activation: any_activation("CONV_2D", activation), quantized=True)
def decompose_grouped_conv(node: Node, out: Value) -> Operand:
    """Write a grouped CONV_2D as one for each group, and a depth multiplier as a GATHER."""
    x, weights = node.input(0), node.input(1)
    require(x.type.rank == weights.type.rank == 4 and weights.shape[3] > 0, "its shapes are open")
    groups = x.shape[3] // weights.shape[3]
    require(groups > 1, "it has one group")
    require(groups <= MAX_PRODUCTS, f"it has more than {MAX_PRODUCTS} groups")
    require(x.type.dtype == weights.type.dtype, "its inputs and its weights differ in type")
    depth, count = weights.shape[3], weights.shape[0] // groups
    parts = [
        reapplied(
            node,
            sliced(x, 3, group * depth, depth),
            *(_channels(value, group * count, count) for value in node.operands[1:]),
        )
        for group in range(groups)
    ]
    return joined([scaled_like(part, out) for part in parts], 3)


@decompose_grouped_conv.also(
    lambda activation: any_activation("DEPTHWISE_CONV_2D", activation), quantized=True
)
def _depth_multiplier(node: Node, out: Value) -> Operand:
    x = node.input(0)
    require(x.type.rank == 4 and 0 < x.shape[3] < out.shape[-1], "it has no depth multiplier")
    copies = op.GATHER(x, np.arange(out.shape[3]) // (out.shape[3] // x.shape[3]), axis=3)
    return altered(node, x=copies, depth_multiplier=1)


@rule(lambda x, y: op.BATCH_MATMUL(x, y))
def decompose_batch_matmul(x: Value, y: Value, node: Node, out: Value) -> Operand:
    """Write a float BATCH_MATMUL as one FULLY_CONNECTED for each matrix of its right operand."""
    require_float(x, y)
    require(x.type.is_static and y.type.is_static, "its shapes are open")
    left = _matrices(x, node.options["adj_x"])
    right = _matrices(y, not node.options["adj_y"])
    if right.type.shape[0] == 1:
        return viewed(op.FULLY_CONNECTED(left, _matrix(right, 0), None), out.shape)
    require(
        merged_size(out.shape[:-2]) <= MAX_PRODUCTS, f"it has more than {MAX_PRODUCTS} matrices"
    )
    numbers = [np.arange(merged_size(v.shape[:-2])).reshape(v.shape[:-2]) for v in (x, y)]
    pairs = np.stack(np.broadcast_arrays(*numbers), -1).reshape(-1, 2).tolist()
    parts = [op.FULLY_CONNECTED(_matrix(left, i), _matrix(right, j), None) for i, j in pairs]
    return viewed(joined(parts, 0), out.shape)


def _matrices(value: Value, transposed: bool) -> Operand:
    stack = viewed(value, (merged_size(value.shape[:-2]), *value.shape[-2:]))
    return op.TRANSPOSE(stack, [0, 2, 1]) if transposed else stack


def _matrix(stack: Operand, number: int) -> Operand:
    return viewed(sliced(stack, 0, number, 1), stack.type.shape[1:])
