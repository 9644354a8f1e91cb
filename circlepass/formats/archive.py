"""The ZIP archive of labels and vocabularies that can follow a model.

It is carried byte for byte, with its comment and whatever follows it. Only its offsets change.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from circlepass.errors import ModelError
from circlepass.formats.encoder import Piece
from circlepass.ir import Buffer, Model

MAX_UNPACKED_BYTES = 256 << 20
_END_RECORD = b"PK\x05\x06"
_END_RECORD_64 = b"PK\x06\x06"
_LONGEST_END_RECORD = 22 + 0xFFFF
_IN_64_BITS = 0xFFFFFFFF  # in a 32-bit field: see its ZIP64 twin


class _Pointer(NamedTuple):
    """A stored offset. Both positions count from the model's start."""

    at: int
    code: str
    target: int


class Archive(NamedTuple):
    data: Buffer  # up to the file's end
    members: list[tuple[str, int]]  # names and unpacked sizes
    pointers: list[_Pointer]  # none if they count from the archive's own start
    is_last: bool  # nothing follows its comment

    def moved_to(self, start: int) -> list[Piece]:
        if not self.pointers:
            return [self.data]
        cut = self.pointers[0].at - self.data.offset
        rest = bytearray(self.data.view[cut:])
        for at, code, target in self.pointers:
            offset = target - self.data.offset + start
            if code == "<I" and offset >= _IN_64_BITS:
                raise ModelError("its attached ZIP archive would lie beyond the 4 GB that it spans")
            struct.pack_into(code, rest, at - self.pointers[0].at, offset)
        return [self.data.part(0, cut), bytes(rest)]


def attached_files(model: Model) -> dict[str, bytes]:
    archive: Archive | None = model.stored and model.stored.archive
    if archive is None:
        return {}
    import zipfile

    with zipfile.ZipFile(io.BytesIO(archive.data.view)) as files:
        return {name: files.read(name) for name in files.namelist()}


def archive_of(files: Mapping[str, bytes]) -> Archive:
    """Stored and not deflated, since TFLite's libraries map the files."""
    import zipfile

    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    with zipfile.ZipFile(data) as written:
        return _archive(Buffer(data.getvalue()), 0, written.infolist(), written.start_dir)


def read_archive(whole: Buffer, model_end: int) -> Archive | None:
    data = whole.view
    if _END_RECORD not in bytes(data[max(model_end, len(data) - _LONGEST_END_RECORD) :]):
        if bytes(data[model_end : model_end + 64]).lstrip(b"\0").startswith(b"PK\x03\x04"):
            raise ModelError(
                "the ZIP archive appended to it is truncated, or over 64 KB follow its end"
            )
        return None
    import zipfile
    import zlib

    try:
        # zipfile finds the archive from its end, whatever its offsets count from.
        with zipfile.ZipFile(io.BytesIO(data[model_end:])) as archive:
            _check_members(archive, len(data) - model_end)
            return _archive(whole, model_end, archive.infolist(), model_end + archive.start_dir)
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        ValueError,
        RuntimeError,
        OverflowError,
    ) as error:
        raise ModelError(f"the ZIP archive appended to it is damaged: {error}") from None


def _check_members(archive: Any, size: int) -> None:
    import zipfile

    members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES + size:
        raise ModelError(f"its attached files unpack to over {MAX_UNPACKED_BYTES >> 20} MB")
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ModelError("an attached file is neither stored nor deflated")
    for member in members:
        archive.open(member).read(member.file_size + 1)  # compares the checksum


def _archive(whole: Buffer, model_end: int, members: list[Any], directory: int) -> Archive:
    data, position, pointers = whole.view, directory, []
    for member in members:
        pointers.append(_Pointer(*_offset_field(data, position), model_end + member.header_offset))
        position += 46 + sum(struct.unpack_from("<3H", data, position + 28))
    if data[position : position + 4] == _END_RECORD_64:
        locator = position + 12 + struct.unpack_from("<Q", data, position + 4)[0]
        pointers += [
            _Pointer(position + 48, "<Q", directory),
            _Pointer(locator + 8, "<Q", position),
        ]
        position = locator + 20
    signature, stated, comment_length = struct.unpack_from("<4s12xIH", data, position)
    if signature != _END_RECORD:
        raise ValueError("its directory does not end where it says")
    if stated != _IN_64_BITS:
        pointers.append(_Pointer(position + 16, "<I", directory))
    start = min(directory, *(pointer.target for pointer in pointers), len(data))
    is_relative = start > 0 and all(
        struct.unpack_from(code, data, at)[0] == target - start for at, code, target in pointers
    )
    return Archive(
        whole.part(start, len(data)),
        [(member.filename, member.file_size) for member in members],
        [] if is_relative else pointers,
        position + 22 + comment_length >= len(data),
    )


def _offset_field(data: memoryview, entry: int) -> tuple[int, str]:
    """Where an entry of the directory holds its member's offset, and in what width."""
    *sizes, name_length, extra_length, offset = struct.unpack_from("<2I2H10xI", data, entry + 20)
    position = entry + 46 + name_length
    end = position + extra_length
    while offset == _IN_64_BITS and position < end:
        kind, length = struct.unpack_from("<2H", data, position)
        if kind == 1:
            return position + 4 + 8 * sizes.count(_IN_64_BITS), "<Q"
        position += 4 + length
    return entry + 42, "<I"
