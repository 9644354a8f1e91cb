"""The IR to a model file. Only here are graphs, tensors, buffers and operator codes numbered.

A model that no pass touched keeps all its numbers, and so every index that its metadata holds.
"""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from circlepass.errors import ModelError
from circlepass.formats import metadata
from circlepass.formats.decoder import Table
from circlepass.formats.encoder import Piece, join
from circlepass.formats.external import check_weights_reachable
from circlepass.formats.files import atomic_output, check_writable, user_path, write_pieces
from circlepass.formats.layout import lay_out
from circlepass.formats.operators import code_table, operator_name, operator_table
from circlepass.formats.stored import StoredModel
from circlepass.formats.strays import may_point
from circlepass.formats.tensors import data_in_file, tensor_table
from circlepass.ir import Buffer, Graph, Model, Node, Signature, Value
from circlepass.ir.memory import collection_paused
from circlepass.ops.versions import version_of
from circlepass.schema import FORMATS, schema_of

SCHEMA_VERSIONS = {"tflite": 3, "circle": 0}


def format_for(path: str | os.PathLike[str], otherwise: str) -> str:
    """The format that a file name asks for."""
    ending = Path(path).suffix.lower().lstrip(".")
    return ending if ending in FORMATS else otherwise


def check_output(model: Model, path: str | os.PathLike[str]) -> None:
    """Raise at once what `write_model` would hold against this path."""
    check_writable(path)
    check_weights_reachable(model, user_path(path))


def write_model(model: Model, path: str | os.PathLike[str], format: str | None = None) -> None:
    check_output(model, path)
    pieces = model_pieces(model, format or format_for(path, model.format))
    with atomic_output(path, model.source) as file:
        write_pieces(file, pieces)


def model_bytes(model: Model, format: str | None = None) -> bytes:
    return join(model_pieces(model, format or model.format))


def model_pieces(model: Model, format: str) -> list[Piece]:
    """The file's content, with no buffer copied."""
    if model.laid_out is not None and model.laid_out[0] == _state(model, format):
        return list(model.laid_out[1])
    try:
        with collection_paused():
            writer = _Writer(model, format)
            return lay_out(model, writer.root(), writer.buffers, format)
    except ModelError as error:
        raise ModelError(f"{model.label}: {error}") from None


def tensors_in_order(model: Model) -> list[Value]:
    """As the file numbers them, graph after graph."""
    writer = _Writer(model, model.format)
    return [value for graph in writer.graph_numbers for value in writer.values_in_order(graph)]


def bytes_with_metadata(model: Model, name: str, data: bytes) -> bytes:
    """For an entry that describes the file as it is written, and so may not count as an edit."""
    writer = _Writer(model, model.format)
    root = writer.root()
    others = [entry for entry in root.get("metadata", ()) if entry.get("name") != name]
    root["metadata"] = [*others, {"name": name, "buffer": len(writer.buffers)}]
    changed = replace(model, edits=model.edits + 1)  # so that no file is copied as it was
    return join(lay_out(changed, root, [*writer.buffers, Buffer(data)], model.format))


def stripped_bytes(model: Model) -> bytes:
    """Of a model as read: only what TFLite Micro reads, with every number as it was."""
    writer = _Writer(model, model.format)
    root = _without(writer.root(), "description", "signature_defs", "metadata_buffer")
    entries = root.get("metadata", ())
    root["metadata"] = [each for each in entries if each.get("name") in metadata.READ_BY_MICRO]
    for graph in root["subgraphs"]:
        graph.pop("name", None)
        graph["tensors"] = list(map(_stripped_tensor, graph["tensors"]))
    holders = [*root["metadata"], *(t for graph in root["subgraphs"] for t in graph["tensors"])]
    unread = {each.get("buffer") for each in entries} - {each.get("buffer") for each in holders}
    buffers = [None if index in unread else each for index, each in enumerate(writer.buffers)]
    return join(lay_out(replace(model, stored=None), root, buffers, model.format))


def _stripped_tensor(table: Table) -> Table:
    quant = _without(table.get("quantization", {}), "min", "max")
    return _without(table, "name", "quantization") | ({"quantization": quant} if quant else {})


