"""Shapes at the input sizes that the file states, while the graph holds them open.

A value whose type is more open than the file's has the file's shape in `Value.stated`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from circlepass.analysis.shapes import Shapes
from circlepass.ir import Node, TensorType, Value


def stated_type(value: Value) -> TensorType:
    """The type that the value has while no input is resized."""
    if value.stated is None:
        return value.type
    return value.type._replace(shape=value.stated, ranked=True)


def restate(values: Iterable[Value]) -> None:
    """Give the values their stated types for good. This is no edit: the file says the same."""
    for value in values:
        if value.stated is not None:
            value.type, value.stated = stated_type(value), None


@contextmanager
def as_stated(nodes: Iterable[Node]) -> Iterator[None]:
    """In this block, the tensors of the nodes and of the graphs they call have stated types."""
    held = {value: value.type for value in _opened_values(nodes)}
    for value in held:
        value.type = stated_type(value)
    try:
        yield
    finally:
        for value, opened in held.items():
            value.type = opened


def _opened_values(nodes: Iterable[Node]) -> Iterator[Value]:
    for node in nodes:
        for value in node.inputs + node.outputs:
            if value is not None and value.stated is not None:
                yield value
        for graph in node.subgraphs:
            yield from (value for value in graph.inputs if value.stated is not None)
            yield from _opened_values(graph.nodes)


def state_results(nodes: Sequence[Node]) -> None:
    """Work out the stated shapes of new nodes, producers first, from those of their operands."""
    if not any(_opened_values(nodes)):
        return
    shapes = Shapes(may_enter=lambda graph: graph.stored is None)
    with as_stated(nodes):
        own = shapes.follow(nodes, {})
    for facts in (own, *shapes.facts.values()):
        for value, fact in facts.items():
            if fact.type.ranked and fact.type != value.type:
                value.stated = fact.type.shape
