"""Gives each of the user's arrays to the input that it is meant for. None is left over."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import UsageError
from circlepass.ir import UNKNOWN, Array, TensorType
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.quantization import grid_of
from circlepass.validate.entries import Entry
from circlepass.validate.images import Normalisation, from_image
from circlepass.validate.sources import Arrays, Record, blamed_on

MAX_CLIPPED_SHARE = 0.5  # real numbers of which more lie beyond the range are in other units

Key = str | int


class Sample(NamedTuple):
    label: str
    calls: dict[str | None, dict[Any, Array]]  # the inputs of each entry that it fits
    rows: int  # more than one if they lie along an open batch


def user_samples(
    records: Iterable[Record], entries: Sequence[Entry], may_resize: bool = False
) -> list[Sample]:
    return list(each_sample(records, entries, may_resize))


def each_sample(
    records: Iterable[Record], entries: Sequence[Entry], may_resize: bool = False
) -> Iterator[Sample]:
    """Raises UsageError for an array that no input takes."""
    for record in _joined(records, entries):
        with blamed_on(record.label):
            if not record.arrays:
                raise ValueError("it holds no array")
            assignments = _assignments(record.arrays, entries)
        for keys, takers in assignments.items():
            is_part = len(keys) < len(record.arrays)
            where = f"{record.label} ({', '.join(map(str, keys))})" if is_part else record.label
            hint = "; FILE.npz:KEY takes one array" * is_part
            yield from _samples(where, takers, may_resize, hint, record.normalisation)


def _keys(entry: Entry) -> dict[Any, list[Key]]:
    """What each input may be called: in its signature, as a tensor, or by its position."""
    order = entry.graph.inputs
    return {
        slot: [
            *([f"{entry.key}/{slot}", slot] if isinstance(slot, str) else []),
            *([value.name] if value.name else []),
            f"arr_{position}",
            *([order.index(value)] if value in order else []),
        ]
        for position, (slot, value) in enumerate(entry.inputs.items())
    }


def _joined(records: Iterable[Record], entries: Sequence[Entry]) -> Iterator[Record]:
    """Lone arrays that are named for one of several inputs belong together, in their order."""
    named = [(len(e.inputs), key) for e in entries for keys in _keys(e).values() for key in keys]
    partial = {key for count, key in named if count > 1} - {k for count, k in named if count == 1}
    folders: dict[object, list[Record]] = {}
    for record in records:
        if len(record.arrays) == 1 and next(iter(record.arrays)) in partial:
            folders.setdefault(tuple(file.parent for file in record.files), []).append(record)
        else:
            yield record
    groups = list(folders.values())  # a folder for each sample, unless each holds one input
    if all(len({key for record in group for key in record.arrays}) == 1 for group in groups):
        groups = [[record for group in groups for record in group]]
    for group in groups:
        yield from _side_by_side(group)


def _side_by_side(records: list[Record]) -> Iterator[Record]:
    columns: dict[Key, list[Record]] = {}
    for record in records:
        columns.setdefault(next(iter(record.arrays)), []).append(record)
    for row in zip_longest(*columns.values()):
        parts = [part for part in row if part is not None]
        arrays = {key: array for part in parts for key, array in part.arrays.items()}
        yield Record(" and ".join(part.label for part in parts), arrays, (), parts[0].normalisation)


Takers = list[tuple[Entry, dict[Any, Array | bytes | Path]]]


def _assignments(arrays: Arrays, entries: Sequence[Entry]) -> dict[tuple[Key, ...], Takers]:
    """The arrays that go together, and the entries that they may be for."""
    found: dict[tuple[Key, ...], Takers] = {}
    for entry in entries:
        keys = {s: next((k for k in ks if k in arrays), None) for s, ks in _keys(entry).items()}
        chosen = {slot: key for slot, key in keys.items() if key is not None}
        if chosen and len(chosen) == len(keys):
            used = tuple(key for key in arrays if key in chosen.values())
            found.setdefault(used, []).append((entry, {s: arrays[k] for s, k in chosen.items()}))
    for key in [key for key in arrays if not any(key in used for used in found)]:
        found[key,] = _takers_of_one(key, arrays, entries)
    return found


def _takers_of_one(key: Key, arrays: Arrays, entries: Sequence[Entry]) -> Takers:
    """An array that names no input is a sample for a lone one; a raw file may hold them all."""
    array = arrays[key]
    is_named = isinstance(key, str) and not key.startswith("arr_")
    owners = [e for e in entries if is_named and any(key in ks for ks in _keys(e).values())]
    takers: Takers = []
    for entry in owners or entries:
        if len(entry.inputs) == 1:
            takers.append((entry, dict.fromkeys(entry.inputs, array)))
        elif isinstance(array, bytes) and (parts := _cut(array, entry)):
            takers.append((entry, parts))
    if not takers:
        inputs = (owners or entries)[0].inputs
        wanted = [slot if isinstance(slot, str) else value.name for slot, value in inputs.items()]
        raise ValueError(
            f"{key!r} cannot be used: it holds {list(arrays)}, and the model's inputs are {wanted}"
        )
    return takers


def _cut(raw: bytes, entry: Entry) -> dict[Any, Array | bytes | Path]:
    """ONE writes the inputs of a sample one after the other."""
    parts: dict[Any, Array | bytes | Path] = {}
    for slot, tensor in entry.input_types.items():
        size = tensor.size * NUMPY_DTYPES.get(tensor.dtype, np.dtype("S")).itemsize
        if not 0 < size <= len(raw):
            return {}
        parts[slot], raw = raw[:size], raw[size:]
    return {} if raw else parts


def _samples(
    where: str, takers: Takers, may_resize: bool, hint: str, how: Normalisation | None
) -> list[Sample]:
    calls, problems = {}, []
    for resize in (False, True)[: 1 + may_resize]:
        for entry, arrays in takers:
            try:
                calls[entry.key] = _calls(arrays, entry, resize, how)
            except ValueError as error:
                problems.append(error)
        if calls:
            rows = list(zip_longest(*calls.values()))
            return [
                Sample(
                    f"sample {number} of {where}" if len(rows) > 1 else f"the sample {where}",
                    {key: call for key, call in zip(calls, row) if call is not None},
                    _rows(next(entry for entry, _ in takers if entry.key in calls), row[0]),
                )
                for number, row in enumerate(rows, 1)
            ]
    raise UsageError(f"{where}: {problems[0]}{hint}")


def _rows(entry: Entry, call: dict[Any, Array] | None) -> int:
    is_batch = all(t.rank > 1 and t.shape[0] == UNKNOWN for t in entry.input_types.values())
    sizes = {len(array) for array in call.values()} if call and is_batch else set()
    return max(*sizes, 1) if len(sizes) == 1 else 1


def _calls(
    arrays: dict[Any, Array | bytes | Path], entry: Entry, resize: bool, how: Normalisation | None
) -> list[dict[Any, Array]]:
    columns = {}
    is_real = {slot: t.is_float or t.is_quantized for slot, t in entry.input_types.items()}
    if how and not any(is_real.values()):
        raise ValueError("--mean and --std give real numbers, and no input takes those")
    for slot, given in arrays.items():
        tensor = entry.input_types[slot]
        given = _from_raw(given, tensor) if isinstance(given, bytes) else given
        array = from_image(given, tensor) if isinstance(given, Path) else given
        array = how.applied(array, tensor) if how and is_real[slot] else array
        columns[slot] = _split(_as_stored(array, tensor), tensor, resize)
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError("its arrays hold different numbers of samples")
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def _from_raw(raw: bytes, tensor: TensorType) -> Array:
    """One sample, in the input's type or, for a quantised input, as float32."""
    known = math.prod(dim for dim in tensor.shape if dim != UNKNOWN)
    for dtype in (NUMPY_DTYPES.get(tensor.dtype), tensor.quant and np.dtype(np.float32)):
        if dtype is not None and known and tensor.ranked and tensor.unknown_dims <= 1:
            count, rest = divmod(len(raw), known * dtype.itemsize)
            if not rest and (count == 1 or (count and tensor.unknown_dims)):
                return np.frombuffer(raw, dtype).reshape(tensor.shape)
    raise ValueError(f"{len(raw):,} raw bytes are not one sample for an input of {tensor}")


