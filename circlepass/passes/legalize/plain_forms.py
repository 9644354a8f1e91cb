"""Unusual forms of operators, which LiteRT reads and other runtimes do not."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, Value
from circlepass.ops.constants import ints, stored_constant
from circlepass.ops.options import default_options
from circlepass.ops.table import REDUCTIONS, ROWS
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.passes.legalize.shaping import scaled_like
from circlepass.rewrite import Operand, known, op, optional, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import altered, reapplied

_OPTIONS_UNREAD = ("CAST", "RESHAPE", "SHAPE", "WHILE", "IF", "STABLEHLO_COMPOSITE")
_MIRRORED = {
    "LESS": "GREATER",
    "LESS_EQUAL": "GREATER_EQUAL",
    "GREATER": "LESS",
    "GREATER_EQUAL": "LESS_EQUAL",
}


def lacks_options(node: Node) -> bool:
    """LiteRT then takes the defaults, and onert crashes."""
    if node.stored is None or "builtin_options" in node.stored.table:
        return False
    return node.op not in _OPTIONS_UNREAD and bool(default_options(node.op))


@rule(lambda x, axes: op(REDUCTIONS)(x, axes, keep_dims=False), quantized=True)
def use_plain_forms(x: Value, axes: Value, node: Node, out: Value) -> Operand:
    """Write operators in the form that most runtimes read.

    Reductions keep their axes, FULLY_CONNECTED has a slot for a flat bias, TRANSPOSE and CUMSUM
    have no negative axis, RESHAPE has a shape operand that is not empty, BATCH_MATMUL and int32
    arithmetic have their constant second, a depth multiplier is stated, a dynamic-range table or
    depthwise kernel has a scale for each channel, and options are written out although
    they are the defaults.
    """
    require(ints(axes) is not None and out.type.unknown_dims <= 1, "its result's shape is open")
    return op.RESHAPE(scaled_like(reapplied(node, x, axes, keep_dims=True), out), list(out.shape))


@use_plain_forms.also(
    lambda x, weights, bias, activation: op.FULLY_CONNECTED(
        x, weights, optional(bias), fused_activation_function=activation
    ),
    quantized=True,
)
def _flat_bias(bias: Value | None, node: Node) -> Operand:
    require(len(node.inputs) < 3 or (bias and bias.type.rank != 1), "its bias is plain already")
    return altered(node, bias=bias and reshaped(bias, [bias.type.size]))


@use_plain_forms.also(lambda x, axes: op(["TRANSPOSE", "CUMSUM"])(x, axes), quantized=True)
def _positive_axes(x: Value, axes: Value, node: Node, out: Value) -> Operand:
    stored = known(axes.array, "its axes are computed at run time")
    require((stored < 0).any(), "its axes are plain already")
    return reapplied(node, x, np.asarray(stored % x.type.rank)).typed(out.type)


@use_plain_forms.also(
    lambda x, activation: op.DEPTHWISE_CONV_2D(x, ..., fused_activation_function=activation),
    quantized=True,
)
def _stated_multiplier(x: Value, node: Node, out: Value) -> Operand:
    require(x.type.rank == out.type.rank == 4 and x.shape[3] > 0, "its channels are open")
    multiplier = out.shape[3] // x.shape[3]
    require(node.options["depth_multiplier"] != multiplier, "its multiplier is plain already")
    return altered(node, depth_multiplier=multiplier)


@use_plain_forms.also(
    lambda activation: any_activation("DEPTHWISE_CONV_2D", activation) | op.EMBEDDING_LOOKUP(...),
    quantized=True,
)
def _scale_for_each_channel(node: Node, out: Value) -> Operand:
    weights, axis = node.input(1), 3 if node.op == "DEPTHWISE_CONV_2D" else 0
    quant, count = known(weights.type.quant, "its weights have no scale"), weights.shape[axis]
    require(out.type.is_float and quant.per_tensor and count > 1, "its scales are plain already")
    each = quant._replace(scale=quant.scale * count, zero_point=quant.zero_point * count, axis=axis)
    restated = Value.constant(known(weights.array, "its weights are packed"), weights.name, each)
    return reapplied(node, node.input(0), restated, *node.inputs[2:]).typed(out.type)


@use_plain_forms.also(lambda x, shape: op.RESHAPE(x, optional(shape)))
def _shape_operand(x: Value, shape: Value | None, out: Value) -> Operand:
    if not out.shape:
        return op.SQUEEZE(x).typed(out.type)  # its shape would be an empty constant
    require(shape is None, "its shape is plain already")
    require(out.type.unknown_dims <= 1, "its result's shape is open")
    return op.RESHAPE(x, list(out.shape))


@use_plain_forms.also(lambda left, right: op.BATCH_MATMUL(left, right))
def _constant_second(left: Value, right: Value, node: Node, out: Value) -> Operand:
    is_reversed = stored_constant(left).is_constant and not stored_constant(right).is_constant
    require(is_reversed, "its operands are in plain order already")
    flags = {"adj_x": not node.options["adj_y"], "adj_y": not node.options["adj_x"]}
    rank = out.type.rank
    return op.TRANSPOSE(
        reapplied(node, right, left, **flags), [*range(rank - 2), rank - 1, rank - 2]
    )


@use_plain_forms.also(lambda x, y: op(_MIRRORED)(x, y) | op.SUB(x, y))
def _integer_constant_second(x: Value, y: Value, node: Node) -> Operand:
    is_reversed = x.is_constant and not y.is_constant and x.type.dtype == "INT32"
    require(is_reversed, "its operands are in plain order already")
    return op.ADD(op.MUL(y, -1), x) if node.op == "SUB" else op(_MIRRORED[node.op])(y, x)


@use_plain_forms.also(lambda: op(ROWS)(...), quantized=True)
def _default_options(node: Node) -> Operand:
    require(lacks_options(node), "it is in its plain form already")
    return altered(node).results()
