"""Reads the user's samples from files, folders and Python objects, with no model in view."""

from __future__ import annotations

import glob
import os
import re
import shlex
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import UsageError, did_you_mean
from circlepass.formats.files import decoded, user_path
from circlepass.ir import Array

# A path, an array, a dict of arrays, an iterable of any of these, or a function that gives one.
Samples = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Any]
# An input's name, or its position. Bytes are a raw file: only the input gives them a type.
Arrays = dict[str | int, Array | bytes]

_LISTS = (".txt", ".lst", ".list")
_UNREAD = [
    ".h5",
    ".hdf5",
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".wav",
    ".csv",
    ".json",
    ".md",
    ".pt",
    ".pth",
    ".pkl",
    ".tflite",
    ".circle",
]
_UNREADABLE = (
    OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError,
)  # fmt: skip
_FOLDER_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


class Record(NamedTuple):
    """Arrays that were stored together. Each holds one sample or several."""

    label: str
    arrays: Arrays
    files: tuple[Path, ...] = ()  # all that was read to get it


def read_samples(samples: Samples | None) -> list[Record]:
    """Raises UsageError for a source that cannot be read whole."""
    if samples is None:
        return []
    if isinstance(samples, str | os.PathLike):
        return _from_source(os.fspath(samples))
    if callable(samples):
        made = samples()
        return read_samples([] if made is None else made)
    if isinstance(samples, Mapping) or _is_array(samples):
        return [_from_object(samples, "inputs")]
    records = []
    for number, item in enumerate(samples, 1):
        is_path = isinstance(item, str | os.PathLike)
        records += read_samples(item) if is_path else [_from_object(item, f"inputs, item {number}")]
    if not records:
        raise UsageError("inputs: it holds no sample")
    return records


@contextmanager
def blamed_on(label: object) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        cause = getattr(error, "strerror", None) or str(error) or "it does not fit in memory"
        cause = "its header is damaged" if isinstance(error, tokenize.TokenError) else cause
        raise UsageError(f"{label}: {cause}") from None


def _is_array(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(each, int | float) for each in item)
    return hasattr(item, "__array__") or not isinstance(item, Iterable)


def _from_object(item: Any, label: str) -> Record:
    """What a `representative_dataset` yields: a list, a dict, or a signature's key and a dict."""
    named: Iterable[tuple[Any, Any]]
    match item:
        case Mapping():
            named = item.items()
        case (str() as key, Mapping() as arrays):
            named = ((f"{key}/{name}", array) for name, array in arrays.items())
        case _:
            named = enumerate([item] if _is_array(item) else item)
    with blamed_on(label):  # copied, since a generator may fill one buffer again and again
        return Record(label, {name: np.array(array) for name, array in named})


def _from_source(source: str) -> list[Record]:
    if not source:
        raise UsageError("--inputs: the name is empty")
    path, key = _with_key(Path(user_path(source)))
    with blamed_on(source):
        if path.is_file() and path.suffix.lower() in _LISTS:
            records = list(_from_list(path))
        else:
            is_glob = not path.exists() and glob.has_magic(source)
            found = map(Path, sorted(glob.glob(str(path), recursive=True))) if is_glob else [path]
            files = dict.fromkeys(file for each in found for file in _files(each))
            records = [_from_file(file, key) for file in files]
        if not records:
            raise ValueError("it holds no sample")
        return records


def _with_key(path: Path) -> tuple[Path, str | None]:
    """Parts FILE.npz:KEY."""
    parts = re.fullmatch(r"(.*\.npz):(.*)", str(path), re.IGNORECASE)
    return (Path(parts[1]), parts[2]) if parts and not os.path.exists(path) else (path, None)


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for each in sorted(path.iterdir()):
        if not each.name.startswith(".") and each.name.lower() not in _FOLDER_LITTER:
            yield from _files(each)


def _from_list(path: Path) -> Iterator[Record]:
    """A line is one sample: a file, or as in ONE a file for each input."""

    def located(name: str) -> tuple[Path, str | None]:
        given = Path(user_path(name))
        beside = _with_key(path.parent / given)
        return beside if os.path.exists(beside[0]) else _with_key(given)

    lines = decoded(path.read_bytes()).splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            label = f"{path}, line {number}"
            with blamed_on(label):
                names = (
                    [line] if os.path.exists(located(line)[0]) else shlex.split(line, True, False)
                )
                parts = [_from_file(*located(name.strip("\"'"))) for name in names]
                yield Record(label, _side_by_side(parts), (path, *(p.files[0] for p in parts)))


def _side_by_side(parts: list[Record]) -> Arrays:
    if len(parts) == 1:
        return parts[0].arrays
    return dict(enumerate(array for part in parts for array in part.arrays.values()))


def _from_file(path: Path, key: str | None = None) -> Record:
    with blamed_on(path), path.open("rb") as file:
        head = file.read(6)
        file.seek(0)
        arrays: Arrays = {}
        if head == b"\x93NUMPY":  # `np.save` can write several arrays to one open file
            while file.peek(1):
                arrays[f"arr_{len(arrays)}"] = np.lib.format.read_array(file)
            arrays = {path.stem: arrays["arr_0"]} if len(arrays) == 1 else arrays
        elif head.startswith(b"PK") and path.suffix.lower() == ".npz":
            arrays = _from_archive(np.load(file), key)
        elif path.suffix.lower() in (".npy", ".npz"):
            raise ValueError("not a .npy or .npz file")
        elif path.suffix.lower() in (*_UNREAD, *_LISTS):
            raise ValueError("this kind of file is not read; save the samples as .npy or .npz")
        else:
            arrays = {path.stem: file.read()}
    return Record(str(path) if key is None else f"{path}:{key}", arrays, (path,))


def _from_archive(archive: Mapping[str, Array], key: str | None) -> Arrays:
    if key is not None and key not in archive:
        hint = did_you_mean(key, archive) or f"; it holds {list(archive)}"
        raise ValueError(f"it has no array '{key}'{hint}")
    return {name: archive[name] for name in (archive if key is None else [key])}
