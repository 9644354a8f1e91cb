"""A quick look at a graph for where unrolled steps may end, so that few values need a form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from circlepass.analysis.affine import ACTIVATIONS, EXPANDED, PRODUCTS
from circlepass.analysis.loops import unviewed
from circlepass.analysis.tracing.elements import keeps_order, moved_operands
from circlepass.ir import Graph, Node, Value
from circlepass.ir.walk import reachable
from circlepass.ops.table import SELECTS

MAX_DISTANCE = 5  # operators from a gate's activation to the new state
MAX_STATE_SIZE = 1 << 20

# Most graphs have no steps, and every pass would search them again. The edit count at the search:
_searched_in_vain: WeakKeyDictionary[Graph, int] = WeakKeyDictionary()


class Candidates:
    def __init__(self, graph: Graph) -> None:
        self.states = [] if _searched_in_vain.get(graph) == graph.edits else _possible_states(graph)
        if not self.states:
            _searched_in_vain[graph] = graph.edits
        nodes = graph.nodes if self.states else []
        # A state is what the next step's product reads; an LSTM's c is what an activation reads.
        self.cuts = _computed((n.input(0) for n in nodes if n.op in PRODUCTS), moved_operands)
        activated = (n.input(0) for n in nodes if n.op in ACTIVATIONS)
        self.factor_cuts = _computed(activated, lambda n: n.operands[:1] if keeps_order(n) else [])


def _computed(values: Iterable[Value], sources: Callable[[Node], list[Value]]) -> set[Value]:
    seen = reachable(values, lambda value: sources(value.producer) if value.producer else ())
    return {value for value in seen if value.made_by(*EXPANDED)}


class _Reach(NamedTuple):
    products: int = 0  # how many are summed in the value, up to 2
    distance: int = MAX_DISTANCE + 1  # from an activation of such a sum


_FAR = _Reach()


def _possible_states(graph: Graph) -> list[Value]:
    """The values shortly after an activation of a sum of two products, or of a joined input's."""
    reached: dict[Value | None, _Reach] = {}
    found = []
    for node in graph.nodes:
        if node.op in PRODUCTS or not reached.keys().isdisjoint(node.inputs):
            reach = _reach(node, [reached.get(value, _FAR) for value in node.operands])
            if reach != _FAR:
                reached.update(dict.fromkeys(node.outputs, reach))
            if reach.distance <= MAX_DISTANCE and _may_be_state(node):
                found.append(node.output)
    return found


def _reach(node: Node, operands: list[_Reach]) -> _Reach:
    computes = node.op in EXPANDED or node.op in SELECTS
    if node.op in PRODUCTS:
        is_joined = unviewed(node.input(0)).made_by("CONCATENATION") is not None
        reach = _Reach(1 + is_joined)
    elif computes or moved_operands(node):
        combine = sum if node.op in ("ADD", "SUB", "ADD_N") else max
        products = combine([each.products for each in operands])
        distance = min(each.distance for each in operands) + computes
        reach = _Reach(min(products, 2), min(distance, _FAR.distance))
    else:
        return _FAR
    if node.op in ACTIVATIONS or node.activation != "NONE":
        return _Reach(0, 0 if reach.products == 2 else reach.distance)
    return reach


def _may_be_state(node: Node) -> bool:
    result = node.output.type
    is_small = 0 < abs(math.prod(result.shape)) < MAX_STATE_SIZE
    return result.dtype == "FLOAT32" and is_small and (node.op in EXPANDED or node.op in SELECTS)
