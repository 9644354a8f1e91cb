"""Finds the graphs and tensors that a user names."""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.errors import UsageError, did_you_mean
from circlepass.ir import Graph, Model, Value

MAX_LISTED = 8
MAX_SUGGESTED = 3

Names = dict[str, list[Value]]


def entry_graph(model: Model, signature: str | None) -> Graph:
    graphs = {each.key: each.graph for each in model.signatures if each.key}
    if signature is not None and signature not in graphs:
        have = f"it has {listed(graphs)}" if graphs else "it has none"
        raise UsageError(f"{model.label}: no signature is named '{signature}'; {have}")
    return model.main if signature is None else graphs[signature]


def names_of(model: Model, graph: Graph, values: Iterable[Value]) -> Names:
    """Each tensor under its own name, else its name in a signature, and under `#index`."""
    names: Names = {}
    among = dict.fromkeys(values)
    for value in among:
        if value.name:
            names.setdefault(value.name, []).append(value)
        if value.stored is not None:
            names.setdefault(f"#{value.stored.position}", [value])
    aliases: Names = {}
    for signature in (each for each in model.signatures if each.graph is graph):
        for name, value in signature.inputs + signature.outputs:
            if name and value in among and value not in aliases.setdefault(name, []):
                aliases[name].append(value)
    return aliases | names


def look_up(model: Model, name: str, names: Names, kind: str) -> Value:
    """`kind` is what the message calls it, such as "input"."""
    found = names.get(name, [])
    if len(found) > 1:
        indices = listed(f"#{value.stored.position}" for value in found if value.stored)
        raise UsageError(f"{model.label}: {len(found)} {kind}s are named '{name}'; use {indices}")
    if not found:
        raise UsageError(f"{model.label}: no {kind} is named '{name}'{nearest(name, names)}")
    return found[0]


def find_tensor(model: Model, graph: Graph, name: str) -> Value:
    names = names_of(model, graph, graph.values())
    if name not in names:
        _refuse_if_elsewhere(model, name)
    return look_up(model, name, names, "tensor")


class NameIndex:
    """Finds a tensor in constant time, also between edits."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._names: dict[Graph, Names] = {}

    def find(self, name: str, signature: str | None) -> Value:
        """In the signature's graph; with none given, in the first graph that has such a tensor."""
        first = entry_graph(self._model, signature)
        known = self._names.get(first, {}).get(name, ())
        if len(known) == 1 and known[0].name == name and _is_in(first, known[0]):
            return known[0]
        graphs = [first] if signature else list(dict.fromkeys([first, *self._model.graphs()]))
        everywhere: Names = {}
        for graph in graphs:
            names = self._names[graph] = names_of(self._model, graph, graph.values())
            everywhere = names | everywhere
            if name in names:
                break
        return look_up(self._model, str(name), everywhere, "tensor")


def _is_in(graph: Graph, value: Value) -> bool:
    return value.producer.graph is graph if value.producer else bool(value.uses)


def _refuse_if_elsewhere(model: Model, name: str) -> None:
    keys = {signature.graph: signature.key for signature in model.signatures}
    for graph in model.graphs():
        if any(value.name == name for value in graph.values()):
            where = (
                f"belongs to the signature '{keys[graph]}'; choose that with --signature"
                if graph in keys
                else "lies inside a loop, a branch or a composite, where the model cannot be cut"
            )
            raise UsageError(f"{model.label}: '{name}' {where}")


def nearest(name: str, known: Iterable[str]) -> str:
    """A clause with the nearest names. Exporters join names, so containing `name` is near too."""
    names = [each for each in known if not each.startswith("#")]
    if containing := sorted((each for each in names if name.lower() in each.lower()), key=len):
        return f"; did you mean {', '.join(containing[:MAX_SUGGESTED])}?"
    return did_you_mean(name, names) or (f"; there are {listed(names)}" if names else "")


def listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:MAX_LISTED]) + (", ..." if len(every) > MAX_LISTED else "")


def title(value: Value) -> str:
    """How a message names a tensor."""
    return f"'{value.name}'" if value.name or not value.stored else f"#{value.stored.position}"
