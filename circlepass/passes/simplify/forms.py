"""ONE's other forms of elementwise arithmetic."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, Value
from circlepass.passes.fuse.idioms import require_safe_rsqrt
from circlepass.passes.fuse.operands import floats, per_channel
from circlepass.passes.fuse.precision import as_float32, multiplied
from circlepass.rewrite import Context, Term, const, op, require, rule
from circlepass.rewrite.inline import reapplied


@rule(lambda x, y, activation: op.SUB(x, const(y), fused_activation_function=activation))
def replace_sub_with_add(x: Value, y: Value, activation: str) -> Term:
    """Replace the SUB of a float constant with the ADD of its negative."""
    return op.ADD(x, -floats(y, "subtrahend"), fused_activation_function=activation)


@rule(
    lambda x, factor, top, activation: op.DIV(
        const(top), x * const(factor), fused_activation_function=activation
    )
)
def fuse_mul_with_div(x: Value, factor: Value, top: Value, node: Node) -> Term:
    """Merge the MUL by a constant into the DIV by or of a constant that follows it."""
    return reapplied(node, _quotient(top, factor), x)


@fuse_mul_with_div.also(
    lambda x, factor, bottom, activation: op.DIV(
        x * const(factor), const(bottom), fused_activation_function=activation
    )
)
def _divide_the_factor(x: Value, factor: Value, bottom: Value, activation: str) -> Term:
    return op.MUL(x, _quotient(factor, bottom), fused_activation_function=activation)


def _quotient(top: Value, bottom: Value) -> Value:
    first, second = floats(top, "constant"), floats(bottom, "constant")
    require(second.all(), "a constant would not be finite")
    quotient = as_float32(multiplied(first, 1 / second.astype(np.float64)))
    require(quotient.size <= max(first.size, second.size), "the constant would grow")
    return Value.constant(quotient)


@rule(
    lambda x, constant, activation: (
        op(["ADD", "MUL", "DIV"])(x, const(constant), fused_activation_function=activation)
        | op.DIV(const(constant), x, fused_activation_function=activation)
    )
)
def expand_broadcast_const(x: Value, constant: Value, node: Node, out: Value) -> Term:
    """Repeat the constant of an ADD, MUL or DIV that broadcasts only along its last axis."""
    array = floats(constant, "constant")
    require(x.type.is_static and x.shape != array.shape, "it is not broadcast to a known shape")
    is_last = x.type.rank and x.type.size and array.shape == (*x.shape[:-1], 1)
    require(is_last, "it is not broadcast along the last axis alone")
    full = Value.constant(np.broadcast_to(array, x.shape))
    return reapplied(node, *(full if value is constant else value for value in node.inputs))


@rule(lambda x, y, activation: op.DIV(x, op.SQRT(y), fused_activation_function=activation))
def transform_sqrt_div_to_rsqrt_mul(x: Value, y: Value, node: Node, ctx: Context) -> Term:
    """Replace x / SQRT(y) with x * RSQRT(y)."""
    require(y.type.dtype == "FLOAT32", "it is not float32")
    require_safe_rsqrt(y, node, ctx)
    return op.MUL(x, op.RSQRT(y), fused_activation_function=node.activation)


@rule(lambda x, gamma, factor, epsilon: op.RMS_NORM(x, gamma, epsilon=epsilon) * const(factor))
def fuse_mul_with_rmsnorm(x: Value, gamma: Value, factor: Value, epsilon: float) -> Term:
    """Fold the MUL by a constant for each channel into the gamma of the RMS_NORM before it."""
    product = multiplied(per_channel(gamma, x, "gamma"), per_channel(factor, x, "factor"))
    return op.RMS_NORM(x, as_float32(product), epsilon=epsilon)
