"""Slices of slices, PADs of PADs, and slices that take a PAD off again."""

from __future__ import annotations

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import slice_index, takes_all
from circlepass.passes.simplify.slices import sliced
from circlepass.rewrite import Operand, known, op, require, rule

_MARGIN = op(["SLICE", "STRIDED_SLICE", "PAD"])


@rule(lambda x, inner: _MARGIN(inner @ _MARGIN(x, ...), ...), quantized=True)
def merge_margins(x: Value, inner: Value, node: Node, out: Value) -> Operand:
    """Merge two slices, two PADs, or a PAD and a slice of it, where one operator does both."""
    first = known(inner.producer, "it has no producer")
    require(x.type.quant == inner.type.quant == out.type.quant, "the quantisation changes")
    before, after = _margins(first), _margins(node)
    require(first.op == "PAD" or node.op != "PAD", "zeros replace what the slice cut off")
    total = before + after
    if not total.any():
        return x
    if (total >= 0).all():
        return op.PAD(x, total)
    require((total <= 0).all(), "it adds on one side and cuts on another")
    entries = [
        slice(-low, dim + high if high else None)
        for (low, high), dim in zip(total.tolist(), x.shape)
    ]
    return sliced(x, entries, strided="SLICE" not in (first.op, node.op))


def _margins(node: Node) -> Array:
    """For each axis, what the operator adds before and after it. A cut is negative."""
    shape = node.input(0).shape
    if node.op == "PAD":
        amounts = known(ints(node.input(1)), "its paddings are not constant")
        require(len(amounts) == 2 * len(shape), "its paddings do not fit")
        return np.reshape(amounts, (-1, 2))
    index = known(slice_index(node), "its bounds are not constant")
    margins = np.zeros((len(shape), 2), np.int64)
    for axis, (entry, dim) in enumerate(zip(index, shape)):
        require(isinstance(entry, slice) and len(index) == len(shape), "it changes the rank")
        if isinstance(entry, slice) and not takes_all(entry, dim):
            taken = range(dim)[entry]
            require(dim != UNKNOWN and taken and taken.step == 1, "it is strided, empty or open")
            margins[axis] = -taken.start, taken.stop - dim
    return margins
