"""ARG_MAX and ARG_MIN in the forms that NPUs take."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.ops.indexing import merged_size
from circlepass.passes.legalize.shaping import axes_of, viewed
from circlepass.rewrite import Operand, op, require, rule
from circlepass.rewrite.inline import reapplied


@rule(lambda x, axis: op(["ARG_MAX", "ARG_MIN"])(x, axis), quantized=True)
def flatten_arg_max(x: Value, axis: Value, node: Node, out: Value) -> Operand:
    """Give an ARG_MAX or ARG_MIN over the last axis at most three axes, so that it has no batch."""
    require(x.type.rank > 3, "it has at most three axes")
    require(axes_of(axis, x.type.rank) == [x.type.rank - 1], "it does not search the last axis")
    rows = viewed(x, (merged_size(x.shape[:-2]), *x.shape[-2:]))
    return viewed(reapplied(node, rows, 2), out.shape)


@rule(lambda x, axis: op(["ARG_MAX", "ARG_MIN"])(x, axis), quantized=True)
def narrow_arg_max(x: Value, axis: Value, node: Node, out: Value) -> Operand:
    """Let ARG_MAX and ARG_MIN write int32, and cast that to int64."""
    require(out.type.dtype == "INT64", "its result is not int64")
    return op.CAST(reapplied(node, x, axis, output_type="INT32"), out_data_type="INT64")
