"""Metadata that describes the graph, and so goes stale when the graph changes."""

from __future__ import annotations

import re
import struct
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from circlepass.errors import CirclepassWarning, ModelError, UsageError
from circlepass.formats.decoder import Decoder
from circlepass.formats.encoder import Encoder, join
from circlepass.ir import Buffer, Graph, Metadata, Model, Node, Value
from circlepass.ops.releases import explains, min_runtime, parse_release
from circlepass.schema import Schema

MIN_RUNTIME = "min_runtime_version"
CONTROL_DEPENDENCIES = "model_control_dependencies"
COMPRESSION = "COMPRESSION_METADATA"
ONE_OP_TABLE = "ONE_op_table"
OFFLINE_PLAN = "OfflineMemoryAllocation"

# Plans that depend on tensor lifetimes. A stale one is not detected, and corrupts results.
MEMORY_PLANS = (OFFLINE_PLAN, "ONE_execution_plan_table")

READ_BY_MICRO = (OFFLINE_PLAN, COMPRESSION)

# None of these holds an offset in the file.
KNOWN_NAMES = {
    MIN_RUNTIME, CONTROL_DEPENDENCIES, COMPRESSION, ONE_OP_TABLE, *MEMORY_PLANS,
    "ONE_source_table", "TFLITE_METADATA", "CONVERSION_METADATA", "buffer_location",
    "reduced_precision_support", "keep_stablehlo_constant", "debug_metadata",
}  # fmt: skip

_COMPRESSION_SCHEMA = Schema(
    COMPRESSION,
    {
        "enums": {},
        "tables": {
            "Root": {"schema_version": [0, "uint32", 1], "subgraphs": [1, "[Graph]", None]},
            "Graph": {"lut_tensors": [0, "[Lookup]", None]},
            "Lookup": {
                "tensor": [0, "int32", 0],
                "value_buffer": [1, "uint32", 0],
                "index_bitwidth": [2, "uint8", 0],
            },
        },
    },
)

TensorNumbers = dict[Graph, dict[Value, int]]


def attach(model: Model, graphs: list[Graph], buffers: list[Buffer]) -> None:
    """Move what metadata says about tensors and operators onto them."""
    readers: dict[str | None, Callable[[list[Graph], Buffer], None]] = {
        CONTROL_DEPENDENCIES: _pin_ordered_nodes,
        COMPRESSION: partial(_mark_compressed, buffers),
        ONE_OP_TABLE: _read_origins,
    }
    for name, data in model.metadata:
        if name in readers and len(data):
            try:
                readers[name](graphs, data)
            except (IndexError, StopIteration, struct.error, ModelError):
                raise ModelError(f"its {name} metadata is damaged") from None
    declared = _declared_release(model.find_metadata(MIN_RUNTIME))
    if declared and not explains(model, declared):
        model.least_runtime = declared


def _declared_release(data: Buffer | None) -> tuple[int, ...]:
    number = data and re.match(rb"\d+(\.\d+){0,2}", bytes(data.view[:16]))
    return parse_release(number[0].decode()) if number else ()


def drop_memory_plans(model: Model) -> list[str]:
    """Drop the plans that an edit outdated. Returns a warning for each."""
    stale = [name for name in MEMORY_PLANS if model.find_metadata(name) is not None]
    if not stale or not model.edited:
        return []
    require_uncompiled(model)
    for name in stale:
        model.set_metadata(name, None)
    return list(map(dropped_plan, stale))


def is_compiled(model: Model) -> bool:
    return any(map(is_velas, model.main.nodes))


def is_velas(node: Node) -> bool:
    return node.options.get("custom_code") == "ethos-u"


def require_uncompiled(model: Model) -> None:
    """The NPU's commands hold the addresses of Vela's plan, so no other plan will do."""
    if is_compiled(model):
        raise UsageError(f"{model.label}: Vela has fixed its memory; give the uncompiled model")


def without_stale_plans(model: Model) -> Model:
    """For a copy that is written only to be run, about which nobody needs a warning."""
    kept = [entry for entry in model.metadata if entry.name not in MEMORY_PLANS]
    return replace(model, metadata=kept) if model.edited and kept != model.metadata else model


def dropped_plan(name: str) -> str:
    return f"dropped the {name} metadata: it plans memory for the old graph"


