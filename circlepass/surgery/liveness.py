"""Removes what a graph's outputs no longer need, custom operators included."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from circlepass.ir import Graph, Node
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
