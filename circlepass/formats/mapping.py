"""Large model files, mapped into memory, and let go of before they are replaced."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import weakref
from pathlib import Path
from typing import BinaryIO

from circlepass.ir import Buffer

DIRECT_COPY_ABOVE = 256 << 10

_mapped: weakref.WeakSet[MappedFile] = weakref.WeakSet()


class MappedFile:
    """It stays open as long as its buffers live."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self._descriptor)
        self._map()
        _mapped.add(self)

    def fileno(self) -> int:
        return self._descriptor

    def move_to(self, folder: Path) -> None:
        """Go on with a nameless copy in `folder`."""
        import tempfile

        with tempfile.TemporaryFile(dir=folder, prefix=".") as copy:
            write_buffer(copy, Buffer(self.view, self))
            copy.flush()
            os.dup2(copy.fileno(), self._descriptor, inheritable=False)
        # The old map closes with its last view. Closing it by force would leave arrays dangling.
        self._map()

    def _map(self) -> None:
        self.view = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))


def release(path: Path) -> None:
    """Close the file wherever it is mapped, as Windows demands. Its models stay usable."""
    status = path.stat()
    holders = [file for file in _mapped if os.path.samestat(status, os.fstat(file.fileno()))]
    for file in holders:
        file.move_to(path.parent)
    if holders:
        gc.collect()  # the decoder and erased nodes are cycles, and hold views


def write_buffer(file: BinaryIO, buffer: Buffer) -> None:
    is_direct = len(buffer) > DIRECT_COPY_ABOVE
    file.write(buffer.view[_copy_in_kernel(buffer, file) if is_direct else 0 :])


def _copy_in_kernel(buffer: Buffer, target: BinaryIO) -> int:
    """Copy as much as the system can without paging it into this process; returns how much."""
    if buffer.file is None:
        return 0
    copied = 0
    target.flush()
    start = target.tell()
    with contextlib.suppress(AttributeError, OSError):  # the plain write reports real failures
        into, out_of = target.fileno(), buffer.file.fileno()
        os.posix_fallocate(into, start, len(buffer))
        while copied < len(buffer):
            step = os.sendfile(into, out_of, buffer.offset + copied, len(buffer) - copied)
            if step == 0:
                break
            copied += step
    target.seek(start + copied)
    return copied