def refreshed(
    model: Model, numbers: TensorNumbers, buffer_number: Callable[[Buffer], int]
) -> list[Metadata]:
    """The metadata of an edited model, with its indices as the writer numbered them."""
    for warning in drop_memory_plans(model):
        warnings.warn(warning, CirclepassWarning, stacklevel=2)
    writers: dict[str | None, Callable[[Buffer], bytes]] = {
        MIN_RUNTIME: lambda _: min_runtime(model).encode().ljust(16, b"\0"),
        CONTROL_DEPENDENCIES: lambda old: _control_dependencies(old, list(numbers)),
        COMPRESSION: lambda old: _compression(old, numbers, buffer_number),
        ONE_OP_TABLE: lambda _: _op_table(model.main),
    }
    entries = [
        Metadata(name, Buffer(writers[name](data)) if name in writers else data)
        for name, data in model.metadata
    ]
    return [entry for entry in entries if entry.data or entry.name != COMPRESSION]


def _varints(data: Buffer) -> Iterator[int]:
    number = shift = 0
    for byte in data.view:
        number |= (byte & 0x7F) << shift
        shift = (shift + 7) % 70
        if byte < 0x80:
            yield number
            number = shift = 0


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


def _read_edges(data: Buffer) -> list[list[int]]:
    """Per subgraph, the operator indices of its edges: from, to, from, to..."""
    if not len(data):
        return []
    numbers = _varints(data)
    next(numbers)  # the version
    # Indices are zigzag-coded and never negative, so the code is twice the index.
    return [[next(numbers) >> 1 for _ in range(2 * next(numbers))] for _ in range(next(numbers))]


def _pin_ordered_nodes(graphs: list[Graph], data: Buffer) -> None:
    for graph, ends in zip(graphs, _read_edges(data)):
        for index in ends:
            graph.nodes[index].pinned = True


def _control_dependencies(old: Buffer, graphs: list[Graph]) -> bytes:
    edges = dict(enumerate(_read_edges(old)))
    numbers = [1, len(graphs)]
    for graph in graphs:
        source = graph.stored.position if graph.stored else -1
        moved = {
            node.stored.position: index
            for index, node in enumerate(graph.nodes)
            if node.stored and node.stored.graph == source
        }
        ends = edges.get(source, [])
        kept = [pair for pair in zip(ends[::2], ends[1::2]) if moved.keys() >= set(pair)]
        numbers += [len(kept), *(2 * moved[end] for pair in kept for end in pair)]
    return b"".join(map(_varint, numbers))


def _mark_compressed(buffers: list[Buffer], graphs: list[Graph], data: Buffer) -> None:
    root = Decoder(data.view, _COMPRESSION_SCHEMA).root("Root")
    for graph, table in zip(graphs, root.get("subgraphs", ())):
        for lookup in table.get("lut_tensors", ()):
            value = graph.stored.tensors[lookup.get("tensor", 0)]
            values = buffers[lookup.get("value_buffer", 0)]
            value.opaque = True
            value.stored = value.stored._replace(lookup=(values, lookup.get("index_bitwidth", 0)))
            for user in value.users:
                user.pinned = True  # only some kernels can decompress


def _compression(
    old: Buffer, numbers: TensorNumbers, buffer_number: Callable[[Buffer], int]
) -> bytes:
    """Empty if nothing is compressed any more. TFLite Micro refuses every empty list in it."""
    lists = [
        [
            {"tensor": index, "value_buffer": buffer_number(lookup[0]), "index_bitwidth": lookup[1]}
            for value, index in tensors.items()
            if value.stored and (lookup := value.stored.lookup)
        ]
        for tensors in numbers.values()
    ]
    while lists and not lists[-1]:
        lists.pop()
    if not lists:
        return b""
    root = Decoder(old.view, _COMPRESSION_SCHEMA).root("Root") if len(old) else {}
    if not all(lists) and all(graph.get("lut_tensors") for graph in root.get("subgraphs", ())):
        raise ModelError(
            f"subgraph {lists.index([])} would hold no compressed tensor while a later one does, "
            "which TFLite Micro refuses; rewrite the model before it is compressed"
        )
    root["subgraphs"] = [{"lut_tensors": lookups} for lookups in lists]
    return join(Encoder(_COMPRESSION_SCHEMA).finish("Root", root))


def _read_origins(graphs: list[Graph], data: Buffer) -> None:
    words = iter(struct.unpack_from(f"<{len(data) // 4}I", data.view))
    origins = {}
    for _ in range(next(words)):
        position = next(words)
        origins[position] = tuple([next(words) for _ in range(next(words))])
    for position, node in enumerate(graphs[0].nodes):
        node.origins = origins.get(position, ())


def _op_table(graph: Graph) -> bytes:
    rows = [
        (i, len(node.origins), *node.origins) for i, node in enumerate(graph.nodes) if node.origins
    ]
    words = [len(rows), *(word for row in rows for word in row)]
    return struct.pack(f"<{len(words)}I", *words)
