"""Gives a loop of a fixed number of steps just the steps that it reads.

An exporter's loop for 12 steps also runs on an input that was resized to 20, and reads the first
12. A layer would read all 20.
"""

from __future__ import annotations

from collections.abc import Iterator

from circlepass.analysis.loops import Loop, list_operation
from circlepass.analysis.stated import stated_type
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.passes.legalize.pieces import sliced
from circlepass.rewrite import Context, Operand, op, require
from circlepass.rewrite.inline import reapplied


def uncropped(node: Node) -> dict[Value, int]:
    """The sequences, with their time axes, that may be longer than the WHILE's fixed count."""
    if node.pinned or len(node.subgraphs) != 2:
        return {}
    loop = Loop(node)
    counts = [limit for limit in loop.limits() or () if isinstance(limit, int)]
    scans = (loop.scan(value) for inner in loop.body.nodes for value in inner.outputs)
    return {
        scan.sequence: scan.axis
        for scan in scans
        if scan and scan.sequence.shape[scan.axis : scan.axis + 1] == (UNKNOWN,)
        if stated_type(scan.sequence).shape[scan.axis] in counts
    }


def crop_sequences(node: Node, ctx: Context) -> None:
    """For a WHILE that is a layer at the stated sizes, and so reads no step beyond them."""
    limits = set(Loop(node).limits() or ())
    may_stop_early = len(limits) > 1
    crops = {x: _cropped(x, axis, may_stop_early) for x, axis in uncropped(node).items()}
    for reader in list(_readers(node, crops)):
        passed_on = (out for x, out in zip(reader.operands, reader.outputs) if x in crops)
        is_returned = reader is node and any(out.uses for out in passed_on)
        require(not is_returned, "its sequence is also a result")
        again = reapplied(reader, *(crops.get(x, x) for x in reader.operands))
        results = again.typed(*(value.type for value in reader.outputs)).results()
        ctx.replace(reader, {v: new for v, new in zip(reader.outputs, results) if v.uses}, [reader])


def _readers(node: Node, crops: dict[Value, Operand]) -> Iterator[Node]:
    """The loop, or what makes a TensorList of a sequence for it alone."""
    for value in node.operands:
        maker = value.producer
        if maker and list_operation(maker) == "FromTensor" and maker.input(0) in crops:
            require(value.users == [node], "its TensorList has another user")
            yield maker
    if any(value in crops for value in node.operands):
        yield node


def _cropped(x: Value, axis: int, may_be_shorter: bool) -> Operand:
    steps = stated_type(x).shape[axis]
    margins = [(0, steps * (each == axis)) for each in range(x.type.rank)]
    return sliced(op.PAD(x, margins) if may_be_shorter else x, axis, 0, steps)
