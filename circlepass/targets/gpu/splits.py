"""Two ways in which the accelerator fuses a split with its readers, and gets other values.

They show in no single operator, so a guard looks at the graph as a rewrite would leave it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from circlepass.ir import Node, Value
from circlepass.ops.table import ELEMENTWISE, JOINS, SPLITS, VIEWS
from circlepass.rewrite import Rewrite, require

SPLITTING = SPLITS | {"UNPACK"}
MAX_CHAIN = 16  # operators between a split and a reader of two of its parts
_FUSED = ELEMENTWISE | VIEWS


class _Edges:
    """Those of a graph without the `absent` nodes, and with some values replaced."""

    def __init__(self, absent: Iterable[Node] = (), new: Mapping[Value, Value] = {}) -> None:
        self._absent, self._new = set(absent), new
        self._old = {after: before for before, after in new.items()}

    def readers(self, value: Value) -> set[Node]:
        return {*value.users, *self._old.get(value, value).users} - self._absent

    def operands(self, node: Node) -> list[Value]:
        return [self._new.get(value, value) for value in node.operands]

    def before_views(self, value: Value) -> Value:
        for _ in range(MAX_CHAIN):
            if node := value.made_by(*VIEWS):
                value = self.operands(node)[0]
        return value


def fault_of(split: Node, edges: _Edges | None = None) -> str:
    edges = edges or _Edges()
    if _is_joined_again(split, edges):
        return "one operator joins its parts again"
    return "an elementwise operator reads two of its parts" if _meets_sibling(split, edges) else ""


def _is_joined_again(split: Node, edges: _Edges) -> bool:
    """It drops both operators, whatever their axes and the order of the parts."""
    readers = {reader for part in split.outputs for reader in edges.readers(part)}
    return len(readers) == 1 and all(
        node.op in JOINS and set(edges.operands(node)) <= set(split.outputs) for node in readers
    )


def _meets_sibling(split: Node, edges: _Edges) -> bool:
    """What follows the first part joins the split's kernel, which has not written the others."""
    value, siblings = split.output, set(split.outputs[1:])
    for _ in range(MAX_CHAIN):
        readers = edges.readers(value)
        if len(readers) != 1 or (node := readers.pop()).op not in _FUSED:
            break
        operands = edges.operands(node)
        if siblings.intersection(map(edges.before_views, operands)):
            # ADD and MUL take operands of one shape in the other order.
            is_swapped = node.op in ("ADD", "MUL")
            is_broadcast = len({each.type.size for each in operands}) > 1
            return is_broadcast or len(operands) > 2 or operands[is_swapped] is value
        value = node.output
    return False


def no_new_faults(rewrite: Rewrite) -> None:
    """A guard. It lets a composite be inlined, which the accelerator would crash on."""
    touched = [*rewrite.new, *(value for node in rewrite.added for value in node.operands)]
    if rewrite.root.subgraphs or not (splits := set(_splits_before(touched))):
        return
    before = _Edges(rewrite.added)
    after = _Edges(rewrite.removed, dict(zip(rewrite.old, rewrite.new)))
    for split in splits:
        fault = fault_of(split, after)
        is_new = fault and (split in rewrite.added or not fault_of(split, before))
        require(not is_new, f"the GPU delegate would miscompute a {split.op}: {fault}")


def _splits_before(values: Iterable[Value]) -> Iterator[Node]:
    makers = {value.producer for value in values}
    for _ in range(MAX_CHAIN):
        yield from (node for node in makers if node and node.op in SPLITTING)
        passed = (node for node in makers if node and (node.op in _FUSED or node.op in JOINS))
        if not (makers := {value.producer for node in passed for value in node.operands}):
            return
