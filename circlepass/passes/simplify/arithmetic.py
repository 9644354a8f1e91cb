"""Copies and negations that arithmetic does not need."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import broadcast_shapes
from circlepass.ops.table import ARITHMETIC, BOUNDS
from circlepass.passes.simplify.spelling import USUAL_RANK
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied

_ARITHMETIC = op(ARITHMETIC | BOUNDS | {"SQUARED_DIFFERENCE"})
_SPREAD = op(["BROADCAST_TO", "TILE", "FILL"])


@rule(
    lambda other, spread, act: (
        _ARITHMETIC(other, spread @ _SPREAD(...), fused_activation_function=act)
        | _ARITHMETIC(spread @ _SPREAD(...), other, fused_activation_function=act)
    ),
    shared=True,
)
def remove_broadcasts(other: Value, spread: Value, node: Node, out: Value) -> Operand:
    """Drop a BROADCAST_TO, TILE or FILL before arithmetic, which broadcasts by itself."""
    maker = known(spread.producer, "it has no producer")
    small = maker.input(1 if maker.op == "FILL" else 0)
    if maker.op == "TILE":
        counts = known(ints(maker.input(1)), "its multiples are not constant")
        require(all(1 in pair for pair in zip(small.shape, counts)), "it repeats whole rows")
    require(other is not spread and out.type.rank <= USUAL_RANK, "some runtimes would refuse it")
    require(out.type.is_static and spread.type.is_static, "an open size might be 1")
    is_covered = broadcast_shapes(other.shape, small.shape) == out.shape
    require(is_covered, "the other operand does not give the result its shape")
    return reapplied(node, *(small if value is spread else value for value in node.operands))


@rule(
    lambda x, y, act: (
        op.ADD(x, op.NEG(y), fused_activation_function=act)
        | op.SUB(x, op.NEG(y), fused_activation_function=act)
    )
)
def remove_negations(x: Value, y: Value, act: str, node: Node) -> Operand:
    """Turn the ADD of a NEG into SUB, and the SUB of a NEG into ADD."""
    return op("SUB" if node.op == "ADD" else "ADD")(x, y, fused_activation_function=act)
