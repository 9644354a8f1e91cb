"""Where everything goes in the file: the flatbuffer, data addressed by offset, and the rest."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.errors import ModelError
from circlepass.formats.decoder import Table
from circlepass.formats.encoder import DATA_ALIGNMENT, Encoder, Piece
from circlepass.formats.files import IDENTIFIERS
from circlepass.formats.stored import StoredModel
from circlepass.formats.strays import MAX_LEFTOVER, immovable, is_best_copied
from circlepass.ir import Buffer, Model
from circlepass.schema import schema_of

# A flatbuffer cannot pass 2 GB; the margin is for its tables.
MAX_INLINE_BYTES = (2 << 30) - (128 << 20)
MIN_OUTSIDE_BYTES = 1 << 10
SPARE_BYTES = 16  # XNNPACK reads a little past the last buffer

Addressed = tuple[Table, str, Buffer]  # a table, its field that holds the offset, and the data


def lay_out(
    model: Model, root: Table, buffers: Sequence[Buffer | None], format: str
) -> list[Piece]:
    stored: StoredModel | None = model.stored
    same_format = stored is None or stored.format == format
    if stored is not None and same_format and is_best_copied(stored) and not model.edited:
        return [stored.whole]
    filled = list(dict.fromkeys(buffer for buffer in buffers if buffer))
    too_large = sum(len(buffer) for buffer in filled if not buffer.outside) > MAX_INLINE_BYTES
    outside = {b: None for b in filled if b.outside or (too_large and len(b) >= MIN_OUTSIDE_BYTES)}
    root["buffers"] = [
        {}
        if not buffer
        else {"offset": buffer.offset if buffer.outside else 1, "size": len(buffer)}
        if buffer in outside
        else {"data": buffer}
        for buffer in buffers
    ]
    spans = [(t, "offset", b) for t, b in zip(root["buffers"], buffers) if b and b in outside]
    spans += _large_custom_options(root)

    def encode() -> tuple[list[Piece], int]:
        encoder = Encoder(schema_of(format), same_format)
        for buffer in reversed(filled):
            if buffer not in outside:
                encoder.data(buffer)
        return encoder.finish("Model", root, IDENTIFIERS[format]), encoder.size

    pieces, size = encode()
    after = _place_after(model, spans, size)
    # Offsets have a fixed width, so filling them in does not move anything.
    return (encode()[0] if spans else pieces) + after


def _large_custom_options(root: Table) -> list[Addressed]:
    field = "large_custom_options_offset"
    return [
        (operator, field, Buffer(operator.pop("custom_options")))
        for graph in root["subgraphs"]
        for operator in graph["operators"]
        if operator.get(field, 0) > 1
        and len(operator["custom_options"]) == operator.get("large_custom_options_size")
    ]


class _Tail:
    """What follows the flatbuffer."""

    def __init__(self, size: int) -> None:
        self.pieces: list[Piece] = []
        self.size = size
        self.offsets: dict[Buffer, int] = {}

    def aligned(self, like: int = 0) -> int:
        """The next offset that is aligned as `like` is."""
        return self.size + (like - self.size) % DATA_ALIGNMENT

    def put(self, buffer: Buffer, offset: int) -> None:
        self.pieces += [bytes(offset - self.size), buffer]
        self.offsets[buffer], self.size = offset, offset + len(buffer)

    def put_fixed(self, fixed: Buffer, spans: list[Addressed]) -> None:
        """Data that lies within `fixed` stays there, and other data fills the room before it."""
        if self.size > fixed.offset:
            raise ModelError(
                f"the {len(fixed):,} bytes at offset {fixed.offset:,} cannot move, since an "
                "operator or metadata may address them, and the new flatbuffer does not fit "
                "before them"
            )
        for table, field, buffer in spans:
            if 0 <= table[field] - fixed.offset <= len(fixed) - len(buffer):
                self.offsets[buffer] = table[field]
            elif buffer not in self.offsets and self.aligned() + len(buffer) <= fixed.offset:
                self.put(buffer, self.aligned())
        self.put(fixed, fixed.offset)


def _place_after(model: Model, spans: list[Addressed], size: int) -> list[Piece]:
    """Also fills in the offsets of `spans`."""
    tail, fixed = _Tail(size), immovable(model)
    if fixed is not None:
        tail.put_fixed(fixed, spans)
    rest = dict.fromkeys(buffer for _, _, buffer in spans if buffer not in tail.offsets)
    for buffer in [*rest, Buffer(bytes(SPARE_BYTES))] if rest else []:
        tail.put(buffer, tail.aligned())
    for table, field, buffer in spans:
        table[field] = tail.offsets[buffer]
    stored: StoredModel | None = model.stored
    for stray in stored.strays if stored and fixed is None else []:
        tail.put(
            stray, tail.aligned(like=stray.offset) if len(stray) >= MAX_LEFTOVER else tail.size
        )
    archive = stored.archive if stored else None
    if archive is None or (fixed is not None and not archive.is_last):
        return tail.pieces
    return tail.pieces + archive.moved_to(tail.size)
