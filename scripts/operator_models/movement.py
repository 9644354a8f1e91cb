"""Operators that move, pick or join elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from circlepass.ir import TensorType, Value
from circlepass.rewrite import op
from scripts.operator_models.kit import Forms, Kit


def _ranks(kit: Kit) -> tuple[int, ...]:
    return (1, 2, 3, 4, 5, 6) if kit.dtype in ("FLOAT32", "INT8") else (3,)


def _int64(numbers: object) -> Value:
    return Value.constant(np.asarray(numbers, np.int64))


def by_rank(kit: Kit) -> Forms:
    for label, shape in kit.ranks(*_ranks(kit)):
        rank, last = len(shape), len(shape) - 1
        begin = [min(1, dim - 1) for dim in shape]
        margins = [[0, 0] if dim == 1 else [1, 1] for dim in shape]

        def x(name: str = "x", shape: tuple[int, ...] = shape) -> Value:
            return kit.input(*shape, name=name)

        yield label, op.RESHAPE(x(), [1, math.prod(shape)])
        yield label, op.TRANSPOSE(x(), [*range(1, rank), 0])
        yield label, op.SLICE(x(), begin, [dim - at for dim, at in zip(shape, begin)])
        yield label, op.STRIDED_SLICE(x(), begin, list(shape), [1] * rank)
        yield label, op.PAD(x(), margins)
        yield label, op.PADV2(x(), margins, kit.constant(2.0))
        yield label, op.MIRROR_PAD(x(), margins)
        yield label, op.CONCATENATION(x(), x("y"), axis=last)
        yield label, op.PACK(x(), x("y"), axis=min(1, last))
        yield label, op.UNPACK(x(), axis=last, num=shape[-1])
        yield label, op.SPLIT(last, x("x", (*shape[:-1], 6)), num_splits=2)
        yield label, op.SPLIT_V(x(), [1, shape[-1] - 1], last, num_splits=2)
        yield label, op.TILE(x(), [1] * last + [2])
        yield label, op.REVERSE_V2(x(), [last])
        yield label, op.GATHER(x(), [1, 0, 1], axis=last)
        yield label, op.BROADCAST_TO(x("x", (*shape[:-1], 1)), list(shape))


def views(kit: Kit) -> Forms:
    a, b, c = kit.shape(3)
    yield "one axis", op.SQUEEZE(kit.input(a, 1, c), squeeze_dims=[1])
    yield "inner axis", op.EXPAND_DIMS(kit.input(a, b), 1)
    yield "to a scalar", op.RESHAPE(kit.input(1, 1), [])
    yield "of a scalar", op.RESHAPE(kit.input(), [1, 1])
    yield "negative axes", op.TRANSPOSE(kit.input(a, b, c), [-1, 0, 1])
    yield "to channels first", op.TRANSPOSE(kit.input(1, a, b, c), [0, 3, 1, 2])
    yield "of a matrix", op.TRANSPOSE(kit.input(a, b), [1, 0])
    yield "new axis", op.BROADCAST_TO(kit.input(b, c), [a, b, c])
    yield "rank 3", op.ZEROS_LIKE(kit.input(a, b, c))
    yield "rank 3", op.SHAPE(kit.input(a, b, c))
    yield "with an input", op.FILL([a, b], kit.input())


def slices(kit: Kit) -> Forms:
    if kit.dtype not in ("FLOAT32", "INT8"):
        return
    _, h, w, c = image = kit.shape(4, 1)
    ones, zeros, ends = [1] * 4, [0] * 4, list(image)
    strided: dict[str, tuple[list[int], list[int], list[int], dict[str, Any]]] = {
        "steps in space": (zeros, ends, [1, 2, 2, 1], {}),
        "steps in depth": (zeros, ends, [1, 1, 1, 2], {}),
        "backwards": ([0, h - 1, 0, 0], [1, 0, w, c], [1, -1, 1, 1], {}),
        "all backwards": (zeros, zeros, [1, 1, -1, 1], {"begin_mask": 15, "end_mask": 15}),
        "from the end": ([0, -2, 0, 0], [1, h, -1, c], ones, {}),
        "beyond the end": ([0, 1, 0, 0], [9, 99, 99, 99], ones, {}),
        "drops an axis": ([0, 1, 0, 0], [1, 2, w, c], ones, {"shrink_axis_mask": 2}),
        "drops the last row": ([0, -1, 0, 0], [1, 0, w, c], ones, {"shrink_axis_mask": 2}),
        "to a scalar": ([0, 1, 1, 1], [1, 2, 2, 2], ones, {"shrink_axis_mask": 15}),
        "ellipsis": ([0, 1], [0, 3], [1, 1], {"ellipsis_mask": 1}),
        "new axis": ([0, 0, 1, 0], [1, 0, h, w], ones, {"new_axis_mask": 2}),
        "few indices": ([0, 1], [1, h], [1, 1], {}),
    }
    for label, (begin, end, steps, options) in strided.items():
        yield label, op.STRIDED_SLICE(kit.input(*image), begin, end, steps, **options)
    yield "to the end", op.SLICE(kit.input(*image), [0, 1, 0, 1], [-1] * 4)
    yield "int64 indices", op.SLICE(kit.input(h, w), _int64([1, 1]), _int64([2, 2]))
    yield "int64 margins", op.PAD(kit.input(*image), _int64([[0, 0], [1, 2], [2, 0], [0, 0]]))
    yield "of the batch", op.PAD(kit.input(*image), [[1, 0], [0, 0], [0, 0], [0, 0]])
    for mode in ("REFLECT", "SYMMETRIC"):
        yield mode, op.MIRROR_PAD(kit.input(*image), [[0, 0], [2, 1], [1, 2], [0, 0]], mode=mode)
    yield "two axes", op.REVERSE_V2(kit.input(*image), [1, 2])
    yield "negative axis", op.REVERSE_V2(kit.input(*image), [-2])
    yield "of the batch", op.TILE(kit.input(*image), [2, 1, 2, 1])
    yield "the rest", op.SPLIT_V(kit.input(*image), [1, -1], -2, num_splits=2)
    yield "negative axis", op.SPLIT(-1, kit.input(h, 6), num_splits=3)
    yield "one part", op.SPLIT(1, kit.input(h, w), num_splits=1)
    yield "first axis", op.UNPACK(kit.input(h, w, c), axis=0, num=h)
    yield "negative axis", op.UNPACK(kit.input(h, w, c), axis=-2, num=w)
    yield "of scalars", op.PACK(kit.input(), kit.input(name="y"), axis=0)
    yield "of one", op.PACK(kit.input(h, w), axis=0)
    yield "last axis", op.PACK(kit.input(h, w), kit.input(h, w, name="y"), axis=-1)
    yield "of 11", op.CONCATENATION(*(kit.input(1, c, name=f"x{i}") for i in range(11)), axis=0)
    yield "of one", op.CONCATENATION(kit.input(h, w), axis=0)
    yield (
        "with a constant",
        op.CONCATENATION(kit.input(h, w), kit.constant(kit.numbers(h, 2)), axis=-1),
    )


def lookups(kit: Kit) -> Forms:
    rows, width, count = kit.size(9, 12), kit.size(), kit.size()

    def table() -> Value:
        return kit.constant(kit.numbers(rows, width))

    def indices(*shape: int, dtype: str = "INT32") -> Value:
        return kit.input(*shape, name="i", dtype=dtype)

    yield "of a table", op.GATHER(table(), indices(count))
    yield "of a table", op.GATHER_ND(table(), indices(1, count, 1))
    yield "of a table", op.EMBEDDING_LOOKUP(indices(count), table()).typed(kit.type((count, width)))
    yield "of pairs", op.GATHER_ND(kit.input(rows, width, count), [[0, 1], [2, 0]])
    update = kit.input(1, 1, width, name="y")
    yield "of one row", op.DYNAMIC_UPDATE_SLICE(kit.input(1, rows, width), update, [0, 2, 0])
    if kit.dtype in ("FLOAT32", "INT8"):
        yield "by a matrix", op.GATHER(table(), indices(2, count))
        yield "by int64", op.GATHER(table(), indices(count, dtype="INT64"))
        yield "by a scalar", op.GATHER(kit.input(rows, width, count), 1, axis=1)
        yield (
            "by batch",
            op.GATHER(kit.input(2, rows, width), [[1, 0], [2, 2]], axis=1, batch_dims=1),
        )
        update = kit.input(2, 2, name="y")
        yield "of a block", op.DYNAMIC_UPDATE_SLICE(kit.input(rows, width), update, [1, 1])
        lengths = op.REVERSE_SEQUENCE(kit.input(2, rows, width), [3, 5], seq_dim=1)
        yield "constant lengths", lengths
    if not kit.is_quantised:
        hot = op.ONE_HOT(indices(2, count), rows, kit.constant(1), kit.constant(0), axis=-1)
        yield "last axis", hot.typed(TensorType(kit.dtype, (2, count, rows)))
        scattered = op.SCATTER_ND([[3], [1]], kit.input(2, width), [rows, width])
        yield "of rows", scattered.typed(TensorType(kit.dtype, (rows, width)))


def blocks(kit: Kit) -> Forms:
    h, w, c = kit.shape(3)
    none = [[0, 0], [0, 0]]
    yield "by 2", op.SPACE_TO_DEPTH(kit.input(1, 2 * h, 2 * w, c), block_size=2)
    yield "by 2", op.DEPTH_TO_SPACE(kit.input(1, h, w, 4 * c), block_size=2)
    yield "by 2", op.SPACE_TO_BATCH_ND(kit.input(1, 2 * h, 2 * w, c), [2, 2], none)
    yield "by 2", op.BATCH_TO_SPACE_ND(kit.input(4, h, w, c), [2, 2], none)
    if kit.is_real:
        yield (
            "padded",
            op.SPACE_TO_BATCH_ND(kit.input(1, 2 * h, 2 * w, c), [2, 2], [[1, 1], [0, 2]]),
        )
        yield "cropped", op.BATCH_TO_SPACE_ND(kit.input(4, h, w, c), [2, 2], [[1, 1], [0, 2]])
        yield "rank 3", op.SPACE_TO_BATCH_ND(kit.input(1, 2 * h, c), [2], [[0, 0]])
        yield "rank 3", op.BATCH_TO_SPACE_ND(kit.input(2, h, c), [2], [[0, 0]])


FAMILIES = [by_rank, views, slices, lookups, blocks]
