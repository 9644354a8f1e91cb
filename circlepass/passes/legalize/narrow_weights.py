"""Weights of fewer than 8 bits, for consumers that cannot unpack them."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, Value
from circlepass.ops.quantization import stored_numbers
from circlepass.ops.table import LINEAR, position_of
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.rewrite import Operand, known, require, rule
from circlepass.rewrite.inline import altered


@rule(lambda activation: any_activation(LINEAR, activation), quantized=True)
def widen_weights(node: Node) -> Operand:
    """Store the int4 or int2 weights of an integer layer as int8. The numbers stay the same."""
    weights = node.input(position_of(node.op, "weights"))
    require(weights.type.dtype in ("INT4", "INT2"), "its weights have 8 bits or more")
    require(node.output.type.is_quantized, "it computes in float")
    numbers = known(stored_numbers(weights), "its weights are no plain constant")
    wide = Value.constant(numbers.astype(np.int8), weights.name, weights.type.quant)
    return altered(node, weights=wide)
