"""What operators compute, in NumPy. They work on stored numbers and know nothing of scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from circlepass.ir import Array, Node, Shape
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.elementwise import FUNCTIONS, divide
from circlepass.ops.indexing import strided_index
from circlepass.ops.infer import infer_node
from circlepass.ops.table import CONVOLUTIONS, FUSED_CLAMPS, PADS, VIEWS
from circlepass.ops.windows import windows_of

# Takes the node and its inputs; gives one array, or a list of them.
Kernel = Callable[..., Any]
_KERNEL_ERRORS = (ValueError, IndexError, KeyError, TypeError, ArithmeticError)


def _mean(x: Array, **how: Any) -> Any:
    """Of integers, the kernel divides a sum of 64 bits and drops the remainder."""
    if x.dtype.kind != "i":
        return np.mean(x, **how)
    total = np.sum(x, dtype=np.int64, **how)
    return divide(total, np.array(x.size // max(total.size, 1)))


_FUNCTIONS = {op: f.compute for op, f in FUNCTIONS.items() if f.compute is not None}
_REDUCERS: dict[str, Callable[..., Any]] = {
    "MEAN": _mean, "SUM": np.sum, "REDUCE_PROD": np.prod, "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min, "REDUCE_ANY": np.any, "REDUCE_ALL": np.all,
}  # fmt: skip


def _elementwise(node: Node, *inputs: Array) -> Any:
    return _FUNCTIONS[node.op](*inputs)


def activated(node: Node, result: Array) -> Array:
    """With the node's fused clamp applied."""
    return np.asarray(result if node.activation == "NONE" else _FUNCTIONS[node.activation](result))


def _cast(node: Node, x: Array) -> Array:
    dtype = NUMPY_DTYPES[node.output.type.dtype]
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min - 1 < x.min().item() <= x.max().item() < limits.max + 1:
            raise ValueError("some runtimes saturate, and others wrap around")
    return x


def _range(node: Node, start: Array, limit: Array, step: Array) -> Array:
    """The runtime adds step after step, so floats drift from `start + i * step`."""
    steps = np.full(_inferred_shape(node), step.item(), step.dtype)
    steps[:1] = start
    return np.cumsum(steps, dtype=step.dtype)


def _reduce(node: Node, x: Array, axes: Array) -> Any:
    over = tuple({axis % x.ndim for axis in axes.ravel().tolist()}) if x.ndim else ()
    return _REDUCERS[node.op](x, axis=over, keepdims=node.options["keep_dims"])


def _inferred_shape(node: Node) -> Shape:
    types = infer_node(node)
    return types[0].shape if types and types[0].is_static else node.output.shape


def _view(node: Node, x: Array, *_: Array) -> Array:
    return x.reshape(_inferred_shape(node))


def _slice(node: Node, x: Array, begin: Array, size: Array) -> Array:
    return x[
        tuple(slice(b, None if n < 0 else b + n) for b, n in zip(begin.tolist(), size.tolist()))
    ]


def _strided_slice(node: Node, x: Array, begin: Array, end: Array, strides: Array) -> Any:
    return x[strided_index(x.ndim, begin.tolist(), end.tolist(), strides.tolist(), node.options)]


def _gather(node: Node, x: Array, indices: Array) -> Any:
    if node.options["batch_dims"] or (indices < 0).any():
        raise ValueError("not a plain gather")
    return np.take(x, indices, node.options["axis"])


def _gather_nd(node: Node, x: Array, indices: Array) -> Any:
    if (indices < 0).any():
        raise ValueError("a negative index")
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _split_v(node: Node, x: Array, sizes: Array, axis: Array) -> list[Array]:
    rest = x.shape[axis.item()] - sizes.sum() - 1
    return np.split(x, np.cumsum(np.where(sizes < 0, rest, sizes))[:-1], axis.item())


def _pad(node: Node, x: Array, amounts: Array, fill: Array | None = None) -> Any:
    if node.op == "MIRROR_PAD":
        return np.pad(x, amounts, node.options["mode"].lower())
    return np.pad(x, amounts, constant_values=0 if fill is None else fill.item())


def _select(node: Node, condition: Array, x: Array, y: Array) -> Array:
    """Unlike SELECT_V2, it lines a short condition up with the first axis."""
    return np.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


def _one_hot(node: Node, indices: Array, depth: Array, on: Array, off: Array) -> Any:
    hot = indices[..., None] == np.arange(depth.item())
    return np.moveaxis(np.where(hot, on.item(), off.item()), -1, node.options["axis"])


def _sparse_to_dense(node: Node, indices: Array, shape: Array, values: Array, fill: Array) -> Array:
    if (indices < 0).any():
        raise ValueError("a negative index")
    dense = np.full(shape.tolist(), fill.item(), fill.dtype)
    dense[tuple(indices.reshape(-1, dense.ndim).T)] = values
    return dense


