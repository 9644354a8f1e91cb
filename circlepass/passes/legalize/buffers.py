"""Constants that a file stores after its flatbuffer."""

from __future__ import annotations

from functools import cache

from circlepass.ir import Buffer, Metadata, Model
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

    values = [v for graph in model.graphs() for v in graph.values() if v.data and v.data.outside]
    if values or any(entry.data.outside for entry in model.metadata):
        for value in values:
            value.data = value.data and embedded(value.data)
        model.metadata = [Metadata(name, embedded(data)) for name, data in model.metadata]
        model.set_metadata(LOCATION, None)
