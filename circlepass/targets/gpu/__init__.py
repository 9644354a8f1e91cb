"""LiteRT's GPU accelerator, as release 2.4.1 was measured to behave."""

from __future__ import annotations

import math

from circlepass.formats.tensors import planned_shape
from circlepass.ir import Node
from circlepass.ops.constants import ints
from circlepass.ops.table import BINARY, COMPARISONS
from circlepass.passes.legalize.indexing import ends_beyond_axis
from circlepass.targets.gpu.faults import FAULTS
from circlepass.targets.gpu.fusions import no_new_faults
from circlepass.targets.gpu.layout import (
    RANK,
    held,
    is_misaligned,
    is_packed,
    is_stored,
    run_time_operands,
)
from circlepass.targets.gpu.runner import RUNTIME
from circlepass.targets.limits import (
    FIXED_SHAPES,
    PLAIN_STRIDED_SLICE,
    computed,
    int32_indices,
    max_rank,
    max_versions,
)
from circlepass.targets.replacers import EXPAND_WEIGHTS, FOLD, replacing
from circlepass.targets.target import ANY, Limit, Target
from circlepass.targets.tflite import XNNPACK

_COMPARISONS = " ".join(sorted(COMPARISONS))
_BINARY = " ".join(sorted(BINARY))
_FLOAT_FUNCTIONS = (
    "CEIL COS ELU EXP FLOOR GELU LOG LOGISTIC ROUND RSQRT SIN SQRT SQUARE TANH HARD_SWISH "
    "LEAKY_RELU RELU RELU6 RELU_N1_TO_1 SOFTMAX AVERAGE_POOL_2D MAX_POOL_2D DEPTH_TO_SPACE "
    "SPACE_TO_DEPTH QUANTIZE"
)
_REDUCTIONS = "SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD"
_PADS = "PAD PADV2 MIRROR_PAD"
_RESIZES = "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"
_WITH_PARAMETERS = (
    f"RESHAPE TRANSPOSE TILE MEAN {_REDUCTIONS} REDUCE_ANY REDUCE_ALL {_PADS} {_RESIZES} SLICE "
    "STRIDED_SLICE REVERSE_V2 ARG_MAX CUMSUM SPLIT_V ONE_HOT TOPK_V2"
)
_LAYERS = "FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV"
_MEDIAPIPE = (
    "CUSTOM(Convolution2DTransposeBias) CUSTOM(MaxPoolingWithArgmax2D) CUSTOM(MaxUnpooling2D) "
    "CUSTOM(Resampler)"
)
_FLOATS = "FLOAT32 FLOAT16"
_REALS = f"{_FLOATS} INT8 UINT8"  # it computes quantised tensors in float

_NEWEST_VERSIONS = {
    1: "SELECT SELECT_V2 PRELU RESHAPE CUMSUM",
    2: f"SUB DIV STRIDED_SLICE RELU RELU6 TANH LOGISTIC RSQRT AVERAGE_POOL_2D MAX_POOL_2D "
    f"SPACE_TO_DEPTH {_COMPARISONS}",
    3: f"TRANSPOSE_CONV {_RESIZES}",
    4: "QUANTIZE",
    5: "PAD PADV2",
    6: "CONV_2D DEPTHWISE_CONV_2D CONCATENATION DEQUANTIZE",
}


def _is_precomputable(node: Node) -> bool:
    return node.op not in ("DEQUANTIZE", "DENSIFY") and not run_time_operands(node)


def _broadcasts_a_scalar(node: Node) -> bool:
    ranks = {value.type.rank for value in node.operands}
    return run_time_operands(node) == 2 and len(ranks) == 2 and 0 in ranks


def _has_boolean_scalar(node: Node) -> bool:
    return any(v.is_constant and (v.type.dtype, v.type.size) == ("BOOL", 1) for v in node.operands)


def _has_broadcast_branch(node: Node) -> bool:
    shapes = (node.output.shape, (), (1,))
    return any(value.shape not in shapes for value in node.operands[1:])


def _has_unequal_batches(node: Node) -> bool:
    x, y = (planned_shape(value) for value in node.operands)
    return math.prod(x[:-2]) != math.prod(y[:-2]) and not (is_stored(node.input(1)) and len(y) == 2)


