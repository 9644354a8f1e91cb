"""Rotary position embedding as Circle's ROPE."""

from __future__ import annotations

from circlepass.analysis.tracing.elements import Tracer
from circlepass.ir import Value
from circlepass.rewrite import Context, Operand, Term, op, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.circle_ops import has_one_row

ROPE_RANK = 4


def _rotation(x: Term, cos: Term, sin: Term, low: Term, high: Term, axis: Term) -> Term:
    rotated = op.CONCATENATION(-high | high * -1 | 0 - high, low, axis=axis)
    return x * cos + rotated * sin


@rule(_rotation)
def fuse_rope(
    x: Value, cos: Value, sin: Value, low: Value, high: Value, axis: int, out: Value, ctx: Context
) -> Operand:
    """Turn `x * cos + rotate_half(x) * sin` into Circle's ROPE, if the tables have one position.

    ONE's kernels apply the first row of the tables to every position. So this fits a decoder that
    takes one token per call, and declines tables that vary along a sequence.
    """
    require(x.type.dtype == "FLOAT32" and x.type.is_static, "its input is not static float32")
    require(x.shape == out.shape and x.type.size > 0, "its tables widen its input")
    require(axis in (-1, x.type.rank - 1) and x.shape[-1] % 2 == 0, "it rotates another axis")
    tracer, depth = Tracer(), x.shape[-1]
    for part, start in ((low, 0), (high, depth // 2)):
        half = tracer.whole(x).columns(start, start + depth // 2)
        require(half in tracer.path(tracer.whole(part)), "it does not swap the input's halves")
    require(ctx.format == "circle", "only a .circle file can hold ROPE")
    for table in (sin, cos):
        require(table.shape[-1:] == (depth,), "its tables do not span the last axis")
        require(has_one_row(table), "its tables vary by position, and the kernels read one row")
    rows = x if x.type.rank == ROPE_RANK else reshaped(x, (1, 1, x.type.size // depth, depth))
    rotated = op.ROPE(rows, _row(sin), _row(cos), mode="GPT_NEOX").typed(rows.type)
    return reshaped(rotated, x.shape)


def _row(table: Value) -> Operand:
    shape = (1, 1, 1, table.shape[-1])
    if table.array is None:
        return reshaped(table, shape)
    return table.array.reshape(-1)[: shape[-1]].reshape(shape)
