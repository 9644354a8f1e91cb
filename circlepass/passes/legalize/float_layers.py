"""Quantised layers in float, where the consumer lacks the kernel for their type."""

from __future__ import annotations

from circlepass.ir import Node, TensorType, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import CONVOLUTIONS, POOLS
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied


@rule(lambda activation: any_activation(CONVOLUTIONS | POOLS, activation), quantized=True)
def compute_layer_in_float(node: Node, out: Value) -> Operand:
    """Compute a quantised convolution or pool between DEQUANTIZE and QUANTIZE.

    Its weights become float32, and so grow fourfold.
    """
    x, *constants = node.operands
    require(x.type.is_quantized and out.type.is_quantized, "it is not quantised")
    arrays = [known(real_values(each), "its weights are no plain constant") for each in constants]
    reset = dict.fromkeys(node.options.keys() & {"quantized_bias_type"}, "FLOAT32")
    layer = reapplied(node, op.DEQUANTIZE(x), *arrays, **reset)
    return op.QUANTIZE(layer.typed(TensorType("FLOAT32", out.shape))).typed(out.type)