def _as_stored(array: Array, tensor: TensorType) -> Array:
    """In the input's type. Floats may be rounded; other numbers must stay as they are."""
    if tensor.dtype == "STRING" and array.dtype.kind in "SUO":
        return array
    dtype = NUMPY_DTYPES.get(tensor.dtype)
    if dtype is not None and array.dtype.kind in "biuf" + dtype.kind:
        with np.errstate(invalid="ignore", over="ignore"):
            stored = array.astype(dtype, copy=False)
        if dtype.kind in "fc" or array.dtype == dtype:
            return stored
        # Pixels are never the stored numbers of a quantised int8, however dark the image.
        is_pixels = array.dtype == np.uint8 and dtype == np.int8 and tensor.quant is not None
        is_exact = np.array_equal(array, stored) and not is_pixels
        if (real := _quantized(array, tensor, is_exact)) is not None:
            return real
        if is_exact:
            return stored
    span = (
        f" from {array.min():g} to {array.max():g}"
        if array.size and array.dtype.kind in "iuf"
        else ""
    )
    raise ValueError(f"an array of {array.dtype}{span} cannot feed an input of {tensor}")


def _quantized(array: Array, tensor: TensorType, could_be_stored: bool) -> Array | None:
    """The array as real numbers, unless its type or its range shows it to hold stored ones."""
    grid, is_float = grid_of(tensor), array.dtype.kind == "f"
    if grid is None or np.isnan(array).any() or (could_be_stored and not is_float):
        return None
    dtype, steps = NUMPY_DTYPES[tensor.dtype], np.rint(array / grid.step) + grid.zero_point
    clipped = np.clip(steps, grid.least, grid.most)
    beyond = float((np.abs(clipped - steps) > 1).mean()) if array.size else 0.0
    may_clip = is_float and not could_be_stored
    return clipped.astype(dtype) if beyond <= MAX_CLIPPED_SHARE * may_clip else None


