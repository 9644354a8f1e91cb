"""Samsung's NPU, from the source of LiteRT's plug-in for it. The compiler behind that is closed.

The plug-in takes a whole graph or nothing: one operator that it has no builder for fails it.
"""

from __future__ import annotations

from circlepass.targets.limits import DENSE_WEIGHTS, FIXED_SHAPES, computed
from circlepass.targets.target import ANY, Limit, Target

TARGET = Target(
    "the Exynos NPU",
    operators={
        "BOOL INT4 INT8 UINT8 INT16 UINT16 INT32 INT64 FLOAT16 FLOAT32": (
            "ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CAST CEIL CONCATENATION "
            "CONV_2D CONV_3D COS CUMSUM DEPTHWISE_CONV_2D DEQUANTIZE DIV EMBEDDING_LOOKUP EQUAL "
            "EXP FLOOR FLOOR_DIV FULLY_CONNECTED GATHER GATHER_ND GELU GREATER GREATER_EQUAL "
            "HARD_SWISH L2_NORMALIZATION LEAKY_RELU LESS LOG LOGICAL_AND LOGISTIC MAXIMUM "
            "MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NOT_EQUAL PAD PADV2 POW QUANTIZE REDUCE_MAX "
            "REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR "
            "RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RSQRT SELECT SELECT_V2 SIN SLICE SOFTMAX "
            "SPACE_TO_DEPTH SPLIT SQRT SQUARED_DIFFERENCE STABLEHLO_COMPOSITE STRIDED_SLICE SUB "
            "SUM TANH TRANSPOSE TRANSPOSE_CONV"
        ),
    },
    limits=[
        FIXED_SHAPES,
        DENSE_WEIGHTS,
        Limit(
            "STABLEHLO_COMPOSITE",
            lambda node: node.options["name"] != "odml.rms_norm",
            "the only composite that it has is odml.rms_norm",
            "inline_composites",
        ),
        Limit(
            "ARG_MAX BROADCAST_TO MEAN MIRROR_PAD PAD PADV2 REDUCE_MAX REDUCE_MIN SLICE "
            "STRIDED_SLICE SUM TRANSPOSE",
            computed(1, 2, 3),
            "its parameters are computed at run time",
        ),
        Limit("SPLIT", computed(0), "its axis is computed at run time"),
        Limit(
            "STRIDED_SLICE",
            lambda node: node.options["offset"],
            "it has an offset",
            "decompose_strided_slice",
        ),
        Limit(
            ANY,
            lambda node: [v for v in node.operands if v.type.quant and v.type.quant.details],
            "its scales are neither one nor one for each channel",
            "expand_quantized_weights",
        ),
    ],
    fixed_sizes=True,
    is_table_only=True,
)
