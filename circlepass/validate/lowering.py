"""Makes a model into one that the TFLite interpreter can load."""

from __future__ import annotations

from circlepass.errors import ModelError
from circlepass.ir import Graph, Model, Value
from circlepass.ir.copy import copy_model
from circlepass.rewrite import Context
from circlepass.rewrite.build import copy_of
from circlepass.rewrite.circle_ops import (
    decompose_all,
    needs_decomposing,
    raise_versions,
    unloadable_versions,
)
from circlepass.rewrite.commit import commit
from circlepass.rewrite.inline import inlined


def lowered(model: Model) -> Model:
    """The model without what only Circle or a plugin has: a copy, if it has any of that.

    Raises ModelError if TFLite cannot express it.
    """
    has_old_versions = model.format == "circle" and any(map(unloadable_versions, model.graphs()))
    if not has_old_versions and not any(n.reference or needs_decomposing(n) for n in model.nodes()):
        return model
    ctx = Context(copy_model(model), "tflite")
    for graph in ctx.model.graphs():
        _run_references(graph)
        decompose_all(graph, ctx)
        raise_versions(graph, ctx)
    for miss in ctx.near_misses():
        raise ModelError(f"{model.label}: TFLite cannot express {miss.operator}: {miss.reason}")
    return ctx.model


def _run_references(graph: Graph) -> None:
    """A custom operator that a rule made stands for what the rule said that it computes."""
    for node in graph.nodes:
        if node.reference is not None:
            results = inlined(node.reference, node.operands, is_pure=False)
            own = [copy_of(r, r.type) if isinstance(r, Value) else r for r in results]
            commit("", graph, node, dict(zip(node.outputs, own)), erase=[node])