def _fully_connected(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Any:
    if node.options["weights_format"] != "DEFAULT":
        raise ValueError("shuffled weights")
    rows = x if node.options["keep_num_dims"] else x.reshape(-1, weights.shape[1])
    return rows @ weights.T + (0 if bias is None else bias)


def _batch_matmul(node: Node, x: Array, y: Array) -> Any:
    left = x.swapaxes(-1, -2) if node.options["adj_x"] else x
    return left @ (y.swapaxes(-1, -2) if node.options["adj_y"] else y)


def _convolution(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Any:
    axes = list(zip(windows_of(node), _inferred_shape(node)[1:3]))
    amounts = [window.padding(dim, count) for (window, count), dim in zip(axes, x.shape[1:3])]
    x = np.pad(x, [(0, 0), *amounts, (0, 0)])
    is_depthwise = node.op == "DEPTHWISE_CONV_2D"
    if is_depthwise:
        x = np.repeat(x, weights.shape[3] // x.shape[3], axis=3)
    result: Any = 0 if bias is None else bias
    for tap in np.ndindex(*weights.shape[1:3]):
        rows, columns = (
            at * window.dilation + np.arange(count) * window.stride
            for at, (window, count) in zip(tap, axes)
        )
        seen, factors = x[:, rows[:, None], columns], weights[:, tap[0], tap[1]]
        result = result + (seen * factors if is_depthwise else seen @ factors.T)
    return result


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(_FUNCTIONS, _elementwise),
    **dict.fromkeys(_REDUCERS, _reduce),
    **dict.fromkeys(VIEWS, _view),
    "TRANSPOSE": lambda node, x, order: x.transpose(order.tolist()),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "GATHER": _gather,
    "CONCATENATION": lambda node, *parts: np.concatenate(parts, node.options["axis"]),
    "PACK": lambda node, *parts: np.stack(parts, node.options["axis"]),
    "UNPACK": lambda node, x: list(np.moveaxis(x, node.options["axis"], 0)),
    "SPLIT": lambda node, axis, x: np.split(x, len(node.outputs), axis.item()),
    "REVERSE_V2": lambda node, x, axes: np.flip(x, tuple(axes.ravel().tolist())),
    "TILE": lambda node, x, multiples: np.tile(x, multiples.tolist()),
    "BROADCAST_TO": lambda node, x, shape: np.broadcast_to(x, shape.tolist()),
    "GATHER_ND": _gather_nd,
    "EMBEDDING_LOOKUP": lambda node, indices, x: _gather_nd(node, x, indices[..., None]),
    "SPLIT_V": _split_v,
    **dict.fromkeys(PADS, _pad),
    "SELECT": _select,
    "SELECT_V2": lambda node, condition, x, y: np.where(condition, x, y),
    "ZEROS_LIKE": lambda node, x: np.zeros_like(x),
    "ONE_HOT": _one_hot,
    "SPARSE_TO_DENSE": _sparse_to_dense,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "ADD_N": lambda node, *parts: sum(parts),
    "ARG_MAX": lambda node, x, axis: x.argmax(axis.item()),
    "ARG_MIN": lambda node, x, axis: x.argmin(axis.item()),
    "RANGE": _range,
    "CAST": _cast,
    "BROADCAST_ARGS": lambda node, x, y: np.array(np.broadcast_shapes(x.tolist(), y.tolist())),
    "SHAPE": lambda node, x: np.array(x.shape),
    "FILL": lambda node, shape, fill: np.broadcast_to(fill, shape.tolist()),
}


def evaluate(node: Node, inputs: Sequence[Array | None]) -> list[Array] | None:
    """The node's results, or None where there is no kernel or the runtime would fail too."""
    if node.op not in KERNELS or node.activation not in FUSED_CLAMPS:
        return None
    try:
        with np.errstate(all="raise", under="ignore"):
            return [
                activated(node, result).astype(NUMPY_DTYPES[value.type.dtype], copy=False)
                for result, value in zip(_results(node, inputs), node.outputs, strict=True)
            ]
    except _KERNEL_ERRORS:
        return None


def moved(node: Node, inputs: Sequence[Array | None]) -> list[Array] | None:
    """Like `evaluate`, for an operator that only copies. Its data may be positions or symbols."""
    if node.activation != "NONE" or any(each is None for each in inputs):
        return None
    try:
        results = _results(node, inputs)
    except _KERNEL_ERRORS:
        return None
    return list(map(np.asarray, results))


def _results(node: Node, inputs: Sequence[Array | None]) -> list[Any]:
    results = KERNELS[node.op](node, *inputs)
    return results if isinstance(results, list) else [results]
