"""What nothing reads."""

from __future__ import annotations

from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copy import Copier
from circlepass.ir.walk import upstream
from circlepass.ops.table import has_effects
from circlepass.rewrite import Context, graph_pass, model_pass, op


@graph_pass()
def remove_dead_code(graph: Graph, ctx: Context) -> None:
    """Drop the operators, loop variables, constants and subgraphs that no output depends on.

    Operators with effects, and unknown ones, stay.
    """
    for node in reversed(graph.nodes):
        if node.graph is None:
            continue
        if any(value.uses for value in node.outputs):
            if node.op == "WHILE" and not has_effects(node):
                with ctx.attempt(node):
                    _drop_dead_variables(node, ctx)
        elif not has_effects(node):
            ctx.edit.erase(graph, node)
        elif node.outputs:
            ctx.decline(node, "it may have effects")


def _drop_dead_variables(loop: Node, ctx: Context) -> None:
    cond, body = loop.options["cond"], loop.options["body"]
    if not (cond and body):
        return
    sides = loop.outputs, cond.inputs, body.inputs, body.outputs
    if any(len(side) != len(loop.inputs) for side in sides):
        return
    live = _live_variables(loop, cond, body)
    if len(live) < len(loop.inputs):
        smaller = op.WHILE(
            *(loop.inputs[i] for i in live),
            cond=_part_of(cond, live, cond.outputs),
            body=_part_of(body, live, [body.outputs[i] for i in live]),
        ).typed(*(loop.outputs[i].type for i in live))
        results = zip((loop.outputs[i] for i in live), smaller.results())
        ctx.replace(loop, {old: new for old, new in results if old.uses})


def _live_variables(loop: Node, cond: Graph, body: Graph) -> list[int]:
    tested = set(upstream(cond.outputs))
    live = {i for i, value in enumerate(loop.outputs) if value.uses or cond.inputs[i] in tested}
    while True:
        needed = set(upstream(body.outputs[i] for i in live))
        more = {i for i, value in enumerate(body.inputs) if value in needed} - live
        if not more:
            return sorted(live)
        live |= more


def _part_of(graph: Graph, positions: list[int], results: list[Value]) -> Graph:
    needed, copier = set(upstream(results)), Copier()
    part = Graph((copier.value(graph.inputs[i]) for i in positions), graph.name)
    for node in graph.nodes:
        if not needed.isdisjoint(node.outputs):
            part.add(copier.node(node))
    part.set_outputs(map(copier.value, results))
    return part


@model_pass()
def _drop_unreachable(model: Model, ctx: Context) -> None:
    # An operator that we cannot read may refer to a subgraph or a tensor by its number.
    if any(node.is_unreadable for node in model.nodes()):
        return
    public = {model.main, *(signature.graph for signature in model.signatures)}
    # LiteRT's acceleration benchmark finds its subgraphs by name.
    kept = [g for g in model.entries if g in public or (g.name or "").startswith("VALIDATION:")]
    if kept != model.entries or (not model.edited and any(map(_has_unused_data, model.graphs()))):
        ctx.edit.keep_entries(kept)


def _has_unused_data(graph: Graph) -> bool:
    positions = {value.stored.position for value in graph.values() if value.stored}
    stored = graph.stored.tensors if graph.stored else ()
    return any(value.data and at not in positions for at, value in enumerate(stored))


remove_dead_code.steps += _drop_unreachable.steps
