"""State that a model keeps between calls, turned into inputs and outputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from circlepass.ir import Array, Graph, Model, Node, TensorType, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.constants import is_computed_from_constants
from circlepass.passes.fold.constants import fold_constants
from circlepass.passes.recurrent.layer import STATES
from circlepass.passes.recurrent.schedule import unrolled
from circlepass.passes.recurrent.sequence_ops import SEQUENCE_OPS, from_sequence_op
from circlepass.rewrite import Context, Operand, known, model_pass, require
from circlepass.rewrite.build import add_term, add_terms, copy_of
from circlepass.rewrite.commit import substitute
from circlepass.rewrite.driver import run_group
from circlepass.surgery.interface import Interface, state_names
from circlepass.surgery.liveness import erase_unread
from circlepass.surgery.names import listed
from circlepass.surgery.port import Port
from circlepass.surgery.shapes import entry_graphs, pin_stated_sizes

MAX_STEPS = 1024  # of a sequence operator, which is written out


@dataclass
class _State:
    name: str
    type: TensorType
    initial: Array  # as stored
    # In each graph that uses it: the input, and what the call leaves.
    ends: dict[Graph, tuple[Value, Value]] = field(default_factory=dict)


@model_pass(is_surgery=True)
def variables_to_io(model: Model, ctx: Context) -> None:
    """Turn each resource variable or variable tensor into an input and an output.

    They are named `state_N` and `next_state_N`. Feed zeros at the first call, and then what the
    call before returned. A state that starts from other numbers has them, as stored, in the
    metadata `initial_state_N`. A variable that no call assigns becomes a constant.
    """
    interfaces = {graph: Interface(model, graph, ctx.warn) for graph in entry_graphs(model)}
    names, states, before = state_names(model), list[_State](), ctx.applied[ctx.pass_name]
    for handles in _handles(model, ctx).values():
        with ctx.attempt(handles[0]):
            states += _from_resource(model, handles, names)
            ctx.applied[ctx.pass_name] += 1
    for node in [node for node in model.nodes() if any(v.is_variable for v in node.operands)]:
        with ctx.attempt(node):
            require(node.graph in interfaces, _INSIDE)
            states += _from_tensors(node, names)
            ctx.applied[ctx.pass_name] += 1
    if ctx.applied[ctx.pass_name] == before:
        return
    for graph, interface in interfaces.items():
        _add_ports(graph, interface, [state for state in states if graph in state.ends])
    _tell_of_initial_values(ctx, states)
    _warn_of_the_rest(ctx)
    pin_stated_sizes(ctx, ctx.pass_name)
    users = [[graph in state.ends for state in states] for graph in model.entries]
    ctx.expect.adapters.append(partial(_with_variables, states, users))


_INSIDE = "a loop, a branch or another operator uses its state"


def _handles(model: Model, ctx: Context) -> dict[Hashable, list[Node]]:
    assigned = [n.input(1) for n in model.nodes() if n.op == "ASSIGN_VARIABLE" and not n.pinned]
    if any(value.producer and is_computed_from_constants(value) for value in assigned):
        running = ctx.pass_name, ctx.pass_guard
        run_group([fold_constants], ctx)
        ctx.pass_name, ctx.pass_guard = running
    found: dict[Hashable, list[Node]] = {}
    for node in (node for node in model.nodes() if node.op == "VAR_HANDLE"):
        key = node.options["container"] or "", node.options["shared_name"]
        found.setdefault(key, []).append(node)
    return found


def _from_resource(model: Model, handles: list[Node], names: Iterator[str]) -> list[_State]:
    users = {user for handle in handles for user in handle.output.users}
    once = {g for n in model.nodes() if n.op == "CALL_ONCE" for g in n.subgraphs}
    ordered = [node for node in model.nodes() if node in users]
    setup, calls = ([n for n in ordered if (n.graph in once) == side] for side in (True, False))
    is_plain = all(n.op in ("READ_VARIABLE", "ASSIGN_VARIABLE") and not n.pinned for n in users)
    require(is_plain and all(node.graph in entry_graphs(model) for node in calls), _INSIDE)
    held = [n.output if n.op == "READ_VARIABLE" else n.input(1) for n in calls + setup]
    shapes = {value.shape for value in held if value.type.is_static}
    require(len(shapes) == 1, "its shape is open, or changes")
    tensor = held[0].type.with_shape(shapes.pop())
    initial = _initial(setup, tensor)
    is_assigned = any(node.op == "ASSIGN_VARIABLE" for node in calls)
    state = _State(next(names) if is_assigned else "", tensor, initial)
    for node in calls:
        _follow(state, node, is_assigned)
    for node in (*setup, *handles):
        _erase(node)
    for node in [n for n in model.nodes() if n.op == "CALL_ONCE" and not len(n.subgraphs[0])]:
        _erase(node)
    return [state] if is_assigned else []


def _initial(setup: list[Node], tensor: TensorType) -> Array:
    require(all(node.op == "ASSIGN_VARIABLE" for node in setup), "another variable starts from it")
    if not setup:
        return _zeros(tensor)
    return known(setup[-1].input(1).array, "its first value is computed")


def _zeros(tensor: TensorType) -> Array:
    zero = tensor.quant.zero_point[0] if tensor.quant and tensor.is_quantized else 0
    return np.full(tensor.shape, zero, tensor.dtype.lower())


def _follow(state: _State, node: Node, is_assigned: bool) -> None:
    """A READ_VARIABLE gives what was assigned last, or else the input."""
    graph = node.graph
    assert graph is not None
    if graph not in state.ends:
        first = Value(state.type) if is_assigned else _constant(state)
        state.ends[graph] = first, first
    first, last = state.ends[graph]
    if node.op == "ASSIGN_VARIABLE":
        state.ends[graph] = first, node.input(1)
        graph.erase(node)
    else:
        substitute(graph, node.output, _as(last, state.type._replace(quant=node.output.type.quant)))
        _erase(node)


def _constant(state: _State) -> Value:
    return Value.constant(state.initial, quant=state.type.quant)


def _as(value: Value, tensor: TensorType) -> Operand:
    """A variable holds the stored numbers, whatever scale they came with."""
    return value if value.type == tensor and not value.producer else copy_of(value, tensor)


def _erase(node: Node) -> None:
    if (graph := node.graph) is not None:
        graph.erase(node)
        erase_unread(graph, (v.producer for v in node.operands if v.type.dtype != "RESOURCE"))


def _from_tensors(node: Node, names: Iterator[str]) -> list[_State]:
    """A sequence operator writes its state in place, so it has to be written out."""
    require(node.op in SEQUENCE_OPS, f"{node.op} writes its state in place, and has no other form")
    layer, graph = from_sequence_op(node), node.graph
    assert graph is not None
    require(0 < layer.steps <= MAX_STEPS, f"its length is open, or above {MAX_STEPS}")
    require(layer.batch > 0, "its batch is open; pin it with --batch")
    count = STATES[layer.cell]
    starts = [
        [Value(TensorType("FLOAT32", (layer.batch, each.units))) for _ in range(count)]
        for each in layer.directions
    ]
    directions = tuple(replace(d, initial=tuple(own)) for d, own in zip(layer.directions, starts))
    results = unrolled(replace(layer, directions=directions, final_states=True))
    values = add_terms(graph, results)
    for old, new in zip(list(node.outputs), values):
        substitute(graph, old, new)
    graph.erase(node)
    ends = zip((start for own in starts for start in own), values[len(node.outputs) :])
    return [_State(next(names), a.type, _zeros(a.type), {graph: (a, b)}) for a, b in ends]


def _add_ports(graph: Graph, interface: Interface, states: list[_State]) -> None:
    inputs, outputs = ([Port(v, v, was=v) for v in side] for side in (graph.inputs, graph.outputs))
    for state in states:
        first, last = state.ends[graph]
        is_own = last.producer and last.type == state.type and not last.is_output
        last = last if is_own else add_term(graph, copy_of(last, state.type))
        inputs.append(Port(first, first, new_name=state.name))
        outputs.append(Port(last, last, new_name=f"next_{state.name}"))
        graph.set_outputs([*graph.outputs, last], graph.exposed)
    graph.set_inputs(port.value for port in inputs)
    interface.name(inputs + outputs)
    interface.follow(inputs, outputs)


def _tell_of_initial_values(ctx: Context, states: list[_State]) -> None:
    others = [state for state in states if not np.array_equal(state.initial, _zeros(state.type))]
    for state in others:
        ctx.model.set_metadata(f"initial_{state.name}", state.initial.tobytes())
    if others:
        ctx.warn(
            f"the first call needs other numbers than zeros in {listed(s.name for s in others)}; "
            f"the metadata initial_{others[0].name} and so on holds them"
        )
    if any(_zeros(state.type).any() for state in states):
        ctx.warn("a quantised state starts from its zero point, which stands for 0")


def _warn_of_the_rest(ctx: Context) -> None:
    for miss in ctx.near_misses():
        if miss.pass_name == ctx.pass_name:
            ctx.warn(f"{miss.operator} still keeps state: {miss.reason}")


def _with_variables(
    states: list[_State], users: list[list[bool]], original: Model, result: Model
) -> tuple[Model, Model]:
    """For validation: new variables carry each state from one call's output to the next's input."""
    result, setup = copy_model(result), Graph()
    for state in states:
        setup.add(Node("ASSIGN_VARIABLE", [_handle(setup, state), _constant(state)], [], {}))
    for graph, uses in zip(result.entries, users):
        if own := [state for state, is_used in zip(states, uses) if is_used]:
            _carry(graph, own, setup)
    for signature in result.signatures:
        kept = {*signature.graph.inputs, *signature.graph.outputs, *signature.graph.exposed}
        signature.inputs = [pair for pair in signature.inputs if pair[1] in kept]
        signature.outputs = [pair for pair in signature.outputs if pair[1] in kept]
    return original, result


def _carry(graph: Graph, states: list[_State], setup: Graph) -> None:
    count, first = len(states), graph.nodes[0]
    graph.add(Node("CALL_ONCE", [], [], {"init": setup}), before=first)
    for state, start, end in zip(states, graph.inputs[-count:], graph.outputs[-count:]):
        handle = _handle(graph, state, before=first)
        graph.add(Node("READ_VARIABLE", [handle], [start], {}), before=first)
        graph.add(Node("ASSIGN_VARIABLE", [handle, end], [], {}))
    graph.set_inputs(graph.inputs[:-count])
    graph.set_outputs(graph.outputs[:-count], graph.exposed)


def _handle(graph: Graph, state: _State, before: Node | None = None) -> Value:
    options = {"container": "circlepass", "shared_name": state.name}
    return graph.add(
        Node("VAR_HANDLE", [], [Value(TensorType("RESOURCE", ()))], options), before
    ).output
