"""Constants that a file stores after its flatbuffer."""

from __future__ import annotations

from functools import cache

from circlepass.ir import Buffer, Model
from circlepass.rewrite import Context, model_pass

LOCATION = "buffer_location"  # the metadata that says that data lies outside


@model_pass()
def embed_constants(model: Model, ctx: Context) -> None:
    """Store constants inside the flatbuffer, where every runtime finds them.

    Some exporters put them after it, however small the model. One above 2 GB stays that way.
    """

    @cache  # so that what was shared stays shared
    def embedded(data: Buffer) -> Buffer:
        return Buffer(data.view, data.file, data.offset) if data.outside else data

    outside = [
        (g, v, v.data) for g in model.graphs() for v in g.values() if v.data and v.data.outside
    ]
    for node in model.nodes():
        if any(value.opaque and value.data is None for value in node.operands):
            ctx.decline(node, "its weights lie in another file")
    for graph, value, data in outside:
        ctx.edit.set_data(graph, value, embedded(data))
    if outside or any(entry.data.outside for entry in model.metadata):
        ctx.edit.move_metadata(embedded)
        ctx.edit.set_metadata(LOCATION, None)
