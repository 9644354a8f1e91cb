"""Slices of slices, PADs of PADs, and slices that take a PAD off again."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, Value
from circlepass.ops.indexing import margins_of
from circlepass.ops.table import SLICES
from circlepass.passes.simplify.slices import sliced
from circlepass.rewrite import Operand, known, op, require, rule

_MARGIN = op(SLICES | {"PAD"})
_UNCLEAR = "its amounts are not constant, or it strides, drops an axis or cuts an open one"


@rule(lambda x, inner: _MARGIN(inner @ _MARGIN(x, ...), ...), quantized=True)
def merge_margins(x: Value, inner: Value, node: Node, out: Value) -> Operand:
    """Merge two slices, two PADs, or a PAD and a slice of it, where one operator does both."""
    first = known(inner.producer, "it has no producer")
    require(x.type.quant == inner.type.quant == out.type.quant, "the quantisation changes")
    before, after = (known(margins_of(each), _UNCLEAR) for each in (first, node))
    require(first.op == "PAD" or node.op != "PAD", "zeros replace what the slice cut off")
    total = np.add(before, after)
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
