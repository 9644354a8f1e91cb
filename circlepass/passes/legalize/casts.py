"""Casts that a consumer lacks, in steps that lose nothing."""

from __future__ import annotations

from circlepass.ir import Value
from circlepass.rewrite import Operand, op, require, rule

_FIT_INT32 = ("BOOL", "INT8", "UINT8", "INT16", "UINT16")


@rule(lambda x: op.CAST(x))
def decompose_cast(x: Value, out: Value) -> Operand:
    """Write a CAST to bool as NOT_EQUAL, and one from small integers as two, by way of int32."""
    source, result = x.type.dtype, out.type.dtype
    if result == "BOOL" and source in ("FLOAT32", "INT32"):
        return op.NOT_EQUAL(x, 0)
    require(source in _FIT_INT32, "int32 does not hold all its numbers")
    require(result != "INT32", "it is one step already")
    return op.CAST(op.CAST(x, out_data_type="INT32"), out_data_type=result)
