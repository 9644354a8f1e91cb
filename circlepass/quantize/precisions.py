"""The precisions that an operator can have, and which of them a mode and a target allow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.analysis.shapes import has_one_caller
from circlepass.ir import Model, Node, Value
from circlepass.ops.integers import RULES, SCHEMES, Range
from circlepass.ops.table import ARITHMETIC
from circlepass.quantize.lstm import LSTM, is_plain_lstm
from circlepass.quantize.weights import BLOCK, table_of
from circlepass.targets.target import Target

MODES = ("fp16", "dynamic", "int4", "int8", "int16")
INTEGER_MODES = MODES[-2:]
FLOAT = "float"
DTYPES = {
    name: each.data for name, each in SCHEMES.items()
}  # of the precisions that compute in integers
MIN_WEIGHTS = 256  # fewer save no more than their scales, or their DEQUANTIZE, cost
MIN_TABLE = 1 << 14  # of an addend or a factor, such as the positions of a transformer
MAX_RANGE = 1e30  # builtin arithmetic turns infinity into the largest float
MIN_DIVISOR = 1 / 32  # of its range; an integer kernel stops at a divisor that rounds to 0

Plan = dict[Node, str]  # each operator's precision; those that it lacks stay as they are


@dataclass
class Choices:
    model: Model
    ranges: Mapping[Value, Range]
    target: Target | None
    has_fp16: bool = True
    refused: set[tuple[Node, str]] = field(default_factory=set)  # by a limit of the target

    def __post_init__(self) -> None:
        self._has_one_caller = has_one_caller(self.model)

    def nearest(self, node: Node, precision: str) -> str:
        """The precision itself if the operator can have it, and else what stands in for it."""
        if precision in DTYPES:
            able = [each for each in INTEGER_MODES if self._computes_in(node, DTYPES[each])]
            able = [each for each in able if (node, each) not in self.refused]
            return precision if precision in able else next(iter(able), FLOAT)
        if precision == "fp16":
            is_able = self.has_fp16 and not node.pinned and (node, precision) not in self.refused
            return precision if is_able and any(map(fits_fp16, node.operands)) else FLOAT
        if precision == FLOAT:
            return FLOAT
        if not _has_weights_to_narrow(node) or (node, "dynamic") in self.refused:
            is_large = any(v.is_constant and v.type.size >= MIN_TABLE for v in node.operands)
            return self.nearest(node, "fp16") if is_large and node.op in ARITHMETIC else FLOAT
        table = table_of(node)
        has_blocks = table is not None and table.type.rank == 2 and not table.shape[1] % BLOCK
        has_blocks = has_blocks and node.op != "GATHER" and (node, "int4") not in self.refused
        return "int4" if precision == "int4" and has_blocks else "dynamic"

    def _computes_in(self, node: Node, dtype: str) -> bool:
        rule, data = RULES.get(node.op), [v for v in (*node.operands, *node.outputs) if is_data(v)]
        if rule is None or dtype not in rule.dtypes or node.pinned or not data:
            return False
        if self.target is not None and not self.target.has(node.op, dtype):
            return False
        if node.op == LSTM:
            ends = node.input(0), node.output
            return is_plain_lstm(node) and all(is_finite(self.ranges.get(v)) for v in ends)
        inner = [v for graph in node.subgraphs for v in graph.inputs + graph.outputs if is_data(v)]
        is_known = all(
            is_finite(v.array if v.is_constant else self.ranges.get(v)) for v in data + inner
        )
        is_plain = not any(v.type.is_quantized or v.is_variable for v in node.operands)
        if not (is_known and is_plain and all(map(self._has_one_caller, node.subgraphs))):
            return False
        if node.op in LAYERS:
            layer = Layer(node)
            has_weights = table_of(node) is not None or (
                node.op == "FULLY_CONNECTED" and dtype == "INT8"
            )
            return (
                has_weights
                and layer.has_usual_layout
                and (not layer.bias or layer.bias.is_constant)
            )
        if node.op == "DIV":
            divisor = node.input(1)
            low, high = self.ranges.get(divisor) or (0, 0)
            return divisor.is_constant or low > MIN_DIVISOR * high or high < MIN_DIVISOR * low
        return True


def is_data(value: Value) -> bool:
    return value.type.dtype == "FLOAT32"


def is_finite(numbers: Any) -> bool:
    return numbers is not None and bool((np.abs(numbers) < MAX_RANGE).all())


def fits_fp16(value: Value) -> bool:
    array = value.array
    if array is None or not is_data(value) or array.size < MIN_WEIGHTS:
        return False
    return bool(np.abs(array).max() <= np.finfo(np.float16).max)


def _has_weights_to_narrow(node: Node) -> bool:
    """XNNPACK has no dynamic-range depthwise kernel, and those weights are few."""
    if node.op == LSTM:
        return is_plain_lstm(node)
    table = table_of(node)
    if table is None or node.op == "DEPTHWISE_CONV_2D" or table.type.size < MIN_WEIGHTS:
        return False
    if node.op == "GATHER":
        is_by_row = not node.options["axis"] and not node.options["batch_dims"]
        return is_by_row and table.type.size >= 8 * table.shape[0] and is_finite(table.array)
    is_grouped = node.op == "CONV_2D" and node.input(0).shape[-1:] != table.shape[-1:]
    return table.type.size >= 8 * table.shape[0] and not is_grouped and is_finite(table.array)
