"""Keeps TFLITE_METADATA, which describes inputs and outputs by position, true after an edit.

Offsets in a flatbuffer point forward. So the few tables that change are built anew in front of
the old bytes, and refer into them for everything else, whichever schema version wrote that.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from circlepass.errors import ModelError
from circlepass.surgery.port import Port

DESCRIPTION = "TFLITE_METADATA"

# Slots, by table. Every field of ModelMetadata, SubGraphMetadata, TensorMetadata and TensorGroup
# is an offset.
_SUBGRAPHS = 3
_NAME, _DIMENSION_NAMES, _CONTENT, _STATS = 0, 2, 3, 5
_RANGE = 2
_MEMBERS = 1


class _Side(NamedTuple):
    tensors: int
    process_units: int
    groups: int


_SIDES = _Side(2, 5, 7), _Side(3, 6, 8)

Fields = dict[int, int]  # slot -> position of what it refers to, counted from the end


class Change(NamedTuple):
    """One side of the interface: its ports, and where each stood among the old ones."""

    ports: Sequence[Port]
    positions: Sequence[int | None]
    old_names: Sequence[str | None]


def edited_description(data: bytes, inputs: Change, outputs: Change) -> bytes:
    """Raises ModelError if the metadata is damaged or does not describe this model."""
    with _damage_reported():
        return _Editor(data).edited(inputs, outputs)


class Place(NamedTuple):
    """Where an input or an output of a merged model stood."""

    model: int
    position: int
    name: str


def merged_description(sources: Sequence[bytes], *sides: Sequence[Place]) -> bytes:
    """From the metadata of two models, of which one may have none. Raises ModelError."""
    with _damage_reported():
        return _Editor(*sources).merged(*sides)


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (struct.error, IndexError, KeyError, AssertionError):
        raise ModelError("it is damaged") from None


class _Editor:
    def __init__(self, *sources: bytes) -> None:
        import flatbuffers

        padded = [data + bytes(-len(data) % 8) for data in sources]
        self.starts = [sum(map(len, padded[at:])) * bool(data) for at, data in enumerate(padded)]
        self.data = b"".join(padded)
        self.builder: Any = flatbuffers.Builder()
        self.builder.CreateByteVector(self.data)

    def edited(self, *changes: Change) -> bytes:
        root = self._fields(self._follow(len(self.data)))
        main, *others = self._items(root[_SUBGRAPHS])
        subgraph = self._fields(main)
        for side, change in zip(_SIDES, changes):
            self._edit_side(subgraph, side, change)
        root[_SUBGRAPHS] = self._vector([self._table(subgraph), *others])
        self.builder.Finish(self._table(root), self.data[4:8])
        return bytes(self.builder.Output())

    def merged(self, *sides: Sequence[Place]) -> bytes:
        """Process units are the first's for the inputs, and the second's for the outputs."""
        roots = [self._fields(self._follow(start)) if start else {} for start in self.starts]
        graphs = [self._fields(self._items(root[_SUBGRAPHS])[0]) if root else {} for root in roots]
        subgraph = graphs[0] | graphs[1]
        for side, places, owner in zip(_SIDES, sides, graphs):
            old = [self._items(graph.get(side.tensors)) for graph in graphs]
            tables = [
                old[model][at] if old[model] else self._table({_NAME: self._string(name)})
                for model, at, name in places
            ]
            subgraph[side.tensors] = self._vector(tables)
            for slot in (side.process_units, side.groups):
                subgraph.pop(slot, None)
                subgraph |= {slot: owner[slot]} if slot in owner else {}
        root = roots[0] | roots[1] | {_SUBGRAPHS: self._vector([self._table(subgraph)])}
        self.builder.Finish(self._table(root), self.data[4:8])
        return bytes(self.builder.Output())

    def _string(self, text: str) -> int:
        return int(self.builder.CreateString(text, errors="surrogateescape"))

    def _edit_side(self, subgraph: Fields, side: _Side, change: Change) -> None:
        old = [self._fields(each) for each in self._items(subgraph.get(side.tensors))]
        if not old:
            return
        if len(old) != len(change.old_names):
            raise ModelError(
                f"it describes {len(old)} tensors where there are {len(change.old_names)}"
            )
        names: dict[str, int] = {}  # of the entries that stay, each with its new name
        tables = []
        for port, position in zip(change.ports, change.positions):
            fields = {} if position is None else self._kept(old[position], port)
            name = self._text(fields[_NAME]) if _NAME in fields else None
            # Libraries look up names such as "location", so only the tensor's own name follows.
            if position is None or (port.new_name and name == change.old_names[position]):
                fields[_NAME] = self._string(port.value.name or "")
            if name is not None:
                names[name] = fields[_NAME]
            tables.append(self._table(fields))
        subgraph[side.tensors] = self._vector(tables)
        if all(position is None for position in change.positions):
            subgraph.pop(side.process_units, None)
        if side.groups in subgraph:
            subgraph[side.groups] = self._groups(subgraph[side.groups], names)

    def _kept(self, old: Fields, port: Port) -> Fields:
        """What still holds of a tensor whose type or layout may have changed."""
        fields = dict(old)
        if port.was is not None and port.was.type.dtype != port.value.type.dtype:
            fields.pop(_STATS, None)  # of the stored numbers
        if port.axes:
            dimensions = self._items(fields.pop(_DIMENSION_NAMES, None))
            if len(dimensions) == len(port.axes):
                fields[_DIMENSION_NAMES] = self._vector([dimensions[axis] for axis in port.axes])
            if _CONTENT in fields and _RANGE in self._slots(fields[_CONTENT]):
                del fields[_CONTENT]
        return fields

    def _groups(self, vector: int, names: dict[str, int]) -> int:
        """The groups that lost no member."""
        kept = []
        for group in map(self._fields, self._items(vector)):
            members = [self._text(each) for each in self._items(group.get(_MEMBERS))]
            if all(member in names for member in members):
                group[_MEMBERS] = self._vector([names[member] for member in members])
                kept.append(self._table(group))
        return self._vector(kept)

    def _read(self, code: str, position: int) -> tuple[Any, ...]:
        if not 0 < position <= len(self.data):
            raise IndexError(position)
        return struct.unpack_from(f"<{code}", self.data, len(self.data) - position)

    def _follow(self, position: int) -> int:
        target: int = position - self._read("I", position)[0]
        self._read("I", target)
        return target

    def _slots(self, table: int) -> dict[int, int]:
        vtable = table + self._read("i", table)[0]
        offsets = self._read(f"{self._read('H', vtable)[0] // 2}H", vtable)[2:]
        return {slot: table - offset for slot, offset in enumerate(offsets) if offset}

    def _fields(self, table: int) -> Fields:
        return {slot: self._follow(position) for slot, position in self._slots(table).items()}

    def _items(self, vector: int | None) -> list[int]:
        if vector is None:
            return []
        return [self._follow(vector - 4 - 4 * i) for i in range(self._read("I", vector)[0])]

    def _text(self, string: int) -> str:
        _, text = self._read(f"I{self._read('I', string)[0]}s", string)
        return str(text, "utf-8", "surrogateescape")

    def _vector(self, items: Sequence[int]) -> int:
        self.builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            self.builder.PrependUOffsetTRelative(item)
        return int(self.builder.EndVector())

    def _table(self, fields: Fields) -> int:
        self.builder.StartObject(max(fields, default=-1) + 1)
        for slot, target in fields.items():
            self.builder.PrependUOffsetTRelativeSlot(slot, target, 0)
        return int(self.builder.EndObject())
