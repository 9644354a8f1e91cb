"""Concatenations of concatenations, and of pieces of one tensor."""

from __future__ import annotations

from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.table import JOINS, has_effects
from circlepass.passes.simplify.slices import CUTS, Piece, piece_of
from circlepass.rewrite import Context, Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied
from circlepass.rewrite.policy import Preferences

MAX_PARTS = Preferences().max_joined


@rule(lambda: op.CONCATENATION(...), quantized=True, backwards=True)
def merge_concatenations(node: Node, out: Value, ctx: Context) -> Operand:
    """Merge nested CONCATENATIONs, and cancel those that put back together what was cut apart.

    The same goes for PACK after UNPACK, and for a SPLIT or slice that takes a CONCATENATION apart
    where it was joined.
    """
    require(out.shape, "it has no axis")
    axis = node.options["axis"] % out.type.rank
    parts = _rejoined(node.operands, axis)
    limit = ctx.policy.prefers.max_joined if ctx.policy.needs_gain else None
    parts = _flattened(parts, axis, out, limit)
    require(parts != node.operands, "no input is a concatenation or a piece of a whole")
    if len(parts) == 1 and parts[0].type.quant == out.type.quant:
        return parts[0]
    return reapplied(node, *parts).typed(out.type)


def _flattened(parts: list[Value], axis: int, out: Value, limit: int | None) -> list[Value]:
    if limit is not None and len(parts) > limit:
        limit = MAX_PARTS if len(parts) <= MAX_PARTS else None
    done: list[Value] = []
    pending = parts[::-1]
    while pending:
        part = pending.pop()
        inner = part.made_by("CONCATENATION")
        if (
            inner is not None
            and len(part.uses) == 1
            and inner.options["axis"] in (axis, axis - out.type.rank)
            and _only_copies(inner)
            and part.type.quant == out.type.quant
            and (limit is None or len(done) + len(pending) + len(inner.inputs) <= limit)
        ):
            pending += inner.operands[::-1]
        else:
            done.append(part)
    return done


def _only_copies(node: Node) -> bool:
    quant = node.output.type.quant
    is_plain = node.activation == "NONE" and not has_effects(node)
    return is_plain and all(value.type.quant == quant for value in node.operands)


def _rejoined(parts: list[Value], axis: int) -> list[Value]:
    """Where neighbours are all the pieces of a tensor in order, that tensor."""
    result: list[Value] = []
    run: Piece | None = None  # what the last `count` parts amount to
    count = 0
    for part in parts:
        piece = piece_of(part)
        result.append(part)
        if piece is None or piece.axis != axis or piece.whole.type.rank != part.type.rank:
            run = None
        elif run is not None and piece.whole is run.whole and piece.start == run.stop:
            run, count = run._replace(stop=piece.stop), count + 1
        else:
            run, count = piece, 1
        if run is not None and (run.start, run.stop) == (0, run.whole.shape[axis]):
            result[-count:], run = [run.whole], None
    return result


@merge_concatenations.also(lambda: op.PACK(...), quantized=True)
def _repack(node: Node, out: Value) -> Operand:
    x, axis, *_ = known(piece_of(node.input(0)), "it packs no pieces of a tensor")
    require(x.type.rank == out.type.rank, "its pieces keep their axis")
    expected = (Piece(x, axis, i, i + 1) for i in range(len(node.inputs)))
    is_whole = x.shape[axis] == len(node.inputs) > 1 and x.type.quant == out.type.quant
    is_whole = is_whole and all(piece_of(v) == e for v, e in zip(node.operands, expected))
    require(is_whole, "its inputs are not all the pieces of one tensor in order")
    order = [other for other in range(x.type.rank) if other != axis]
    order.insert(node.options["axis"] % x.type.rank, axis)
    if order == sorted(order):
        return x
    return op.TRANSPOSE(x, order)


_JOIN = op(JOINS)
_CUT = op([*CUTS, "UNPACK", "SPLIT_V"])


@merge_concatenations.also(
    lambda whole, axis: _CUT(whole @ _JOIN(...), ...) | op.SPLIT(axis, whole @ _JOIN(...)),
    quantized=True,
    shared=True,
)
def _take_apart(whole: Value, node: Node) -> dict[Value, Operand]:
    join = known(whole.producer, "it has no producer")
    require(_only_copies(join) and whole.shape, "the concatenation changes the scale")
    axis, start = join.options["axis"] % whole.type.rank, 0
    parts: dict[tuple[Piece | None, int], Value] = {}
    for part in join.operands:
        size = 1 if join.op == "PACK" else part.shape[axis]
        require(size != UNKNOWN, "the size of a part is open")
        parts[Piece(whole, axis, start, start + size), part.type.rank] = part
        start += size
    keys = {value: (piece_of(value), value.type.rank) for value in node.outputs if value.uses}
    require(keys and all(key in parts for key in keys.values()), "it cuts elsewhere than the joins")
    return {value: parts[key] for value, key in keys.items()}
