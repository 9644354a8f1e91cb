"""Builtin operators that exporters write out: SOFTMAX, RSQRT and ADD_N."""

from __future__ import annotations

import math

from circlepass.ir import Node, Value
from circlepass.ir.node import RETURN
from circlepass.ops.constants import ints, uniform_value
from circlepass.ops.signs import floor_of
from circlepass.ops.table import VIEWS, has_effects
from circlepass.passes.fuse.precision import TINY
from circlepass.passes.fuse.trail import trail_to
from circlepass.rewrite import Context, Term, op, require, rule


def _reciprocal(x: Term) -> Term:
    return op.DIV(1.0, x) | op.POW(x, -1.0)


@rule(
    lambda x: _reciprocal(op.SQRT(x) | op.POW(x, 0.5)) | op.POW(x, -0.5) | op.SQRT(_reciprocal(x))
)
def fuse_rsqrt(x: Value, node: Node, out: Value, ctx: Context) -> Term:
    """Turn 1 / SQRT(x) and POW(x, -0.5) into RSQRT.

    XNNPACK's RSQRT of 0 is NaN, not infinity. So it asks for an epsilon, except at an output.
    """
    require_safe_rsqrt(x, node, ctx)
    require(x.type.dtype == "FLOAT32", "it is not float32")
    require(x.shape == out.shape, "a constant widens the result")
    return op.RSQRT(x)


def require_safe_rsqrt(x: Value, last: Node, ctx: Context) -> None:
    """A clamp or a division after `last` could make a number of infinity, but not of NaN."""
    is_end = last.activation == "NONE" and all(user.op == RETURN for user in last.output.users)
    is_free = not ctx.policy.keeps_rounding and (
        ctx.format == "circle" or is_end
    )  # XNNPACK runs no Circle
    require(is_free or floor_of(x) >= TINY, "nothing keeps its operand from being 0")


def _normalized_powers(logits: Term, powers: Term, total: Term) -> Term:
    exponentials = powers @ op.EXP(logits)
    return exponentials / total | exponentials * _reciprocal(total)


@rule(_normalized_powers, shared=True)
def fuse_softmax(logits: Value, powers: Value, total: Value, out: Value, ctx: Context) -> Term:
    """Turn EXP divided by its SUM over the last axis into SOFTMAX.

    The subtraction of the maximum goes with it, unless a factor lies between that and the EXP.
    """
    require(out.type.dtype == "FLOAT32" and out.shape == logits.shape, "it is no float32 softmax")
    require(_reduced_last_axis(total, "SUM") is powers, "it is not over the sum of the last axis")
    require(len(powers.uses) == 2 and len(total.uses) == 1, "the result of EXP has another user")
    unscaled = _without_factor(logits)
    shifted = _sole_step(unscaled, "SUB")
    if shifted and _reduced_last_axis(shifted.input(1), "REDUCE_MAX") is shifted.input(0):
        # A factor ahead of the subtraction would overflow a masked row, and XNNPACK takes no beta.
        return op.SOFTMAX(shifted.input(0) if unscaled is logits else logits)
    require(not ctx.policy.needs_gain, "SOFTMAX also takes the maximum, so it would be slower")
    return op.SOFTMAX(logits)


def _sole_step(value: Value, *operators: str) -> Node | None:
    node = value.made_by(*operators)
    if node is None or len(value.uses) > 1 or node.activation != "NONE" or has_effects(node):
        return None
    return node


def _without_factor(value: Value) -> Value:
    node = _sole_step(value, "MUL", "DIV")
    differences = [x for x in node.operands if x.made_by("SUB")] if node else []
    return differences[0] if differences else value


def _reduced_last_axis(value: Value, operator: str) -> Value | None:
    """The operand of a reduction over the last axis, if `value` lines up with its other axes."""
    whole = None
    if (spread := value.made_by("BROADCAST_TO")) and not has_effects(spread):
        whole, value = value.shape, spread.input(0)
    node = _without_lowest(trail_to(value, VIEWS).source).made_by(operator)
    if node is None or has_effects(node):
        return None
    x = node.input(0)
    is_last = x.type.rank > 0 and ints(node.input(1)) in ((-1,), (x.type.rank - 1,))
    is_sure = value.type.unknown_dims <= 1 or not value.made_by("RESHAPE")
    shape = (1,) * (x.type.rank - value.type.rank) + value.shape
    lines_up = shape == (*x.shape[:-1], 1) and whole in (None, x.shape)
    return x if is_last and is_sure and lines_up else None


def _without_lowest(value: Value) -> Value:
    """JAX starts a maximum from minus infinity, in an operator of its own."""
    if node := _sole_step(value, "MAXIMUM"):
        for x, other in (node.operands, node.operands[::-1]):
            if uniform_value(other) == -math.inf and x.shape == value.shape:
                return trail_to(x, VIEWS).source
    return value


@rule(
    lambda other: op.ADD(op(("ADD", "ADD_N"))(...), other),
    backwards=True,
)
def fuse_add_n(node: Node, out: Value) -> Term:
    """Turn a chain of ADDs on tensors of one shape into ADD_N. XNNPACK does not take that."""
    require(out.type.dtype in ("FLOAT32", "INT32"), "ADD_N takes only float32 and int32")
    require(out.type.is_static, "an open dimension could be broadcast")
    # The kernel adds from left to right, so only one operand of each ADD is taken apart.
    parts = node.operands
    while True:
        inner = [_sole_step(value, "ADD", "ADD_N") for value in parts[:2]]
        fitting = [n for n in inner if n and all(each.type == out.type for each in n.operands)]
        if not fitting:
            break
        parts = [*fitting[0].operands, *(part for part in parts if part is not fitting[0].output)]
    require(len(parts) > 2 and all(part.type == out.type for part in parts), "an ADD broadcasts")
    return op.ADD_N(*parts)
