"""The operators that tensors of one type link, which can leave that type only together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from circlepass.errors import InternalError
from circlepass.ir import Graph, Node, Value
from circlepass.ir.node import RETURN
from circlepass.ir.walk import reachable
from circlepass.rewrite import Declined, require


def regions(graph: Graph, is_inner: Callable[[Value], bool]) -> Iterator[list[Node]]:
    """Each in execution order."""

    def inner(node: Node) -> list[Value]:
        return [value for value in (*node.operands, *node.outputs) if is_inner(value)]

    def linked(node: Node) -> Iterator[Node]:
        ends = (end for v in inner(node) if not v.is_constant for end in (v.producer, *v.users))
        return (end for end in ends if end is not None and end.op != RETURN)

    places, seen = {node: at for at, node in enumerate(graph.nodes)}, set[Node]()
    for node in places:
        if node.graph is not None and node not in seen and inner(node):
            found = set(reachable([node], linked))
            seen |= found
            if found <= places.keys():
                yield sorted(found, key=places.__getitem__)


def require_closed(nodes: Sequence[Node], is_inner: Callable[[Value], bool], what: str) -> None:
    for node in nodes:
        require(not node.pinned, f"the file says more about {node} than circlepass understands")
        is_given = any(is_inner(v) and not (v.producer or v.is_constant) for v in node.operands)
        is_returned = any(is_inner(v) and v.is_output for v in node.outputs)
        require(not is_given and not is_returned, f"{what} is an input or an output of its graph")


@contextmanager
def unchecked(name: str) -> Iterator[None]:
    """Nothing has checked a custom operator, so what does not fit is the file's fault."""
    try:
        yield
    except (InternalError, LookupError, TypeError, ValueError) as error:
        raise Declined(f"its operands or attributes do not fit {name}: {error}") from None
