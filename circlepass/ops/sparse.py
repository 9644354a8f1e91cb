"""Constants that are stored sparse."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Value
from circlepass.ir.dtypes import NUMPY_DTYPES


def densified(value: Value) -> Array | None:
    """The stored numbers of a sparse constant, in full. None if its description is unusable."""
    if not value.type.sparsity or value.data is None or value.opaque:
        return None
    try:
        return _densified(value, np.frombuffer(value.data.view, NUMPY_DTYPES[value.type.dtype]))
    except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError):
        return None


def _densified(value: Value, numbers: Array) -> Array:
    """Each level of the description is one axis, of the tensor or of its blocks."""
    description, shape = dict(value.type.sparsity), value.shape
    levels = [dict(level) for level in description["dim_metadata"]]
    order = description.get("traversal_order") or range(len(levels))
    # For each level so far, the index along it of every stored element.
    paths: list[Array] = []
    count = 1
    for level in levels:
        if level.get("format", "DENSE") == "DENSE":
            size = level["dense_size"]
            if count * size > value.type.size:
                raise ValueError("more elements than the tensor has")
            repeats, indices = np.full(count, size), np.tile(np.arange(size), count)
        else:
            segments, indices = (
                np.array(list(dict(level[key])["values"]), np.int64)
                for key in ("array_segments", "array_indices")
            )
            repeats = np.diff(segments)
        paths = [*(np.repeat(path, repeats) for path in paths), indices]
        count = len(indices)
    by_axis = dict(zip(order, zip(paths, levels), strict=True))
    position = [by_axis[axis][0] for axis in range(len(shape))]
    for block_axis, axis in enumerate(description.get("block_map", ()), len(shape)):
        within, level = by_axis[block_axis]
        position[axis] = position[axis] * level["dense_size"] + within
    dense = np.zeros(shape, numbers.dtype)
    dense[tuple(position)] = numbers[:count]
    return dense
