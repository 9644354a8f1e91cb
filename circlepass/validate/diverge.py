"""Finds the first inner tensor at which two models part. Tensors are paired by name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from circlepass.ir import Graph, Model, Value
from circlepass.ir.copy import Copier, copy_model
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.validate.cases import Case
from circlepass.validate.compare import compare_models
from circlepass.validate.trial import CompareSettings, Probe

MAX_ELEMENTS_PER_RUN = 1 << 24
ELEMENTS_IF_OPEN = 1 << 16


def first_divergence(a: Model, b: Model, cases: list[Case], settings: CompareSettings) -> str:
    """The tensor and its operator, given cases on which the outputs differ. Else nothing."""
    for key in dict.fromkeys(case.key for case in cases):
        (first, slots), (second, other_slots) = _entry(a, key), _entry(b, key)
        given = [
            replace(case, key=None, arrays=dict(enumerate(case.arrays[slot] for slot in slots)))
            for case in cases
            if case.key == key
        ]
        for pairs in _batches(_pairs(first, second)):
            ours = _exposing(a, first, list(slots.values()), [x for x, _ in pairs])
            theirs = _exposing(b, second, [other_slots[s] for s in slots], [y for _, y in pairs])
            found = compare_models(ours, theirs, settings, Probe(cases=given))
            for value, _ in pairs:
                error = found.outputs.get(value.name or "")
                if error is not None and error.severity > 1 and value.producer is not None:
                    return f"'{value.name}', the result of {value.producer.title}: {error}"
    return ""


def _entry(model: Model, key: str | None) -> tuple[Graph, dict[object, Value]]:
    if key is None:
        return model.main, dict(enumerate(model.main.inputs))
    signature = next(each for each in model.signatures if each.key == key)
    return signature.graph, dict(signature.inputs)


def _results(graph: Graph) -> dict[str, Value]:
    results = [value for node in graph.nodes for value in node.outputs]
    counts = Counter(value.name for value in results)
    return {v.name: v for v in results if v.name and counts[v.name] == 1}


def _pairs(first: Graph, second: Graph) -> Iterator[tuple[Value, Value]]:
    theirs = _results(second)
    for name, value in _results(first).items():
        twin = theirs.get(name)
        if twin is None or value.type.dtype not in NUMPY_DTYPES:
            continue
        ours, other = value.type, twin.type
        if (ours.dtype, ours.quant) == (other.dtype, other.quant) and ours.admits_shape(other):
            yield value, twin


def _batches(pairs: Iterator[tuple[Value, Value]]) -> Iterator[list[tuple[Value, Value]]]:
    batch: list[tuple[Value, Value]] = []
    elements = 0
    for pair in pairs:
        batch.append(pair)
        elements += pair[0].type.size if pair[0].type.is_static else ELEMENTS_IF_OPEN
        if elements > MAX_ELEMENTS_PER_RUN:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch


def _exposing(model: Model, graph: Graph, inputs: list[Value], outputs: list[Value]) -> Model:
    copier = Copier()
    copy, main = copy_model(model, copier), copier.graph(graph)
    main.set_inputs(map(copier.value, inputs))
    main.set_outputs(map(copier.value, outputs))
    return replace(copy, entries=[main], signatures=[], metadata=[])
