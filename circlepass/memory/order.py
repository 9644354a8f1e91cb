"""The order of the main graph's operators in which the least is live at once."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import count, pairwise

from circlepass.formats.metadata import OFFLINE_PLAN
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copy import Copier, copy_model
from circlepass.ir.verify import verify
from circlepass.memory.lifetimes import Timeline, planned_size
from circlepass.memory.sharing import Sharing
from circlepass.ops.table import has_effects

Needs = dict[Node, list[Node]]  # what must run before each operator


def best_order(graph: Graph) -> list[Node]:
    """The graph's own, unless another is better."""
    if graph.has_decodes:  # each must stay right before its reader
        return graph.nodes
    needs = {n: [v.producer for v in n.operands if v.producer] for n in graph.nodes}
    for earlier, later in pairwise(filter(has_effects, graph.nodes)):
        needs[later].append(earlier)
    orders = [graph.nodes, _least_growth(needs), _depth_first(needs, 1), _depth_first(needs, -1)]

    def peak(nodes: list[Node]) -> int:
        return max(Sharing(Timeline(graph.inputs, nodes, graph.outputs)).live_bytes())

    return min(orders, key=peak)


def _depth_first(needs: Needs, direction: int) -> list[Node]:
    """One branch is finished before the next starts: from the first operand, or from the last."""
    needed = {node for earlier in needs.values() for node in earlier}
    pending = [node for node in needs if node not in needed][::-direction]
    order: dict[Node, None] = {}
    while pending:
        waiting = [node for node in needs[pending[-1]] if node not in order]
        pending += waiting[::-direction]
        if not waiting:
            order[pending.pop()] = None
    return list(order)


def _least_growth(needs: Needs) -> list[Node]:
    """Of the operators that are ready, always that which adds the fewest bytes."""
    followers: Needs = {node: [] for node in needs}
    for node, earlier in needs.items():
        for each in dict.fromkeys(earlier):
            followers[each].append(node)
    waits = {node: len(set(earlier)) for node, earlier in needs.items()}
    unread: dict[Value, dict[Node, None]] = {}
    for value in dict.fromkeys(value for node in needs for value in node.operands):
        unread[value] = dict.fromkeys(value.users)
    ready: list[tuple[int, int, Node]] = []
    order: dict[Node, None] = {}
    clock = count()

    def offer(node: Node) -> None:
        if waits.get(node) == 0:
            freed = sum(planned_size(v) for v in set(node.operands) if len(unread[v]) == 1)
            heapq.heappush(
                ready, (sum(map(planned_size, node.outputs)) - freed, -next(clock), node)
            )

    for node in reversed(needs):
        offer(node)
    while ready:
        if (node := heapq.heappop(ready)[2]) in order:
            continue
        order[node] = None
        for value in dict.fromkeys(node.operands):
            del unread[value][node]
            if len(unread[value]) == 1:  # its last reader now frees it
                offer(next(iter(unread[value])))
        for follower in followers[node]:
            waits[follower] -= 1
            offer(follower)
    return list(order)


def with_operators(model: Model, nodes: Sequence[Node]) -> Model:
    """A copy whose main graph runs these in place of its own."""
    copier, main = Copier(), model.main
    graph = copier.graphs[main] = graph_of(copier, main.inputs, nodes, main.outputs)
    graph.set_outputs(graph.outputs, map(copier.value, main.exposed))
    graph.name, graph.stored = main.name, main.stored
    result = copy_model(model, copier)
    result.set_metadata(OFFLINE_PLAN, None)
    verify(result)
    return result


def graph_of(
    copier: Copier, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]
) -> Graph:
    graph = Graph(map(copier.value, inputs))
    for node in nodes:
        graph.add(copier.node(node))
    graph.set_outputs(map(copier.value, outputs))
    return graph
