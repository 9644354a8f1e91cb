"""Activation functions in terms of simpler operators."""

from __future__ import annotations

import math

from circlepass.ir import Node, Value
from circlepass.ops.table import CLAMPS, HOSTS
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.passes.legalize.shaping import require_float, scaled_like
from circlepass.rewrite import Operand, op, require, rule
from circlepass.rewrite.inline import altered

# The normal distribution function is LOGISTIC(x * p(x * x)). This p, highest power first, is a
# minimax fit that keeps GELU within 7e-8, which is below the rounding of float32 at 1.
_NORMAL_LOGIT = (
    3.61872825e-09, -2.6729381e-07, 7.94622759e-06, -1.10555892e-04, -6.59094928e-05,
    0.0726678227, 1.59576899,
)  # fmt: skip
_FITTED_SQUARE = 36.0  # beyond it, that LOGISTIC is 0 or 1
TANH_CUBE = 0.044715
TANH_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is LOGISTIC(2 * u)


@rule(lambda x: op.GELU(x))
def decompose_gelu(x: Value, node: Node) -> Operand:
    """Write GELU with MUL, ADD, MINIMUM and LOGISTIC, to the precision of float32.

    TFLite has no erf operator, so the erf form takes a polynomial, as the kernel's own erf does.
    """
    require_float(x)
    if node.options["approximate"]:
        return _tanh_gelu(x)
    return x * op.LOGISTIC(normal_logit(x))


def normal_logit(x: Operand) -> Operand:
    square = op.MINIMUM(x * x, _FITTED_SQUARE)
    polynomial: Operand = _NORMAL_LOGIT[0]
    for coefficient in _NORMAL_LOGIT[1:]:
        polynomial = square * polynomial + coefficient
    return x * polynomial


def _tanh_gelu(x: Value) -> Operand:
    return x * op.LOGISTIC(x * (x * x * (TANH_CUBE * TANH_SLOPE) + TANH_SLOPE))


@rule(lambda x: op.GELU(x, approximate=False), approximate=True)
def approximate_gelu(x: Value) -> Operand:
    """Replace the erf form of GELU with the tanh form, in 6 operators where the exact takes 17.

    Each result moves by up to 5e-4.
    """
    require_float(x)
    return _tanh_gelu(x)


@rule(lambda x: op.HARD_SWISH(x))
def decompose_hardswish(x: Value) -> Operand:
    """Write HARD_SWISH as x * relu6(x + 3) / 6, with ADD and MUL."""
    require_float(x)
    # The gate is scaled first, since 6 * x can overflow.
    return x * (op.ADD(x, 3, fused_activation_function="RELU6") * (1 / 6))


@rule(lambda x: op.LEAKY_RELU(x))
def decompose_leaky_relu(x: Value, node: Node) -> Operand:
    """Write LEAKY_RELU and PRELU with MUL, MAXIMUM and MINIMUM."""
    require_float(x)
    alpha = node.options["alpha"]
    return (op.MAXIMUM if alpha <= 1 else op.MINIMUM)(x, x * alpha)


@decompose_leaky_relu.also(lambda x, alpha: op.PRELU(x, alpha))
def _prelu(x: Value, alpha: Value) -> Operand:
    require_float(x, alpha)
    return op.MAXIMUM(x, 0) + op.MINIMUM(x, 0) * alpha


@rule(lambda x: op(["RELU_0_TO_1", "RELU_N1_TO_1"])(x))
def decompose_clamp(x: Value, node: Node) -> Operand:
    """Write RELU_0_TO_1 and RELU_N1_TO_1 with MAXIMUM and MINIMUM."""
    require_float(x)
    low, high = CLAMPS[node.op]
    return op.MINIMUM(op.MAXIMUM(x, low), high)


@rule(lambda x: op(["SOFTMAX", "LOG_SOFTMAX"])(x))
def decompose_softmax(x: Value, node: Node) -> Operand:
    """Write SOFTMAX and LOG_SOFTMAX with REDUCE_MAX, SUB, EXP, SUM, and DIV or LOG."""
    require_float(x)
    require(x.type.rank, "its input is a scalar")
    last, beta = [x.type.rank - 1], node.options.get("beta", 1.0)
    shifted: Operand = x - op.REDUCE_MAX(x, last, keep_dims=True)
    shifted = shifted if beta == 1 else shifted * beta
    powers = op.EXP(shifted)
    total = op.SUM(powers, last, keep_dims=True)
    return powers / total if node.op == "SOFTMAX" else shifted - op.LOG(total)


@rule(lambda activation: any_activation(HOSTS, activation), quantized=True)
def decompose_activation(activation: str, node: Node, out: Value) -> Operand:
    """Make a fused activation an operator of its own."""
    require(activation != "NONE", "it has no fused activation")
    require(activation.startswith("RELU"), f"runtimes disagree on what a fused {activation} does")
    require(out.type.is_float or out.type.quant, "it computes on plain integers")
    return scaled_like(op(activation)(altered(node, fused_activation_function="NONE")), out)
