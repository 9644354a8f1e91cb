"""Finds the first operator at which a runtime fails, by running ever shorter parts of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from circlepass.ir import Graph, Model, Node, Signature, Value
from circlepass.ir.copy import Copier
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.walk import reachable
from circlepass.ops.constants import is_computed_from_constants
from circlepass.ops.table import has_effects
from circlepass.validate.runner import Runtime
from circlepass.validate.runtimes import run_on
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import DeviceRun


def operators_at_fault(
    runtime: Runtime, model: Model, failed: DeviceRun, how: CompareSettings
) -> list[tuple[Node, DeviceRun]]:
    """Those that the runtime names, or else the first that a search finds. Each with its run."""
    named = [
        n for n in model.nodes() if any(v.name and v.name in failed.tensors for v in n.outputs)
    ]
    if named:
        return [(node, failed) for node in named]
    steps = [node for node in model.main.nodes if any(map(_is_shown, node.outputs))]
    how = replace(how, approximate=(), fixed_sizes=True)
    good, bad, first = 0, len(steps) + 1, None  # counts of operators
    while bad - good > 1:
        # The whole comes first: only if it fails by itself, not just against the original.
        count = (good + bad) // 2 if first else len(steps)
        part = _up_to(model, steps[count - 1])
        found = run_on(runtime, part, part, how)
        if found.blames_the_model:
            bad, first = count, (steps[count - 1], found)
        else:
            good = count
    return [first] if first else []


def _is_shown(value: Value) -> bool:
    """Weights are not: as outputs they would be no constants to the runtime."""
    return value.type.dtype in NUMPY_DTYPES and not is_computed_from_constants(value)


def _up_to(model: Model, last: Node) -> Model:
    """The main graph as far as `last`. Its outputs are what the rest reads.

    Nothing else is exposed, since a runtime may fuse operators, and go wrong only then.
    """
    main = model.main
    done = dict.fromkeys(main.nodes[: main.nodes.index(last) + 1])
    results = (value for node in done for value in node.outputs if _is_shown(value))
    outputs = [v for v in results if any(user not in done for user in v.users)]
    needed = _needed([*(v.producer for v in outputs if v.producer), *filter(has_effects, done)])
    copier = Copier()
    graph = Graph(map(copier.value, main.inputs), main.name)
    for node in filter(needed.__contains__, done):
        graph.add(copier.node(node))
    graph.set_outputs(map(copier.value, outputs))
    # The user's samples go by the names that the signature gives the inputs.
    signatures = [
        Signature(
            each.key,
            graph,
            [(name, copier.value(value)) for name, value in each.inputs],
            [(f"output_{position}", value) for position, value in enumerate(graph.outputs)],
        )
        for each in model.signatures
        if each.graph is main
    ]
    return Model([graph], model.format, signatures=signatures[:1])


def _needed(ends: Sequence[Node]) -> set[Node]:
    return set(reachable(ends, lambda node: (v.producer for v in node.operands if v.producer)))
