"""What the reader leaves in `.stored`, so that the writer can give back what no pass touched."""

from __future__ import annotations

from typing import NamedTuple

from circlepass.formats.archive import Archive
from circlepass.formats.decoder import Table
from circlepass.ir import Buffer, TensorType, Value


class StoredTensor(NamedTuple):
    table: Table
    type: TensorType
    graph: int
    position: int
    # For a tensor that TFLite Micro compressed: its table of values and its index width.
    lookup: tuple[Buffer, int] | None = None
    default: Buffer | None = None  # what an input holds until its caller sets it


class StoredOperator(NamedTuple):
    table: Table
    code: Table
    graph: int
    position: int


class StoredGraph(NamedTuple):
    table: Table
    position: int
    tensors: list[Value]


class StoredModel(NamedTuple):
    table: Table
    format: str
    buffers: list[Buffer]
    whole: Buffer  # the file as it was read
    flatbuffer_end: int
    orphans: dict[int, Buffer]  # by index, the buffers that no table refers to
    strays: list[Buffer]  # bytes after the flatbuffer that no table accounts for
    archive: Archive | None


OPTION_FIELDS = ("builtin_options", "builtin_options_2")
TENSOR_FIELDS_OF_DETAILS = ("scales", "zero_points")
