"""Deep copies of graphs and models. Constant data is shared, since nothing edits it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from circlepass.ir.graph import Graph
from circlepass.ir.model import Model
from circlepass.ir.node import SUBGRAPH_OPTIONS, Node, Value


class Copier:
    """Copies on demand and remembers each copy. Seed `values` to substitute tensors."""

    def __init__(self, values: dict[Value, Value] | None = None) -> None:
        self.values = values or {}
        self.graphs: dict[Graph, Graph] = {}

    def value(self, value: Value) -> Value:
        twin = self.values.get(value)
        if twin is None:
            twin = self.values[value] = value.clone()
            quant = value.type.quant
            if quant is not None and quant.details is not None and value.is_constant:
                scheme, fields = quant.details  # blockwise scales and zero points are values too
                details = scheme, tuple((key, self._detail(held)) for key, held in fields)
                twin.type = value.type._replace(quant=quant._replace(details=details))
        return twin

    def node(self, node: Node) -> Node:
        inputs = [None if value is None else self.value(value) for value in node.inputs]
        keys = SUBGRAPH_OPTIONS.intersection(node.options)
        graphs = {key: self._held(node.options[key]) for key in keys}
        return node.clone(inputs, map(self.value, node.outputs), **graphs)

    def graph(self, graph: Graph) -> Graph:
        if graph not in self.graphs:
            twin = self.graphs[graph] = Graph(map(self.value, graph.inputs), graph.name)
            for node in graph.nodes:
                twin.add(self.node(node))
            twin.set_outputs(map(self.value, graph.outputs), map(self.value, graph.exposed))
            twin.stored, twin.edits = graph.stored, graph.edits
        return self.graphs[graph]

    def _detail(self, held: Any) -> Any:
        return self.values.setdefault(held, held.clone()) if isinstance(held, Value) else held

    def _held(self, held: Any) -> Any:
        if isinstance(held, tuple):
            return tuple(map(self.graph, held))
        return None if held is None else self.graph(held)


def copy_model(model: Model, copier: Copier | None = None) -> Model:
    """Pass a `copier` to learn which copy belongs to which original."""
    copier = copier or Copier()
    entries = [copier.graph(graph) for graph in model.entries]
    signatures = [
        replace(
            signature,
            graph=copier.graph(signature.graph),
            inputs=[(name, copier.value(value)) for name, value in signature.inputs],
            outputs=[(name, copier.value(value)) for name, value in signature.outputs],
        )
        for signature in model.signatures
    ]
    return replace(model, entries=entries, signatures=signatures, metadata=list(model.metadata))
