"""What LiteRT 2.3's Qualcomm plug-in compiles for the NPU of an SM8650, and computes right."""

from __future__ import annotations

from circlepass.ir import UNKNOWN, Node
from circlepass.ops.constants import ints
from circlepass.ops.windows import windows_of
from circlepass.passes.legalize.indexing import ends_beyond_axis
from circlepass.rewrite import Rewrite, require
from circlepass.targets.hexagon.faults import FAULTS, TO_SLICES
from circlepass.targets.hexagon.runner import RUNTIME
from circlepass.targets.limits import (
    DENSE_WEIGHTS,
    FIXED_SHAPES,
    ONE_DEQUANTIZE_SCALE,
    PLAIN_STRIDED_SLICE,
    computed,
    has_type,
    int32_indices,
    is_hybrid,
    max_rank,
)
from circlepass.targets.replacers import UNROLL
from circlepass.targets.target import ANY, Limit, Target

_REAL = "FLOAT32 FLOAT16 INT8 UINT8"
_CONVOLUTIONS = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV"
_ARITHMETIC = "ADD SUB MUL DIV"
_SPLITS = "SPLIT SPLIT_V UNPACK"
_UNREAD = "nothing reads one of its parts"
_CASTS = {
    "FLOAT32": ("FLOAT32", "FLOAT16", "UINT8", "INT32"),
    "FLOAT16": ("FLOAT32",),
    "UINT8": ("FLOAT16", "INT32", "BOOL"),
    "INT16": ("INT32",),
    "INT32": ("FLOAT32", "FLOAT16", "INT32", "INT64"),
    "INT64": ("INT32",),
    "BOOL": ("FLOAT32", "FLOAT16", "UINT8", "INT32"),
}


def _lacks_scale(node: Node) -> bool:
    tensor = node.output.type
    if node.op == "CAST" or tensor.quant or tensor.dtype not in ("INT8", "UINT8", "INT16"):
        return False
    return (node.op, tensor.dtype) != ("RESHAPE", "UINT8")


def _has_odd_weights(node: Node) -> bool:
    weights = node.input(1).type
    allowed = ("INT8", "UINT8", "INT4") if node.op == "FULLY_CONNECTED" else ("INT8", "UINT8")
    return node.output.type.is_quantized and weights.dtype not in allowed


def _is_odd_hybrid(node: Node) -> bool:
    return is_hybrid(node) and (node.op, node.input(1).type.dtype) != ("FULLY_CONNECTED", "INT8")


def _has_odd_activation(node: Node) -> bool:
    dtype = node.output.type.dtype
    if dtype == "INT16":
        return node.activation in ("RELU6", "RELU_N1_TO_1")
    return (dtype, node.activation) == ("INT32", "RELU")


def _is_cropped_otherwise(node: Node) -> bool:
    """The plug-in takes the padding of a convolution over the input, and not over the result."""
    padding = node.options["padding"]
    for window, size, result in zip(
        windows_of(node), node.input(2).shape[1:3], node.output.shape[1:3]
    ):
        cropped = sum(window.padding(size, window.places(size, padding)))
        whole = (size - 1) * window.stride + window.size - cropped
        is_same = cropped == sum(window.padding(result, size))
        if UNKNOWN not in (size, result) and not (is_same and 0 <= result - whole < window.stride):
            return True
    return False


def _lies_between_reshapes(node: Node) -> bool:
    """The compiler drops both if they change only the last axis, though the depth then differs."""
    before, after = node.input(0).made_by("RESHAPE"), node.output.users
    if before is None or (shape := before.input(0).shape)[-1:] == node.input(1).shape[-1:]:
        return False
    return any(user.op == "RESHAPE" and user.output.shape[:-1] == shape[:-1] for user in after)


def _has_unread_part(node: Node) -> bool:
    """A node has no origins, and not all its readers, while guards look at its rewrite."""
    return bool(node.origins) and not all(part.uses for part in node.outputs)


def _no_unread_part(rewrite: Rewrite) -> None:
    for node in rewrite.added:
        if node.op in _SPLITS.split():
            is_read = all(part.uses or part in rewrite.new for part in node.outputs)
            require(is_read, f"Hexagon would refuse its {node.op}: {_UNREAD}")


