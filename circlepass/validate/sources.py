"""Reads the user's samples from files, folders and Python objects, with no model in view.

They are read anew at each use, a piece at a time, so that memory does not grow with their number.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import UsageError
from circlepass.formats.files import decoded, user_path
from circlepass.ir import Array
from circlepass.validate.containers import Spool, from_hdf5, from_npy, from_npz
from circlepass.validate.images import Normalisation

# A path, an array, a dict of arrays, an iterable of any of these, or a function that gives one.
Samples = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Any]
# An input's name, or its position. Bytes are a raw file and a path is an image: only the input
# gives them a type and a size.
Arrays = dict[str | int, Array | bytes | Path]

_LISTS = (".txt", ".lst", ".list")
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_UNREAD = (".wav", ".csv", ".json", ".md", ".pt", ".pth", ".pkl", ".tflite", ".circle")
_UNREADABLE = (
    OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError,
)  # fmt: skip
_FOLDER_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


class Record(NamedTuple):
    """Arrays that were stored together. Each holds one sample or several."""

    label: str
    arrays: Arrays
    files: tuple[Path, ...] = ()  # all that was read to get it
    normalisation: Normalisation | None = None


@dataclass(frozen=True)
class Records:
    """Can be gone through again and again."""

    parts: Sequence[Callable[[], Iterable[Record]]] = ()
    normalisation: Normalisation | None = None
    files: tuple[Path, ...] = ()

    def __iter__(self) -> Iterator[Record]:
        for part in self.parts:
            yield from (each._replace(normalisation=self.normalisation) for each in part())

    def __bool__(self) -> bool:
        return bool(self.parts)


def read_samples(samples: Samples | None, mean: Any = None, std: Any = None) -> Records:
    """Raises UsageError for a source that cannot be read whole."""
    normalisation = Normalisation.of(mean, std)
    if samples is None and normalisation:
        raise UsageError("--mean and --std are for the samples of --inputs, and there are none")
    records = Records([] if samples is None else _parts(samples), normalisation)
    return replace(records, files=tuple({file: None for each in records for file in each.files}))


def read_list(path: str) -> Records:
    """A list file, whatever its ending."""
    with blamed_on(path):
        files = {file: None for each in _from_list(Path(user_path(path))) for file in each.files}
        if not files:
            raise ValueError("it holds no sample")
    return Records([partial(_from_list, Path(user_path(path)))], None, tuple(files))


def _parts(samples: Any) -> list[Callable[[], Iterable[Record]]]:
    if isinstance(samples, str | os.PathLike):
        return [partial(_from_source, os.fspath(samples))]
    if callable(samples):
        made = samples()
        return _parts([] if made is None else made)
    parts: list[Callable[[], Iterable[Record]]] = []
    is_one, spool = isinstance(samples, Mapping) or _is_array(samples), Spool[Record]()
    for number, item in enumerate([samples] if is_one else samples, 1):
        if isinstance(item, str | os.PathLike):
            parts += _parts(item)
        else:  # a generator can be gone through only once
            parts += [] if spool else [spool.__iter__]
            spool.append(_from_object(item, "inputs" if is_one else f"inputs, item {number}"))
    if not parts:
        raise UsageError("inputs: it holds no sample")
    return parts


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
    with blamed_on(label):
        return Record(label, {name: np.asarray(array) for name, array in named})


def _from_source(source: str) -> Iterator[Record]:
    if not source:
        raise UsageError("--inputs: the name is empty")
    path, key = _with_key(Path(user_path(source)))
    with blamed_on(source):
        if path.is_file() and path.suffix.lower() in _LISTS:
            records = _from_list(path)
        else:
            is_glob = not path.exists() and glob.has_magic(source)
            found = map(Path, sorted(glob.glob(str(path), recursive=True))) if is_glob else [path]
            files = dict.fromkeys(file for each in found for file in _files(each))
            records = (record for file in files for record in _from_file(file, key))
        if (first := next(records, None)) is None:
            raise ValueError("it holds no sample")
    yield first
    yield from records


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
                places = [located(name.strip("\"'")) for name in names]
                for file in (file for file, _ in places if not os.path.exists(file)):
                    raise ValueError(f"{file}: No such file; each line of a list names files")
                files = [_from_file(*place) for place in places]
                for parts in zip(*files, strict=True):
                    yield Record(label, _side_by_side(parts), (path, *(p.files[0] for p in parts)))


def _side_by_side(parts: Sequence[Record]) -> Arrays:
    if len(parts) == 1:
        return parts[0].arrays
    return dict(enumerate(array for part in parts for array in part.arrays.values()))


def _from_file(path: Path, key: str | None = None) -> Iterator[Record]:
    label = str(path) if key is None else f"{path}:{key}"
    with blamed_on(path), path.open("rb") as file:
        for part, arrays in _contents(path, file, key):
            yield Record(f"{label}, {part}" if part else label, arrays, (path,))


def _contents(path: Path, file: BufferedReader, key: str | None) -> Iterable[tuple[str, Any]]:
    head, ending = file.peek(8)[:8], path.suffix.lower()
    if head.startswith(b"\x93NUMPY"):
        return from_npy(file, path.stem)
    if head.startswith(b"PK") and ending == ".npz":
        return from_npz(file, key)
    if head.startswith(b"\x89HDF"):
        return from_hdf5(file)
    if ending in (".npy", ".npz", ".h5", ".hdf5"):
        raise ValueError("not an HDF5 file" if "5" in ending else "not a .npy or .npz file")
    if ending in (*_UNREAD, *_LISTS):
        raise ValueError("this kind of file is not read; save the samples as .npy or .npz")
    return [("", {path.stem: path if ending in _IMAGES else file.read()})]
