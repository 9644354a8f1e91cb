"""The inputs and outputs of one graph while they are edited, and all that must follow them."""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.errors import ModelError, UsageError
from circlepass.ir import Array, Value
from circlepass.rewrite import Context
from circlepass.surgery.description import DESCRIPTION, Change, edited_description
from circlepass.surgery.liveness import prune, state_of
from circlepass.surgery.names import entry_graph, find_tensor, look_up, names_of, title
from circlepass.surgery.port import Port
from circlepass.surgery.reference import MatchingTensors

Entries = list[tuple[str | None, Value]]  # one side of a signature


class Boundary:
    """Edit `inputs` and `outputs`, then call `commit`."""

    def __init__(self, ctx: Context, signature: str | None = None) -> None:
        self.ctx, self.model = ctx, ctx.model
        self.graph = graph = entry_graph(ctx.model, signature)
        self.inputs = [Port(value, value, was=value) for value in graph.inputs]
        self.outputs = [Port(value, value, was=value) for value in graph.outputs]
        self.exposed = graph.exposed
        self._entry = ctx.model.entries.index(graph)
        self._before = list(graph.inputs), graph.outputs
        self._names = {value: value.name for value in graph.inputs + graph.outputs}
        self._frozen: dict[Value, Array] = {}

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.model.label}: {problem}")

    def tensor(self, name: str) -> Value:
        value = find_tensor(self.model, self.graph, name)
        if value.is_variable or value.type.dtype in ("RESOURCE", "VARIANT"):
            raise self.error(f"{title(value)} holds state, and cannot be an input or an output")
        return value

    def port(self, name: str, among: list[Port], kind: str) -> Port:
        """By any name that it had in the original."""
        ports = {port.was or port.source: port for port in reversed(among)}
        names = names_of(self.model, self.graph, reversed(ports))
        return ports[look_up(self.model, name, names, kind)]

    def as_output(self, value: Value) -> Port:
        return next((port for port in self.outputs if port.was is value), Port(value, value))

    def as_input(self, value: Value) -> Port:
        """Cut the graph at `value`: whatever read it reads a new input."""
        for port in self.inputs:
            if port.source is value:
                return port
        if value.opaque or value.type.sparsity:
            raise self.error(f"{title(value)} is stored compressed, and cannot be an input")
        port = Port(value.clone(), value)
        port.value.data = None
        self.substitute(value, port.value)
        return port

    def substitute(self, old: Value, new: Value) -> None:
        self.graph.redirect(old, new)
        for port in self.outputs:
            if port.value is old:
                port.value = new

    def freeze(self, port: Port, array: Array) -> None:
        self._frozen[port.source] = array
        self.substitute(port.value, Value.constant(array, port.value.name, port.value.type.quant))

    def keep_only_this_graph(self) -> None:
        model = self.model
        if self.graph is not model.main and model.find_metadata(DESCRIPTION) is not None:
            self._drop_description("it describes another graph")
        model.entries = [self.graph]
        model.signatures = [each for each in model.signatures if each.graph is self.graph]

    def settle(self) -> None:
        """Give the graph the ports as they now are, and remove what they do not need."""
        self.graph.set_inputs(port.value for port in self.inputs)
        self.graph.set_outputs((port.value for port in self.outputs), self.exposed)
        others = (graph for graph in self.model.entries if graph is not self.graph)
        prune(self.graph, state_of(node for graph in others for node in graph.nodes))

    def commit(self) -> None:
        if not self.outputs:
            raise self.error("no output would be left")
        self.settle()
        self._name_tensors()
        for signature in self.model.signatures:
            if signature.graph is self.graph:
                signature.inputs = _followed(signature.inputs, self.inputs, ())
                signature.outputs = _followed(signature.outputs, self.outputs, self.exposed)
        if self.graph is self.model.main:
            self._describe()
        entry = self.model.entries.index(self.graph)
        self.ctx.expect.adapters.append(
            MatchingTensors(self._entry, entry, self.inputs, self.outputs, self._frozen)
        )

    def _name_tensors(self) -> None:
        """A port keeps its name on another tensor, and no inner tensor may share it."""
        ports = self.inputs + self.outputs
        names = [port.new_name or (port.was or port.source).name for port in ports]
        for port, name in zip(ports, names):
            port.value.name = name
        for port in ports:
            clashes = (o.value is not port.value and o.value.name == port.new_name for o in ports)
            if port.new_name and any(clashes):
                raise self.error(f"two inputs or outputs would be named '{port.new_name}'")
        values = self.graph.values()
        outer = {port.value for port in ports}
        reserved, taken = {value.name for value in outer}, {value.name for value in values}
        for value in values:
            if value not in outer and value.name and value.name in reserved:
                value.name = _unused(value.name, taken)

    def _describe(self) -> None:
        data = self.model.find_metadata(DESCRIPTION)
        if data is None:
            return
        changes = [
            Change(
                ports,
                [None if port.was is None else before.index(port.was) for port in ports],
                [self._names[value] for value in before],
            )
            for ports, before in zip((self.inputs, self.outputs), self._before)
        ]
        try:
            self.model.set_metadata(DESCRIPTION, edited_description(bytes(data.view), *changes))
        except ModelError as error:
            self._drop_description(str(error))

    def _drop_description(self, reason: str) -> None:
        self.model.set_metadata(DESCRIPTION, None)
        self.ctx.warn(f"dropped the {DESCRIPTION} metadata: {reason}")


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
            entries.append((_unused(port.value.name or "tensor", others), port.value))
            taken.add(entries[-1][0])
        else:
            entries += [
                (name and _unused(name, taken), port.value) for name in names.pop(port.was, ())
            ]
    return entries + [entry for entry in staying if entry not in entries]


def _unused(name: str, taken: set[str | None]) -> str:
    """The name, with a number if it is taken; it is taken from now on."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate
