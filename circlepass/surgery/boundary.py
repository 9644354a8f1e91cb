"""The inputs and outputs of one graph while they are edited, and all that must follow them."""

from __future__ import annotations

from circlepass.errors import UsageError
from circlepass.ir import Array, Value
from circlepass.rewrite import Context
from circlepass.surgery.description import DESCRIPTION
from circlepass.surgery.interface import Interface
from circlepass.surgery.liveness import prune, state_of
from circlepass.surgery.names import entry_graph, find_tensor, look_up, names_of, title
from circlepass.surgery.port import Port
from circlepass.surgery.reference import MatchingTensors


class Boundary:
    """Edit `inputs` and `outputs`, then call `commit`."""

    def __init__(self, ctx: Context, signature: str | None = None) -> None:
        self.ctx, self.model = ctx, ctx.model
        self.graph = graph = entry_graph(ctx.model, signature)
        self.inputs = [Port(value, value, was=value) for value in graph.inputs]
        self.outputs = [Port(value, value, was=value) for value in graph.outputs]
        self.exposed = graph.exposed
        self._entry = ctx.model.entries.index(graph)
        self._interface = Interface(ctx.model, graph, ctx.warn)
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
            self._interface.drop_description("it describes another graph")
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
        self._interface.name(self.inputs + self.outputs)
        self._interface.follow(self.inputs, self.outputs)
        entry = self.model.entries.index(self.graph)
        self.ctx.expect.adapters.append(
            MatchingTensors(self._entry, entry, self.inputs, self.outputs, self._frozen)
        )
