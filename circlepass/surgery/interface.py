"""What must follow when a graph gets other inputs or outputs: names, signatures, metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from circlepass.errors import ModelError, UsageError
from circlepass.ir import Graph, Model, Signature, Value
from circlepass.surgery.description import DESCRIPTION, Change, edited_description
from circlepass.surgery.names import title
from circlepass.surgery.port import Port

DEFAULT_SIGNATURE = "serving_default"

Entries = list[tuple[str | None, Value]]  # one side of a signature


class Interface:
    """Make it before the graph is edited."""

    def __init__(self, model: Model, graph: Graph, warn: Callable[[str], None]) -> None:
        self.model, self.graph, self._warn = model, graph, warn
        self._before = list(graph.inputs), graph.outputs
        self._names = {value: value.name for value in graph.inputs + graph.outputs}
        self._shapes = {value: value.shape for value in graph.outputs}

    def is_as_before(self, *sides: list[Port]) -> bool:
        values = tuple([port.value for port in ports] for ports in sides)
        return values == self._before and not any(p.new_name for ports in sides for p in ports)

    def name(self, ports: Sequence[Port]) -> None:
        """A port keeps its name on another tensor, and no inner tensor may share a new one."""
        graph, names = self.graph, [p.new_name or (p.was or p.source).name for p in ports]
        for port, name in zip(ports, names):
            graph.rename(port.value, name)
        for port in ports:
            clashes = (o.value is not port.value and o.value.name == port.new_name for o in ports)
            if port.new_name and any(clashes):
                problem = f"two inputs or outputs would be named '{port.new_name}'"
                raise UsageError(f"{self.model.label}: {problem}")
        if all(self._names.get(port.value) == port.value.name for port in ports):
            return
        values, outer = graph.values(), {port.value for port in ports}
        reserved, taken = {value.name for value in outer}, {value.name for value in values}
        for value in values:
            if value not in outer and value.name and value.name in reserved:
                graph.rename(value, unused(value.name, taken))

    def follow(self, inputs: list[Port], outputs: list[Port]) -> None:
        for signature in self.model.signatures:
            if signature.graph is self.graph:
                signature.inputs = _followed(signature.inputs, inputs, ())
                signature.outputs = _followed(signature.outputs, outputs, self.graph.exposed)
        if self.graph is self.model.main:
            self._describe(inputs, outputs)

    def _describe(self, *sides: list[Port]) -> None:
        data = self.model.find_metadata(DESCRIPTION)
        if data is None:
            return
        changes = [
            Change(
                ports,
                [None if port.was is None else before.index(port.was) for port in ports],
                [self._names[value] for value in before],
            )
            for ports, before in zip(sides, self._before)
        ]
        try:
            self.model.set_metadata(DESCRIPTION, edited_description(bytes(data.view), *changes))
        except ModelError as error:
            self.drop_description(str(error))

    def warn_of_labels(self) -> None:
        is_described = self.model.find_metadata(DESCRIPTION) and self.graph is self.model.main
        for value, was in self._shapes.items() if is_described else ():
            if value.is_output and value.shape[-1:] != was[-1:]:
                self._warn(
                    f"the output {title(value)} is now {value.type}; {DESCRIPTION} and any label "
                    "file still describe the old one"
                )

    def drop_description(self, reason: str) -> None:
        self.model.set_metadata(DESCRIPTION, None)
        self._warn(f"dropped the {DESCRIPTION} metadata: {reason}")


def signature_for(graph: Graph, key: str = DEFAULT_SIGNATURE) -> Signature:
    """Each input and output under its tensor's name, or else under its position."""

    def side(values: list[Value], kind: str) -> Entries:
        taken: set[str | None] = set()
        return [(unused(v.name or f"{kind}_{i}", taken), v) for i, v in enumerate(values)]

    return Signature(key, graph, side(graph.inputs, "input"), side(graph.outputs, "output"))


def state_names(model: Model) -> Iterator[str]:
    """`state_N`, where neither that nor `next_state_N` is an input or an output yet."""
    taken = {value.name for graph in model.entries for value in graph.inputs + graph.outputs}
    taken |= {name for each in model.signatures for name, _ in each.inputs + each.outputs}
    names = (f"state_{number}" for number in count())
    return (name for name in names if taken.isdisjoint([name, f"next_{name}"]))


def _followed(old: Entries, ports: list[Port], exposed: Iterable[Value]) -> Entries:
    """One side of a signature, in the order of the ports. New ports go by their tensor's name."""
    names: dict[Value | None, list[str | None]] = {}
    for name, value in old:
        names.setdefault(value, []).append(name)
    staying = [(name, value) for value in exposed for name in names.get(value, ())]
    taken = {port.new_name for port in ports}
    entries: Entries = []
    for port in ports:
        if port.new_name:
            entries.append((port.new_name, port.value))
        elif port.was is None:
            others = taken | {name for name, _ in old}
            entries.append((unused(port.value.name or "tensor", others), port.value))
            taken.add(entries[-1][0])
        else:
            entries += [
                (name and unused(name, taken), port.value) for name in names.pop(port.was, ())
            ]
    return entries + [entry for entry in staying if entry not in entries]


def unused(name: str, taken: set[str | None]) -> str:
    """The name, with a number if it is taken; it is taken from now on."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate
