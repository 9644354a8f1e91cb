"""Slices, splits and concatenations that belong together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from circlepass.analysis.strides.chains import is_rearrangeable
from circlepass.ir import UNKNOWN, Graph, Node, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import cuts_of
from circlepass.ops.table import SLICES, has_effects, position_of
from circlepass.rewrite import Context, Operand, graph_pass, known, op, require, rule
from circlepass.rewrite.terms import Apply

CUTS = SLICES | {"GATHER"}
_SPLITTABLE = ("FLOAT32", "INT8", "UINT8", "INT16", "INT32")


def sliced(x: Operand, entries: Sequence[slice], strided: bool = False) -> Apply:
    """`x[entries]`, for bounds that are not negative."""
    begin = [entry.start or 0 for entry in entries]
    if not strided and all(entry.step in (None, 1) for entry in entries):
        ends = [dim if e.stop is None else e.stop for e, dim in zip(entries, x.shape)]
        return op.SLICE(
            x, begin, [-1 if end == UNKNOWN else end - at for at, end in zip(begin, ends)]
        )
    # Bounds are spelled out where they can be, since some compilers refuse masks.
    is_open = [
        entry.stop is None and (dim == UNKNOWN or (entry.step or 1) < 0)
        for entry, dim in zip(entries, x.shape)
    ]
    end = [max(dim, 0) if e.stop is None else e.stop for e, dim in zip(entries, x.shape)]
    mask = sum(flag << axis for axis, flag in enumerate(is_open))
    return op.STRIDED_SLICE(x, begin, end, [entry.step or 1 for entry in entries], end_mask=mask)


def split_into(x: Operand, axis: int, sizes: list[int]) -> Apply:
    if len(set(sizes)) == 1:
        return op.SPLIT(axis, x, num_splits=len(sizes))
    return op.SPLIT_V(x, sizes, axis, num_splits=len(sizes))


class Piece(NamedTuple):
    """A value that is a range of one axis of another."""

    whole: Value
    axis: int
    start: int
    stop: int


def piece_of(value: Value) -> Piece | None:
    """Also for a slice that drops the axis: compare ranks to tell."""
    node, cuts = value.producer, cuts_of(value) or {}
    if node is None or len(cuts) != 1 or has_effects(node):
        return None
    x, ((axis, taken),) = node.input(position_of(node.op, "x")), cuts.items()
    is_plain = is_rearrangeable(x.type) and x.type.quant == value.type.quant
    return Piece(x, axis, taken.start, taken.stop) if is_plain else None


@graph_pass()
def slices_to_split(graph: Graph, ctx: Context) -> None:
    """Replace sibling slices that together cover an axis by one SPLIT, SPLIT_V or UNPACK.

    The default pipeline makes no SPLIT_V and no SPLIT into more than four parts, since XNNPACK
    takes the slices but not those.
    """
    groups: dict[tuple[Value, int, int], list[tuple[Piece, Node]]] = defaultdict(list)
    for node in graph.nodes:
        if node.op in CUTS and len(node.input(0).uses) > 1 and (piece := piece_of(node.output)):
            groups[piece.whole, piece.axis, node.output.type.rank].append((piece, node))
    for members in groups.values():
        first = members[0][1]
        if len(members) > 1 and all(node.graph is not None for _, node in members):
            with ctx.attempt(first):
                ctx.replace(first, _as_split(members, first.input(0)))


def _as_split(members: list[tuple[Piece, Node]], x: Value) -> dict[Value, Operand]:
    axis = members[0][0].axis
    bounds = _tiling([piece for piece, _ in members], x.shape[axis])
    sizes = [stop - start for start, stop in bounds]
    require(x.type.dtype in _SPLITTABLE and not x.is_constant, "no SPLIT takes its input")
    drops_axis = members[0][1].output.type.rank < x.type.rank
    split = op.UNPACK(x, axis=axis, num=len(sizes)) if drops_axis else split_into(x, axis, sizes)
    parts = dict(zip(bounds, split.results()))
    return {
        node.output: parts[p.start, p.stop] for p, node in members if (p.start, p.stop) in parts
    }


def _tiling(pieces: list[Piece], size: int) -> list[tuple[int, int]]:
    """Ranges of the pieces that cover the axis without a gap or an overlap."""
    reached: dict[int, int] = {0: 0}  # by the end of a range, its start
    for _, _, start, stop in sorted(pieces, key=lambda piece: piece[2:]):
        if start in reached:
            reached[stop] = start
    require(size in reached, "the slices do not cover the axis")
    bounds = []
    while size:
        bounds.append((reached[size], size))
        size = reached[size]
    return bounds[::-1]


@rule(lambda x, sizes, axis: op.SPLIT_V(x, sizes, axis), quantized=True)
def splitv_to_split(x: Value, axis: Value, node: Node) -> list[Operand]:
    """Replace a SPLIT_V into equal parts by SPLIT, which more runtimes take."""
    along = known(ints(axis), "its axis is not constant")[0]
    shapes = [value.shape for value in node.outputs]
    is_even = len(set(shapes)) == 1 and x.shape and shapes[0][along % x.type.rank] != UNKNOWN
    require(is_even, "its parts differ in size")
    require(x.type.dtype in _SPLITTABLE, "no SPLIT takes its input")
    split = op.SPLIT(along % x.type.rank, x, num_splits=len(shapes))
    return [*split.typed(*(value.type for value in node.outputs)).results()]
