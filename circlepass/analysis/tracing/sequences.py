"""Which axis of a tensor is time, batch or features, through transposes, reshapes and reversals."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from circlepass.analysis.tracing.elements import is_plain, keeps_order, slice_index, takes_all
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.constants import ints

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
    roles = []
    for entry, role, dim in zip(index, layout.axes, layout.value.shape):
        if not (_takes_end(entry, dim, layout.flip) if role == TIME else takes_all(entry, dim)):
            return None
        if isinstance(entry, slice):
            roles.append(UNIT if role == TIME else role)
    return Layout.of(node.output, roles) if len(roles) == node.output.type.rank else None


def _takes_end(entry: int | slice | None, dim: int, flip: bool | Value) -> bool:
    if isinstance(flip, Value) or entry is None:
        return False
    if dim == UNKNOWN or isinstance(entry, int):
        return entry == 0 if flip else entry in (-1, slice(-1, None, 1)) or entry == dim - 1 >= 0
    return entry.step != 0 and list(range(dim)[entry]) == [0 if flip else dim - 1]


def _across(node: Node, known: Layout, other: Value, lengths: Value | None) -> Layout | None:
    """The layout of `other`, on the far side of the node from `known`."""
    if len(node.outputs) != 1 or not other.type.ranked or other.type.quant is not None:
        return None
    if not known.axes:
        return None
    roles: Sequence[str] | None = None
    flip: bool | Value | None = known.flip
    if node.op == "TRANSPOSE":
        order = [axis % len(known.axes) for axis in ints(node.input(1)) or ()]
        if sorted(order) == list(range(len(known.axes))):
            inverse = [order.index(axis) for axis in range(len(order))]
            roles = [known.axes[at] for at in (order if other is node.output else inverse)]
    elif node.op in ("REVERSE_V2", "REVERSE_SEQUENCE"):
        roles, flip = known.axes, _flipped(node, known, lengths)
    elif _changes_only_unit_axes(node):
        own = iter(known.axes.replace(UNIT, ""))
        roles = [UNIT if dim == 1 else next(own, "") for dim in other.shape]
    if roles is None or flip is None or "" in list(roles) or len(roles) != other.type.rank:
        return None
    return Layout.of(other, roles, flip) if is_plain(node) else None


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


def _changes_only_unit_axes(node: Node) -> bool:
    index = slice_index(node)
    if index is not None:
        entries = [entry for entry in index if entry is not None]
        moves_nothing = all(map(takes_all, entries, node.input(0).shape))
    elif node.op in ("PACK", "CONCATENATION", "UNPACK"):
        moves_nothing = len(node.inputs) == 1 and node.activation == "NONE"
    else:
        moves_nothing = keeps_order(node)
    if not moves_nothing:
        return False
    before, after = ([dim for dim in v.shape if dim != 1] for v in (node.input(0), node.output))
    if node.op == "RESHAPE" and before.count(UNKNOWN) > 1:  # they could trade sizes
        shape = node.operands[-1].made_by("SHAPE")
        return shape is not None and shape.input(0) is node.input(0)
    return before == after
