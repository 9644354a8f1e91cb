"""Moves RESHAPE and TRANSPOSE towards the outputs, where they may meet and cancel."""

from __future__ import annotations

from circlepass.analysis.strides.chains import is_view
from circlepass.analysis.strides.layouts import Layout
from circlepass.ir import UNKNOWN, Node, Shape, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import inverse_permutation, permutation_of
from circlepass.ops.table import ARITHMETIC, BINARY, REDUCTIONS, UNARY
from circlepass.passes.fuse.trail import require_plain
from circlepass.passes.simplify import layout_moves
from circlepass.passes.simplify.layout_plan import Plan
from circlepass.rewrite import Operand, Pass, Term, const, known, narrow, op, require, rule
from circlepass.rewrite.inline import reapplied

_ARITHMETIC = UNARY | ARITHMETIC
_MAX_DEPTH = 16


def _elementwise(moved: Term, other: Term, activation: Term) -> Term:
    binary = op(BINARY - {"PRELU"})
    return (
        op(UNARY)(moved)
        | binary(moved, other, fused_activation_function=activation)
        | binary(other, moved, fused_activation_function=activation)
    )


@rule(
    lambda moved, other, activation: _elementwise(moved @ op.TRANSPOSE(...), other, activation),
    shared=True,
)
def forward_transpose_op(moved: Value, other: Value | None, node: Node) -> dict[Value, Operand]:
    """Move a TRANSPOSE past an elementwise operator whose other operand is constant or is
    transposed in the same way."""
    if other is not None and not other.is_constant:
        is_alike = other.made_by("TRANSPOSE") and _order_of(other) == _order_of(moved)
        require(is_alike, "the other operand is neither constant nor transposed alike")
    return _plan_before(moved, node).replacements()


@rule(lambda moved, axes: op.MEAN(moved @ op.TRANSPOSE(...), const(axes)), shared=True)
def fuse_transpose_with_mean(moved: Value, node: Node) -> dict[Value, Operand]:
    """Drop the TRANSPOSE before a MEAN whose remaining axes it left in order."""
    plan = _plan_before(moved, node)
    require(plan.region[node].results[0].keeps_order, "the axes that remain are in another order")
    return plan.replacements()


def _order_of(moved: Value) -> tuple[int, ...]:
    order = permutation_of(moved.producer) if moved.producer else None
    return known(order, "the permutation is not constant")


def _plan_before(moved: Value, node: Node) -> Plan:
    """For the node to work on what the TRANSPOSE was given."""
    require(moved.producer and is_view(moved.producer), "the TRANSPOSE cannot be moved")
    layout = Layout.permuting(inverse_permutation(_order_of(moved)))
    move = known(layout_moves.moved(node, layout), "it does not work in the other order")
    return Plan({node: move}, layout)


@rule(
    lambda x, moved, other, activation: _elementwise(
        moved @ op.RESHAPE(x, ...), const(other), activation
    ),
    shared=True,
)
def forward_reshape_to_unaryop(x: Value, moved: Value, other: Value | None, node: Node) -> Term:
    """Move a RESHAPE past a unary operator, arithmetic with one number, or a reduction of the last
    axis that the RESHAPE keeps."""
    operands: dict[Value | None, Operand] = {moved: x}
    if other is not None:
        number = known(other.array, "the other operand is compressed")
        require(number.size == 1, "the constant has several numbers")
        operands[other] = Value.constant(number.reshape(()))
    return _reshaped_like(reapplied(node, *map(operands.get, node.inputs)), node.output)


@forward_reshape_to_unaryop.also(
    lambda x, moved, axes: op(REDUCTIONS)(moved @ op.RESHAPE(x, ...), const(axes)), shared=True
)
def _past_reduction(x: Value, moved: Value, axes: Value, node: Node) -> Term:
    require(ints(axes) in ((-1,), (moved.type.rank - 1,)), "it does not reduce the last axis")
    is_kept = x.shape and x.shape[-1:] == moved.shape[-1:] != (UNKNOWN,)
    require(is_kept, "the RESHAPE changes the last axis")
    return _reshaped_like(reapplied(node, x, [x.type.rank - 1]), node.output)


def _reshaped_like(term: Term, out: Value) -> Term:
    require(out.type.unknown_dims <= 1 and 0 not in out.shape, "several of its sizes are open")
    return op.RESHAPE(term, list(out.shape))


@rule(
    lambda result, own: op.RESHAPE(
        result @ op(_ARITHMETIC)(..., fused_activation_function=own), ...
    ),
    quantized=True,
)
def _reshape_pair(result: Value, out: Value) -> Operand:
    require(out.type.is_static, "an open dimension could be broadcast")
    return _in_shape(result, out.shape, _MAX_DEPTH)


def with_reshape_pairs(general: Pass) -> Pass:
    """ONE's flag also drops RESHAPEs that undo each other around arithmetic."""
    return narrow(general.name, general.doc, general, _reshape_pair)


def _in_shape(value: Value, shape: Shape, depth: int) -> Operand:
    """The value, computed from what was reshaped away from `shape`."""
    node = known(value.made_by("RESHAPE", *_ARITHMETIC), "an operand comes from no RESHAPE")
    require_plain(node)
    result = value.type.with_shape(shape)
    if node.op == "RESHAPE":
        require(node.input(0).type == result, "the RESHAPEs do not undo each other")
        return node.input(0)
    require(depth and len(value.users) == 1, f"the result of {node.op} has another user")
    require(all(each.shape == value.shape for each in node.operands), f"{node.op} broadcasts")
    terms = {each: _in_shape(each, shape, depth - 1) for each in dict.fromkeys(node.operands)}
    return reapplied(node, *map(terms.get, node.operands)).typed(result)
