"""Turns terms into nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from circlepass.errors import InternalError
from circlepass.ir import Graph, Node, TensorType, Value
from circlepass.rewrite.operators import op
from circlepass.rewrite.terms import (
    Apply,
    Operand,
    Result,
    Term,
    applications,
    as_input,
    leaves,
    with_leaves,
)


class Builder:
    """Makes a node for each operator term, once. The nodes are in no graph yet."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._built: dict[Apply, Node] = {}

    def values(self, operands: Iterable[Operand]) -> list[Value]:
        roots = [as_input(operand) for operand in operands]
        for term in applications(roots, self._built.__contains__):
            inputs = [None if each is None else self._value(each) for each in term.inputs]
            node = Node(term.op, inputs, map(Value, term.types), term.full_options)
            self._built[term], node.reference = node, term.reference
            self.nodes.append(node)
        return [self._value(root) for root in roots]

    def _value(self, operand: Term | Value | None) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Apply):
            return self._built[operand].output
        if isinstance(operand, Result):
            node = self._built[operand.source]
            if operand.index >= len(node.outputs):
                raise InternalError(f"{node.op} has no result {operand.index}")
            return node.outputs[operand.index]
        raise InternalError("a replacement holds part of a pattern, or None")


def build_graph(
    inputs: Sequence[Value], outputs: Iterable[Operand], name: str | None = None
) -> Graph:
    """A new graph. `inputs` are fresh values; the terms may also use constants from anywhere."""
    builder = Builder()
    results: list[Value] = []
    for value in builder.values(outputs):
        # LiteRT's calling operators fill only one of two results that are the same tensor.
        results += builder.values([copy_of(value, value.type)]) if value in results else [value]
    graph = Graph(inputs, name)
    own: dict[Value | None, Value] = {}  # each graph has its own values, on shared data
    for value in [*(value for node in builder.nodes for value in node.operands), *results]:
        if value.is_constant and value not in own:
            own[value] = value.clone()
    for node in builder.nodes:
        node.inputs = [own.get(value, value) for value in node.inputs]
        graph.add(node)
    graph.set_outputs(own.get(value, value) for value in results)
    return graph


def reference_graph(term: Apply, results: Sequence[Operand]) -> Graph:
    """The results as a function of the term's operands."""
    if term.op != "CUSTOM":
        raise InternalError(f"only a custom operator takes a reference, and not {term.op}")
    parameters = {each: Value(each.type) for each in term.inputs if each is not None}
    inputs = [parameters[each] for each in term.inputs if each is not None]
    own = with_leaves(results, parameters)
    for value in leaves(own):
        if not value.is_constant and value not in inputs:
            raise InternalError(f"the reference reads {value!r}, which its operator does not")
    return build_graph(inputs, own, "reference")


def add_terms(graph: Graph, terms: Iterable[Operand]) -> list[Value]:
    builder = Builder()
    values = builder.values(terms)
    for node in builder.nodes:
        graph.add(node)
    return values


def add_term(graph: Graph, term: Operand) -> Value:
    return add_terms(graph, [term])[0]


def composite(
    name: str,
    operands: Sequence[Operand],
    decomposition: Graph,
    attributes: Mapping[str, Any],
    version: int = 0,
) -> Apply:
    from flatbuffers import flexbuffers

    return op.STABLEHLO_COMPOSITE(
        *operands,
        name=name,
        decomposition=decomposition,
        composite_attributes=bytes(flexbuffers.Dumps(dict(sorted(attributes.items())))),
        version=version,
    )


def attributes_of(node: Node) -> dict[str, Any] | None:
    """The FlexBuffers map of a composite or custom operator, or None if it holds none."""
    from flatbuffers import flexbuffers

    stored = node.options.get("composite_attributes") or node.options.get("custom_options")
    try:
        attributes = flexbuffers.Loads(stored) if stored else {}
    except Exception:  # the library has no error type of its own for damaged input
        return None
    return attributes if isinstance(attributes, dict) else None


def reshaped(x: Operand, shape: Iterable[int]) -> Operand:
    """`x` in this shape, which may have one unknown dimension; `x` itself if it has it already."""
    dims = tuple(map(int, shape))
    if x.type.ranked and x.type.shape == dims and dims.count(-1) <= 1:
        return x
    return op.RESHAPE(x, list(dims))


def copy_of(x: Operand, result: TensorType) -> Term:
    """An operator that only passes `x` on."""
    known = result.ranked and result.unknown_dims <= 1 and 0 not in result.shape
    shape = (
        list(result.shape)
        if known
        else op.SHAPE(x).typed(TensorType("INT32", (result.rank if result.ranked else -1,)))
    )
    return op.RESHAPE(x, shape).typed(result)
