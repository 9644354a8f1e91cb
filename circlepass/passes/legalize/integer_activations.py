"""Quantised activation functions in the integer operators that every NPU has."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, TensorType, Value
from circlepass.ops.integers import RULES
from circlepass.ops.quantization import Grid, grid_of, quantized, with_scales
from circlepass.passes.legalize.activations import TANH_CUBE, TANH_SLOPE
from circlepass.rewrite import Operand, known, op, require, rule

# The input, and the logit, beyond which GELU's gate is 0 or 1 in each type. A gate that stops
# one step short of 0 would leak a large negative input.
_SATURATION = {"INT8": (3.0, 6.5), "INT16": (4.0, 12.0)}


@rule(lambda x: op(["GELU", "HARD_SWISH", "LEAKY_RELU"])(x), quantized=True, approximate=True)
def decompose_in_integers(x: Value, node: Node, out: Value) -> Operand:
    """Write an int8 or int16 GELU, HARD_SWISH or LEAKY_RELU with MUL, ADD, LOGISTIC and MAXIMUM.

    GELU takes its tanh form. Each operator rounds, so results move by a step or two.
    """
    is_signed = x.type.dtype == out.type.dtype and x.type.dtype in ("INT8", "INT16")
    require(is_signed and grid_of(x.type) and grid_of(out.type), "it is not int8 or int16")
    if node.op == "LEAKY_RELU":  # each line saturates only where it loses, or the result does too
        alpha = node.options["alpha"]
        lines = [op.MUL(x, _number(slope, x)).typed(out.type) for slope in (1, alpha)]
        return (op.MAXIMUM if alpha <= 1 else op.MINIMUM)(*lines).typed(out.type)
    if node.op == "HARD_SWISH":
        gate = op.ADD(_times(x, 1 / 6), _number(0.5, x), fused_activation_function="RELU")
        return op.MUL(x, gate.typed(_spanning(x, 0, 1))).typed(out.type)
    gate = op.LOGISTIC(_logit(x)).typed(
        x.type._replace(quant=RULES["LOGISTIC"].result(x.type.dtype))
    )
    return op.MUL(x, gate).typed(out.type)


def _grid(x: Operand) -> Grid:
    return known(grid_of(x.type), "it has not exactly one scale")


def _number(number: float, like: Operand) -> Value:
    scale = abs(number) / _grid(like).most or 1
    return quantized(np.array([number]), like.type.dtype, with_scales([scale]))


def _times(x: Operand, factor: float) -> Operand:
    """The scale grows by the factor, so the stored numbers stay and nothing is rounded."""
    quant = with_scales([_grid(x).step * factor], _grid(x).zero_point)
    return op.MUL(x, _number(factor, x)).typed(x.type._replace(quant=quant))


def _spanning(x: Operand, low: float, high: float) -> TensorType:
    """The type of `x`, saturating at these numbers. In int16 it must be symmetric."""
    grid, tensor = _grid(x), x.type
    if x.type.dtype == "INT16":
        quant = with_scales([max(-low, high) / grid.most])
    else:
        step = (high - low) / (grid.most - grid.least)
        quant = with_scales([step], round(grid.least - low / step))
    return TensorType(tensor.dtype, tensor.shape, quant)


def _logit(x: Operand) -> Operand:
    """That of GELU's tanh form. Where the gate is 0 or 1, each step may saturate."""
    far, far_logit = _SATURATION[x.type.dtype]
    reach = max(-_grid(x).low, _grid(x).high)
    most = min(reach, far) ** 2
    steepest = TANH_SLOPE * (1 + TANH_CUBE * most)
    square = op.MUL(x, x).typed(_spanning(x, 0, most))
    slope = op.ADD(_times(square, TANH_CUBE * TANH_SLOPE), _number(TANH_SLOPE, x))
    limit = min(reach * steepest, far_logit)
    return op.MUL(x, slope.typed(_spanning(x, 0, steepest))).typed(_spanning(x, -limit, limit))
