"""How each operator computes in integers. A test holds every row to LiteRT's kernels."""

from __future__ import annotations

from typing import NamedTuple

from circlepass.ir import Quantization

Range = tuple[float, float]


class Rule(NamedTuple):
    dtypes: tuple[str, ...]
    # "free": the result has a scale of its own. "tied": all its data has one scale.
    # "fixed": the kernel sets the result's. "layer": like "free", with weights and a bias.
    scale: str
    int8_result: tuple[float, int] | None = None  # if fixed; in int16 it is [-1, 1)
    saturates_at: float | None = None  # beyond it, an input changes the result by under 1/256


RULES: dict[str, Rule] = {}


def _rules(ops: str, scale: str, dtypes: str = "INT8 INT16") -> None:
    RULES.update(dict.fromkeys(ops.split(), Rule(tuple(dtypes.split()), scale)))


_rules("FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV", "layer")
_rules("ADD SUB MUL DIV BATCH_MATMUL MEAN SUM ABS EXP LOG RSQRT SQRT GELU", "free")
_rules("RELU RELU6 LEAKY_RELU", "free")
_rules("HARD_SWISH ELU RELU_N1_TO_1 RELU_0_TO_1 SQUARED_DIFFERENCE", "free", "INT8")
_rules("ARG_MAX ARG_MIN PRELU", "free", "INT8")
_rules("SHAPE", "free")
_rules("RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V UNPACK", "tied")
_rules("CONCATENATION PACK PAD PADV2 MIRROR_PAD GATHER GATHER_ND TILE BROADCAST_TO", "tied")
_rules("REVERSE_V2 SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND SELECT SELECT_V2 FILL TOPK_V2", "tied")
_rules("MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "tied")
_rules("MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN DYNAMIC_UPDATE_SLICE", "tied")
_rules("SPACE_TO_DEPTH DEPTH_TO_SPACE EMBEDDING_LOOKUP", "tied", "INT8")
_rules("WHILE IF READ_VARIABLE ASSIGN_VARIABLE", "tied")
RULES |= {
    "LOGISTIC": Rule(("INT8", "INT16"), "fixed", (1 / 256, -128), 6.0),
    "TANH": Rule(("INT8", "INT16"), "fixed", (1 / 128, 0), 3.0),
    "SOFTMAX": Rule(("INT8", "INT16"), "fixed", (1 / 256, -128)),
    "LOG_SOFTMAX": Rule(("INT8",), "fixed", (16 / 256, 127)),
    "L2_NORMALIZATION": Rule(("INT8",), "fixed", (1 / 128, 0)),
}

BIAS_TYPES = {"INT8": "INT32", "INT16": "INT64"}  # by the type of the layer's input


def fixed_result(op: str, dtype: str) -> Quantization | None:
    fixed = RULES[op].int8_result
    scale, zero_point = fixed if fixed and dtype == "INT8" else (1 / 32768, 0)
    return fixed and Quantization((scale,), (zero_point,))
