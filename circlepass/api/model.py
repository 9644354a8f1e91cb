"""A model in users' hands: to walk, to edit and to save."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from circlepass import formats, ir
from circlepass.errors import UsageError
from circlepass.formats.archive import attached_files
from circlepass.formats.reader import Source
from circlepass.ir import Array, Graph, Node, Value
from circlepass.ir.printer import format_model
from circlepass.ir.types import ITEM_SIZES
from circlepass.ops.options import default_options
from circlepass.ops.quantization import dequantized, stored_numbers
from circlepass.ops.sparse import densified
from circlepass.rewrite import Operand
from circlepass.schema import FORMATS
from circlepass.surgery.edit import Edit, editing, from_terms
from circlepass.surgery.names import NameIndex, entry_graph


class Signature(NamedTuple):
    """One way to call a model, with its inputs and outputs by name."""

    key: str
    graph: Graph
    inputs: dict[str, Value]
    outputs: dict[str, Value]


class Model:
    """A TFLite or Circle model. Printing it shows its graphs. Only `edit` changes it."""

    def __init__(self, content: ir.Model) -> None:
        self._content = content
        self._names = NameIndex(content)

    @staticmethod
    def from_terms(
        outputs: Mapping[str, Operand] | Sequence[Operand] | Operand,
        inputs: Sequence[Value] | None = None,
        format: str = "tflite",
    ) -> Model:
        """A new model with one signature. Its inputs are by default those that the terms read."""
        return Model(from_terms(outputs, inputs, checked_format(format) or "tflite"))

    @property
    def format(self) -> str:
        """Either "tflite" or "circle"."""
        return self._content.format

    @property
    def graphs(self) -> list[Graph]:
        """The main graph, those of other signatures, and then those that operators call."""
        return list(dict.fromkeys(self._content.entries + self._content.graphs()))

    @property
    def nodes(self) -> list[Node]:
        """Of the main graph, in the order in which they run."""
        return list(self._content.main.nodes)

    @property
    def inputs(self) -> list[Value]:
        return list(self._content.main.inputs)

    @property
    def outputs(self) -> list[Value]:
        return self._content.main.outputs

    @property
    def signatures(self) -> dict[str, Signature]:
        def named(side: list[tuple[str | None, Value]]) -> dict[str, Value]:
            return {name or "": value for name, value in side}

        return {
            each.key or "": Signature(
                each.key or "", each.graph, named(each.inputs), named(each.outputs)
            )
            for each in self._content.signatures
        }

    @property
    def metadata(self) -> dict[str, bytes]:
        return {name or "": bytes(data.view) for name, data in self._content.metadata}

    @property
    def files(self) -> dict[str, bytes]:
        """Those that are attached, such as labels and vocabularies."""
        return attached_files(self._content)

    def value(self, name: str, signature: str | None = None) -> Value:
        """By its name, its name in a signature, or its index in the file, as in "#12"."""
        return self._names.find(name, signature)

    def edit(self, signature: str | None = None) -> AbstractContextManager[Edit]:
        """The edits of the block are verified when it ends, and undone whole if it raises.

        `signature` is the one whose inputs and outputs they change; by default the main graph's.
        """
        return editing(self._content, entry_graph(self._content, signature))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. The ending .tflite or .circle picks the format; any other keeps it."""
        formats.write_model(content_of(self), path)

    def to_bytes(self, format: str | None = None) -> bytes:
        return formats.model_bytes(content_of(self), checked_format(format))

    def __str__(self) -> str:
        return format_model(self._content, default_options)

    def __repr__(self) -> str:
        return f"<circlepass.Model {self._content.label}>"


def load(source: Source) -> Model:
    """Read a model from a path, or from bytes such as `converter.convert()` returns."""
    return Model(content_of(source))


def real_values(value: Value | None) -> Array | None:
    """The numbers that weights stand for, however they are stored. None for anything else.

    Quantised, packed and 16-bit numbers come as float32.
    """
    if not isinstance(value, Value):
        return None
    while (node := value.made_by("DEQUANTIZE", "DENSIFY")) and not node.pinned:
        value = node.input(0)
    if (dense := densified(value)) is not None:
        value = Value.constant(dense, quant=value.type.quant)
    array = dequantized(value) if value.type.is_quantized else stored_numbers(value)
    is_narrow = array is not None and (
        array.dtype == "float16" or value.type.dtype not in ITEM_SIZES
    )
    return array.astype("float32") if array is not None and is_narrow else array


def content_of(model: Model | Source) -> ir.Model:
    if isinstance(model, Model):
        if model._content.is_being_edited:
            raise UsageError(
                f"{model._content.label}: its edit has not ended, so it is not verified"
            )
        return model._content
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        raise UsageError(f"expected a model, a path or bytes, not {type(model).__name__}")
    return formats.read_model(model)


def checked_format(format: str | None) -> str | None:
    if format is not None and format not in FORMATS:
        raise UsageError(f"the format must be one of {', '.join(FORMATS)}, not '{format}'")
    return format
