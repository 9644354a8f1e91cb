"""One dilation for both axes, which is all that some NPUs have."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.rewrite import Operand, op, require, rule
from circlepass.rewrite.inline import altered


@rule(
    lambda x, kernel, activation: op(["CONV_2D", "DEPTHWISE_CONV_2D"])(
        x, kernel, ..., fused_activation_function=activation
    ),
    quantized=True,
)
def match_dilations(kernel: Value, node: Node) -> Operand:
    """Give a kernel of one row or one column the same dilation on both axes.

    Along an axis with one tap the dilation has no effect. That is the form of a dilated Conv1D.
    """
    down, across = node.options["dilation_h_factor"], node.options["dilation_w_factor"]
    require(down != across, "its dilations are equal already")
    require(1 in kernel.shape[1:3], "its kernel has several taps along both axes")
    rate = across if kernel.shape[1] == 1 else down
    return altered(node, dilation_h_factor=rate, dilation_w_factor=rate)
