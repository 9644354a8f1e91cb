"""Result types of the operators that move, cut, join or make data."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from circlepass.ir import UNKNOWN, Shape, TensorType
from circlepass.ops.indexing import merged_size, positive_axis, strided_index
from circlepass.ops.infer.call import Call, NotInferableError, Rule
from circlepass.ops.quantization import scales_after
from circlepass.ops.table import PADS


def _sum(dims: Iterable[int]) -> int:
    dims = list(dims)
    return UNKNOWN if UNKNOWN in dims else sum(dims)


def _replaced(shape: Shape, axis: int, *dims: int) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def _reshape(call: Call) -> TensorType:
    x = call.type()
    operand = call.inputs[1] if len(call.inputs) > 1 else None
    if operand is not None and operand.type.rank == 1 and operand.type.dtype == "INT32":
        dims = call.dims(1)
        if operand.array is None and (dims.count(UNKNOWN) > 1 or 0 in dims):
            return x.with_shape(dims)
    else:  # the kernel falls back on its option, where [0] is the old form of a scalar
        dims = list(call.options["new_shape"] or ())
        dims = [] if dims == [0] else dims
    if x.is_static:
        if dims.count(-1) == 1:
            dims[dims.index(-1)] = x.size // -math.prod(dims)
        if math.prod(dims) != x.size or min(dims, default=0) < 0:
            raise ValueError(f"{x} cannot be reshaped to {dims}")
    return x.with_shape(dims)


def _squeeze(call: Call) -> TensorType:
    x = call.type()
    axes = {positive_axis(axis, x.rank) for axis in call.options["squeeze_dims"] or ()}
    if not axes and not x.is_static:
        raise NotInferableError
    return x.with_shape(d for i, d in enumerate(x.shape) if (i not in axes if axes else d != 1))


def _expand_dims(call: Call) -> TensorType:
    x = call.type()
    axis = positive_axis(call.ints(1)[0], x.rank + 1)
    return x.with_shape((*x.shape[:axis], 1, *x.shape[axis:]))


def _transpose(call: Call) -> TensorType:
    x = call.type()
    order = [positive_axis(axis, x.rank) for axis in call.ints(1)]
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{order} is no permutation of the axes of {x}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in order), scales_after(x.quant, order))


def _slice(call: Call) -> TensorType:
    x = call.type()
    if not (call.type(1).is_static and call.type(2).is_static):
        return x.with_shape([UNKNOWN] * x.rank)
    begins, sizes = call.partial_ints(1), call.partial_ints(2)
    if not len(begins) == len(sizes) == x.rank:
        raise ValueError(f"{len(sizes)} sizes for a SLICE of {x}")
    return x.with_shape(map(_slice_length, x.shape, begins, sizes))


def _slice_length(dim: int, begin: int | None, size: int | None) -> int:
    if size is None or size >= 0:
        return UNKNOWN if size is None else size
    return UNKNOWN if begin is None or dim == UNKNOWN else dim - begin


def _strided_slice(call: Call) -> TensorType:
    x, strides = call.type(), call.ints(3)
    begin, end, filler = call.known_ints(1), call.known_ints(2), [0] * len(strides)
    sizes = iter(x.shape)
    dims = []
    for entry in strided_index(x.rank, begin or filler, end or filler, strides, call.options):
        dim = 1 if entry is None else next(sizes, 0)
        if entry is None:
            dims.append(1)
        elif isinstance(entry, slice):
            known = (
                dim != UNKNOWN and (begin or entry.start is None) and (end or entry.stop is None)
            )
            dims.append(len(range(dim)[entry]) if known else UNKNOWN)
        elif begin and dim != UNKNOWN and not -dim <= entry < dim:
            raise ValueError(f"index {entry} is outside an axis of {x}")  # LiteRT reads past it
    return x.with_shape(dims)


def _joined_shape(call: Call, skipped: int | None = None) -> list[int]:
    """The dimensions that all the inputs share."""
    shapes = [call.shape(i) for i in range(len(call.inputs))]
    columns = [set(dims) - {UNKNOWN} for dims in zip(*shapes)]
    differ = any(len(dims) > 1 for axis, dims in enumerate(columns) if axis != skipped)
    if differ or len(set(map(len, shapes))) > 1:
        raise ValueError(f"{call.op} of shapes {shapes}")
    return [max(dims, default=UNKNOWN) for dims in columns]


def _concatenation(call: Call) -> TensorType:
    axis = positive_axis(call.options["axis"], call.type().rank)
    dims = _joined_shape(call, axis)
    dims[axis] = _sum(call.shape(i)[axis] for i in range(len(call.inputs)))
    shares_scale = len({call.type(i).quant for i in range(len(call.inputs))}) == 1
    return TensorType(call.type().dtype, tuple(dims), call.type().quant if shares_scale else None)


def _pack(call: Call) -> TensorType:
    dims = _joined_shape(call)
    dims.insert(positive_axis(call.options["axis"], len(dims) + 1), len(call.inputs))
    return call.type().with_shape(dims)


def _unpack(call: Call) -> list[TensorType]:
    x = call.type()
    axis = positive_axis(call.options["axis"], x.rank)
    return [x.with_shape(_replaced(x.shape, axis))] * call.count("num")


def _split(call: Call) -> list[TensorType]:
    x, count = call.type(1), call.count("num_splits")
    axis = positive_axis(call.ints(0)[0], x.rank)
    size = UNKNOWN if x.shape[axis] == UNKNOWN else x.shape[axis] // count
    return [x.with_shape(_replaced(x.shape, axis, size))] * count


def _split_v(call: Call) -> list[TensorType]:
    x, sizes = call.type(), call.ints(1)
    axis = positive_axis(call.ints(2)[0], x.rank)
    rest = UNKNOWN if x.shape[axis] == UNKNOWN else x.shape[axis] - sum(sizes) - 1
    return [x.with_shape(_replaced(x.shape, axis, size if size >= 0 else rest)) for size in sizes]


def _pad(call: Call) -> TensorType:
    x = call.type()
    if not call.type(1).is_static:
        return x.with_shape([UNKNOWN] * x.rank)
    amounts = call.dims(1)
    return x.with_shape(_sum([dim, *amounts[2 * i : 2 * i + 2]]) for i, dim in enumerate(x.shape))


def _tile(call: Call) -> TensorType:
    pairs = zip(call.shape(), call.dims(1), strict=True)
    return call.type().with_shape(map(merged_size, pairs))


def _gather(call: Call) -> TensorType:
    x, indices, batch = call.type(), call.shape(1), call.options["batch_dims"]
    axis = positive_axis(call.options["axis"], x.rank)
    return x.with_shape(_replaced(x.shape, axis, *indices[batch:]))


def _gather_nd(call: Call) -> TensorType:
    *outer, depth = call.shape(1)
    if depth == UNKNOWN:
        raise NotInferableError
    return call.type().with_shape((*outer, *call.shape()[depth:]))


def _embedding_lookup(call: Call) -> TensorType:
    table = call.type(1)
    if not table.is_float:  # the result is dequantised, or not, as its author chose
        raise NotInferableError
    return table.with_shape((call.shape()[0], *table.shape[1:]))


def _range(call: Call) -> TensorType:
    start, limit, step = (call.operand(i).array for i in range(3))
    if start is None or limit is None or step is None:
        return TensorType(call.type().dtype, (UNKNOWN,))
    if not call.type().is_float:
        count = len(range(start.item(), limit.item(), step.item()))
    else:  # in the operands' own precision, where 0.3 / 0.1 is 3 and not a little more
        with np.errstate(all="ignore"):
            steps = abs((limit - start) / step).item()
        if not math.isfinite(steps):
            raise ValueError("the RANGE has no end")
        count = math.ceil(steps)
    return TensorType(call.type().dtype, (count,))


def _one_hot(call: Call) -> TensorType:
    dims = list(call.shape())
    dims.insert(positive_axis(call.options["axis"], len(dims) + 1), call.dims(1)[0])
    return call.type(2).with_shape(dims)


def _shape(call: Call) -> TensorType:
    wide = call.options["out_type"] == "INT64"
    return TensorType("INT64" if wide else "INT32", (call.type().rank,))


def _same_type(call: Call) -> TensorType:
    return call.type().with_shape(call.shape())


RULES: dict[str, Rule] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "TRANSPOSE": _transpose,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    **dict.fromkeys(PADS, _pad),
    **dict.fromkeys(["REVERSE_V2", "REVERSE_SEQUENCE", "DYNAMIC_UPDATE_SLICE"], _same_type),
    "TILE": _tile,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "RANGE": _range,
    "ONE_HOT": _one_hot,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "SHAPE": _shape,
    "RANK": lambda call: TensorType("INT32", ()),
    "WHERE": lambda call: TensorType("INT64", (UNKNOWN, call.type().rank)),
    "FILL": lambda call: call.type(1).with_shape(call.dims(0)),
    "BROADCAST_TO": lambda call: call.type().with_shape(call.dims(1)),
    "BROADCAST_ARGS": lambda call: call.type().with_shape([max(len(call.dims(i)) for i in (0, 1))]),
    "SCATTER_ND": lambda call: call.type(1).with_shape(call.dims(2)),
    "SPARSE_TO_DENSE": lambda call: call.type(2).with_shape(call.dims(1)),
}
