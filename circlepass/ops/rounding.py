"""Which operators round floats, and which make much of a change in the last bit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.node import RETURN
from circlepass.ops.constants import is_computed_from_constants, uniform_value
from circlepass.ops.table import (
    BINARY,
    BLENDS,
    COMMUTATIVE,
    NEUTRAL,
    PICKING,
    REDUCTIONS,
    STEPS,
    UNARY,
)

# These hand a change in one element on to one element.
PASSING = PICKING | UNARY | BINARY | {"ADD_N"}

_EXACT = PICKING | STEPS | {"ZEROS_LIKE"}
# The basic operations that an operator rounds, as IEEE 754 defines them for every runtime.
_OPERATIONS = {
    "ADD": ("ADD",), "SUB": ("ADD",), "MUL": ("MUL",), "DIV": ("DIV",), "SQUARE": ("MUL",),
    "LEAKY_RELU": ("MUL",), "PRELU": ("MUL",), "SQUARED_DIFFERENCE": ("ADD", "MUL"),
}  # fmt: skip
# What is left where an addend of this size cancels is good to 3e-5, or two roundings.
MAX_ADDEND = 256
MAX_FOLLOWED = 256  # tensors, so that a search takes constant time


def roundings(nodes: Iterable[Node]) -> Counter[str]:
    """The float operations of these nodes that round, by kind."""
    found: Counter[str] = Counter()
    for node in nodes:
        if _rounds(node):
            found.update(_operations(node))
    return found


def _rounds(node: Node) -> bool:
    return node.op not in _EXACT and any(value.type.is_float for value in node.outputs)


def folds_exactly(node: Node) -> bool:
    """Whether folding it gives the very bits of every runtime's kernel."""
    return node.op in _OPERATIONS or node.op == "RANGE" or not _rounds(node)


def _operations(node: Node) -> tuple[str, ...]:
    if node.op in NEUTRAL:
        operands = node.operands if node.op in COMMUTATIVE else node.operands[1:]
        if NEUTRAL[node.op] in map(uniform_value, operands):
            return ()
    if folds_exactly(node) and is_computed_from_constants(node.output):
        return ()
    if node.op in REDUCTIONS and node.input(0).type.size == node.output.type.size > 0:
        return ()  # over axes of size 1
    if node.op == "ADD_N":
        return ("ADD",) * (len(node.inputs) - 1)
    return _OPERATIONS.get(node.op, (node.op,))


def is_step(node: Node) -> bool:
    return node.op in STEPS and not (node.op == "CAST" and node.output.type.is_float)


def is_square(value: Value) -> bool:
    """A small error in a number near 0 is far smaller still in its square, as in a variance."""
    node = value.made_by("SQUARE", "SQUARED_DIFFERENCE", "MUL", "POW")
    if node is None or node.op in ("SQUARE", "SQUARED_DIFFERENCE"):
        return node is not None
    return (
        node.inputs[0] is node.inputs[1] if node.op == "MUL" else uniform_value(node.input(1)) == 2
    )


def readers(values: Iterable[Value], model: Model) -> Iterator[tuple[Node, int, list[Value]]]:
    """Each use that a change in these floats reaches, nearest first, and where it goes from there.

    The search enters and leaves the graphs of loops, branches and composites.
    """
    reached = list(values)
    seen = set(reached)
    for value in reached:
        for node, position in value.uses if value.type.is_float else ():
            passes = node.op in PASSING or (node.op in BLENDS and not is_square(value))
            following = node.outputs if passes else _handed_to(node, position, value, model)
            yield node, position, following
            for each in following:
                if each not in seen and len(seen) < MAX_FOLLOWED:
                    seen.add(each)
                    reached.append(each)


def _handed_to(node: Node, position: int, value: Value, model: Model) -> list[Value]:
    """The tensors of other graphs that an operand of a call, or a graph's result, becomes."""
    if node.op != RETURN:
        return _parameters(node, position - (node.op == "IF"))
    graph: Graph | None = value.producer.graph if value.producer else None
    if graph is None or graph in model.entries:
        return []
    found: list[Value] = []
    for caller in (n for each in model.graphs() for n in each.callers if graph in n.subgraphs):
        found += caller.outputs[position : position + 1]
        found += _parameters(caller, position) if caller.op == "WHILE" else []
    return found


def _parameters(call: Node, position: int) -> list[Value]:
    found = [value for graph in call.subgraphs for value in graph.inputs[position : position + 1]]
    return found + (call.outputs[position : position + 1] if call.op == "WHILE" else [])