def _has_unusual_slope(node: Node) -> bool:
    """It takes one for each channel, or for each element of one image."""
    image, slope = held(planned_shape(node.input(0))), node.input(1).shape
    if not is_stored(node.input(1)) or not slope:
        return True
    if math.prod(slope[:-1]) == 1:
        return slope[-1] != image[-1]
    return len(slope) < 3 or image != (1, *slope[-3:]) or math.prod(slope[:-3]) > 1


def _misstates_multiplier(node: Node) -> bool:
    return bool(node.input(0).shape[-1] * node.options["depth_multiplier"] != node.output.shape[-1])


def _misreads_constant(node: Node) -> bool:
    """The constant is aligned at its last axis, and the result at its first."""
    source = node.input(0)
    return source.is_constant and source.type.is_quantized and is_misaligned(source, RANK)


def _gives_other_type(node: Node) -> bool:
    wanted = {"QUANTIZE": ("INT8", "UINT8"), "ONE_HOT": ("FLOAT32",), "ARG_MAX": ("INT32",)}
    return node.output.type.dtype not in wanted[node.op]


_REFUSED = [
    FIXED_SHAPES,
    max_rank(ANY, 4),
    Limit(ANY, _is_precomputable, "all its operands are constant", f"{FOLD} {EXPAND_WEIGHTS}"),
    Limit(_WITH_PARAMETERS, computed(1, 2, 3), "its parameters are computed at run time", FOLD),
    Limit("LSTM", lambda node: any(v.is_variable for v in node.operands), "it keeps state"),
    Limit("RESHAPE", lambda node: not node.output.shape, "its result is a scalar"),
    Limit("QUANTIZE ONE_HOT ARG_MAX", _gives_other_type, "it cannot give that type", replacing),
    Limit("CAST", lambda node: node.output.type.dtype == "INT64", "it cannot give int64"),
    Limit(
        "DEQUANTIZE",
        lambda node: not is_packed(node.output) and node.input(0).type.is_float,
        "it reads float16 that is computed at run time",
    ),
    Limit(
        "DEQUANTIZE",
        lambda n: n.input(0).is_constant and not is_packed(n.output) and n.output.type.rank < 2,
        "it reads a quantised vector",
        EXPAND_WEIGHTS,
    ),
    Limit(
        "DEQUANTIZE",
        _misreads_constant,
        "it reads quantised weights of rank 2 or 3",
        EXPAND_WEIGHTS,
    ),
    Limit(
        _BINARY,
        lambda node: node.input(0) is node.input(1) and node.op not in ("ADD", "MUL"),
        "it has one tensor as both operands",
        "copy_input",
    ),
    Limit(_BINARY, _broadcasts_a_scalar, "it broadcasts a computed scalar", "raise_rank"),
    Limit(_BINARY, _has_boolean_scalar, "its constant is one boolean", "decompose_logical"),
    Limit("ADD_N", lambda node: len(node.inputs) != 2, "it adds more than two", "decompose_add_n"),
    Limit(
        _LAYERS,
        lambda node: run_time_operands(node) > 2,
        "its weights and its bias are both computed at run time",
        f"{EXPAND_WEIGHTS} decompose_bias",
    ),
    Limit(
        "TRANSPOSE_CONV",
        lambda node: (bias := node.optional_input(3)) and not is_stored(bias),
        "its bias is computed at run time",
        f"{EXPAND_WEIGHTS} decompose_bias",
    ),
    Limit(
        "TRANSPOSE_CONV",
        lambda node: node.activation != "NONE",
        "it has a fused activation",
        "decompose_activation",
    ),
    Limit(
        "FULLY_CONNECTED",
        lambda node: is_stored(node.input(0)),
        "its input is constant",
        "fc_to_bmm",
    ),
    Limit(
        "FULLY_CONNECTED",
        lambda node: node.input(1).type.dtype == "UINT8",
        "its weights are uint8",
        "fc_to_conv",
    ),
    Limit(
        "DEPTHWISE_CONV_2D",
        _misstates_multiplier,
        "it misstates its depth multiplier",
        "use_plain_forms",
    ),
    Limit(
        "BATCH_MATMUL",
        lambda node: is_stored(node.input(0)),
        "its left side is constant",
        f"{EXPAND_WEIGHTS} use_plain_forms",
    ),
    Limit(
        "BATCH_MATMUL",
        _has_unequal_batches,
        "it broadcasts a batch",
        "bmm_to_fc explicit_broadcast",
    ),
    Limit("PRELU", _has_unusual_slope, "its slope is not one for each channel", replacing),
    Limit("SELECT SELECT_V2", _has_broadcast_branch, "it broadcasts", "explicit_broadcast"),
    Limit("SOFTMAX", lambda n: n.options["beta"] != 1, "beta is not 1", "decompose_softmax"),
    Limit(
        "MIRROR_PAD",
        lambda node: node.options["mode"] != "REFLECT",
        "it does not reflect",
        "lower_to_gather",
    ),
    Limit(_PADS, lambda node: node.output.type.rank < 3, "its rank is below 3", "raise_rank"),
    Limit("TRANSPOSE", lambda n: n.output.type.rank < 2, "it reads a vector", "remove_identities"),
    Limit(
        "SPACE_TO_DEPTH DEPTH_TO_SPACE",
        lambda node: node.options["block_size"] == 1,
        "its block is of one element",
        "decompose_space_to_depth",
    ),
    Limit("ONE_HOT", lambda n: n.options["axis"] != -1, "its axis is not -1", "decompose_one_hot"),
    int32_indices(f"GATHER SLICE {_PADS}"),
    Limit(
        "GATHER",
        lambda node: node.input(1).type.rank != 1,
        "its indices are not a vector",
        lambda node: "flatten_gather" if node.input(1).shape else "gather_to_slice flatten_gather",
    ),
    Limit(
        "GATHER EMBEDDING_LOOKUP",
        lambda node: any(map(is_packed, node.operands)),
        "its table is float16",
        EXPAND_WEIGHTS,
    ),
    Limit("EMBEDDING_LOOKUP", computed(1), "its table is computed at run time", replacing),
    Limit(
        "DYNAMIC_UPDATE_SLICE",
        lambda node: node.input(2).is_constant,
        "its place is constant",
        replacing,
    ),
    Limit(
        "SLICE",
        lambda node: not (node.input(0).type.is_static or node.output.type.is_static),
        "its result has an open dimension, so LiteRT allocates it at run time",
        "slice_to_strided_slice",
    ),
    PLAIN_STRIDED_SLICE,
    Limit(
        "STRIDED_SLICE",
        lambda node: node.options["shrink_axis_mask"] or ends_beyond_axis(node),
        "it drops an axis, or a bound lies beyond one",
        "gather_to_slice",
    ),
    Limit(
        "STRIDED_SLICE",
        lambda node: min(ints(node.input(3)) or (0,)) < 0,
        "a stride is negative",
        "decompose_strided_slice",
    ),
    *max_versions(_NEWEST_VERSIONS),
]

