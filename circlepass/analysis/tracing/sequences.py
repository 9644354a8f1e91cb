"""Which axis of a tensor is time, batch or features, through transposes, reshapes and reversals."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from circlepass.analysis.tracing.axes import carried_axes
from circlepass.analysis.tracing.elements import is_plain, moved_operands
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import slice_index

TIME, BATCH, FEATURES, UNIT = "T", "B", "F", "1"


class Layout(NamedTuple):
    value: Value
    axes: str  # a role for each axis; UNIT for every axis of size 1
    # Whether time runs against the order of the steps; or the lengths within which it does.
    flip: bool | Value = False

    @staticmethod
    def of(value: Value, roles: Sequence[str], flip: bool | Value = False) -> Layout:
        axes = "".join(UNIT if dim == 1 else role for role, dim in zip(roles, value.shape))
        return Layout(value, axes, flip)

    def size(self, role: str) -> int:
        return self.value.shape[self.axes.index(role)] if role in self.axes else 1


def earliest(layout: Layout, lengths: Value | None = None) -> Layout:
    """The first value that holds the same sequence. Reversals within `lengths` are followed."""
    while (node := layout.value.producer) and node.operands:
        earlier = _across(node, layout, node.operands[0], lengths)
        if earlier is None:
            break
        layout = earlier
    return layout


def family(*starts: Layout, lengths: Value | None = None) -> dict[Value, Layout]:
    """The values, and every later one that holds the same in another layout."""
    found = {start.value: start for start in starts}
    pending = list(starts)
    while pending:
        layout = pending.pop()
        for node, position in layout.value.uses:
            if position == 0 and len(node.outputs) == 1:
                later = _across(node, layout, node.output, lengths)
                if later is not None and later.value not in found:
                    found[later.value] = later
                    pending.append(later)
    return found


def in_use(members: dict[Value, Layout], ignored: Container[Node] = ()) -> list[Layout]:
    """The members of a family that something else reads than the family and the `ignored`."""

    def is_inner(node: Node) -> bool:
        if node.op == "SHAPE":
            return all(map(is_inner, node.output.users))
        return node in ignored or (len(node.outputs) == 1 and node.output in members)

    return [layout for value, layout in members.items() if not all(map(is_inner, value.users))]


def last_step(node: Node, layout: Layout) -> Layout | None:
    """The node's result, if it takes from the sequence just the step that was made last."""
    index = slice_index(node)
    if index is None or TIME not in layout.axes or None in index or not is_plain(node):
        return None
    if not _takes_end(index[layout.axes.index(TIME)], layout.size(TIME), layout.flip):
        return None
    step = _carried(node, layout, node.output)._replace(flip=False)
    is_whole = all(step.size(role) == layout.size(role) for role in (BATCH, FEATURES))
    return step if is_whole and 0 not in node.output.shape else None


def _takes_end(entry: int | slice | None, dim: int, flip: bool | Value) -> bool:
    if isinstance(flip, Value) or entry is None:
        return False
    if dim == UNKNOWN or isinstance(entry, int):
        return entry == 0 if flip else entry in (-1, slice(-1, None, 1)) or entry == dim - 1 >= 0
    return entry.step != 0 and list(range(dim)[entry]) == [0 if flip else dim - 1]


def _across(node: Node, known: Layout, other: Value, lengths: Value | None) -> Layout | None:
    """The layout of `other`, on the far side of the node from `known`."""
    if len(node.outputs) != 1 or not other.type.ranked or other.type.quant or not known.axes:
        return None
    if node.op in ("REVERSE_V2", "REVERSE_SEQUENCE") and is_plain(node):
        flip = _flipped(node, known, lengths) if other.type.rank == len(known.axes) else None
        return None if flip is None else Layout.of(other, known.axes, flip)
    if moved_operands(node) != [node.input(0)]:
        return None
    found = _carried(node, known, other)
    # A TRANSPOSE keeps all sizes, however few of them the file states.
    is_turned = node.op == "TRANSPOSE" and carried_axes(node)
    return found if is_turned or _long_axes(found) == _long_axes(known) else None


def _carried(node: Node, known: Layout, other: Value) -> Layout:
    """`other`, with a role for each axis that the node carries over from or to `known`."""
    carried = carried_axes(node)
    places = {at: axis for axis, at in carried.items()} if other is node.output else carried
    roles = [known.axes[places[at]] if at in places else UNIT for at in range(other.type.rank)]
    return Layout.of(other, roles, known.flip)


def _long_axes(layout: Layout) -> set[tuple[str, int]]:
    return {(role, dim) for role, dim in zip(layout.axes, layout.value.shape) if dim != 1}


def _flipped(node: Node, known: Layout, lengths: Value | None) -> bool | Value | None:
    def roles(*axes: int) -> str:
        return "".join(known.axes[axis % len(known.axes)] for axis in axes)

    if node.op == "REVERSE_SEQUENCE":
        along = roles(node.options["seq_dim"], node.options["batch_dim"])
        if not _is_same(node.input(1), lengths) or along not in (TIME + BATCH, TIME + UNIT):
            return None
        return None if known.flip is True else (False if known.flip else lengths)
    axes = ints(node.input(1))
    if axes is None or isinstance(known.flip, Value):
        return None
    return {"": known.flip, TIME: not known.flip}.get(roles(*axes).replace(UNIT, ""))


def _is_same(first: Value, second: Value | None) -> bool:
    return first is second or (ints(first) is not None and ints(first) == ints(second))
