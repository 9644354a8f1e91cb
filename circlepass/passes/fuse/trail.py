"""Looks past the layout operators between two operators that could be fused."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from circlepass.ir import Node, Value
from circlepass.ops.table import LAYOUT, has_effects
from circlepass.rewrite import Operand, known, require
from circlepass.rewrite.inline import reapplied

MAX_STEPS = 8


class Trail(NamedTuple):
    """A value, and the operators that carry it, unseen by any other, to where it is used."""

    source: Value
    steps: list[Node]  # in execution order

    def host(self, operators: Collection[str], what: str) -> Node:
        """The operator that makes the source, if it may be changed."""
        node = self.source.producer
        node = known(node if node and node.op in operators else None, f"it follows no {what}")
        require(len(self.source.uses) == 1, f"the result of {node.op} has another user")
        require_plain(node)
        return node

    def replayed(self, source: Operand) -> Operand:
        """The same steps from another source of the same shape."""
        for node in self.steps:
            result = node.output.type._replace(quant=source.type.quant)
            source = reapplied(node, source, *node.inputs[1:]).typed(result)
        return source


def trail_to(value: Value, through: Collection[str] = LAYOUT) -> Trail:
    steps: list[Node] = []
    while (node := value.producer) and node.op in through and len(steps) < MAX_STEPS:
        before = node.input(0).type
        if len(value.uses) > 1 or node.activation != "NONE" or has_effects(node):
            break
        if before.quant != value.type.quant or not before.ranked:
            break
        steps.append(node)
        value = node.input(0)
    return Trail(value, steps[::-1])


def require_plain(node: Node) -> None:
    """The engine's checks, for an operator that a rule reaches outside its pattern."""
    require(not has_effects(node), f"{node.op} has effects or reads a variable")
    require(len(node.outputs) == 1, f"{node.op} has several results")
    is_ranked = node.output.type.ranked and all(value.type.ranked for value in node.operands)
    require(is_ranked, f"a tensor of {node.op} has an unknown rank")