TARGET = Target(
    "the GPU delegate",
    operators={
        _FLOATS: "CUMSUM ATAN2 TOPK_V2",
        _REALS: f"{_FLOAT_FUNCTIONS} {_LAYERS} {_PADS} {_RESIZES} {_MEDIAPIPE} MEAN PRELU POW "
        "ADD_N SQUARED_DIFFERENCE BATCH_MATMUL SPLIT SPLIT_V UNPACK DEQUANTIZE DENSIFY LSTM",
        f"{_REALS} INT4": "EMBEDDING_LOOKUP",
        f"{_REALS} INT32": "ADD SUB MUL DIV ARG_MAX SIGN SUM",
        f"{_FLOATS} INT32": "FLOOR_DIV FLOOR_MOD REDUCE_PROD",
        f"{_FLOATS} INT32 INT16": "NEG",
        f"{_REALS} INT32 INT16": f"{_COMPARISONS} ABS MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN "
        "PACK STRIDED_SLICE TILE",
        f"{_REALS} INT32 INT16 BOOL": "CAST CONCATENATION GATHER RESHAPE REVERSE_V2 SLICE "
        "TRANSPOSE SELECT SELECT_V2 DYNAMIC_UPDATE_SLICE",
        "BOOL": "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL EQUAL NOT_EQUAL",
        "INT32": "ONE_HOT RIGHT_SHIFT",
    },
    limits=[*_REFUSED, *FAULTS],
    fixed_sizes=True,
    prefers=XNNPACK._replace(pairs_directions=False),  # what it refuses falls back to XNNPACK
    runtime=RUNTIME,
    guard=no_new_faults,
    finish="fit_float16",
)
