"""MediaPipe's .task: a ZIP archive whose parts are mapped where they lie, and so are aligned."""

from __future__ import annotations

import copy
import math
import shutil
import struct
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, BinaryIO

from circlepass.formats.bundles.container import Container

MAX_ALIGNMENT = 1 << 14
ZIP64, PADDING = 0x0001, 0xD935  # extra fields; the second is the one that Android's zipalign pads
UTF8_NAME = 0x800  # a flag
_LENGTHS_AT, _HEADER_SIZE = 26, 30  # of the name and the extra fields, in a part's own header


class Task(Container):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with zipfile.ZipFile(path) as archive:
            self._parts, self._comment = archive.infolist(), archive.comment
        for part in self._parts:
            # `zip` stores UTF-8 without saying so. Read as code page 437, it would be rewritten.
            if not part.flag_bits & UTF8_NAME:
                with suppress(UnicodeError):
                    part.filename = part.filename.encode("cp437").decode()
        self.names = [part.filename for part in self._parts]

    @staticmethod
    def starts(head: bytes) -> bool:
        return head.lstrip(b"\0").startswith(b"PK\x03\x04")  # MediaPipe pads before the first part

    def open(self, at: int) -> IO[bytes]:
        if self._parts[at].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{self.names[at]!r} is neither stored nor deflated")
        with zipfile.ZipFile(self.path) as archive:
            return archive.open(self._parts[at])  # which keeps the file open

    def check(self) -> None:
        for at in range(len(self._parts)):
            with self.open(at) as part:
                while part.read(1 << 20):  # the last read compares the checksum
                    pass

    def write(self, file: BinaryIO, new: Mapping[int, Path]) -> None:
        with self.path.open("rb") as old:
            file.write(old.read(min(part.header_offset for part in self._parts)))
            alignments = [_alignment(old, part) for part in self._parts]
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = self._comment
            for at, part in enumerate(map(copy.copy, self._parts)):
                part.file_size = new[at].stat().st_size if at in new else part.file_size
                is_large = part.file_size * 1.05 > zipfile.ZIP64_LIMIT
                _align(part, file.tell(), alignments[at], is_large)
                source = new[at].open("rb") if at in new else self.open(at)
                with source, archive.open(part, "w", force_zip64=is_large) as written:
                    shutil.copyfileobj(source, written)


def _alignment(file: BinaryIO, part: zipfile.ZipInfo) -> int:
    if part.compress_type != zipfile.ZIP_STORED:
        return 1
    file.seek(part.header_offset + _LENGTHS_AT)
    start = part.header_offset + _HEADER_SIZE + sum(struct.unpack("<HH", file.read(4)))
    return math.gcd(start, MAX_ALIGNMENT)


def _align(part: zipfile.ZipInfo, at: int, alignment: int, is_large: bool) -> None:
    rest, part.extra = part.extra, b""
    while len(rest) >= 4:
        kind, size = struct.unpack_from("<HH", rest)
        part.extra += rest[: 4 + size] * (kind not in (ZIP64, PADDING))
        rest = rest[4 + size :]
    if (end := at + len(part.FileHeader(is_large))) % alignment:
        size = -(end + 4) % alignment
        part.extra += struct.pack("<HH", PADDING, size) + bytes(size)
