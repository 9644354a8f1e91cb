"""The CPU backend of onert 0.1.0. A case that it runs with wrong values counts as refused."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.ops.constants import ints
from circlepass.ops.table import COMPARISONS, REDUCTIONS
from circlepass.ops.versions import data_operand
from circlepass.passes.legalize import sharing
from circlepass.passes.legalize.circle_norms import RMS_NORM_RANKS
from circlepass.passes.legalize.plain_forms import lacks_options
from circlepass.rewrite import Rewrite
from circlepass.rewrite.build import attributes_of
from circlepass.rewrite.policy import Preferences
from circlepass.targets.limits import (
    DENSE_WEIGHTS,
    EMBEDDED_CONSTANTS,
    ONE_DEQUANTIZE_SCALE,
    PLAIN_STRIDED_SLICE,
    has_type,
    int32_indices,
    is_hybrid,
    max_rank,
    with_bias,
)
from circlepass.targets.onert.flattening import REASON, flattening_shows, no_new_flattening
from circlepass.targets.onert.runner import RUNTIME
from circlepass.targets.target import ANY, Limit, Target

_REDUCTIONS = " ".join(sorted(REDUCTIONS))
_COMPARISONS = " ".join(sorted(COMPARISONS))
# What has a kernel for uint8 and none for int8, and computes the same in both.
_ONLY_UNSIGNED = (
    f"{_COMPARISONS} ARG_MAX ARG_MIN BATCH_TO_SPACE_ND GATHER MAXIMUM MAX_POOL_2D MINIMUM SLICE "
    "SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT TRANSPOSE"
)


def _dtype(node: Node) -> str:
    return data_operand(node).type.dtype


def _has_odd_hybrid_weights(node: Node) -> bool:
    """The kernel of CONV_2D wants a scale per channel, and that of FULLY_CONNECTED only one."""
    if not is_hybrid(node):
        return False
    wanted = {"CONV_2D": True, "FULLY_CONNECTED": False}.get(node.op)
    return node.input(1).type.dtype != "INT8" or node.input(1).type.has_many_scales != wanted


def _drops_odd_axes(node: Node) -> bool:
    before, after = node.input(0).shape, node.output.shape
    return len(before) == 4 and len(after) in (2, 3) and after not in (before[::3], before[:3])


def _has_odd_bias(node: Node) -> bool:
    bias = node.optional_input(2)
    return len(node.inputs) < 3 or (bias is not None and bias.type.rank != 1)


def _is_wrong_quantize(node: Node) -> bool:
    types = _dtype(node), node.output.type.dtype
    return types not in (("FLOAT32", "UINT8"), ("INT8", "UINT8"), ("UINT8", "INT8"))


def _guard(rewrite: Rewrite) -> None:
    no_new_flattening(rewrite)
    sharing.no_new_sharing(rewrite)


TARGET = Target(
    "onert",
    operators={
        ANY: "RESHAPE SQUEEZE EXPAND_DIMS SHAPE RANK IF WHILE CUSTOM(TFLite_Detection_PostProcess)",
        "FLOAT32": "ABS BATCH_MATMUL COS DIV ELU EXP FLOOR GELU LEAKY_RELU LOG POW RELU RELU6 "
        "REVERSE_V2 RMS_NORM ROPE ROUND RSQRT SELECT SELECT_V2 SIN SQRT SQUARE SQUARED_DIFFERENCE "
        "TILE",
        "FLOAT32 UINT8": "L2_NORMALIZATION LOGISTIC LOG_SOFTMAX MEAN TANH",
        "FLOAT32 INT8 UINT8": f"{_ONLY_UNSIGNED} ADD SUB MUL AVERAGE_POOL_2D CONCATENATION CONV_2D "
        "DEPTHWISE_CONV_2D DEPTH_TO_SPACE FULLY_CONNECTED PAD PADV2 QUANTIZE RESIZE_BILINEAR "
        "SOFTMAX",
        "FLOAT32 INT32": "ADD_N ARG_MAX ARG_MIN BROADCAST_TO FLOOR_DIV GATHER MINIMUM PACK RANGE "
        "REDUCE_MAX REDUCE_PROD SUM TRANSPOSE UNPACK ZEROS_LIKE",
        "FLOAT32 INT32 INT64": f"{_COMPARISONS} ADD SUB MUL CAST CONCATENATION DEPTH_TO_SPACE FILL "
        "NEG SPLIT STRIDED_SLICE",
        "FLOAT32 INT64": "FLOOR_MOD",
        "INT8 UINT8": "DEQUANTIZE",
        "INT32": "ONE_HOT",
        "UINT8": "CAST",
        "BOOL": "CAST EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY",
    },
    limits=[
        DENSE_WEIGHTS,
        Limit(
            "FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D BATCH_MATMUL",
            _has_odd_hybrid_weights,
            "it has float inputs, and weights that are quantised in a way that the kernel misreads",
            "expand_quantized_weights",
        ),
        Limit(
            "FULLY_CONNECTED",
            lambda node: _dtype(node) == "INT8",
            "onert does not take it in int8",
            "fc_to_conv compute_in_float",
        ),
        Limit(
            "FULLY_CONNECTED",
            lambda node: _dtype(node) == "UINT8" and node.input(1).type.has_many_scales,
            "its uint8 weights have a scale per channel",
            is_silent=True,
        ),
        Limit(
            "FULLY_CONNECTED", _has_odd_bias, "it has no slot for a flat bias", "use_plain_forms"
        ),
        Limit("FULLY_CONNECTED", flattening_shows, REASON, "fc_to_rank2"),
        Limit(
            "FULLY_CONNECTED",
            lambda node: node.input(0).type.rank < 2,
            "its input is a vector",
            "fc_to_rank2",
        ),
        with_bias("CONV_2D DEPTHWISE_CONV_2D"),
        Limit(
            "CONV_2D",
            lambda node: node.input(0).shape[-1:] not in (node.input(1).shape[-1:], (-1,), ()),
            "it has groups",
            "decompose_grouped_conv",
        ),
        Limit(
            "BATCH_MATMUL",
            lambda node: node.input(0).is_constant,
            "its first operand is constant",
            "fold_constants use_plain_forms",
        ),
        Limit(
            _ONLY_UNSIGNED,
            lambda node: _dtype(node) == "INT8",
            "onert takes it in uint8, but not in int8",
            "compute_in_uint8",
        ),
        Limit(
            "QUANTIZE",
            _is_wrong_quantize,
            "the kernel writes int8 only from uint8",
            "compute_in_uint8",
        ),
        ONE_DEQUANTIZE_SCALE,
        Limit(
            "RESIZE_BILINEAR",
            lambda node: _dtype(node) == "INT8" and node.options["half_pixel_centers"],
            "the int8 kernel is wrong with half_pixel_centers",
            "compute_in_float",
        ),
        Limit(
            "RMS_NORM",
            lambda node: (
                node.input(0).type.rank not in RMS_NORM_RANKS or not node.options["epsilon"]
            ),
            "its rank is not 3 or 4, or its epsilon is 0",
            "decompose_circle_ops",
        ),
        Limit(
            "ROPE",
            lambda node: any(value.type.rank != 4 for value in node.operands),
            "the rank of its tables is not 4",
            "decompose_circle_ops",
        ),
        Limit(_REDUCTIONS, _drops_odd_axes, "it drops inner axes of rank 4", "use_plain_forms"),
        Limit(
            "TRANSPOSE",
            lambda node: min(ints(node.input(1)) or (0,)) < 0,
            "its permutation has a negative axis",
            "use_plain_forms",
        ),
        Limit(
            "RESHAPE",
            lambda node: node.optional_input(1) is None,
            "its shape is no operand",
            "use_plain_forms",
        ),
        PLAIN_STRIDED_SLICE,
        Limit("GATHER", lambda node: node.options["batch_dims"], "it has batch dimensions"),
        int32_indices("PAD PADV2"),
        Limit(
            "SELECT",
            lambda node: node.input(0).type.rank != node.output.type.rank,
            "its condition has a lower rank",
            "select_to_v2",
        ),
        Limit(
            "REVERSE_V2",
            lambda node: node.input(1).type.size != 1,
            "it reverses several axes",
            "decompose_reverse",
        ),
        Limit(
            "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
            lambda node: node.input(0).type.rank != 4,
            "its rank is not 4",
            "fuse_dilation decompose_space_to_batch",
        ),
        max_rank(
            f"{_REDUCTIONS} {_COMPARISONS} BATCH_MATMUL FLOOR_DIV MAXIMUM MINIMUM PAD PADV2 POW "
            "SELECT SELECT_V2 SLICE SQUARED_DIFFERENCE",
            4,
        ),
        max_rank("STRIDED_SLICE", 5),
        max_rank(ANY, 6),
        Limit(
            ANY,
            lambda node: any(v.type.size == 0 and v.producer is None for v in node.operands),
            "it has an empty constant",
            "use_plain_forms remove_identities merge_concatenations",
        ),
        EMBEDDED_CONSTANTS,
        Limit(ANY, has_type(0, "STRING"), "onert has no strings"),
        Limit(
            "CUSTOM",
            lambda node: (attributes_of(node) or {}).get("num_classes") != 1,
            "onert detects only one class; `extract` can cut the post-processing off",
        ),
        Limit(ANY, lacks_options, "the file leaves out its options", "use_plain_forms"),
        Limit(ANY, sharing.is_overwritten, sharing.REASON, "copy_shared_results"),
    ],
    formats=("circle", "tflite"),
    survivable=[sharing.REASON],
    prepare="embed_constants fuse_rope",
    guard=_guard,
    prefers=Preferences(is_vectorised=True),
    runtime=RUNTIME,
)
