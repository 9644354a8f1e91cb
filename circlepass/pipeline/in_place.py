"""Keeps every rewrite clear of a fault in LiteRT's memory planner.

Without a delegate, LiteRT lets a view share its input's memory and lets arithmetic overwrite an
operand that nothing else reads. It asks that of the operand and of the first tensor in that
memory, but not of those between them. So in

    a = MUL(SIN(x), 3)      # written over the result of SIN
    b = ADD(RESHAPE(a), 1)  # written over a

a later reader of `a` gets the numbers of `b`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

from circlepass.analysis.stated import stated_type
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.table import VIEWS
from circlepass.rewrite import Rewrite, require

MAX_SEARCHED = 64  # operators, so that the check takes constant time
_SHARES = VIEWS | {"BITCAST"}
_OVERWRITES = frozenset({"ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE"})

Fits = Callable[[Value, Value], bool]  # whether a result can take the memory of an operand


def no_overwritten_tensor(rewrite: Rewrite) -> None:
    near = {*rewrite.old, *rewrite.new}
    for node in (*rewrite.added, *rewrite.removed):
        near.update(node.operands, node.outputs)
    views = {user for value in near if value.data is None for user, _ in value.uses}
    views.update(value.producer for value in near if value.producer is not None)
    views = {node for node in views if node.op in _SHARES}
    # At the file's sizes, and then at any: a size that may fit must not excuse one that does.
    for fits in (_fits_as_stated, _may_fit) if views else ():
        if _Wiring(rewrite.removed, dict(zip(rewrite.old, rewrite.new)), fits).is_unsafe(views):
            was_unsafe = _Wiring(rewrite.added, {}, fits).is_unsafe(views)
            require(was_unsafe, "LiteRT would then overwrite a tensor that is still needed")


class _Wiring:
    """The graph as it is before or after a rewrite, while it holds the nodes of both."""

    def __init__(self, absent: Iterable[Node], replaced: dict[Value, Value], fits: Fits) -> None:
        self.absent, self.replaced, self.fits = set(absent), replaced, fits
        self.stands_for: dict[Value, list[Value]] = {}
        for old, new in replaced.items():
            self.stands_for.setdefault(new, []).append(old)

    def users(self, value: Value) -> list[Node]:
        values = [value, *self.stands_for.get(value, ())]
        return [user for each in values for user, _ in each.uses if user not in self.absent]

    def operands(self, node: Node) -> list[Value]:
        return [self.replaced.get(value, value) for value in node.operands]

    def is_unsafe(self, views: set[Node]) -> bool:
        for view in views - self.absent:
            source, writer = self.operands(view)[0], self._overwriter(view.output)
            if writer is not None and self._is_shared_twice(source):
                readers = set(self.users(source)) - {view}
                if any(r.op in _SHARES for r in readers) or not self._waits_for(writer, readers):
                    return True
        return False

    def _overwriter(self, value: Value) -> Node | None:
        while len(users := self.users(value)) == 1 and users[0].op in _SHARES:
            value = users[0].output
        overwrites = len(users) == 1 and users[0].op in _OVERWRITES
        return users[0] if overwrites and self.fits(value, users[0].output) else None

    def _waits_for(self, node: Node, readers: set[Node]) -> bool:
        """Whether the node needs the results of all the readers, so that they surely run first."""
        seen, pending = {node}, deque([node])
        while pending and len(seen) < MAX_SEARCHED and not readers <= seen:
            for value in self.operands(pending.popleft()):
                if value.producer is not None and value.producer not in seen:
                    seen.add(value.producer)
                    pending.append(value.producer)
        return readers <= seen - {node}

    def _is_shared_twice(self, value: Value) -> bool:
        """Whether it has several readers, and lies in the memory of an operand of its producer."""
        node = value.producer
        if node is None or node.op not in _SHARES | _OVERWRITES or len(self.users(value)) < 2:
            return False
        return any(
            x.producer is not None and self.fits(x, value) and len(self.users(x)) == 1
            for x in self.operands(node)
        )


def _fits_as_stated(operand: Value, result: Value) -> bool:
    return stated_type(operand).size == stated_type(result).size  # open sizes count as equal


def _may_fit(operand: Value, result: Value) -> bool:
    sizes = {operand.type.size, result.type.size}
    return len(sizes) == 1 or UNKNOWN in sizes