def _is_unknown_cast(node: Node) -> bool:
    return node.output.type.dtype not in _CASTS.get(node.input(0).type.dtype, ())


def _only_in(limit: Limit, *dtypes: str) -> Limit:
    return limit._replace(applies=lambda node: has_type(0, *dtypes)(node) and limit.applies(node))


TARGET = Target(
    "Hexagon",
    operators={
        ANY: "CAST",
        "FLOAT32 FLOAT16": "CEIL CONV_3D COS EXP FLOOR FLOOR_DIV NEG POW ROUND SIGN SIN SQUARE",
        "FLOAT32 FLOAT16 INT32": "ADD_N CUMSUM SCATTER_ND",
        "FLOAT32 FLOAT16 UINT8": "LOG_SOFTMAX",
        _REAL: "ARG_MIN BATCH_TO_SPACE_ND DEPTH_TO_SPACE ELU "
        "HARD_SWISH L2_NORMALIZATION LOG PACK PADV2 PRELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 "
        "RESIZE_NEAREST_NEIGHBOR SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQUARED_DIFFERENCE SQUEEZE",
        f"{_REAL} INT32": "ABS ARG_MAX EQUAL GATHER_ND MINIMUM NOT_EQUAL REDUCE_MIN TILE",
        f"{_REAL} INT16": "AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D DEQUANTIZE "
        "FULLY_CONNECTED GELU LEAKY_RELU "
        "LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PAD QUANTIZE RELU RESIZE_BILINEAR RSQRT SOFTMAX SQRT "
        "TANH TRANSPOSE_CONV UNPACK",
        f"{_REAL} INT16 INT32": f"{_ARITHMETIC} BROADCAST_TO CONCATENATION EMBEDDING_LOOKUP GATHER "
        "GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM REDUCE_MAX RESHAPE REVERSE_V2 SELECT "
        "SELECT_V2 SLICE SPLIT SPLIT_V STRIDED_SLICE SUM TRANSPOSE",
        "INT32": "FLOOR_MOD ONE_HOT",
        "BOOL": "BROADCAST_TO CONCATENATION LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL "
        "REDUCE_ANY RESHAPE TILE TRANSPOSE",
    },
    limits=[
        FIXED_SHAPES,
        Limit(ANY, _lacks_scale, "its small integers have no scale"),
        Limit(
            ANY,
            lambda node: [value for value in node.outputs if 0 in value.shape],
            "a result of it is empty",
            "decompose_split_v",
        ),
        DENSE_WEIGHTS,
        ONE_DEQUANTIZE_SCALE,
        Limit(
            f"{_CONVOLUTIONS} FULLY_CONNECTED BATCH_MATMUL EMBEDDING_LOOKUP",
            _is_odd_hybrid,
            "it has quantised weights and a float result",
            "expand_quantized_weights",
        ),
        Limit(
            f"{_CONVOLUTIONS} FULLY_CONNECTED",
            _has_odd_weights,
            "it does not read this kind of weights",
            "widen_weights",
        ),
        Limit(
            f"{_ARITHMETIC} {_CONVOLUTIONS} FULLY_CONNECTED",
            _has_odd_activation,
            "it has no such activation in this type",
            "decompose_activation",
        ),
        Limit(
            "SLICE STRIDED_SLICE TRANSPOSE TILE PAD PADV2 MIRROR_PAD REVERSE_V2 MEAN SUM "
            "REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY ARG_MAX ARG_MIN CUMSUM SPLIT_V ONE_HOT "
            "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
            computed(1, 2, 3),
            "its parameters are computed at run time",
            UNROLL,
        ),
        Limit("SPLIT", computed(0), "its parameters are computed at run time", UNROLL),
        int32_indices("GATHER GATHER_ND SLICE STRIDED_SLICE"),
        Limit("CAST", _is_unknown_cast, "it has no cast between these types", "decompose_cast"),
        Limit(
            "ARG_MAX ARG_MIN",
            lambda node: node.output.type.dtype == "INT64",
            "its result is int64",
            "narrow_arg_max",
        ),
        Limit(
            "ONE_HOT",
            has_type(2, "INT32", "INT64", "BOOL"),
            "it writes no floats",
            "decompose_one_hot",
        ),
        Limit("SCATTER_ND", has_type(1, "INT64", "BOOL"), "it does not scatter this type"),
        Limit("GATHER", lambda node: node.options["batch_dims"], "it has batch dimensions"),
        Limit(
            "GATHER",
            lambda node: node.output.shape and not node.input(1).shape,
            "its index is a scalar",
            "gather_to_slice flatten_gather",
        ),
        PLAIN_STRIDED_SLICE,
        Limit("STRIDED_SLICE", ends_beyond_axis, "it ends beyond an axis", "gather_to_slice"),
        Limit(
            "STRIDED_SLICE UNPACK",
            lambda node: not node.outputs[0].shape,
            "its result is a scalar",
            "gather_to_slice unpack_to_split",
        ),
        Limit("SPLIT", lambda node: len(node.outputs) == 1, "it has one part", TO_SLICES),
        Limit(
            _SPLITS,
            _has_unread_part,
            _UNREAD,
            f"{TO_SLICES} unpack_to_split",
        ),
        Limit(
            "FULLY_CONNECTED",
            _lies_between_reshapes,
            "it fails between two RESHAPEs of the last axis",
            "fc_to_conv",
        ),
        Limit(
            "DEPTHWISE_CONV_2D AVERAGE_POOL_2D",
            has_type(0, "INT16"),
            "Hexagon does not take it in int16",
            "compute_layer_in_float",
        ),
        Limit(
            "BATCH_MATMUL",
            lambda node: node.input(1).type.has_many_scales,
            "it has a scale per channel",
            "bmm_to_fc",
        ),
        Limit(
            "TRANSPOSE",
            lambda node: min(ints(node.input(1)) or (0,)) < 0,
            "its permutation has a negative axis",
            "use_plain_forms",
        ),
        Limit(
            "REVERSE_V2",
            lambda node: node.input(1).type.size > 1,
            "it reverses several axes",
            "decompose_reverse",
        ),
        Limit(
            "SELECT",
            lambda node: node.input(0).type.rank == 1 < node.output.type.rank,
            "its condition picks rows",
            "select_to_v2",
        ),
        Limit(
            "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
            lambda node: node.input(0).type.rank != 4,
            "its rank is not 4",
            "fuse_dilation decompose_space_to_batch",
        ),
        Limit(
            "CUMSUM",
            lambda node: (
                node.output.type.is_float and (node.options["reverse"] or node.options["exclusive"])
            ),
            "it is reversed or exclusive",
        ),
        Limit(
            "TRANSPOSE_CONV",
            _is_cropped_otherwise,
            "its padding does not follow from its input's size",
            "crop_transpose_conv decompose_transpose_conv",
        ),
        Limit(
            "MAXIMUM MINIMUM",
            lambda node: any(v.type.quant != node.output.type.quant for v in node.operands),
            "its operands and its result differ in scale",
        ),
        Limit(
            "BATCH_MATMUL",
            lambda node: (
                node.output.type.dtype == "INT16"
                and node.input(1).type.dtype == "INT16"
                and node.input(1).type.rank > 2
            ),
            "it multiplies batches of int16",
            "compute_in_float",
        ),
        max_rank(
            "ARG_MAX ARG_MIN CEIL COS ELU EQUAL FLOOR FLOOR_DIV FLOOR_MOD HARD_SWISH "
            "L2_NORMALIZATION LOG LOG_SOFTMAX MIRROR_PAD NEG "
            "ROUND SIGN SIN SQUARED_DIFFERENCE TANH",
            4,
        ),
        _only_in(max_rank("MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN", 4), "FLOAT32", "FLOAT16"),
        _only_in(max_rank("BATCH_MATMUL", 4), "INT8"),
        max_rank(ANY, 5),
        *FAULTS,
    ],
    guard=_no_unread_part,
    runtime=RUNTIME,
    finish="fit_float16",
    fixed_sizes=True,
)
