"""Places on an axis that changes: each keeps its distance from the end that it lies near."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.ir import Node
from circlepass.ops.constants import ints, is_computed_from_constants
from circlepass.rewrite import Operand, known, op, require
from circlepass.surgery.resize.opening import Opening
from circlepass.surgery.resize.sizes import Size
from circlepass.surgery.resize.suspects import is_preprocessing

NEAR = 4  # a place is near an end if it lies within this fraction of the axis, or next to the end
_INDICES = "its table of indices depends on the size"


def _is_from_end(size: Size, place: int) -> bool:
    if place <= 0 or place >= size.old:
        return place > 0
    is_near = [gap == 1 or NEAR * gap < size.old for gap in (place, size.old - place)]
    problem = f"the place {place} of {size.old} could count from either end, or be a share"
    require(is_near[0] != is_near[1], problem)
    require(min(place, size.old - place) <= size.new, f"an axis of {size.new} is too short for it")
    return is_near[1]


def _moved(size: Size, place: int) -> Operand:
    is_relative = place < 0 or place >= max(size.old, size.new) > size.old
    if is_relative or not _is_from_end(size, place):
        return place
    return size.shifted_to(min(place, size.old))


def _doubt_crop(sizes: Opening, node: Node) -> None:
    """A crop of the input may be to the size that the model was trained at."""
    x, old = node.input(0), sizes.old(node.output)
    is_cut = (1 < old.shape[size.axis] < size.old for size in sizes.changed(x))
    if is_preprocessing(x) and old.rank == x.type.rank and any(is_cut):
        sizes.doubt(node, "it crops the input by the same margins, and not to the same size")


def _slice(sizes: Opening, node: Node) -> None:
    given = [sizes.numbers(value) for value in node.operands[1:]]
    if given[0] is None or given[1] is None:  # the model computes them
        return
    _doubt_crop(sizes, node)
    begins, lengths = given[0].tolist(), given[1].tolist()
    for size in sizes.changed(node.input(0)):
        begin, length = begins[size.axis], lengths[size.axis]
        begins[size.axis] = _moved(size, begin)
        if length >= 0 and _is_from_end(size, begin + length) != _is_from_end(size, begin):
            lengths[size.axis] = size.shifted_to(length)
    sizes.set_numbers(node, 1, begins)
    sizes.set_numbers(node, 2, lengths)


def _strided_slice(sizes: Opening, node: Node) -> None:
    require(not node.options["offset"], "its ends are offsets")
    if set(ints(node.input(3)) or ()) == {1}:
        _doubt_crop(sizes, node)
    x, options = sizes.sizes(node.input(0)), node.options
    for position, mask in ((1, options["begin_mask"]), (2, options["end_mask"])):
        if (given := sizes.numbers(node.input(position))) is not None:
            places = given.tolist()
            for entry, axis in _axes_of_entries(node, len(places), len(x)).items():
                if x[axis].changes and not mask >> entry & 1:
                    places[entry] = _moved(x[axis], places[entry])
            sizes.set_numbers(node, position, places)


def _axes_of_entries(node: Node, count: int, rank: int) -> dict[int, int]:
    """Entries after an ellipsis count from the last axis."""
    ellipsis, new = node.options["ellipsis_mask"], node.options["new_axis_mask"]
    entries = [entry for entry in range(count) if not (ellipsis | new) >> entry & 1]
    skipped = rank - len(entries)
    return {e: at + skipped * (0 < ellipsis < 1 << e) for at, e in enumerate(entries)}


def _gather(sizes: Opening, node: Node) -> None:
    table, indices = node.operands
    size = sizes.sizes(table)[node.options["axis"]]
    if size.changes and is_computed_from_constants(indices):
        given = known(sizes.numbers(indices), _INDICES)
        require(given.shape in ((), (1,)), _INDICES)
        place = _moved(size, given.item())
        if not isinstance(place, int):
            sizes.set_operand(node, 1, op.RESHAPE(place, list(given.shape)))


def _gather_nd(sizes: Opening, node: Node) -> None:
    table, indices = node.operands
    depth = sizes.old(indices).shape[-1]
    require(all(size.axis >= depth for size in sizes.changed(table)), _INDICES)


def _split(sizes: Opening, node: Node) -> None:
    """SPLIT makes equal parts. The others make parts of a stated size."""
    x = node.input(node.op == "SPLIT")
    given = (
        None if node.op == "UNPACK" else sizes.numbers(node.input(0 if node.op == "SPLIT" else 2))
    )
    size = sizes.sizes(x)[node.options["axis"] if given is None else given.item()]
    if size.changes and node.op == "SPLIT":
        require(size.new % len(node.outputs) == 0, f"its parts do not divide {size.new}")
    elif size.changes:
        lengths = sizes.numbers(node.input(1)) if node.op == "SPLIT_V" else None
        has_rest = node.op == "SPLIT_V" and (lengths is None or -1 in lengths)
        require(has_rest, "it cuts an axis that changes into parts of fixed sizes")


SLICE_RULES: dict[str, Callable[[Opening, Node], None]] = {
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    **dict.fromkeys(["SPLIT", "SPLIT_V", "UNPACK"], _split),
}
