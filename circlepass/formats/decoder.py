"""Flatbuffer bytes to plain dicts, driven by a schema, with every offset and length checked.

A table becomes a dict of the fields that are present. Enums become names ("#7" if the schema has
none), vectors of scalars become tuples, and a buffer's data becomes a lazy `Buffer`.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from circlepass.errors import ModelError
from circlepass.formats.foreign import Foreign, lift_table
from circlepass.ir import Buffer
from circlepass.ir.types import Mapped
from circlepass.schema import Field, Schema

Table = dict[str, Any]

SCALAR_CODES = {
    "bool": "?", "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i",
    "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d",
}  # fmt: skip
OPTION_UNIONS = ("BuiltinOptions", "BuiltinOptions2")
FOREIGN = "#foreign"  # the key under which a table keeps its `Foreign` form

# Decoding may yield this many times the file's size. Only a file that refers to the same
# tables over and over comes near it.
MAX_EXPANSION = 4
EXPANSION_ALLOWANCE = 1 << 18
TABLE_COST = 16

_u32 = struct.Struct("<I").unpack_from
_i32 = struct.Struct("<i").unpack_from
_vtable_head = struct.Struct("<HH").unpack_from


class _Layout(NamedTuple):
    """How to read every table of one kind that shares one vtable."""

    names: tuple[str, ...]
    unpack: Callable[[memoryview, int], tuple[Any, ...]]
    size: int
    enums: tuple[tuple[str, dict[int, str]], ...]
    offsets: tuple[tuple[str, int, Callable[[int], Any]], ...]
    unions: tuple[tuple[str, int, bool], ...]
    unknown_slot: int | None


class Decoder:
    def __init__(self, data: memoryview, schema: Schema, file: Mapped | None = None) -> None:
        self.data = data
        self.schema = schema
        self.file = file
        self.end = 0  # just past the last byte that was read
        self._budget = MAX_EXPANSION * len(data) + EXPANSION_ALLOWANCE
        self._layouts: dict[tuple[str, int], _Layout] = {}
        self._buffers: dict[tuple[int, int], Buffer] = {}

    def root(self, name: str) -> Table:
        try:
            return self._table(name, _u32(self.data, 0)[0])
        except struct.error:
            raise _out_of_bounds() from None

    def buffer(self, start: int, length: int) -> Buffer:
        """The one Buffer for this range of the file."""
        if (start, length) not in self._buffers:
            self._claim(start, length)
            view = self.data[start : start + length]
            self._buffers[start, length] = Buffer(view, self.file, start)
        return self._buffers[start, length]

    def _claim(self, start: int, length: int, overhead: int = 0) -> None:
        end = start + length
        if end > self.end:
            if end > len(self.data):
                raise _out_of_bounds()
            self.end = end
        self._budget -= length + overhead
        if self._budget < 0:
            raise ModelError("damaged: it refers to the same data far more often than a model does")

    def _table(self, name: str, position: int, may_be_foreign: bool = False) -> Table:
        vtable = position - _i32(self.data, position)[0]
        layout = self._layouts.get((name, vtable)) or self._layout(name, vtable)
        self._budget -= TABLE_COST
        if position + layout.size > self.end or self._budget < 0:
            self._claim(position, layout.size)
        table = dict(zip(layout.names, layout.unpack(self.data, position)))
        for field, names in layout.enums:
            number = table[field]
            table[field] = names.get(number) or f"#{number}"
        for field, offset, read in layout.offsets:
            table[field] = read(position + offset + table[field])
        for field, offset, is_options in layout.unions:
            self._union(table, field, position + offset + table[field], is_options)
        if layout.unknown_slot is not None:
            if not may_be_foreign:
                raise _too_new(f"field {layout.unknown_slot} of its {name} table")
            table[FOREIGN] = self._foreign(position)
        return table

    def _union(self, table: Table, field: str, position: int, is_options: bool) -> None:
        kind = table.get(f"{field}_type", "NONE")
        if kind == "NONE":
            del table[field]
        elif kind in self.schema.tables:
            table[field] = self._table(kind, position, may_be_foreign=is_options)
        elif is_options:
            table[field] = {FOREIGN: self._foreign(position)}
        else:
            raise _too_new(f"kind {kind[1:]} of {field}")

    def _foreign(self, position: int) -> Foreign:
        foreign = lift_table(self.data, position)
        self._claim(position, 4, len(foreign.body))
        return foreign

    def _layout(self, name: str, vtable: int) -> _Layout:
        if vtable < 0:
            raise _out_of_bounds()
        length, _ = _vtable_head(self.data, vtable)
        if length < 4 or length % 2:
            raise ModelError(f"damaged: a {name} table has no valid layout")
        self._claim(vtable, length)
        offsets = struct.unpack_from(f"<{length // 2 - 2}H", self.data, vtable + 4)
        by_slot = {field.slot: field for field in self.schema.tables[name].values()}
        present = sorted((offset, slot) for slot, offset in enumerate(offsets) if offset)
        known = [(offset, by_slot[slot]) for offset, slot in present if slot in by_slot]
        packing = _packing(name, known)
        layout = self._layouts[name, vtable] = _Layout(
            names=tuple(field.name for _, field in known),
            unpack=packing.unpack_from,
            size=packing.size,
            enums=tuple(
                (field.name, self.schema.enum_names[field.enum])
                for _, field in known
                if field.enum and field.kind != "union"
            ),
            offsets=tuple(
                (field.name, offset, self._reader(name, field))
                for offset, field in known
                if field.kind not in SCALAR_CODES and field.kind != "union"
            ),
            unions=tuple(
                (field.name, offset, field.enum in OPTION_UNIONS)
                for offset, field in known
                if field.kind == "union"
            ),
            unknown_slot=next((slot for _, slot in present if slot not in by_slot), None),
        )
        return layout

    def _reader(self, table: str, field: Field) -> Callable[[int], Any]:
        if field.kind == "string":
            return self._string
        if field.kind == "[uint8]":
            return self._data if table == "Buffer" else self._bytes
        if not field.kind.startswith("["):
            return partial(self._table, field.kind)
        element = field.kind[1:-1]
        if code := SCALAR_CODES.get(element):
            return partial(self._scalars, code, struct.calcsize(code))
        return partial(self._tables, element)

    def _bytes(self, position: int) -> bytes:
        (length,) = _u32(self.data, position)
        self._claim(position + 4, length)
        return bytes(self.data[position + 4 : position + 4 + length])

    def _string(self, position: int) -> str:
        return self._bytes(position).decode("utf-8", "surrogateescape")

    def _data(self, position: int) -> Buffer:
        return self.buffer(position + 4, _u32(self.data, position)[0])

    def _scalars(self, code: str, width: int, position: int) -> tuple[Any, ...]:
        (count,) = _u32(self.data, position)
        self._claim(position + 4, count * width)
        return struct.unpack_from(f"<{count}{code}", self.data, position + 4)

    def _tables(self, name: str, position: int) -> list[Table]:
        offsets = self._scalars("I", 4, position)
        return [self._table(name, position + 4 * i + at) for i, at in enumerate(offsets, 1)]


def _packing(name: str, fields: list[tuple[int, Field]]) -> struct.Struct:
    """One Struct that reads all the fields of a table at once."""
    codes, end = "<4x", 4
    for offset, field in fields:
        if offset < end:
            raise ModelError(f"damaged: the fields of a {name} table overlap")
        code = SCALAR_CODES.get(field.kind, "I")
        codes += f"{offset - end}x{code}"
        end = offset + struct.calcsize(code)
    return struct.Struct(codes)


def _out_of_bounds() -> ModelError:
    return ModelError("truncated or damaged: an offset points outside the file")


def _too_new(what: str) -> ModelError:
    return ModelError(
        f"it uses {what}, which this circlepass does not know and could not keep; "
        "the file is damaged or needs a newer circlepass"
    )
