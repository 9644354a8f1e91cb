"""A model file to the IR, with every index checked."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from circlepass.errors import ModelError
from circlepass.formats import metadata
from circlepass.formats.archive import read_archive
from circlepass.formats.decoder import Decoder, Table
from circlepass.formats.files import identify, open_bytes, source_file, user_path
from circlepass.formats.mapping import MappedFile
from circlepass.formats.operators import operator_name, read_node
from circlepass.formats.stored import StoredGraph, StoredModel, StoredOperator
from circlepass.formats.strays import Span, find_strays, npu_code
from circlepass.formats.tensors import (
    check_size,
    data_in_file,
    link_details,
    read_tensor,
    take_as_input,
)
from circlepass.ir import Buffer, Graph, Metadata, Model, Node, Signature, Value
from circlepass.ir.memory import collection_paused
from circlepass.ops.ranks import settle_scalars
from circlepass.ops.table import is_well_formed
from circlepass.schema import schema_of

MAX_NESTING = 64  # of subgraphs

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
T = TypeVar("T")


def read_model(source: Source) -> Model:
    """Read a path or bytes. Whatever is wrong with it is a ModelError that names the file."""
    label = user_path(source) if isinstance(source, str | os.PathLike) else "<bytes>"
    try:
        if isinstance(source, str | os.PathLike):
            (data, file), origin = open_bytes(Path(label)), source_file(label)
        else:
            data, file, origin = memoryview(bytes(source)), None, None
        with collection_paused():
            model = _Reader(data, file).model()
    except ModelError as error:
        raise ModelError(f"{label}: {error}") from None
    model.label, model.source = label, origin
    return model


class _Reader:
    def __init__(self, data: memoryview, file: MappedFile | None) -> None:
        self.format = identify(data)
        self.schema = schema_of(self.format)
        self.decoder = Decoder(data, self.schema, file)
        self.root = self.decoder.root("Model")
        self.flatbuffer_end = self.decoder.end
        self.large_options: list[Span] = []
        self.buffers = [self._buffer(table) for table in self.root.get("buffers", ())]
        self.codes = [
            (operator_name(code, self.schema, self.format), code)
            for code in self.root.get("operator_codes", ())
        ]
        self.graphs = [Graph() for _ in self.root.get("subgraphs", ())]

    def model(self) -> Model:
        if not self.graphs:
            raise ModelError("damaged: it holds no graph")
        for position, table in enumerate(self.root["subgraphs"]):
            self._fill_graph(self.graphs[position], table, position)
        _check_nesting(self.graphs)
        signatures = [self._signature(table) for table in self.root.get("signature_defs", ())]
        model = Model(self._entries(signatures), self.format, signatures)
        model.metadata = [
            Metadata(table.get("name"), self._buffer_at(table.get("buffer", 0)))
            for table in self.root.get("metadata", ())
        ]
        metadata.attach(model, self.graphs, self.buffers)
        model.stored = self._stored(model)
        for graph in self.graphs:
            for value in graph.stored.tensors:
                check_size(value)
            graph.edits = 0
        settle_scalars(model, self.graphs)
        return model

    def _buffer(self, table: Table) -> Buffer:
        if len(table.get("data", b"")):
            inline: Buffer = table["data"]
            return inline
        if table.get("offset", 0) > 1 and table.get("size"):
            outside = self.decoder.buffer(table["offset"], table["size"])
            outside.outside = True
            return outside
        return _NO_DATA

    def _buffer_at(self, index: int) -> Buffer:
        return _item(self.buffers, index, "buffer") if index or self.buffers else _NO_DATA

    def _graph_at(self, index: int) -> Graph:
        return _item(self.graphs, index, "subgraph")

    def _fill_graph(self, graph: Graph, table: Table, position: int) -> None:
        tensors = [
            # The runtime takes buffer 0 for "no data", whatever it holds.
            read_tensor(
                tensor,
                self._buffer_at(at) if (at := tensor.get("buffer")) else _NO_DATA,
                position,
                index,
            )
            for index, tensor in enumerate(table.get("tensors", ()))
        ]
        graph.name = table.get("name")
        graph.stored = StoredGraph(table, position, tensors)
        graph.set_inputs(_items(tensors, table.get("inputs", ())))
        inputs = set(graph.inputs)
        for value in inputs:
            take_as_input(value)
        for index, operator in enumerate(table.get("operators", ())):
            node = self._node(operator, tensors, position, index)
            if metadata.is_velas(node):
                _leave_shared_results(node)
            _check_results(node, inputs)
            graph.add(node)
        graph.set_outputs(_items(tensors, table.get("outputs", ())))
        for value in tensors:
            if value.type.quant is not None:
                link_details(value, lambda index: _item(tensors, index, "tensor"))
            if 0 in value.type.shape and value.producer is None and value not in inputs:
                value.data = value.data or _NO_DATA  # a constant of size zero

    def _node(self, table: Table, tensors: list[Value], graph: int, position: int) -> Node:
        op, code = _item(self.codes, table.get("opcode_index", 0), "operator code")
        inputs = [None if i == -1 else _item(tensors, i, "tensor") for i in table.get("inputs", ())]
        outputs = _items(tensors, table.get("outputs", ()))
        if (start := table.get("large_custom_options_offset", 0)) > 1:
            large = self.decoder.buffer(start, table.get("large_custom_options_size", 0))
            if "custom_options" not in table:
                table["custom_options"] = bytes(large.view)
                self.large_options.append((start, start + len(large)))
        node = read_node(op, inputs, outputs, table, code, self._graph_at)
        if "intermediates" in table:
            node.intermediates = _items(tensors, table["intermediates"])
        node.pinned |= not is_well_formed(node)
        node.version = code.get("version", 1)
        node.origins = (position,) if graph == 0 else ()
        node.stored = StoredOperator(table, code, graph, position)
        return node

    def _signature(self, table: Table) -> Signature:
        graph = self._graph_at(table.get("subgraph_index", 0))
        inputs, outputs = (
            [
                (
                    entry.get("name"),
                    _item(graph.stored.tensors, entry.get("tensor_index", 0), "tensor"),
                )
                for entry in table.get(side, ())
            ]
            for side in ("inputs", "outputs")
        )
        interface = {*graph.inputs, *graph.outputs}
        if inner := [value for _, value in inputs + outputs if value not in interface]:
            graph.set_outputs(graph.outputs, graph.exposed + inner)
        return Signature(table.get("signature_key"), graph, inputs, outputs, table)

    def _entries(self, signatures: list[Signature]) -> list[Graph]:
        nodes = [node for graph in self.graphs for node in graph.nodes]
        if any(node.op.startswith("#") or node.pinned for node in nodes):
            return list(self.graphs)  # options that we cannot read may hold a subgraph's index
        called = {subgraph for graph in self.graphs for subgraph in graph.subgraphs}
        called -= {self.graphs[0], *(signature.graph for signature in signatures)}
        return [graph for graph in self.graphs if graph not in called]

    def _stored(self, model: Model) -> StoredModel:
        whole, used = Buffer(self.decoder.data, self.decoder.file), self._used_buffers(model)
        orphans = {
            i: each for i, each in enumerate(self.buffers) if i and each and each not in used
        }
        weights = [(each.offset, each.offset + len(each)) for each in used if each.outside]
        code = npu_code(model.nodes(), len(whole))
        archive = read_archive(whole, max([self.decoder.end, *(end for _, end in code)]))
        tail = self.flatbuffer_end, archive.data.offset if archive else len(whole)
        strays = find_strays(whole, tail, weights + self.large_options, code)
        return StoredModel(
            self.root, self.format, self.buffers, whole, tail[0], orphans, strays, archive
        )

    def _used_buffers(self, model: Model) -> set[Buffer]:
        values = [value for graph in self.graphs for value in graph.stored.tensors]
        return {
            *(data for data in map(data_in_file, values) if data is not None),
            *(value.stored.lookup[0] for value in values if value.stored.lookup),
            *(entry.data for entry in model.metadata),
            *map(self._buffer_at, self.root.get("metadata_buffer", ())),
        }


_NO_DATA = Buffer(b"")


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"damaged: it refers to {what} {index}, and there are {len(items)}")
    return items[index]


def _items(tensors: list[Value], indices: Sequence[int]) -> list[Value]:
    return [_item(tensors, index, "tensor") for index in indices]


def _leave_shared_results(node: Node) -> None:
    """Several of Vela's operators may each fill a part of one tensor. The first counts as its
    producer, and the writer gives the others theirs back, since such a model is never edited."""
    node.outputs = [v for v in node.outputs if not (v.producer and metadata.is_velas(v.producer))]


def _check_results(node: Node, graph_inputs: set[Value]) -> None:
    for value in node.outputs:
        if value.producer is not None or value.is_constant or value in graph_inputs:
            raise ModelError(f"damaged: {node} overwrites an input, a constant or another result")
        if value.uses or value in node.inputs:
            raise ModelError(f"damaged: the result of {node} is read before it is computed")
        value.producer = node


def _check_nesting(graphs: list[Graph]) -> None:
    depths: dict[Graph, int] = {}

    def depth(graph: Graph, above: int) -> int:
        if graph not in depths and above <= MAX_NESTING:
            callees = set(graph.subgraphs)
            depths[graph] = 1 + max((depth(callee, above + 1) for callee in callees), default=0)
        if above + depths.get(graph, 1) > MAX_NESTING:
            raise ModelError(
                f"its subgraphs call each other in a cycle, or nest over {MAX_NESTING} deep"
            )
        return depths[graph]

    for graph in graphs:
        depth(graph, 0)
