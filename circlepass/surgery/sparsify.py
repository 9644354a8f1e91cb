"""Stores one constant in the sparse format that TFLite and Circle share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import UsageError, did_you_mean
from circlepass.ir import Array, Buffer, Graph, Model, Node, Value
from circlepass.ir.copy import copy_model
from circlepass.rewrite import Context, Pass, model_pass

DENSIFY_TYPES = ("FLOAT32", "FLOAT16", "INT8")
MAX_UINT16 = 0xFFFF


class Layout(NamedTuple):
    """Axis `block_map[i]` is cut into blocks of `block_size[i]`, whose inside is axis rank + i."""

    traversal_order: tuple[int, ...]
    format: tuple[str, ...]  # for each axis of the tensor, "d" (dense) or "s" (sparse)
    block_size: tuple[int, ...]
    block_map: tuple[int, ...]


def sparsifier(name: str, layout: Layout) -> Pass:
    @model_pass(is_surgery=True)
    def sparsify_tensor(model: Model, ctx: Context) -> None:
        constants = [(g, v) for g in model.graphs() for v in g.values() if v.is_constant]
        found = [(graph, value) for graph, value in constants if value.name == name]
        if not found:
            hint = did_you_mean(name, {value.name for _, value in constants if value.name})
            raise UsageError(f"{model.label}: no constant is named '{name}'{hint}")
        for graph, value in found:
            if problem := _problem(value, layout):
                raise UsageError(
                    f"{model.label}: cannot sparsify '{name}' ({value.type}): {problem}"
                )
            _store_sparsely(graph, value, layout)
            # onert reads sparse weights; the interpreter's kernels take only a few layouts.
            _densify(graph, value, but_weights=ctx.format == "circle")
        ctx.expect.adapters.append(lambda original, result: (original, _densified(result, name)))

    return sparsify_tensor


def _problem(value: Value, layout: Layout) -> str | None:
    order, formats, sizes, axes = layout
    rank, array = value.type.rank, value.array
    if array is None or value.type.dtype not in DENSIFY_TYPES or value.is_output:
        return "it must be a dense float32, float16 or int8 constant that is no output"
    if len(formats) != rank or not set(formats) <= {"d", "s"}:
        return f"--sparsify_format needs d or s for each of its {rank} axes"
    if list(axes) != sorted(set(axes) & set(range(rank))) or len(axes) != len(sizes):
        return "--sparsify_block_map needs one of its axes for each block size, in rising order"
    if any(size < 1 or value.shape[axis] % size for axis, size in zip(axes, sizes)):
        return "--sparsify_block_size must divide its sizes"
    if sorted(order[:rank]) + sorted(order[rank:]) != list(range(rank + len(axes))):
        return (
            f"--sparsify_traversal_order needs its {rank} axes and then the {len(axes)} block axes"
        )
    return None if array.any() else "it holds only zeros, and a constant cannot be empty"


def _store_sparsely(graph: Graph, value: Value, layout: Layout) -> None:
    assert value.array is not None
    blocked = _blocked(value.array, layout)
    kept = np.zeros(1, np.int64)  # the flat index of each stored slice, level by level
    dimensions: list[tuple[tuple[str, Any], ...]] = []
    for level, (axis, size) in enumerate(zip(layout.traversal_order, blocked.shape)):
        children = kept[:, None] * size + np.arange(size)
        if axis >= value.type.rank or layout.format[axis] == "d":
            kept = children.ravel()
            dimensions.append((("dense_size", size),))
            continue
        slices = blocked.reshape(math.prod(blocked.shape[: level + 1]), -1)
        is_used = np.asarray(slices.any(axis=1))[children]
        kept = children[is_used]
        segments = np.concatenate([[0], np.cumsum(is_used.sum(axis=1))])
        vectors = _vector("array_indices", kept % size) + _vector("array_segments", segments)
        dimensions.append((*vectors, ("format", "SPARSE_CSR")))
    sparsity = (
        ("block_map", layout.block_map),
        ("dim_metadata", tuple(dimensions)),
        ("traversal_order", layout.traversal_order),
    )
    value.data = Buffer(blocked.ravel()[kept].tobytes())
    graph.retype(value, value.type._replace(sparsity=sparsity))


def _blocked(array: Array, layout: Layout) -> Array:
    """The array with its block axes, in traversal order."""
    blocks = dict(zip(layout.block_map, layout.block_size))
    shape, axes = [], []
    for axis, size in enumerate(array.shape):
        shape.append(size // blocks.get(axis, 1))
        axes.append(axis)
        if axis in blocks:
            shape.append(blocks[axis])
            axes.append(array.ndim + layout.block_map.index(axis))
    order = [axes.index(axis) for axis in layout.traversal_order]
    return np.ascontiguousarray(array.reshape(shape).transpose(order))


def _vector(field: str, numbers: Array) -> tuple[tuple[str, Any], ...]:
    kind = "Uint16Vector" if numbers.max() <= MAX_UINT16 else "Int32Vector"
    return (field, (("values", tuple(numbers.tolist())),)), (f"{field}_type", kind)


def _densify(graph: Graph, value: Value, but_weights: bool) -> None:
    uses = [
        (node, position)
        for node, position in value.uses
        if node.op != "DENSIFY"
        and not (but_weights and (node.op, position) == ("FULLY_CONNECTED", 1))
    ]
    if uses:
        dense = Value(value.type._replace(sparsity=None))
        graph.add(Node("DENSIFY", [value], [dense], {}), uses[0][0]).origins = uses[0][0].origins
        for node, position in uses:
            graph.set_input(node, position, dense)


def _densified(model: Model, name: str) -> Model:
    model = copy_model(model)
    for graph in model.graphs():
        for value in graph.values():
            if value.name == name and value.type.sparsity:
                _densify(graph, value, but_weights=False)
    return model
