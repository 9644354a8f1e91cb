"""The types in which loops and branches hand their values over, and the states that they sum."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.walk import reachable, upstream
from circlepass.ops.table import ARITHMETIC, SUMS, VIEWS
from circlepass.quantize.precisions import DTYPES, Plan, is_data
from circlepass.quantize.states import State


class Ends(NamedTuple):
    """The integer type of each input and output of an operator's graphs; None for a float."""

    taken: list[str | None]
    given: list[str | None]


def ends_of(node: Node, plan: Plan) -> Ends:
    """A value comes out in the type that it is computed in, so none is converted at each step."""
    own = DTYPES[plan[node]]
    producers = (value.producer for value in givers(node)[0].outputs)
    given = [own if each is None else DTYPES.get(plan.get(each, "")) for each in producers]
    return Ends(given if node.op == "WHILE" else [own] * (len(node.operands) - 1), given)


def givers(node: Node) -> list[Graph]:
    return [node.options["body"]] if node.op == "WHILE" else list(node.subgraphs)


def handed_over(node: Node, plan: Plan) -> Iterator[tuple[list[Value], str]]:
    """The values that are one tensor to the kernel, with their type."""
    ends, operands = ends_of(node, plan), node.operands[node.op == "IF" :]
    taken = zip(operands, *(graph.inputs for graph in node.subgraphs))
    given = zip(node.outputs, *(graph.outputs for graph in givers(node)))
    carried = zip(operands, node.outputs) if node.op == "WHILE" else iter(())
    for groups, dtypes in ((taken, ends.taken), (given, ends.given), (carried, ends.given)):
        yield from (([*g], dtype) for g, dtype in zip(groups, dtypes) if dtype and is_data(g[0]))


def loop_states(model: Model) -> Iterator[State]:
    for body in (node.options["body"] for node in model.nodes() if node.op == "WHILE"):
        yield from zip(body.inputs, body.outputs)


def accumulators(states: Iterable[State]) -> Iterator[Node]:
    """The arithmetic that takes a state to the next step's, as in an LSTM's cell. No layer comes
    between, so each step's rounding error stays in the state."""
    for state, following in states:
        path = set(reachable([state], _results)).intersection(upstream([following])) - {state}
        nodes = [value.producer for value in path if value.producer]
        if is_data(state) and following in path and any(node.op in SUMS for node in nodes):
            yield from nodes


def _results(value: Value) -> list[Value]:
    return [user.output for user in value.users if user.op in ARITHMETIC | VIEWS]
