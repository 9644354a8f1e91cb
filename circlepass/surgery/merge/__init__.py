"""Joins two models into one, in which the first feeds the second."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from circlepass.errors import UsageError
from circlepass.formats.metadata import require_uncompiled
from circlepass.ir import Graph, Model, Signature, Value
from circlepass.ir.copy import copy_model
from circlepass.ir.walk import with_callees
from circlepass.rewrite import Context, Operand
from circlepass.rewrite.build import add_term
from circlepass.surgery.interface import DEFAULT_SIGNATURE, signature_for, unused
from circlepass.surgery.liveness import state_of
from circlepass.surgery.merge.contents import merge_contents, require_movable
from circlepass.surgery.merge.turns import Wiring, bridged, equals_in_turn
from circlepass.surgery.names import listed, look_up, names_of, title
from circlepass.surgery.shapes import pin_shapes


def merge(ctx: Context, second: Model, connect: Sequence[tuple[str, str]]) -> None:
    """`connect` holds names: an output, and the input of `second` that it feeds."""
    model, tail = ctx.model, copy_model(second)
    require_movable(second)
    require_uncompiled(second)
    head, feeds = model.main, _feeds(model, tail, connect)
    wiring = Wiring.of(head, tail.main, feeds)
    bridges = {fed: _bridged(model, source, second, fed) for fed, source in feeds.items()}
    is_narrower = any(v.type.is_static and not fed.type.is_static for fed, v in feeds.items())
    names = _signature_names(ctx, model) | _signature_names(ctx, tail)
    key = next((s.key for s in model.signatures if s.graph is head and s.key), DEFAULT_SIGNATURE)
    _separate_state(head, tail.main)
    outputs = _append(head, tail.main, bridges)
    head.set_inputs(head.inputs + [value for value in tail.main.inputs if value not in feeds])
    head.set_outputs(outputs + [value for value in head.outputs if value not in feeds.values()])
    _name_apart(head)
    model.entries, model.signatures = [head], [_signature(head, key, names)]
    merge_contents(ctx, second, wiring)
    if is_narrower:  # TFLite Micro and NPU compilers go by the shapes that the file states
        pin_shapes(Context(model), {})
    if rest := [title(value) for value in head.inputs[len(head.inputs) - wiring.own_inputs :]]:
        ctx.warn(f"nothing feeds {listed(rest)} of {second.label}, so the caller must")
    ctx.expect.fixed_sizes, ctx.expect.reference = True, copy_model(model)
    ctx.expect.premise = partial(equals_in_turn, second, wiring, ctx.expect.reference)
    ctx.expect.remarks.append("against running one after the other")


def _feeds(first: Model, second: Model, connect: Sequence[tuple[str, str]]) -> dict[Value, Value]:
    outputs, inputs = first.main.outputs, second.main.inputs
    if not connect:
        if not (outputs and inputs):
            raise UsageError(f"{second.label}: it has no input for an output of {first.label}")
        return dict(zip(inputs, outputs))
    sources, targets = names_of(first, first.main, outputs), names_of(second, second.main, inputs)
    feeds = {
        look_up(second, fed, targets, "input"): look_up(first, source, sources, "output")
        for source, fed in connect
    }
    if len(feeds) < len(connect):
        raise UsageError(f"{second.label}: one of its inputs is connected twice")
    return feeds


def _bridged(first: Model, source: Value, second: Model, fed: Value) -> Operand:
    if (bridge := bridged(source, fed.type)) is None or not source.type.admits_shape(fed.type):
        raise UsageError(
            f"{first.label}: its output {title(source)} is {source.type}, and cannot feed the "
            f"input {title(fed)} of {second.label}, which is {fed.type}; see --connect"
        )
    return bridge


def _separate_state(head: Graph, tail: Graph) -> None:
    """Variables and tables go by name, and two models may have chosen the same."""
    if not state_of(head.nodes):
        return
    ours = [node.options for node in with_callees(head.nodes)]
    names = {options.get("shared_name") for options in ours}
    prefix = "merged/"
    while any(name and name.startswith(prefix) for name in names):
        prefix += "merged/"
    last = max(options.get("table_id", 0) for options in ours)
    for node in dict.fromkeys(with_callees(tail.nodes)):
        assert node.graph is not None
        if node.op == "VAR_HANDLE":
            name = prefix + (node.options["shared_name"] or "")
            node.graph.set_options(node, node.options | {"shared_name": name})
        elif node.op == "HASHTABLE":
            node.graph.set_options(
                node, {**node.options, "table_id": node.options["table_id"] + last + 1}
            )


def _append(head: Graph, tail: Graph, bridges: Mapping[Value, Operand]) -> list[Value]:
    """Moves the operators of `tail`. Returns its outputs."""
    for graph in Model([tail]).graphs():
        _disown(graph)
    fed = {value: add_term(head, bridge) for value, bridge in bridges.items()}
    nodes, outputs = tail.nodes, [fed.get(value, value) for value in tail.outputs]
    tail.set_outputs([])
    tail.erase(*nodes)
    for node in nodes:
        node.inputs = [value and fed.get(value, value) for value in node.inputs]
        head.add(node)
    return outputs


def _disown(graph: Graph) -> None:
    """Its places in its own file mean nothing in the other's."""
    graph.stored = None
    for node in graph.nodes:
        node.stored, node.origins = node.stored and node.stored._replace(graph=None), ()
    for value in graph.values():
        value.stored = value.stored and value.stored._replace(graph=None)


def _name_apart(graph: Graph) -> None:
    """The interface keeps its names where it can."""
    taken: set[str | None] = set()
    for value in dict.fromkeys([*graph.inputs, *graph.outputs, *graph.values()]):
        graph.rename(value, value.name and unused(value.name, taken))


def _signature_names(ctx: Context, model: Model) -> dict[Value, str]:
    if others := [str(each.key) for each in model.signatures if each.graph is not model.main]:
        ctx.warn(f"only the main graph of {model.label} is merged, and not {listed(others)}")
    own = (each for each in reversed(model.signatures) if each.graph is model.main)
    return {value: name for each in own for name, value in each.inputs + each.outputs if name}


def _signature(graph: Graph, key: str, names: Mapping[Value, str]) -> Signature:
    signature = signature_for(graph, key)
    for side in (signature.inputs, signature.outputs):
        taken: set[str | None] = set()
        side[:] = [(unused(names.get(value, str(name)), taken), value) for name, value in side]
    return signature
