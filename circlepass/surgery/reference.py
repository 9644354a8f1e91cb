"""Lets validation compare an edited model with the matching tensors of the original.

The reference is the original, returning those tensors. The candidate is the edited graph, fed by
the part of the original that was cut off. So both take the original's inputs, and a tensor that
became an input holds numbers that really occur there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from circlepass.ir import Array, Graph, Model, Signature, Value
from circlepass.ir.copy import Copier
from circlepass.rewrite import op
from circlepass.rewrite.build import add_term
from circlepass.surgery.liveness import prune, state_of
from circlepass.surgery.port import Port


@dataclass
class MatchingTensors:
    """An adapter; see `Expectations`."""

    entry: int  # of the graph in the original
    edited_entry: int
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    frozen: Mapping[Value, Array]  # inputs that became constants

    def __call__(self, original: Model, result: Model) -> tuple[Model, Model]:
        reference = self._original_up_to(original, self.outputs)
        prune(reference.main, state_of(reference.main.nodes))
        candidate = self._original_up_to(original, self.inputs)
        prune(candidate.main, set())
        _append(candidate.main, result.entries[self.edited_entry])
        for model in (reference, candidate):
            for signature in model.signatures:
                signature.outputs = list(zip(self._labels(), model.main.outputs))
        return reference, candidate

    def _labels(self) -> list[str]:
        names = [port.value.name or "" for port in self.outputs]
        is_clear = all(names) and len(set(names)) == len(names)
        return names if is_clear else [f"output {i}" for i in range(len(names))]

    def _original_up_to(self, original: Model, ports: Sequence[Port]) -> Model:
        copier, source = Copier(), original.entries[self.entry]
        graph = copier.graph(source)
        twins = {_identity(value): copier.value(value) for value in source.values()}
        for value, array in self.frozen.items():
            twin, constant = twins[_identity(value)], Value.constant(array, quant=value.type.quant)
            twins[_identity(value)] = constant
            graph.redirect(twin, constant)
            graph.set_inputs(each for each in graph.inputs if each is not twin)
        tensors = [(twins[_identity(port.source)], port.axes) for port in ports]
        graph.set_outputs(
            [add_term(graph, op.TRANSPOSE(v, list(axes))) if axes else v for v, axes in tensors]
        )
        signatures: list[Signature] = []
        for signature in original.signatures:  # one stays, so that samples may go by its names
            if signature.graph is source and not signatures:
                named = [(name, copier.value(value)) for name, value in signature.inputs]
                named = [(name, value) for name, value in named if value in graph.inputs]
                signatures.append(Signature(signature.key, graph, named, []))
        metadata = list(original.metadata)
        return replace(original, entries=[graph], signatures=signatures, metadata=metadata)


def _identity(value: Value) -> object:
    """What a tensor has in common with its copies."""
    return value.name if value.stored is None else (value.stored.graph, value.stored.position)


def _append(head: Graph, tail: Graph) -> None:
    """Let `tail` go on from the outputs of `head`."""
    copier = Copier(dict(zip(tail.inputs, head.outputs, strict=True)))
    first = next(iter(head.nodes), None)
    for node in tail.nodes:
        # Initialising later would undo what the head wrote in the first call.
        head.add(copier.node(node), before=first if node.op == "CALL_ONCE" else None)
    head.set_outputs(map(copier.value, tail.outputs))
