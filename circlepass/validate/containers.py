"""Files that hold many samples, read a piece at a time. Each piece comes with its name."""

from __future__ import annotations

import math
import pickle
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from typing import IO, Any, Generic, TypeVar

import numpy as np

from circlepass.errors import did_you_mean
from circlepass.ir import Array

MAX_WHOLE_BYTES = 32 << 20  # a larger array is taken to hold its samples along the first axis
PIECE_BYTES = 8 << 20

T = TypeVar("T")
Pieces = Iterator[tuple[str, dict[Any, Any]]]


class Spool(Generic[T]):
    """A list that is kept in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(PIECE_BYTES)  # noqa: SIM115
        self._ends = [0]
        weakref.finalize(self, self._file.close)

    def append(self, item: T) -> None:
        self._file.seek(self._ends[-1])
        pickle.dump(item, self._file)
        self._ends.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._ends[index])
        item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))


class _Stored:
    """An array in .npy form, of which only the header has been read."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.start, form = file, file.tell(), np.lib.format
        is_old = form.read_magic(file) == (1, 0)
        header = (form.read_array_header_1_0 if is_old else form.read_array_header_2_0)(file)
        self.shape, is_by_column, self.dtype = header
        self.size = math.prod(self.shape) * self.dtype.itemsize
        self.has_rows = len(self.shape) > 1 and not is_by_column and not self.dtype.hasobject

    def whole(self) -> Array:
        self.file.seek(self.start)
        return np.asarray(np.lib.format.read_array(self.file))

    def rows(self, count: int) -> Array:
        data = self.file.read(wanted := count * self.size // self.shape[0])
        if len(data) < wanted:
            raise ValueError("it is truncated")
        return np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])


def _pieces(arrays: dict[str, _Stored]) -> Pieces:
    size, lengths = (
        sum(each.size for each in arrays.values()),
        {a.shape[:1] for a in arrays.values()},
    )
    if size <= MAX_WHOLE_BYTES or len(lengths) > 1 or not all(a.has_rows for a in arrays.values()):
        yield "", {name: each.whole() for name, each in arrays.items()}
        return
    ((length,),) = lengths
    step = max(1, PIECE_BYTES * length // size)
    for start in range(0, length, step):
        count = min(step, length - start)
        yield f"from row {start + 1}", {name: each.rows(count) for name, each in arrays.items()}


def from_npy(file: BufferedReader, name: str) -> Pieces:
    """`np.save` can write several arrays to one open file."""
    first = _Stored(file)
    if first.size > MAX_WHOLE_BYTES:
        yield from _pieces({name: first})
        if file.peek(1):
            raise ValueError("more follows its first, large array; save each to a file of its own")
        return
    arrays = [first.whole()]
    while file.peek(1):
        arrays.append(np.lib.format.read_array(file))
    yield (
        "",
        {name: arrays[0]} if len(arrays) == 1 else {f"arr_{i}": a for i, a in enumerate(arrays)},
    )


def from_npz(file: BufferedReader, key: str | None) -> Pieces:
    with zipfile.ZipFile(file) as archive, ExitStack() as stack:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if key is not None and key not in members:
            hint = did_you_mean(key, members) or f"; it holds {list(members)}"
            raise ValueError(f"it has no array '{key}'{hint}")
        names = members if key is None else [key]
        yield from _pieces(
            {n: _Stored(stack.enter_context(archive.open(members[n]))) for n in names}
        )


def from_hdf5(file: BufferedReader) -> Pieces:
    """As ONE writes it: /value/SAMPLE/INPUT, with numbers for names, and perhaps raw bytes."""
    import h5py

    def in_order(group: Any) -> list[Any]:
        if not isinstance(group, h5py.Group) or not all(name.isdecimal() for name in group):
            raise ValueError("it does not hold samples as ONE writes them, in /value/SAMPLE/INPUT")
        return [group[name] for name in sorted(group, key=int)]

    with h5py.File(file, "r") as stored:
        samples = in_order(stored.get("value"))
        is_raw = "rawData" in stored["value"].attrs
        for number, sample in enumerate(samples):
            arrays = (np.asarray(each[()]) for each in in_order(sample))
            yield f"/value/{number}", dict(enumerate(a.tobytes() if is_raw else a for a in arrays))
