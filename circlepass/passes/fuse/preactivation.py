"""Batch normalisation that stands before its convolution: x * gamma + beta, then RELU."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Node, Value
from circlepass.ops.indexing import margins_of, reduced_axes
from circlepass.ops.table import has_effects
from circlepass.passes.fuse.operands import FloatLayer, floats, per_channel
from circlepass.passes.fuse.precision import (
    MAX_BIAS,
    added,
    as_float32,
    require_small,
    scaled_weights,
)
from circlepass.rewrite import Operand, Term, const, op, require, rule
from circlepass.rewrite.inline import reapplied

TINY_GAMMA = np.float32(1e-10)  # as in ONE
# A positive factor for each channel passes through these.
SCALE_FREE = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD", "MEAN")


def _with_relu(x: Term, gamma: Term, beta: Term) -> Term:
    return op.ADD(x * const(gamma), const(beta), fused_activation_function="RELU")


@rule(_with_relu, approximate=True)
def make_batchnorm_gamma_positive(x: Value, gamma: Value, beta: Value, node: Node) -> Term:
    """Raise each gamma of a batch normalisation with RELU to 1e-10 at least.

    That changes results on purpose. It lets fuse_preactivation_batchnorm apply.
    """
    per_channel(beta, x, "beta")
    require((per_channel(gamma, x, "gamma") < TINY_GAMMA).any(), "no gamma is negative")
    old = floats(gamma, "gamma")
    return reapplied(node, x * np.maximum(old, TINY_GAMMA), beta)


@rule(_with_relu)
def fuse_preactivation_batchnorm(
    x: Value, gamma: Value, beta: Value, out: Value
) -> dict[Value, Operand]:
    """Move a batch normalisation with RELU into the convolutions before and after it.

    For a positive gamma, relu(x * gamma + beta) is gamma * relu(x + beta / gamma). The shift goes
    into the bias of a CONV_2D before it, and the factor into the weights of those after it.
    """
    scale = per_channel(gamma, x, "gamma")
    is_positive = (scale >= TINY_GAMMA).all()
    require(is_positive, "a gamma is negative or 0; see make_batchnorm_gamma_positive")
    require_small(per_channel(beta, x, "beta"), MAX_BIAS)
    with np.errstate(over="ignore"):
        shift = as_float32(per_channel(beta, x, "beta") / scale)
    shifted = _shifted_convolution(x, shift)
    rectified = shifted or op.ADD(x, shift, fused_activation_function="RELU")
    scaled = _scaled_convolutions(out, rectified, scale)
    require(shifted or scaled, "no CONV_2D before or after it can take it")
    return scaled or {out: rectified * scale}


def _is_float_convolution(node: Node) -> bool:
    constants = [value.array for value in node.operands[1:]]
    is_float = all(array is not None and array.dtype == np.float32 for array in constants)
    return node.op == "CONV_2D" and is_float and not has_effects(node)


def _shifted_convolution(x: Value, shift: Array) -> Term | None:
    node = x.producer
    if not (
        node and _is_float_convolution(node) and node.activation == "NONE" and len(x.uses) == 1
    ):
        return None
    layer = FloatLayer(node)
    return layer.rebuilt(bias=added(layer.plain_bias(), shift), activation="RELU")


def _scaled_convolutions(value: Value, unscaled: Term, scale: Array) -> dict[Value, Operand]:
    """Every use of `value`, on `unscaled`; empty unless each ends in a convolution."""
    found: dict[Value, Operand] = {}
    for node, position in value.uses:
        if position != 0:
            return {}
        if _is_float_convolution(node) and node.input(1).shape[-1] == len(scale):
            layer = FloatLayer(node)
            found[node.output] = layer.rebuilt(
                unscaled, scaled_weights(layer.plain_weights(), scale)
            )
            continue
        if not _keeps_channels(node):
            return {}
        passed = reapplied(node, unscaled, *node.inputs[1:]).typed(node.output.type)
        if not (further := _scaled_convolutions(node.output, passed, scale)):
            return {}
        found |= further
    return found


def _keeps_channels(node: Node) -> bool:
    if node.op not in SCALE_FREE or has_effects(node) or node.activation != "NONE":
        return False
    if node.op == "PAD":
        return (margins_of(node) or [])[-1:] == [(0, 0)]
    if node.op == "MEAN":
        axes = reduced_axes(node)
        return axes is not None and node.input(0).type.rank - 1 not in axes
    return True


@rule(
    lambda x, gamma, beta, activation: op.ADD(
        x * const(gamma), const(beta), fused_activation_function=activation
    )
)
def replace_cw_mul_add_with_depthwise_conv(
    x: Value, gamma: Value, beta: Value, activation: str
) -> Term:
    """Replace a MUL and an ADD by a constant for each channel with a 1x1 DEPTHWISE_CONV_2D."""
    require(x.type.rank == 4, "its input is no image")
    weights = per_channel(gamma, x, "factor").reshape(1, 1, 1, -1)
    return op.DEPTHWISE_CONV_2D(
        x, weights, per_channel(beta, x, "addend"), fused_activation_function=activation
    )
