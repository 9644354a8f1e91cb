"""Reductions that follow each other, or are followed by a view that they can give themselves."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.ops.indexing import reduced_axes
from circlepass.ops.table import REDUCTIONS, VIEWS
from circlepass.rewrite import Declined, Operand, known, op, require, rule
from circlepass.rewrite.build import reshaped


@rule(lambda x, inner: op(REDUCTIONS)(inner @ op(REDUCTIONS)(x, ...), ...))
def merge_reductions(x: Value, inner: Value, node: Node, out: Value) -> Operand:
    """Merge two reductions of one kind, and let a reduction do the RESHAPE that follows it."""
    first = known(inner.producer, "it has no producer")
    require(first.op == node.op, "they are of different kinds")
    require(node.op != "MEAN" or x.type.is_float, "a mean of integers rounds at each step")
    axes = _axes(first)
    left = [a for a in range(x.type.rank) if first.options["keep_dims"] or a not in axes]
    axes |= {left[axis] for axis in _axes(node)}
    merged = op(node.op)(x, sorted(axes), keep_dims=node.options["keep_dims"])
    if first.options["keep_dims"] == node.options["keep_dims"]:
        return merged
    require(out.type.unknown_dims <= 1, "several of its dimensions are open")
    return reshaped(merged, out.shape)


@merge_reductions.also(
    lambda x, inner: op(VIEWS)(inner @ op(REDUCTIONS)(x, ...), ...), quantized=True
)
def _absorb_view(x: Value, inner: Value, out: Value) -> Operand:
    reduction = known(inner.producer, "it has no producer")
    # A quantised MEAN takes another kernel without keep_dims, which rounds differently.
    require(x.type.quant is None, "it is quantised")
    require(out.type.unknown_dims <= 1, "several of its dimensions are open")
    # To reduce an axis of size 1 as well changes only the shape.
    axes = _axes(reduction)
    units = {axis for axis, dim in enumerate(x.shape) if dim == 1}
    for over, keep in ((axes, True), (axes, False), (axes | units, False)):
        term = op(reduction.op)(x, sorted(over), keep_dims=keep)
        if term.shape == out.shape:
            return term
    raise Declined("no reduction gives that shape")


def _axes(node: Node) -> set[int]:
    return known(reduced_axes(node) or None, "its axes are not constant, or do not fit")
