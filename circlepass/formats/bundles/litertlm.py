"""LiteRT-LM's .litertlm: a header that lists sections, each of which starts a block."""

from __future__ import annotations

import io
import math
import shutil
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO

from circlepass.formats.bundles.container import Container

MAJOR_VERSION = 1
_BEGIN_SLOT, _END_SLOT = 6, 8  # in the table of a section


class LiteRtLm(Container):
    def __init__(self, path: Path) -> None:
        from litert_lm_builder import litertlm_core, litertlm_peek

        super().__init__(path)
        self._core, size = litertlm_core, path.stat().st_size
        with path.open("rb") as file:
            major, end = struct.unpack(
                "<8xI12xQ", file.read(litertlm_core.HEADER_BEGIN_BYTE_OFFSET)
            )
        if major != MAJOR_VERSION or end > size:
            raise ValueError(
                "it is cut short" if major == MAJOR_VERSION else f"it has version {major}"
            )
        listed = litertlm_peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
        self._sections = [
            listed.Objects(at) for at in range(listed.ObjectsLength() if listed else 0)
        ]
        if not all(
            end <= each.BeginOffset() <= each.EndOffset() <= size for each in self._sections
        ):
            raise ValueError("a section lies outside the file")
        named = map(litertlm_peek.get_model_type, self._sections)
        self.names = [name or f"section_{at}" for at, name in enumerate(named)]
        kinds = (
            litertlm_core.any_section_data_type_to_string(s.DataType()) for s in self._sections
        )
        self.names = [
            name + "_weights" * (kind == "TFLiteWeights") for name, kind in zip(self.names, kinds)
        ]

    @staticmethod
    def starts(head: bytes) -> bool:
        return head.startswith(b"LITERTLM")

    def open(self, at: int) -> IO[bytes]:
        section = self._sections[at]
        return io.BufferedReader(_Range(self.path, section.BeginOffset(), section.EndOffset()))

    def write(self, file: BinaryIO, new: Mapping[int, Path]) -> None:
        """The header is copied and only its offsets are patched, so nothing in it is lost."""
        with self.path.open("rb") as old:
            header = bytearray(old.read(min(each.BeginOffset() for each in self._sections)))
        file.write(header)
        for at, section in enumerate(self._sections):
            file.write(bytes(-file.tell() % math.gcd(section.BeginOffset(), self._core.BLOCK_SIZE)))
            self._patch(header, section, _BEGIN_SLOT, file.tell())
            with new[at].open("rb") if at in new else self.open(at) as source:
                shutil.copyfileobj(source, file)
            self._patch(header, section, _END_SLOT, file.tell())
        if self.path.stat().st_size % self._core.BLOCK_SIZE == 0:
            file.write(bytes(-file.tell() % self._core.BLOCK_SIZE))
        file.seek(0)
        file.write(header)

    def _patch(self, header: bytearray, section: Any, slot: int, offset: int) -> None:
        place = self._core.HEADER_BEGIN_BYTE_OFFSET + section._tab.Pos + section._tab.Offset(slot)
        struct.pack_into("<Q", header, place, offset)


class _Range(io.RawIOBase):
    def __init__(self, path: Path, start: int, end: int) -> None:
        self._file, self._end = path.open("rb", buffering=0), end
        self._file.seek(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: self._end - self._file.tell()]) or 0

    def close(self) -> None:
        self._file.close()
        super().close()
