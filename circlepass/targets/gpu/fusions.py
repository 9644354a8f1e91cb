"""Neighbours that the accelerator fuses, and then miscomputes or crashes on.

They show in no single operator, so a guard looks at the graph as a rewrite would leave it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from circlepass.ir import Node, Value
from circlepass.ir.node import RETURN
from circlepass.ops.constants import uniform_value
from circlepass.ops.signs import floor_of
from circlepass.ops.table import (
    BINARY,
    CONVOLUTIONS,
    ELEMENTWISE,
    JOINS,
    LINEAR,
    POOLS,
    SELECTS,
    SPLITS,
    VIEWS,
    position_of,
)
from circlepass.rewrite import Declined, Rewrite
from circlepass.targets.gpu.layout import is_stored

SPLITTING = SPLITS | {"UNPACK"}
READERS = BINARY | SELECTS | LINEAR | POOLS | {"BATCH_MATMUL", "PACK"}
MAX_CHAIN = 16  # operators between a split and a reader of two of its parts
FEW_READERS = 8  # with more, one that comes or goes changes no fusion
NEGLIGIBLE_FILL = -6e4  # exporters write minus infinity so, to fit 16-bit floats
_FUSED = ELEMENTWISE | VIEWS
_AFFINE = ("ADD", "MUL")
_CONSTANT_PADS = ("PAD", "PADV2")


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


def fault_of(node: Node, edges: _Edges | None = None) -> str:
    if node.op in SPLITTING:
        return _fault_of_split(node, edges or _Edges())
    return _fault_of_reader(node, edges or _Edges()) if node.op in READERS else ""


def _fault_of_reader(node: Node, edges: _Edges) -> str:
    computed = [value for value in edges.operands(node) if not is_stored(value)]
    if len(set(computed)) < len(computed) and node.op not in _AFFINE:
        return "it reads one tensor twice"
    if len(computed) != 1 or (maker := computed[0].producer) is None:
        return ""
    is_padded = maker.op in _CONSTANT_PADS and node.op in POOLS | CONVOLUTIONS
    has_one_input = len({value for value in maker.operands if not is_stored(value)}) == 1
    is_affine = (maker.op in LINEAR and node.op in _AFFINE) or (
        maker.op in _AFFINE and node.op in LINEAR and has_one_input
    )
    others = edges.readers(computed[0]) - {node} if is_padded or is_affine else {node}
    if any(each.op != RETURN for each in others):
        return ""
    if others:
        return "it is fused with the operator before it, whose result is an output"
    return (
        "it is fused with a PAD, and ignores its fill"
        if is_padded and _reads_fill(node, maker)
        else ""
    )


def _reads_fill(node: Node, pad: Node) -> bool:
    """As its own padding, a convolution reads zeros, and a pool reads nothing."""
    fill = uniform_value(pad.input(2)) if pad.optional_input(2) else 0.0
    if node.op == "MAX_POOL_2D":
        return fill is None or fill > max(floor_of(pad.input(0)), NEGLIGIBLE_FILL)
    return node.op in POOLS or fill != 0


def _fault_of_split(split: Node, edges: _Edges) -> str:
    if _is_joined_again(split, edges):
        return "one operator joins its parts again"
    is_read = [bool(edges.readers(part)) for part in split.outputs]
    if split.output.type.quant and any(is_read) and not all(is_read):
        return "it is quantised, and a part is never read"
    return "an elementwise operator reads two of its parts" if _meets_sibling(split, edges) else ""


def _is_joined_again(split: Node, edges: _Edges) -> bool:
    """It drops both operators, whatever their axes and the order of the parts."""
    readers = {reader for part in split.outputs for reader in edges.readers(part)}
    if len(readers) != 1 or (join := readers.pop()).op not in JOINS or len(split.outputs) == 1:
        return False
    parts, whole = edges.operands(join), split.input(position_of(split.op, "x"))
    is_undone = parts == split.outputs and join.output.shape == whole.shape
    return set(parts) <= set(split.outputs) and not is_undone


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
            is_swapped = node.op in _AFFINE
            is_broadcast = len({each.type.size for each in operands}) > 1
            return is_broadcast or len(operands) > 2 or operands[is_swapped] is value
        value = node.output
    return False


def no_new_faults(rewrite: Rewrite) -> None:
    """A guard. It lets a composite be inlined, which the accelerator would crash on."""
    if rewrite.root.subgraphs:
        return
    read = [value for node in rewrite.added + rewrite.removed for value in node.operands]
    shared = [value for value in read if value.producer and len(value.uses) <= FEW_READERS]
    readers = {user for value in rewrite.old + shared for user in value.users}
    near = {*rewrite.added, *readers, *_splits_before(rewrite.new + shared)} - {*rewrite.removed}
    after = _Edges(rewrite.removed, dict(zip(rewrite.old, rewrite.new)))
    gained = sorted((node.op, fault) for node in near if (fault := fault_of(node, after)))
    if gained:
        before, old = _Edges(rewrite.added), {*near, *rewrite.removed} - {*rewrite.added}
        if len(gained) > sum(bool(fault_of(node, before)) for node in old):
            raise Declined("the GPU delegate would miscompute a {}: {}".format(*gained[0]))


def _splits_before(values: Iterable[Value]) -> Iterator[Node]:
    makers = {value.producer for value in values}
    for _ in range(MAX_CHAIN):
        yield from (node for node in makers if node and node.op in SPLITTING)
        passed = (node for node in makers if node and (node.op in _FUSED or node.op in JOINS))
        if not (makers := {value.producer for node in passed for value in node.operands}):
            return
