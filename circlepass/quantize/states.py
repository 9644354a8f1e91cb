"""State that stays in a model, or that goes out and comes back in at the next call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby

from circlepass.ir import Graph, Model, Value
from circlepass.ops.integers import Range

MAX_RANGE_RATIO = 8.0  # between the two ends of a state

State = tuple[Value, Value]  # the input, and the output that is fed back to it


def carried_states(graph: Graph) -> list[State]:
    """Each input with the nearest output of its type, as an LSTM's two states differ only in that.
    Where that is a tie, both pairs count."""
    found: list[State] = []
    for _, pairs in groupby(sorted(_candidates(graph), key=_distance), _distance):
        taken = {value for pair in found for value in pair}
        found += [pair for _, pair in pairs if taken.isdisjoint(pair)]
    return found


def keeps_state(model: Model) -> bool:
    return any(
        node.op == "READ_VARIABLE" or any(value.is_variable for value in node.operands)
        for node in model.nodes()
    )


def is_plausible(state: State, ranges: Mapping[Value, Range]) -> bool:
    """Or else the two are alike by chance, and one scale would ruin one of them."""
    before, after = (max(map(abs, ranges.get(value, (0, 0)))) for value in state)
    is_near = max(before, after) <= MAX_RANGE_RATIO * min(before, after)
    return is_near or _is_named(*state)


def _distance(candidate: tuple[int, State]) -> int:
    return candidate[0]


def _is_named(state: Value, following: Value) -> bool:
    return following.name == f"next_{state.name}"


def _candidates(graph: Graph) -> Iterator[tuple[int, State]]:
    for state in graph.inputs if len(graph.inputs) > 1 else ():
        alike = {v for v in graph.outputs if v.type == state.type and v.type.dtype == "FLOAT32"}
        yield from ((0, (state, value)) for value in alike if _is_named(state, value))
        level, seen, distance = [state], {state}, 0
        while level and not alike <= seen:
            later = (value for each in level for user in each.users for value in user.outputs)
            level, distance = [v for v in dict.fromkeys(later) if v not in seen], distance + 1
            seen.update(level)
            yield from ((distance, (state, value)) for value in level if value in alike)
