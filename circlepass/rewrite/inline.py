"""Existing nodes and graphs as terms, to build them again on other operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circlepass.ir import Graph, Node, Value
from circlepass.ir.copy import Copier
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.ops.table import has_effects, position_of
from circlepass.rewrite.decline import require
from circlepass.rewrite.operators import op
from circlepass.rewrite.terms import Apply, Operand


def reapplied(node: Node, *operands: Operand, **changes: Any) -> Apply:
    """The node's operator and options on other operands. Its types are inferred anew."""
    return op(node.op)(*operands, **(node.options | changes))


def altered(node: Node, **changes: Any) -> Apply:
    """The node with other operands or options, each by its name, and the same result types."""
    operands: list[Operand] = list(node.inputs)
    for name in changes.keys() - node.options.keys():
        at = position_of(node.op, name)
        operands[at : at + 1] = [changes.pop(name)]
    return reapplied(node, *operands, **changes).typed(*(value.type for value in node.outputs))


def with_own_graphs(node: Node) -> dict[str, Graph]:
    """Options that give another caller its own subgraphs, so that a pass may specialise them."""
    return {k: Copier().graph(v) for k, v in node.options.items() if k in SUBGRAPH_OPTIONS}


def inlined(graph: Graph, operands: Sequence[Operand], is_pure: bool = True) -> list[Operand]:
    """What the graph computes from `operands`, with the types that the graph states.

    `is_pure`: decline unless every operator is known to have no effects.
    """
    require(len(operands) == len(graph.inputs), "its operands do not fit the graph that it calls")
    terms: dict[Value | None, Operand] = dict(zip(graph.inputs, operands))
    for node in graph.nodes:
        require(not (is_pure and has_effects(node)), f"{node.title} inside it has effects")
        inputs = [terms.get(value, value) for value in node.inputs]
        term = reapplied(node, *inputs, **with_own_graphs(node))
        term.typed(*(value.type for value in node.outputs))
        terms.update(zip(node.outputs, term.results()))
    return [terms.get(value, value) for value in graph.outputs]
