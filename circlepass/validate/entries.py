"""Pairs up the ways into two models: their signatures, or their main graphs."""

from __future__ import annotations

from typing import Any, NamedTuple

from circlepass.ir import UNKNOWN, Graph, Model, Signature, TensorType, Value
from circlepass.ir.walk import reachable


class InterfaceError(Exception):
    """The two models cannot be called in the same way."""


class Entry(NamedTuple):
    key: str | None  # of a signature; None for the main graph
    graph: Graph  # the first model's
    inputs: dict[Any, Value]  # the first model's, by name in a signature and else by position
    input_types: dict[Any, TensorType]  # with every dimension that either model fixes
    outputs: dict[Any, Value]
    constant_outputs: frozenset[Any] = frozenset()  # in neither model computed from an input

    def output_names(self) -> dict[Any, str]:
        """A name of its own for each output, though tensors may share one or have none."""
        names: dict[str, Any] = {}
        for slot, value in self.outputs.items():
            name = slot if isinstance(slot, str) else value.name or f"output {slot}"
            names[f"{name} (output {slot})" if name in names else name] = slot
        return {slot: name for name, slot in names.items()}

    def __str__(self) -> str:
        return "the main graph" if self.key is None else f"signature '{self.key}'"


def shared_entries(a: Model, b: Model) -> list[Entry]:
    first, second = ({s.key: s for s in model.signatures if s.key} for model in (a, b))
    if len(first) > 1 or len(second) > 1:
        if first.keys() != second.keys():
            raise InterfaceError(f"the signatures differ: {sorted(first)} and {sorted(second)}")
    elif first.keys() != second.keys() or any(_names(first[k]) != _names(second[k]) for k in first):
        return [_entry(None, a.main, *_positions(a), *_positions(b))]
    entries = [
        _entry(
            key,
            s.graph,
            dict(s.inputs),
            dict(s.outputs),
            dict(second[key].inputs),
            dict(second[key].outputs),
        )
        for key, s in first.items()
    ]
    if not any(
        _stands_for_main(s, a)
        and _stands_for_main(second[k], b)
        and _names_in_order(s) == _names_in_order(second[k])
        for k, s in first.items()
    ):
        entries.insert(0, _entry(None, a.main, *_positions(a), *_positions(b)))
    return entries


def _positions(model: Model) -> tuple[dict[Any, Value], dict[Any, Value]]:
    return dict(enumerate(model.main.inputs)), dict(enumerate(model.main.outputs))


def _names(signature: Signature) -> tuple[set[str | None], ...]:
    return set(dict(signature.inputs)), set(dict(signature.outputs))


def _names_in_order(signature: Signature) -> list[str | None]:
    names = {value: name for name, value in signature.inputs + signature.outputs}
    return [names.get(value) for value in signature.graph.inputs + signature.graph.outputs]


def _stands_for_main(signature: Signature, model: Model) -> bool:
    return signature.graph is model.main and None not in _names_in_order(signature)


def _entry(
    key: str | None,
    graph: Graph,
    inputs: dict[Any, Value],
    outputs: dict[Any, Value],
    other_inputs: dict[Any, Value],
    other_outputs: dict[Any, Value],
) -> Entry:
    for side, ours, theirs in (("input", inputs, other_inputs), ("output", outputs, other_outputs)):
        if ours.keys() != theirs.keys():
            counts = (
                f"{len(ours)} and {len(theirs)}"
                if key is None
                else f"{list(ours)} and {list(theirs)}"
            )
            raise InterfaceError(f"the {side}s differ: {counts}")
        for slot, value in ours.items():
            first, second = value.type, theirs[slot].type
            fits = side == "output" or first.admits_shape(second)  # running shows an output's shape
            if not fits or (first.dtype, first.quant) != (second.dtype, second.quant):
                raise InterfaceError(
                    f"{side} '{value.name or slot}' is {first} in one and {second} in the other"
                )
    types = {slot: _narrower(value.type, other_inputs[slot].type) for slot, value in inputs.items()}
    data = _computed_from([*inputs.values(), *other_inputs.values()])
    constant = (s for s, value in outputs.items() if data.isdisjoint((value, other_outputs[s])))
    return Entry(key, graph, inputs, types, outputs, frozenset(constant))


def _computed_from(inputs: list[Value]) -> set[Value]:
    """What follows from their numbers, and not only from their shapes."""

    def results(value: Value) -> list[Value]:
        readers = (node for node in value.users if node.op not in ("SHAPE", "RANK", "ZEROS_LIKE"))
        return [result for node in readers for result in node.outputs]

    return set(reachable(inputs, results))


def _narrower(a: TensorType, b: TensorType) -> TensorType:
    if not (a.ranked and b.ranked):
        return a if a.ranked else b
    return a.with_shape(y if x == UNKNOWN else x for x, y in zip(a.shape, b.shape))
