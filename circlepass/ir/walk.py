"""Walks along the edges of a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from circlepass.ir.node import Node, Value

T = TypeVar("T", bound=Hashable)


def reachable(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """The starts and all that follows from them, each once."""
    pending, seen = list(starts), set[T]()
    while pending:
        item = pending.pop()
        if item not in seen:
            seen.add(item)
            yield item
            pending += following(item)


def upstream(
    values: Iterable[Value], through: Callable[[Value], object] = lambda _: True
) -> Iterator[Value]:
    """The values and all that they are computed from. It looks only behind those of `through`."""
    return reachable(values, lambda v: v.producer.operands if v.producer and through(v) else ())


def with_callees(nodes: Iterable[Node]) -> Iterator[Node]:
    """These operators, and all in the graphs that they call."""
    for node in nodes:
        yield node
        for graph in node.subgraphs:
            yield from with_callees(graph.nodes)
