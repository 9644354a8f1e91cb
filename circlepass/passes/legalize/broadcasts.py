"""Broadcasts made explicit, and copies."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.ops.constants import is_computed_from_constants
from circlepass.ops.table import BROADCASTING, ROWS, has_effects
from circlepass.passes.legalize.pieces import MAX_PARTS, joined
from circlepass.passes.legalize.shaping import constant_ints, stretched, with_rank
from circlepass.rewrite import Operand, op, require, rule
from circlepass.rewrite.inline import reapplied


def any_activation(operators: str | frozenset[str], activation: Operand) -> Operand:
    """A pattern for these operators, with a fused activation or without."""
    return op(operators)(..., fused_activation_function=activation)


@rule(
    lambda activation: any_activation(BROADCASTING, activation),
    quantized=True,
    aliases=["insert_reshape_numpy_binaryop_broadcast"],
)
def equalize_ranks(node: Node, out: Value) -> Operand:
    """Give the operands of a broadcast the rank of its result. Scalars stay."""
    operands = [with_rank(v, out.type.rank) if v.shape else v for v in node.operands]
    require(operands != node.operands, "its operands have one rank")
    return reapplied(node, *operands).typed(out.type)


@rule(lambda activation: any_activation(BROADCASTING, activation), quantized=True)
def explicit_broadcast(node: Node, out: Value) -> Operand:
    """Give the operands of a broadcast the shape of its result, by TILE or a larger constant.

    Constant scalars stay.
    """
    operands = [
        v if v.shape == out.shape or (v.is_constant and not v.shape) else stretched(v, out.shape)
        for v in node.operands
    ]
    require(operands != node.operands, "it does not broadcast")
    return reapplied(node, *operands).typed(out.type)


@explicit_broadcast.also(lambda x, y: op.BATCH_MATMUL(x, y), quantized=True)
def _batches(node: Node, out: Value) -> Operand:
    operands = [stretched(value, out.shape[:-2] + value.shape[-2:]) for value in node.operands]
    require(operands != node.operands, "it does not broadcast")
    return reapplied(node, *operands).typed(out.type)


@rule(lambda x, shape: op.BROADCAST_TO(x, shape))
def decompose_broadcast_to(x: Value, shape: Value) -> Operand:
    """Write BROADCAST_TO as RESHAPE and TILE."""
    return stretched(x, constant_ints(shape, "dimensions"))


@rule(lambda x, multiples: op.TILE(x, multiples))
def decompose_tile(x: Value, multiples: Value) -> Operand:
    """Write TILE as CONCATENATIONs."""
    result: Operand = x
    for axis, count in enumerate(constant_ints(multiples, "multiples")):
        require(count > 0, "its result is empty")
        result = _repeated(result, axis, count)
    return result


@rule(lambda activation: any_activation(frozenset(ROWS) - {"TILE"}, activation), quantized=True)
def copy_input(node: Node) -> Operand:
    """Put a TILE by ones before an operator, so that no runtime fuses it with what precedes it.

    Of a tensor that it reads twice, only the second use is copied.
    """
    computed = [
        (at, v) for at, v in enumerate(node.inputs) if v and not is_computed_from_constants(v)
    ]
    twice = [(at, value) for at, value in computed if value in node.inputs[:at]]
    require(computed and not has_effects(node), "it reads no tensor that can be copied")
    require(twice or not any(v.made_by("TILE") for _, v in computed), "it reads a copy already")
    operands: list[Operand] = list(node.inputs)
    for at, value in twice or computed[:1]:
        require(value.shape, "its input is a scalar")
        operands[at] = op.TILE(value, [1] * value.type.rank)
    return reapplied(node, *operands).typed(*(value.type for value in node.outputs)).results()


def _repeated(x: Operand, axis: int, count: int) -> Operand:
    if count <= MAX_PARTS:
        return joined([x] * count, axis)
    times, rest = divmod(count, MAX_PARTS // 2)
    return joined([_repeated(x, axis, times)] * (MAX_PARTS // 2) + [x] * rest, axis)
