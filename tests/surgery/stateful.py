"""Models that keep state in resource variables."""

import numpy as np

import circlepass
from circlepass.formats import model_bytes
from circlepass.ir import Graph, Model, Node, TensorType, Value
from circlepass.rewrite.build import add_term
from circlepass.surgery.interface import signature_for
from tests.support import f32


def handle_in(graph, name):
    options = {"container": "", "shared_name": name}
    return graph.add(Node("VAR_HANDLE", [], [Value(TensorType("RESOURCE", ()))], options)).output


def accumulator(start=0.0):
    """total += x * gain; returns the total before. `gain` is a variable that is only read."""
    setup, graph = Graph(), Graph([f32("x", 3)], "main")
    graph.add(Node("CALL_ONCE", [], [], {"init": setup}))
    read = {}
    for name, number in (("total", start), ("gain", 2.0)):
        first = Value.constant(np.full(3, number, np.float32))
        setup.add(Node("ASSIGN_VARIABLE", [handle_in(setup, name), first], [], {}))
        handle = handle_in(graph, name)
        read[name] = handle, graph.add(Node("READ_VARIABLE", [handle], [f32(name, 3)], {})).output
    (handle, total), (_, gain) = read.values()
    graph.set_outputs([add_term(graph, total + 1)])
    graph.add(
        Node("ASSIGN_VARIABLE", [handle, add_term(graph, total + graph.inputs[0] * gain)], [], {})
    )
    graph.outputs[0].name = "y"
    return circlepass.load(model_bytes(Model([graph], signatures=[signature_for(graph)])))
