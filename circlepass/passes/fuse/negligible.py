"""Quantised addends that are too small to change a stored number."""

from __future__ import annotations

import math

from circlepass.ir import Graph, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import FUSED_CLAMPS, has_effects
from circlepass.passes.fuse.activation import byte_grid
from circlepass.rewrite import Context, Operand, graph_pass, op, require

MAX_STEPS = 0.45  # under half a step, with room for the kernels' fixed-point multipliers


@graph_pass()
def remove_negligible_add(graph: Graph, ctx: Context) -> None:
    """Drop an 8-bit ADD or SUB whose second term is always under half a step of the result.

    Quantising a Keras 3 layer norm leaves two: the correction of its variance, and its epsilon.
    """
    for node in graph.nodes:
        if node.op in ("ADD", "SUB") and node.output.type.quant and node.graph is not None:
            for x, addend in (node.operands, node.operands[::-1])[: 2 if node.op == "ADD" else 1]:
                if _drift(x, node.output) < MAX_STEPS and not has_effects(node):
                    with ctx.attempt(node):
                        ctx.replace(node, {node.output: _without(node, x, addend)})
                        break


def _drift(x: Value, out: Value) -> float:
    """In steps: the most that a number moves if it is stored alike in the type of `out`."""
    own, other = x.type.quant, out.type.quant
    if own and other and own.per_tensor and own.zero_point == other.zero_point and other.scale[0]:
        is_alike = x.type.ranked and x.type._replace(quant=other) == out.type
        return 255 * abs(own.scale[0] / other.scale[0] - 1) if is_alike else 1.0
    return 1.0


def _largest(addend: Value) -> float:
    if (numbers := real_values(addend)) is not None:
        return float(abs(numbers).max()) if numbers.size else math.inf
    grid = byte_grid(addend.type)
    return max(abs(grid.low), abs(grid.high))


def _without(node: Node, x: Value, addend: Value) -> Operand:
    out = node.output
    grid = byte_grid(out.type)
    reach = _largest(addend) / grid.step + _drift(x, out)
    require(reach < MAX_STEPS, "its addend can change the result")
    # An open dimension of x may be 1 where that of the addend is not.
    pairs = zip(x.shape[::-1], addend.shape[::-1])
    is_inside = all(size == 1 or dim == size > 0 for dim, size in pairs)
    require(is_inside and addend.type.ranked, "its addend could widen the result")
    least, most = FUSED_CLAMPS.get(node.activation, (0, 0))
    require(least <= grid.low and grid.high <= most, f"its fused {node.activation} clamps")
    if x.type == out.type:
        return x
    require(addend.producer, "it would only become a QUANTIZE")
    return op.QUANTIZE(x).typed(out.type)
