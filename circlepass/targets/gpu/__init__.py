"""The GPU delegate: what the analyzer of TensorFlow 2.15 passes, at no more than rank 4."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.targets.limits import FIXED_SHAPES, computed, int32_indices, max_rank
from circlepass.targets.replacers import EXPAND_WEIGHTS, FOLD
from circlepass.targets.target import ANY, Limit, Target
from circlepass.targets.tflite import XNNPACK

_OF_ONE_TENSOR = (
    "ABS COS ELU EXP FLOOR GELU LOG LOGISTIC NEG RSQRT SIGN SIN SQRT SQUARE TANH HARD_SWISH CAST "
    "QUANTIZE AVERAGE_POOL_2D MAX_POOL_2D DEPTH_TO_SPACE SPACE_TO_DEPTH"
)
_OF_TWO_TENSORS = (
    "DIV SUB POW FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE LOGICAL_AND EQUAL "
    "NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
)
_WITH_PARAMETERS = (
    "RESHAPE TRANSPOSE TILE MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD PAD PADV2 MIRROR_PAD "
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE STRIDED_SLICE"
)
_CASTS = {("BOOL", "FLOAT32"), ("FLOAT32", "BOOL"), ("FLOAT32", "INT32"), ("INT32", "FLOAT32")}


def _run_time_operands(node: Node) -> int:
    """An empty constant has no data, so it counts as one of them."""
    return sum(not value.is_constant or 0 in value.shape for value in node.operands)


def _both_broadcast(node: Node) -> bool:
    x, y = node.input(0).shape, node.input(1).shape
    return len(x) == len(y) and node.output.shape not in (x, y)


def _has_broadcast_branch(node: Node) -> bool:
    shapes = (node.output.shape, (), (1,))
    return any(value.shape not in shapes for value in node.operands[1:])


def _has_masks(node: Node) -> bool:
    return any(node.options[f"{name}_mask"] for name in ("ellipsis", "new_axis", "shrink_axis"))


def _is_unsupported_cast(node: Node) -> bool:
    source, result = node.input(0).type.dtype, node.output.type.dtype
    return source != result and (source, result) not in _CASTS


TARGET = Target(
    "the GPU delegate",
    operators={
        ANY: f"{_OF_ONE_TENSOR} {_OF_TWO_TENSORS} {_WITH_PARAMETERS} ADD ADD_N MUL BATCH_MATMUL "
        "CONCATENATION CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED DENSIFY GATHER "
        "LEAKY_RELU PRELU RELU RELU6 RELU_N1_TO_1 LSTM PACK SOFTMAX SPLIT SPLIT_V "
        "CUSTOM(Convolution2DTransposeBias) CUSTOM(MaxPoolingWithArgmax2D) "
        "CUSTOM(MaxUnpooling2D) CUSTOM(Resampler)",
        "FLOAT32 FLOAT16": "CUMSUM SELECT SELECT_V2",
        "FLOAT16 INT8 UINT8": "DEQUANTIZE",
        "INT32": "ONE_HOT",
    },
    limits=[
        FIXED_SHAPES,
        Limit(
            f"{_OF_ONE_TENSOR} {_OF_TWO_TENSORS} {_WITH_PARAMETERS}",
            lambda node: not _run_time_operands(node) and "SLICE" not in node.op,
            "all its operands are constant",
            FOLD,
        ),
        Limit(_WITH_PARAMETERS, computed(1, 2, 3), "its parameters are computed at run time"),
        Limit("RESHAPE", lambda node: _run_time_operands(node) > 1, "its result is a scalar"),
        Limit(
            "FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV",
            lambda node: _run_time_operands(node) > 2,
            "its weights and its bias are both computed at run time",
            f"{EXPAND_WEIGHTS} decompose_bias",
        ),
        Limit(
            "FULLY_CONNECTED",
            lambda node: node.input(0).is_constant,
            "its input is constant",
            f"{EXPAND_WEIGHTS} {FOLD} fc_to_bmm",
        ),
        Limit(
            "DEPTHWISE_CONV_2D",
            lambda node: node.input(0).shape[-1:] not in ((1,), node.output.shape[-1:]),
            "it has a depth multiplier",
            "decompose_grouped_conv",
        ),
        Limit("MUL", _both_broadcast, "both its operands are broadcast", "explicit_broadcast"),
        Limit("SELECT SELECT_V2", _has_broadcast_branch, "it broadcasts", "explicit_broadcast"),
        Limit(
            "SELECT SELECT_V2",
            lambda node: any(v.type.rank == 2 and not v.is_constant for v in node.operands[1:]),
            "a branch is a matrix that is computed at run time",
            "raise_rank",
        ),
        Limit("ADD_N", lambda n: len(n.inputs) != 2, "it adds more than two", "decompose_add_n"),
        Limit(
            "CAST", _is_unsupported_cast, "it has no cast between these types", "compute_in_float"
        ),
        Limit("SOFTMAX", lambda n: n.options["beta"] != 1, "beta is not 1", "decompose_softmax"),
        Limit(
            "MIRROR_PAD",
            lambda n: n.options["mode"] != "REFLECT",
            "it does not reflect",
            "lower_to_gather",
        ),
        int32_indices("GATHER"),
        Limit(
            "GATHER",
            lambda node: node.input(1).type.rank != 1,
            "its indices are not a vector",
            lambda node: (
                "flatten_gather" if node.input(1).shape else "gather_to_slice flatten_gather"
            ),
        ),
        Limit(
            "STRIDED_SLICE",
            _has_masks,
            "it has an ellipsis, or adds or drops an axis",
            "gather_to_slice",
        ),
        Limit(
            "SLICE STRIDED_SLICE PAD PADV2 MIRROR_PAD",
            lambda node: node.input(0).type.rank < 3,
            "its rank is below 3",
            "raise_rank",
        ),
        max_rank(ANY, 4),
    ],
    fixed_sizes=True,
    prefers=XNNPACK._replace(pairs_directions=False),  # what it refuses falls back to XNNPACK
)
