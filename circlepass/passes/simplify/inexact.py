"""Operators that ONE removes although results change, or may."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.ops.constants import uniform_value
from circlepass.rewrite import Context, Term, const, op, require, rule
from circlepass.rewrite.inline import altered

MIXED_PRECISION = ("FULLY_CONNECTED", "BATCH_MATMUL")


@rule(lambda x: op.FAKE_QUANT(x), approximate=True)
def remove_fakequant(x: Value) -> Value:
    """Drop FAKE_QUANT. The values are no longer rounded or clamped, so results change."""
    return x


@rule(lambda x: op.DEQUANTIZE(op.QUANTIZE(x)), quantized=True, shared=True, approximate=True)
def remove_quantdequant(x: Value) -> Value:
    """Drop a QUANTIZE that is dequantised again. Results change, as nothing is rounded."""
    require(x.type.is_float, "the QUANTIZE changes one scale to another")
    return x


@rule(
    lambda x: op.QUANTIZE(op.DEQUANTIZE(op.QUANTIZE(x))),
    quantized=True,
    shared=True,
    approximate=True,
)
def remove_qdq_for_mpo(x: Value, out: Value) -> Term:
    """Of two QUANTIZE and DEQUANTIZE pairs after a matrix product, drop the first.

    A mixed-precision operator gives the second pair's type directly. Results change.
    """
    is_product = x.made_by(*MIXED_PRECISION) and x.type.is_float
    require(is_product, "it does not follow a float FULLY_CONNECTED or BATCH_MATMUL")
    require(all(user.op == "DEQUANTIZE" for user in out.users), "it is not dequantised again")
    return op.QUANTIZE(x).typed(out.type)


@rule(
    lambda x, indices, added, modulus, guarded: op.GATHER(
        x, guarded @ op.FLOOR_MOD(indices + const(added), const(modulus))
    ),
    shared=True,
    quantized=True,
    approximate=True,
)
def remove_gather_guard(
    x: Value, indices: Value, added: Value, modulus: Value, guarded: Value, node: Node, ctx: Context
) -> Term:
    """Drop the (i + n) mod n that lets a GATHER take negative indices.

    The model is then right only for indices from 0 to n - 1.
    """
    size = x.shape[node.options["axis"]] if x.shape else None
    require(uniform_value(added) == uniform_value(modulus) == size, "n is not the axis's size")
    require(indices.type == guarded.type, "the guard changes the shape of the indices")
    ctx.warn("remove_gather_guard: the model no longer takes negative indices")
    return altered(node, indices=indices)
