"""Brings the operands of steps with fixed sizes to those sizes, so that they are a layer at any.

An exporter's loop for 12 steps also runs on an input that was resized to 20, and reads the first
12, where a layer would read all. One for a batch of 4 also runs on one row, which it broadcasts.
Unrolled steps likewise slice what they read out of a larger input.
"""

from __future__ import annotations

import numpy as np

from circlepass.analysis.loops import Loop, list_operation
from circlepass.analysis.stated import stated_type
from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ops.indexing import slice_index
from circlepass.ops.table import has_effects
from circlepass.passes.simplify.slices import sliced
from circlepass.rewrite import Context, Operand, op, require
from circlepass.rewrite.inline import reapplied


def fitted_operands(node: Node) -> dict[Value, Operand]:
    """What stands for each operand that may have another size than the WHILE works with.

    That holds only if the WHILE is a layer at the stated sizes.
    """
    if node.pinned or len(node.subgraphs) != 2:
        return {}
    loop = Loop(node)
    limits = set(loop.limits() or ())
    scans = (loop.scan(value) for inner in loop.body.nodes for value in inner.outputs)
    times = {scan.sequence: scan.axis for scan in scans if scan}
    has_fixed_batch = _has_fixed_batch(loop)
    fitted: dict[Value, Operand] = {}
    for x in (*times, *(value for value in node.operands if value.type.is_float)):
        if x.stated is not None and x.type.ranked:
            fitted[x] = _fitted(x, times.get(x), limits, has_fixed_batch)
    return {x: term for x, term in fitted.items() if term is not x}


def fit_operands(node: Node, ctx: Context) -> None:
    fitted = fitted_operands(node)
    for reader in _readers(node, fitted):
        again = reapplied(reader, *(fitted.get(x, x) for x in reader.operands))
        results = again.typed(*(value.type for value in reader.outputs)).results()
        ctx.replace(reader, {v: new for v, new in zip(reader.outputs, results) if v.uses}, [reader])


def is_sliced_as_stated(x: Value) -> bool:
    """Whether only SLICEs of fixed size read it, and they reach the ends of its stated shape."""
    if x.stated is None or len(x.uses) < 2 or not x.type.ranked:
        return False
    ends = []
    for user in x.users:
        index = slice_index(user) if user.op == "SLICE" and not has_effects(user) else None
        if index is None or not user.output.type.is_static:
            return False
        ends.append([entry.stop if isinstance(entry, slice) else None for entry in index])
    return all(dim in (known, *stops) for dim, known, stops in zip(x.stated, x.shape, zip(*ends)))


def crop_for_slices(x: Value, ctx: Context) -> None:
    """For a value of which `is_sliced_as_stated` holds."""
    cropped = op.SLICE(x, [0] * x.type.rank, list(stated_type(x).shape))
    slices = {n.output: reapplied(n, cropped, *n.inputs[1:]).typed(n.output.type) for n in x.users}
    ctx.replace(x.users[0], slices)


def _readers(node: Node, fitted: dict[Value, Operand]) -> list[Node]:
    """The loop, and what makes a TensorList of a sequence for it alone."""
    readers, invariants = [], Loop(node).outer
    for x, inner, result in zip(node.operands, node.options["body"].inputs, node.outputs):
        require(not (x in fitted and inner in invariants and result.uses), "it returns an operand")
        maker = x.producer
        if maker and list_operation(maker) == "FromTensor" and maker.input(0) in fitted:
            require(x.users == [node], "its TensorList has another user")
            readers.append(maker)
    return readers + [node] * any(x in fitted for x in node.operands)


def _has_fixed_batch(loop: Loop) -> bool:
    variables = zip(loop.body.inputs, loop.body.outputs)
    updated = (after.type for before, after in variables if before not in loop.outer)
    return any(each.is_float and each.is_static and each.rank > 1 for each in updated)


def _fitted(x: Value, time: int | None, limits: set[int | Value], has_fixed_batch: bool) -> Operand:
    stated = stated_type(x)
    is_resized = time is not None and x.shape[time : time + 1] == (UNKNOWN,)
    if time is not None and is_resized and stated.shape[time] not in limits:
        return x  # the loop follows its length
    broadcasts = has_fixed_batch and stated.is_static and x.type.unknown_dims > is_resized
    term: Operand = x
    if broadcasts and (ones := _stretching_ones(x, time)) is not None:
        term, broadcasts = op.MUL(x, ones), False
    if is_resized:
        if len(limits) > 1:  # it may stop early, and so run on a shorter sequence
            margins = [(0, dim * (axis == time)) for axis, dim in enumerate(stated.shape)]
            term = op.PAD(term, margins)
        entries = [slice(dim if axis == time else None) for axis, dim in enumerate(stated.shape)]
        # A SLICE gives a fixed length. Its other sizes could not be stated, as they can be here.
        term = sliced(term, entries, strided=broadcasts)
    return op.BROADCAST_TO(term, list(stated.shape)) if broadcasts else term


def _stretching_ones(x: Value, time: int | None) -> Array | None:
    """A factor that fixes the open sizes but for time. XNNPACK takes a MUL, and no BROADCAST_TO."""
    sizes = {
        axis: size
        for axis, size in enumerate(stated_type(x).shape)
        if x.shape[axis] == UNKNOWN and axis != time
    }
    if not x.type.is_float or 1 in sizes.values():
        return None
    return np.ones([sizes.get(axis, 1) for axis in range(x.type.rank)])
