"""Coral's Edge TPU, from the table of operators that Coral publishes. Its compiler is closed."""

from __future__ import annotations

import math

from circlepass.ir import Node
from circlepass.ops.constants import ints
from circlepass.targets.limits import (
    DENSE_WEIGHTS,
    FIXED_SHAPES,
    NO_FLOATS,
    PLAIN_LSTM,
    PLAIN_STRIDED_SLICE,
    computed,
    has_type,
)
from circlepass.targets.target import ANY, Limit, Target

_WITH_WEIGHTS = "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV"
_MAX_SOFTMAX = 16_000


def _has_a_fourth_axis(node: Node) -> bool:
    tensors = (v for v in (*node.operands, *node.outputs) if not v.is_constant)
    return any(math.prod(value.shape[:-3]) != 1 for value in tensors)


def _has_rows(node: Node) -> bool:
    return math.prod(node.output.shape[:-1]) != 1


def _joins_a_constant(node: Node) -> bool:
    constants = [value.array for value in node.operands if value.array is not None]
    zero = node.output.type.quant.zero_point[0] if node.output.type.quant else 0
    return bool(constants) and (len(node.inputs) != 2 or any((c != zero).any() for c in constants))


def _axes(node: Node) -> set[int]:
    rank = node.input(0).type.rank
    return {axis % rank for axis in ints(node.input(1)) or () if rank}


def _reduces_odd_depth(node: Node) -> bool:
    shape = node.input(0).shape
    return len(shape) - 1 in _axes(node) and shape[-1] % 4 != 0


def _changes_the_batch(node: Node) -> bool:
    x = node.input(node.op == "SPLIT")
    if node.op == "TRANSPOSE":
        return x.type.rank > 3 and (ints(node.input(1)) or (0,))[0] % x.type.rank != 0
    if node.op == "PACK":
        return not node.options["axis"] % node.output.type.rank
    return x.type.rank > 1 and x.shape[:1] != node.outputs[0].shape[:1]


def _reduces_the_batch(node: Node) -> bool:
    return node.input(0).type.rank > 1 and 0 in _axes(node)


TARGET = Target(
    "the Edge TPU",
    operators={
        ANY: "CUSTOM(edgetpu-custom-op) QUANTIZE DEQUANTIZE",
        "INT8 UINT8": f"{_WITH_WEIGHTS} ADD AVERAGE_POOL_2D CONCATENATION EXPAND_DIMS "
        "L2_NORMALIZATION LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL PACK PAD PRELU REDUCE_MAX "
        "REDUCE_MIN RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT "
        "SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH "
        "TRANSPOSE UNIDIRECTIONAL_SEQUENCE_LSTM",
    },
    limits=[
        NO_FLOATS,
        FIXED_SHAPES,
        DENSE_WEIGHTS,
        PLAIN_LSTM,
        Limit(ANY, _has_a_fourth_axis, "more than its last three axes are longer than 1"),
        Limit(
            _WITH_WEIGHTS,
            has_type(1, "INT16", "INT4", "INT2"),
            "its weights do not have 8 bits",
            "widen_weights",
        ),
        Limit(
            "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
            computed(1, 2),
            "its weights are not constant",
        ),
        Limit(
            "MEAN PAD SLICE STRIDED_SLICE SUM TRANSPOSE",
            computed(1, 2, 3),
            "its parameters are computed at run time",
        ),
        Limit(
            "AVERAGE_POOL_2D MAX_POOL_2D CONCATENATION",
            lambda node: node.activation != "NONE",
            "it fuses no activation",
            "decompose_activation",
        ),
        Limit("CONCATENATION", _joins_a_constant, "a constant may only be zeros beside one tensor"),
        Limit(
            "CONV_2D DEPTHWISE_CONV_2D",
            lambda node: node.options["dilation_w_factor"] != node.options["dilation_h_factor"],
            "its two dilations differ",
            "match_dilations",
        ),
        Limit("FULLY_CONNECTED", _has_rows, "its result has several rows", "fc_to_conv"),
        Limit(
            "SOFTMAX",
            lambda node: _has_rows(node) or node.output.type.size > _MAX_SOFTMAX,
            f"it is not over one row of at most {_MAX_SOFTMAX:,} numbers",
        ),
        Limit(
            "MEAN SUM REDUCE_MAX REDUCE_MIN",
            _reduces_the_batch,
            "it reduces the batch",
            "flatten_reduction",
        ),
        Limit(
            "MEAN",
            _reduces_odd_depth,
            "it reduces a depth that is no multiple of 4",
            "flatten_reduction",
        ),
        Limit(
            "PACK PAD SPLIT TRANSPOSE",
            _changes_the_batch,
            "it works on the batch axis",
            "decompose_pack raise_rank",
        ),
        Limit(
            "PRELU",
            lambda node: math.prod(node.input(1).shape[:-1]) != 1,
            "its slope varies along more than the channels",
            "decompose_leaky_relu",
        ),
        Limit(
            "SQUEEZE",
            lambda node: node.input(0).shape[-node.output.type.rank :] != node.output.shape,
            "it drops an axis that does not lead",
            "view_to_reshape",
        ),
        PLAIN_STRIDED_SLICE,
        Limit(
            "STRIDED_SLICE",
            lambda node: set(ints(node.input(3)) or ()) != {1},
            "it has strides",
            "decompose_strided_slice",
        ),
    ],
    fixed_sizes=True,
    is_table_only=True,
)
