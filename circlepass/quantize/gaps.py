"""What the samples did not show of a model, so that its integers may clip in use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from circlepass.ir import Model, Value
from circlepass.ir.walk import reachable
from circlepass.ops.integers import Range
from circlepass.quantize.precisions import DTYPES, Plan, is_data
from circlepass.quantize.scales import variable_of

MAX_GROWTH = 1.5  # of a state's range, from a stream to one of twice the length

Ranges = Mapping[Value, Range]


def gaps(model: Model, plan: Plan, fitted: Ranges, every: Ranges) -> Iterator[str]:
    """`fitted` are the ranges on half of the samples, and `every` those that are used."""

    def reaches_integers(values: list[Value]) -> bool:
        later = reachable(values, lambda v: [each for user in v.users for each in user.outputs])
        return any(plan.get(user) in DTYPES for value in later for user in value.users)

    for value in (value for graph in model.entries for value in graph.inputs):
        if every.get(value) == (0, 0) and reaches_integers([value]):
            yield f"input '{value.name}' is 0 in every sample, so its range is unknown"
    for node in model.nodes():
        results = list(filter(is_data, node.outputs))
        if node.op == "IF" and any(value in every for value in results):
            given = (v for graph in node.subgraphs for v in graph.outputs if not v.is_constant)
            if any(is_data(v) and v not in every for v in given) and reaches_integers(results):
                yield f"no sample takes one branch of {node}, so what follows may clip its results"
        elif node.op == "READ_VARIABLE" and plan.get(node) in DTYPES and node.output in fitted:
            short, long = (max(map(abs, each[node.output])) for each in (fitted, every))
            if long > MAX_GROWTH * short:
                name = str(variable_of(node) or node).strip("/")
                yield f"the variable '{name}' still grows when the samples end, and may be clipped"
