"""Removes what a graph's outputs no longer need, custom operators included."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from circlepass.ir import Graph, Node, Value
from circlepass.ir.walk import reachable, with_callees

_HANDLES = ("VAR_HANDLE", "HASHTABLE")
_ONLY_READ = (*_HANDLES, "READ_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE")


def state_of(nodes: Iterable[Node]) -> set[Hashable]:
    """The variables and tables that these nodes, or the graphs that they call, touch."""
    state: set[Hashable] = set()
    for node in with_callees(nodes):
        state.update(value for value in node.operands if value.is_variable)
        for handle in (node, *(value.producer for value in node.operands)):
            if handle is not None and handle.op in _HANDLES:
                state.add(tuple(sorted(handle.options.items())))
    return state


def erase_unread(graph: Graph, nodes: Iterable[Node | None]) -> None:
    """Erase those of the nodes that nothing needs, and then what only they needed."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node.graph is graph and _is_unread(node):
            graph.erase(node)
            pending += [value.producer for value in node.operands]


def _is_unread(node: Node) -> bool:
    if not node.outputs or any(value.uses for value in node.outputs):
        return False
    is_own = (isinstance(state, Value) and state.users == [node] for state in state_of([node]))
    return node.op in _ONLY_READ or all(is_own)


def prune(graph: Graph, shared_state: set[Hashable]) -> None:
    """Keep what the outputs need, and what writes state that they or other graphs read."""
    writers = {n: state for n in graph.nodes if n.op not in _ONLY_READ and (state := state_of([n]))}
    live: set[Node] = set()
    fresh = {value.producer for value in graph.outputs + graph.exposed if value.producer}
    while True:
        live.update(reachable(fresh, lambda n: (v.producer for v in n.operands if v.producer)))
        state = shared_state | state_of(live)
        fresh = {node for node, own in writers.items() if node not in live and own & state}
        if not fresh:
            break
    # An operator with no result is there for an effect that we cannot see. It stays if it is free.
    live.update(
        node
        for node in graph.nodes
        if not node.outputs
        and node not in writers
        and all(value.producer in live for value in node.operands if value.producer)
    )
    graph.erase(*(node for node in graph.nodes if node not in live))
