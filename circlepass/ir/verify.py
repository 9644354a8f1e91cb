"""Checks that a model's graphs are well formed. A failure is a bug in a pass, not in the input."""

from __future__ import annotations

from circlepass.errors import InternalError
from circlepass.ir.graph import Graph
from circlepass.ir.model import Model
from circlepass.ir.node import Node, Value


def verify(model: Model) -> None:
    for graph in model.graphs():
        verify_graph(graph)
    for signature in model.signatures:
        known = set(signature.graph.values())
        for name, value in signature.inputs + signature.outputs:
            _check(value in known, f"signature {signature.key} lost its tensor {name}")


def verify_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    for node in graph.nodes:
        _check(node.graph is graph, "an operator is erased or in another graph, yet used", node)
        for position, value in enumerate(node.inputs):
            if value is not None:
                _check((node, position) in value.uses, "an input does not know its use", node)
                _check(value in defined or _needs_no_producer(value), "an undefined input", node)
        for value in node.outputs:
            _check(value.producer is node, "a result does not know its producer", node)
            _check(not value.is_constant, "an operator writes to a constant", node)
            defined.add(value)
        verify_calls(node)
    for value in graph.outputs:
        _check(value in defined or _needs_no_producer(value), f"output {value.name} is undefined")


def _needs_no_producer(value: Value) -> bool:
    if value.producer is not None:
        return False
    # Old files hold state tensors that nothing writes; no pass may make one.
    return value.is_constant or value.is_variable or value.stored is not None


def verify_calls(node: Node) -> None:
    if node.stored is not None:
        return
    if node.op == "WHILE":
        body, cond = node.options["body"], node.options["cond"]
        counts = {len(node.inputs), len(node.outputs), len(body.inputs), len(body.outputs)}
        _check(counts == {len(cond.inputs)}, "the loop and its graphs differ in arity", node)
    elif node.op == "STABLEHLO_COMPOSITE":
        inner = node.options["decomposition"]
        fits = (len(node.inputs), len(node.outputs)) == (len(inner.inputs), len(inner.outputs))
        _check(fits, "the composite and its decomposition differ in arity", node)


def _check(holds: bool, problem: str, node: Node | None = None) -> None:
    if not holds:
        raise InternalError(f"malformed graph: {problem}" + (f" at {node}" if node else ""))
