"""ONE's tables that trace each operator back to those of the model that was imported."""

from __future__ import annotations

import struct

from circlepass.formats.metadata import ONE_OP_TABLE
from circlepass.ir import Model
from circlepass.rewrite import Context, Pass, model_pass

ONE_SOURCE_TABLE = "ONE_source_table"


def profiler() -> Pass:
    """A pass that makes each operator a source, unless the model has both tables already."""

    @model_pass()
    def generate_profile_data(model: Model, ctx: Context) -> None:
        if all(model.find_metadata(name) for name in (ONE_SOURCE_TABLE, ONE_OP_TABLE)):
            return
        nodes = model.main.nodes
        table = [struct.pack("<I", len(nodes))]
        for source, node in enumerate(nodes):
            ctx.edit.set_origins(node, (source,))
            name = ((node.output.name if node.outputs else None) or node.title) + "\0"
            stored = name.encode(errors="surrogateescape")
            table += [struct.pack("<II", source, len(stored)), stored]
        ctx.edit.set_metadata(ONE_SOURCE_TABLE, b"".join(table))
        ctx.edit.set_metadata(ONE_OP_TABLE, b"")  # the writer fills it from the origins

    return generate_profile_data
