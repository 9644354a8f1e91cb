"""A quantised model in floats, with each tensor rounded as it would be. LiteRT runs any such."""

from __future__ import annotations

from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.constants import real_values

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


def simulated(model: Model) -> Model:
    """Its inputs and outputs are floats. A kernel's own rounding inside is not simulated."""
    copy = copy_model(model)
    for graph in copy.graphs():
        nodes, values = graph.nodes, [v for v in graph.values() if v.type.is_quantized]
        stored = {value: _in_floats(graph, value) for value in values}
        for node in (node for node in nodes if node.graph is graph):
            if node.op == "DEQUANTIZE" and node.input(0) in stored:
                graph.set_input(node, 0, stored[node.input(0)])
            elif node.op == "CAST":
                ends = {"in_data_type": node.input(0), "out_data_type": node.output}
                graph.set_options(node, {key: value.type.dtype for key, value in ends.items()})
            elif node.options.get("quantized_bias_type"):
                graph.set_options(node, node.options | {"quantized_bias_type": "FLOAT32"})
    copy.edits += 1
    return copy


def _in_floats(graph: Graph, value: Value) -> Value:
    """Make it a float, which its readers get rounded. Returns the tensor of its integers."""
    tensor, producer = value.type, value.producer
    real = tensor._replace(dtype="FLOAT32", quant=None)
    if value.is_constant or value.is_variable:
        return _constant_in_floats(graph, value)
    stored, other = Value(tensor), Value(real)
    graph.retype(value, real)
    if producer is None:
        graph.redirect(value, other)
        first = graph.nodes[0] if len(graph) else None
        graph.add(Node("QUANTIZE", [value], [stored], {}), first)
        graph.add(Node("DEQUANTIZE", [stored], [other], {}), first)
        return stored
    rounding = graph.add(Node("DEQUANTIZE", [stored], [other], {}), producer.after)
    if producer.op in _CONVERSIONS:
        graph.add(Node("QUANTIZE", [producer.input(0)], [stored], {}), rounding)
        graph.swap_producers(value, other)
        graph.erase(producer)
    else:
        graph.swap_producers(value, other)
        graph.add(Node("QUANTIZE", [other], [stored], {}), rounding)
    return stored


def _constant_in_floats(graph: Graph, value: Value) -> Value:
    numbers = real_values(value)
    if numbers is None:
        raise ValueError(f"'{value.name}' is quantised in a way that cannot be simulated")
    keep = [user for user in value.users if user.op == "DEQUANTIZE"]
    graph.redirect(value, Value.constant(numbers, value.name), keep)
    return value
