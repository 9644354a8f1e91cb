"""Opening model files, and writing files so that a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from circlepass.errors import ModelError
from circlepass.formats.encoder import Piece
from circlepass.formats.mapping import MappedFile, release, write_buffer
from circlepass.ir import Buffer
from circlepass.ir.model import SourceFile

IDENTIFIERS = {"tflite": b"TFL3", "circle": b"CIR0"}
MAP_ABOVE = 32 << 20  # smaller files are simply read

_ON_BUNDLES = "the main command, show and check take it"
_OTHER_FILES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model; run `git lfs pull`"),
    (b"<", "a web page, not a model; download the raw file"),
    (b"\x89HDF", "a Keras HDF5 file; convert it to TFLite first"),
    (
        b"PK\x03\x04",
        f"a ZIP archive (.keras, PyTorch?), not a TFLite model; if a .task, {_ON_BUNDLES}",
    ),
    (b"\x1f\x8b", "a gzip archive; unpack it first"),
    (b"GGUF", "a GGUF file, not a TFLite or Circle model"),
    (b"LITERTLM", f"a LiteRT-LM bundle; if it holds TFLite models, {_ON_BUNDLES}"),
    (b"\x08", "an ONNX or TensorFlow protobuf file; convert it to TFLite first"),
)


def identify(data: memoryview) -> str:
    """The format, from the file identifier. Anything else is named for what it seems to be."""
    head = bytes(data[:64])
    for format, identifier in IDENTIFIERS.items():
        if head[4:8] == identifier:
            return format
    if not head:
        raise ModelError("the file is empty")
    for start, what in _OTHER_FILES:
        if head.lstrip(b"\xef\xbb\xbf \t\r\n\0").startswith(start):
            raise ModelError(f"this is {what}")
    raise ModelError("not a TFLite or Circle model: it lacks the TFL3 or CIR0 identifier")


def user_path(path: str | os.PathLike[str]) -> str:
    """The path with a leading `~` expanded: no shell does it in a .cfg, in Python or after `=`."""
    return os.path.expanduser(path)


def decoded(stored: bytes) -> str:
    """A text file as editors and PowerShell save it. Bytes that are not UTF-8 pass through, since
    comments are often in a legacy encoding and a path must reach the system as it is."""
    return stored.decode(json.detect_encoding(stored), "surrogateescape")


def source_file(path: str | os.PathLike[str]) -> SourceFile | None:
    """What the files that are made from this one must know of it. None unless it is a file."""
    path = user_path(path)
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return SourceFile(os.path.realpath(os.path.dirname(path)), status.st_mode, status.st_gid)


def open_bytes(path: Path) -> tuple[memoryview, MappedFile | None]:
    """A file's bytes, and the open file too if it is large enough to be mapped."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            saved_model = (path / "saved_model.pb").exists()
            hint = "; convert this SavedModel to TFLite first" if saved_model else ""
            raise ModelError(f"this is a folder, not a model file{hint}")
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
            raise ModelError("this is a device or socket, not a model file")
        if status.st_size <= MAP_ABOVE:
            return memoryview(path.read_bytes()), None
        file = MappedFile(path)
        return file.view, file
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}") from None


@contextlib.contextmanager
def atomic_output(
    path: str | os.PathLike[str], source: SourceFile | None = None
) -> Iterator[BinaryIO]:
    """A temporary file that becomes `path` only if the block ends well.

    From its first moment, nobody may read it who may not read `source`.
    """
    check_writable(path)
    target = Path(os.path.realpath(user_path(path)))
    temporary = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.tmp")
    try:
        mode = _output_mode(target, temporary, source)
        with open(temporary, "x+b", opener=partial(os.open, mode=mode)) as file:
            yield file
        if target.is_file():
            temporary.chmod(mode)  # the umask does not apply to a file that is replaced
            release(target)
        os.replace(temporary, target)
    except OSError as error:
        raise ModelError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _output_mode(target: Path, probe: Path, source: SourceFile | None) -> int:
    """That of the old file or of a new one, without those who may not read the source."""
    probe.touch(exist_ok=False)  # shows the mode and the group that a new file gets there
    new = probe.stat()
    probe.unlink()
    mode = stat.S_IMODE((target.stat() if target.is_file() else new).st_mode)
    if source is None:
        return mode
    closed = 0 if source.mode & stat.S_IRGRP else stat.S_IRWXG
    closed |= 0 if source.mode & stat.S_IROTH else stat.S_IRWXO
    if closed and new.st_gid != source.group:  # both classes then hold other people
        closed = stat.S_IRWXG | stat.S_IRWXO
    return mode & ~closed


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail now, and not after minutes of work, on an output that plainly cannot be written."""
    target = os.path.realpath(user_path(path))
    folder = os.path.dirname(target)
    if os.path.isdir(target):
        problem = "it is a folder"
    elif os.path.exists(target) and not os.path.isfile(target):
        problem = "it is not a regular file"
    elif not os.path.isdir(folder):
        problem = "its folder does not exist"
    elif not os.access(target if os.path.exists(target) else folder, os.W_OK):
        problem = "permission denied"
    else:
        return
    raise ModelError(f"{path}: cannot write it: {problem}")


def write_pieces(file: BinaryIO, pieces: Sequence[Piece]) -> None:
    for piece in pieces:
        if isinstance(piece, Buffer):
            write_buffer(file, piece)
        else:
            file.write(piece)
