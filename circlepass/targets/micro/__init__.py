"""TFLite Micro with its reference kernels, as the `tflite-micro` wheel has them."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.ops.constants import ints
from circlepass.passes.legalize.postprocessing import is_loose_detection
from circlepass.rewrite.policy import Preferences
from circlepass.targets.limits import (
    DENSE_WEIGHTS,
    EMBEDDED_CONSTANTS,
    FIXED_SHAPES,
    NO_HYBRIDS,
    ONE_DEQUANTIZE_SCALE,
    ONE_MATMUL_TYPE,
    PLAIN_LSTM,
    PLAIN_STRIDED_SLICE,
    computed,
    int32_indices,
    is_hybrid,
    max_rank,
)
from circlepass.targets.micro.runner import RUNTIME
from circlepass.targets.replacers import UNROLL
from circlepass.targets.target import ANY, Limit, Target

_CUSTOM = (
    "TFLite_Detection_PostProcess ethos-u CIRCULAR_BUFFER TFLM_DECODE SignalDelay SignalEnergy "
    "SignalFftAutoScale SignalFilterBank SignalFilterBankLog SignalFilterBankSquareRoot "
    "SignalFilterBankSpectralSubtraction SignalFramer SignalIrfft SignalOverlapAdd SignalPCAN "
    "SignalRfft SignalStacker SignalWindow"
)
_NO_QUANTIZE = {("FLOAT32", "UINT8"), ("UINT8", "UINT8"), ("UINT8", "INT16")}


def _is_unsupported_quantize(node: Node) -> bool:
    source, result = node.input(0).type, node.output.type
    types = source.dtype, result.dtype
    return result.has_many_scales or types in _NO_QUANTIZE


def _has_unknown_weights(node: Node) -> bool:
    weights = node.input(1).type
    if weights.dtype == "INT4":
        is_per_channel = node.op == "FULLY_CONNECTED" and weights.has_many_scales
        return is_per_channel or node.output.type.dtype != "INT8"
    return weights.dtype not in ("INT8", "FLOAT32")


TARGET = Target(
    "TFLite Micro",
    operators={
        ANY: "RESHAPE SQUEEZE BROADCAST_TO BROADCAST_ARGS REVERSE_V2 SHAPE IF WHILE CALL_ONCE "
        "VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE "
        + " ".join(f"CUSTOM({name})" for name in _CUSTOM.split()),
        "FLOAT32": "CEIL COS EXP FLOOR LOG NEG ROUND SIN SQRT SQUARE FLOOR_DIV FLOOR_MOD "
        "L2_POOL_2D",
        "FLOAT32 INT8": "ELU HARD_SWISH LOG_SOFTMAX L2_NORMALIZATION PRELU REDUCE_MAX "
        "REDUCE_MIN ARG_MAX ARG_MIN GATHER GATHER_ND SPACE_TO_DEPTH DEPTH_TO_SPACE ADD_N CUMSUM "
        "MIRROR_PAD SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND RESIZE_BILINEAR EMBEDDING_LOOKUP SVDF",
        "FLOAT32 INT8 INT16": "ABS LEAKY_RELU LOGISTIC RELU RELU6 RSQRT TANH SOFTMAX MEAN SUM "
        "AVERAGE_POOL_2D MAX_POOL_2D EXPAND_DIMS TRANSPOSE BATCH_MATMUL FULLY_CONNECTED CONV_2D "
        "DEPTHWISE_CONV_2D TRANSPOSE_CONV RESIZE_NEAREST_NEIGHBOR SELECT_V2 "
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        "FLOAT32 INT8 INT32": "DIV SQUARED_DIFFERENCE FILL",
        "FLOAT32 INT8 INT16 INT32": "ADD SUB MUL SLICE STRIDED_SLICE SPLIT SPLIT_V UNPACK PAD "
        "PADV2 DYNAMIC_UPDATE_SLICE CAST QUANTIZE",
        "FLOAT32 INT8 INT32 INT64": "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL "
        "ZEROS_LIKE",
        "FLOAT32 INT8 INT16 INT32 INT64": "MAXIMUM MINIMUM CONCATENATION PACK",
        "BOOL": "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL EQUAL NOT_EQUAL SLICE "
        "STRIDED_SLICE CONCATENATION CAST",
        "INT8 INT16 UINT8": "DEQUANTIZE QUANTIZE",
        "UINT32": "CAST",
    },
    limits=[
        FIXED_SHAPES,
        Limit(
            ANY,
            lambda node: [value for value in node.outputs if 0 in value.type.shape],
            "a result of it is empty",
            "decompose_split_v",
        ),
        Limit(
            ANY,
            lambda node: [v for v in node.inputs if v and v.opaque and v.data is None],
            "a constant of it is in another file, where it would not be read",
        ),
        NO_HYBRIDS,
        Limit(
            "FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D",
            _has_unknown_weights,
            "the kernel does not read this kind of weights",
            "widen_weights",
        ),
        Limit(
            "EMBEDDING_LOOKUP",
            lambda node: is_hybrid(node) and node.input(1).type.has_many_scales,
            "the kernel reads one scale, not one per row",
            "expand_quantized_weights",
        ),
        Limit(
            "ADD",
            lambda node: node.output.type.dtype == "INT32" and node.activation != "NONE",
            "the int32 kernel ignores its activation",
            "decompose_activation",
        ),
        Limit(
            "TRANSPOSE",
            lambda node: min(ints(node.input(1)) or (0,)) < 0,
            "its permutation has a negative axis",
            "use_plain_forms",
        ),
        Limit(
            "CUSTOM",
            is_loose_detection,
            "the kernel reads only floats, and does not size its results",
            "detect_in_float",
        ),
        DENSE_WEIGHTS,
        PLAIN_LSTM,
        EMBEDDED_CONSTANTS,
        ONE_MATMUL_TYPE,
        Limit(
            "CONCATENATION",
            lambda node: len(node.inputs) > 10,
            "it has more than 10 inputs",
            "decompose_concatenation",
        ),
        ONE_DEQUANTIZE_SCALE,
        Limit("QUANTIZE", _is_unsupported_quantize, "the kernel cannot write this type"),
        Limit(
            "CAST ARG_MAX ARG_MIN",
            lambda node: node.output.type.dtype in ("INT64", "UINT8", "FLOAT16", "FLOAT64"),
            "the kernel cannot write this type",
            lambda node: "" if node.output.is_output else "narrow_indices",
        ),
        int32_indices("GATHER GATHER_ND PAD PADV2"),
        PLAIN_STRIDED_SLICE,
        Limit(
            "TRANSPOSE PAD PADV2 STRIDED_SLICE EXPAND_DIMS BROADCAST_TO RESIZE_BILINEAR "
            "RESIZE_NEAREST_NEIGHBOR SPLIT_V",
            computed(1, 2, 3),
            "its parameters are computed at run time",
            UNROLL,
        ),
        Limit("FILL SPLIT", computed(0), "its parameters are computed at run time", UNROLL),
        max_rank("STRIDED_SLICE PRELU L2_NORMALIZATION", 4),
        max_rank("TRANSPOSE SLICE PAD PADV2 BATCH_MATMUL BROADCAST_TO", 5),
        max_rank("CONCATENATION REVERSE_V2", 6),
    ],
    prefers=Preferences(saves_memory=True),
    runtime=RUNTIME,
    lists_kernels=True,
    fixed_sizes=True,
)
