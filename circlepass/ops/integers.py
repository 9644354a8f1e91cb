"""How each operator computes in integers. A test holds every row to LiteRT's kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from circlepass.ir import Quantization
from circlepass.ops.quantization import with_scales

Range = tuple[float, float]


class Rule(NamedTuple):
    dtypes: tuple[str, ...]
    # "free": the result has a scale of its own. "tied": all its data has one scale.
    # "fixed": the kernel sets the result's. "layer": like "free", with weights and a bias.
    # "whole": like "free", but the scale is a whole number.
    scale: str
    fixed: tuple[tuple[float, int], ...] = ()  # the result's scale and zero point in each type
    saturates_at: float | None = None  # beyond it, an input changes the result by under 1/256

    def result(self, dtype: str) -> Quantization | None:
        found = dict(zip(self.dtypes, self.fixed)).get(dtype)
        return found and with_scales([found[0]], found[1])


class Scheme(NamedTuple):
    """The types of a layer's tensors. Only uint8 ones have a zero point in their weights."""

    data: str
    weights: str
    bias: str
    by_unit: bool = True  # the weights have a scale for each


SCHEMES = {
    "int8": Scheme("INT8", "INT8", "INT32"),
    "int16": Scheme("INT16", "INT8", "INT64"),
    # ONE's, which LiteRT does not run.
    "uint8 by layer": Scheme("UINT8", "UINT8", "INT32", by_unit=False),
    "uint8 by channel": Scheme("UINT8", "UINT8", "INT32"),
    "int16 by channel": Scheme("INT16", "INT16", "INT64"),
}
RULES: dict[str, Rule] = {}


def _rules(ops: str, scale: str, dtypes: str = "INT8 INT16") -> None:
    RULES.update(dict.fromkeys(ops.split(), Rule(tuple(dtypes.split()), scale)))


_rules("FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV", "layer")
_rules("ADD SUB MUL DIV BATCH_MATMUL MEAN SUM ABS EXP LOG RSQRT SQRT GELU", "free")
_rules("RELU RELU6 LEAKY_RELU", "free")
_rules("HARD_SWISH ELU RELU_N1_TO_1 RELU_0_TO_1 SQUARED_DIFFERENCE", "free", "INT8")
_rules("ARG_MAX ARG_MIN PRELU", "free", "INT8")
_rules("UNIDIRECTIONAL_SEQUENCE_LSTM", "free", "INT8")
_rules("SHAPE", "free")
_rules("RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V UNPACK", "tied")
_rules("CONCATENATION PACK PAD PADV2 MIRROR_PAD GATHER GATHER_ND TILE BROADCAST_TO", "tied")
_rules("REVERSE_V2 SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND SELECT SELECT_V2 FILL TOPK_V2", "tied")
_rules("MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "tied")
_rules("MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN DYNAMIC_UPDATE_SLICE", "tied")
_rules("SPACE_TO_DEPTH DEPTH_TO_SPACE EMBEDDING_LOOKUP", "tied", "INT8")
_rules("WHILE IF READ_VARIABLE ASSIGN_VARIABLE", "tied")
Q15 = 1 / 32768, 0
RULES |= {
    "LOGISTIC": Rule(("INT8", "INT16"), "fixed", ((1 / 256, -128), Q15), 6.0),
    "TANH": Rule(("INT8", "INT16"), "fixed", ((1 / 128, 0), Q15), 3.0),
    "SOFTMAX": Rule(("INT8", "INT16"), "fixed", ((1 / 256, -128), Q15)),
    "LOG_SOFTMAX": Rule(("INT8",), "fixed", ((16 / 256, 127),)),
    "L2_NORMALIZATION": Rule(("INT8",), "fixed", ((1 / 128, 0),)),
}


class Kernels(NamedTuple):
    """What the kernels of one family of runtimes ask of scales."""

    rules: Mapping[str, Rule]
    otherwise: Rule  # for an operator that has no row
    int16_headroom: float  # for inputs beyond the samples' range

    def rule(self, op: str) -> Rule:
        return self.rules.get(op, self.otherwise)


LITERT = Kernels(RULES, Rule((), "free"), 1.5)
_OF_ONE = "UINT8", "INT16"
# ONE quantises every operator. It ties fewer than these, but its runtime's kernels need them tied.
ONE = Kernels(
    {op: Rule(_OF_ONE, rule.scale) for op, rule in RULES.items() if rule.scale != "fixed"}
    | dict.fromkeys(("FLOOR", "CEIL", "FLOOR_DIV", "FLOOR_MOD"), Rule(_OF_ONE, "whole"))
    | {
        "LOGISTIC": Rule(_OF_ONE, "fixed", ((1 / 256, 0), Q15)),
        "TANH": Rule(_OF_ONE, "fixed", ((1 / 128, 128), Q15)),
        "SOFTMAX": Rule(_OF_ONE, "fixed", ((1 / 255, 0), (1 / 32767, 0))),
    },
    Rule(_OF_ONE, "free"),
    1.0,
)