def _without(table: Table, *fields: str) -> Table:
    return {key: held for key, held in table.items() if key not in fields}


def number_by_use(graph: Graph) -> None:
    """Have an edited graph's tensors numbered in the order of its operators, not as they were."""
    if graph.stored is not None and graph.edits:
        graph.stored = graph.stored._replace(tensors=[])
        graph.edits += 1


def seal(model: Model) -> None:
    """Lay a finished model out once, for its size, its validation and its file."""
    pieces = model_pieces(model, model.format)
    model.laid_out = _state(model, model.format), pieces


def _state(model: Model, format: str) -> tuple[object, ...]:
    return format, model.edits, [(graph, graph.edits) for graph in model.graphs()]


class _Writer:
    def __init__(self, model: Model, format: str) -> None:
        self.model = model
        self.format = format
        self.schema = schema_of(format)
        self.stored: StoredModel | None = model.stored
        self.same_format = self.stored is None or self.stored.format == format
        self.graph_numbers = {graph: i for i, graph in enumerate(_graphs_in_order(model))}
        self.tensor_numbers: dict[Graph, dict[Value, int]] = {}
        self.buffers: list[Buffer | None] = [None]
        self.codes: list[Table] = []
        self._buffer_numbers: dict[Buffer, int] = {}
        self._code_numbers: dict[tuple[str, str | None, int], int] = {}
        self.untouched = self.stored is not None and not model.edited
        if self.stored is not None and self.untouched:
            self._keep_numbers(self.stored)
        elif self.stored is not None and self.stored.orphans and may_point(model):
            self.buffers = list(map(self.stored.orphans.get, range(max(self.stored.orphans) + 1)))

    def _keep_numbers(self, stored: StoredModel) -> None:
        self.buffers = list(stored.buffers) or self.buffers
        self._buffer_numbers = {buffer: i for i, buffer in enumerate(stored.buffers) if i}
        for code in stored.table.get("operator_codes", ()):
            op = operator_name(code, schema_of(stored.format), stored.format)
            key = op, code.get("custom_code"), code.get("version", 1)
            if self.same_format or op in self.schema.enums["BuiltinOperator"]:
                self._code_numbers.setdefault(key, len(self.codes))
                self.codes.append(code if self.same_format else code_table(*key, self.schema))

    def root(self) -> Table:
        root: Table = dict(self.stored.table) if self.stored else {"description": "circlepass"}
        if self.stored is None or not self.same_format:
            root["version"] = SCHEMA_VERSIONS[self.format]
        root["subgraphs"] = [self._graph(graph) for graph in self.graph_numbers]
        root["operator_codes"] = self.codes
        if self.model.signatures or "signature_defs" in root:
            root["signature_defs"] = [self._signature(each) for each in self.model.signatures]
        if not self.untouched:
            self._renumber_metadata(root)
        return root

    def _renumber_metadata(self, root: Table) -> None:
        entries = metadata.refreshed(self.model, self.tensor_numbers, self._buffer_number)
        root["metadata"] = [
            {"buffer": self._buffer_number(data)} | ({} if name is None else {"name": name})
            for name, data in entries
        ]
        if self.stored is not None and "metadata_buffer" in root:
            listed = [self.stored.buffers[index] for index in root["metadata_buffer"]]
            root["metadata_buffer"] = [self._buffer_number(buffer) for buffer in listed]

    def _graph(self, graph: Graph) -> Table:
        values = self.values_in_order(graph)
        numbers = self.tensor_numbers[graph] = {value: i for i, value in enumerate(values)}
        _number_twins(numbers, values)
        table = dict(graph.stored.table) if graph.stored else {}
        if graph.name is not None:
            table["name"] = graph.name
        table["tensors"] = [self._tensor(value, numbers) for value in values]
        _name_new_tensors(values, table["tensors"], self.graph_numbers[graph])
        table["inputs"] = [numbers[value] for value in graph.inputs]
        table["outputs"] = [numbers[value] for value in graph.outputs]
        table["operators"] = [self._operator(node, numbers) for node in graph.nodes]
        return table

    def values_in_order(self, graph: Graph) -> list[Value]:
        """The tensors that the file had, in their order, and then the new ones."""
        used = graph.values()
        if graph.stored is None or not graph.stored.tensors:
            return list(dict.fromkeys(used))
        originals = graph.stored.tensors
        places: list[Value | None] = list(originals) if self.untouched else [None] * len(originals)
        placed: dict[int, Value] = {}
        new: dict[Value, None] = {}
        for value in used:
            stored = value.stored
            is_own = stored is not None and stored.graph == graph.stored.position
            if is_own and placed.setdefault(stored.position, value) is value:
                places[stored.position] = value
            elif not self.untouched:
                new[value] = None
        return [value for value in places if value is not None] + list(new)

    def _tensor(self, value: Value, numbers: dict[Value, int]) -> Table:
        table = tensor_table(value, numbers.__getitem__)
        if not self.untouched:
            table.pop("buffer", None)
            if (data := data_in_file(value)) is not None and len(data):
                table["buffer"] = self._buffer_number(data)
        return table

    def _buffer_number(self, buffer: Buffer) -> int:
        if buffer not in self._buffer_numbers:
            self._buffer_numbers[buffer] = len(self.buffers)
            self.buffers.append(buffer)
        return self._buffer_numbers[buffer]

    def _operator(self, node: Node, numbers: dict[Value, int]) -> Table:
        table = operator_table(node, self.schema, self.graph_numbers.__getitem__)
        if not (self.untouched and self.same_format):
            table["opcode_index"] = self._code_number(node)
        table["inputs"] = [-1 if value is None else numbers[value] for value in node.inputs]
        table["outputs"] = [numbers[value] for value in node.outputs]
        if self.untouched and node.stored and metadata.is_velas(node):  # which may share results
            table["outputs"] = node.stored.table.get("outputs", [])
        if node.intermediates:
            table["intermediates"] = [numbers[value] for value in node.intermediates]
        return table

    def _code_number(self, node: Node) -> int:
        custom_code = node.stored.code.get("custom_code") if node.stored else None
        key = node.op, node.options.get("custom_code", custom_code), version_of(node)
        if key not in self._code_numbers:
            is_unknown = node.op.startswith("#") and self.same_format
            if node.op not in self.schema.enums["BuiltinOperator"] and not is_unknown:
                raise ModelError(f"{self.schema.title} has no operator {node.op}")
            self._code_numbers[key] = len(self.codes)
            self.codes.append(code_table(*key, self.schema))
        return self._code_numbers[key]

    def _signature(self, signature: Signature) -> Table:
        numbers = self.tensor_numbers[signature.graph]
        table = dict(signature.stored or {}, subgraph_index=self.graph_numbers[signature.graph])
        if signature.key is not None:
            table["signature_key"] = signature.key
        for side, entries in (("inputs", signature.inputs), ("outputs", signature.outputs)):
            table[side] = [
                {"tensor_index": numbers[value]} | ({} if name is None else {"name": name})
                for name, value in entries
            ]
        return table


def _graphs_in_order(model: Model) -> list[Graph]:
    """The main graph, the others that the file had in their order, and then the new ones."""
    others = [graph for graph in model.graphs() if graph is not model.main]
    kept = sorted((graph for graph in others if graph.stored), key=lambda g: g.stored.position)
    return [model.main, *kept, *(graph for graph in reversed(others) if not graph.stored)]


def _number_twins(numbers: dict[Value, int], values: list[Value]) -> None:
    """An untouched copy of a model may hold two values for one tensor; both get its number."""
    for value in values:
        if value.type.quant is not None:
            for held in value.scale_tensors.values():
                if held not in numbers:
                    numbers[held] = held.stored.position


def _name_new_tensors(values: list[Value], tables: list[Table], graph_number: int) -> None:
    """Some compilers look tensors up by name, so each new one gets a name of its own."""
    taken = {value.name for value in values}
    for index, (value, table) in enumerate(zip(values, tables)):
        if value.name is None and value.stored is None:
            kind = (
                value.producer.op.lower()
                if value.producer
                else "const"
                if value.is_constant
                else "arg"
            )
            name = f"{kind}_{graph_number}_{index}" if graph_number else f"{kind}_{index}"
            while name in taken:
                name += "_"
            table["name"] = name