def _split(array: Array, tensor: TensorType, resize: bool) -> list[Array]:
    """One sample, or several stacked on a new first axis or along the batch."""
    stacks = [array[None], array, array[:, None]] if array.ndim else [array[None]]
    batch = tensor.shape[0] if tensor.shape else 0
    for rows in (
        (array, array[None], array.reshape(-1, *array.shape[2:]))
        if batch > 1 and array.size
        else ()
    ):
        is_row = rows.shape[1:] == tensor.shape[1:] and tensor.rank > 1
        if rows.ndim and (is_row or (rows is array and not len(rows) % batch)):
            # Rows that are left over fill the last batch by repeating the first.
            stacks.append(np.resize(rows, (math.ceil(len(rows) / batch), batch, *rows.shape[1:])))
    for stack in (*stacks, array[None, None]):
        if len(stack) and _fits(stack.shape[1:], tensor, resize):
            return [np.array(sample, order="C") for sample in stack]
    raise ValueError(f"an array of shape {list(array.shape)} does not fit an input of {tensor}")


def _fits(shape: tuple[int, ...], tensor: TensorType, resize: bool) -> bool:
    """With `resize`, an image or a sequence may have any size, with the same batch and channels."""
    if resize and len(shape) == tensor.rank >= 3 and tensor.shape[0] in (shape[0], UNKNOWN):
        return any(shape[axis] == tensor.shape[axis] for axis in (1, -1))
    return tensor.admits_shape(tensor.with_shape(shape))
