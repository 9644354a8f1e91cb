"""Makes a model into one that the TFLite interpreter can load."""

from __future__ import annotations

from circlepass.errors import ModelError
from circlepass.ir import Model
from circlepass.ir.copy import copy_model
from circlepass.rewrite import Context
from circlepass.rewrite.circle_ops import (
    decompose_all,
    needs_decomposing,
    raise_versions,
    unloadable_versions,
)


def lowered(model: Model) -> Model:
    """The model without what only Circle has: a copy, unless it has nothing of the kind.

    Raises ModelError if TFLite cannot express it.
    """
    has_old_versions = model.format == "circle" and any(map(unloadable_versions, model.graphs()))
    if not has_old_versions and not any(map(needs_decomposing, model.nodes())):
        return model
    ctx = Context(copy_model(model), "tflite")
    for graph in ctx.model.graphs():
        decompose_all(graph, ctx)
        raise_versions(graph, ctx)
    for miss in ctx.near_misses():
        raise ModelError(f"{model.label}: TFLite cannot express {miss.operator}: {miss.reason}")
    return ctx.model
