"""What TensorFlow's operators compute, in NumPy. A test holds each one to TensorFlow.

A definition takes the operands by position and the attributes by name. A tensor list is a tuple,
with None for an item that was never set.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from circlepass.ir import Array, Node, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.walk import reachable
from circlepass.ops.constants import ints
from circlepass.ops.tensorflow.attributes import tensorflow_attributes, tensorflow_name

Definition = Callable[..., Any]
Items = tuple[Array | None, ...]


def is_complex(value: Value) -> bool:
    return value.type.dtype == "COMPLEX64"


def is_odd_transform(node: Node) -> bool:
    """Of an RFFT: LiteRT's kernel takes only powers of 2, though the converter writes any."""
    return any(length.bit_count() != 1 for length in ints(node.optional_input(1)) or ())


def name_of(node: Node) -> str:
    return tensorflow_name(node) or node.op


def _gives_phases(transform: Node) -> bool:
    """Where a bin is real, LiteRT's imaginary part is -0, and its phase -pi for TensorFlow's pi."""

    def later(node: Node) -> Iterator[Node]:
        return (user for v in node.outputs if is_complex(v) for user in v.users)

    return any(tensorflow_name(node) == "Angle" for node in reachable([transform], later))


def is_defined(node: Node) -> bool:
    """Whether validation runs it by its definition."""
    if node.op == "RFFT2D":
        return is_odd_transform(node) or _gives_phases(node)
    if node.op != "CUSTOM" or node.reference or tensorflow_name(node) not in DEFINITIONS:
        return False
    is_plain = not any(value.type.quant for value in (*node.operands, *node.outputs))
    return is_plain and tensorflow_attributes(node) is not None


def results_of(node: Node, operands: Sequence[Any]) -> list[Any]:
    """Floats are computed in 64 bits, and rounded once."""
    attributes = {k: v for k, v in (tensorflow_attributes(node) or {}).items() if v is not None}
    with np.errstate(all="ignore"):
        found = DEFINITIONS[name_of(node)](*map(_widened, operands), **attributes)
        results = found if isinstance(found, list) else [found]
        return [
            each if isinstance(each, tuple) else np.array(each, NUMPY_DTYPES[value.type.dtype])
            for each, value in zip(results, node.outputs, strict=True)
        ]


def _widened(x: Any) -> Any:
    is_inexact = isinstance(x, np.ndarray) and x.dtype.kind in "fc"
    return x.astype(np.promote_types(x.dtype, np.float64)) if is_inexact else x


def _plain(function: Definition) -> Definition:
    return lambda *operands, **_: function(*operands)


def _reduction(function: Definition) -> Definition:
    return lambda x, axes, keep_dims=False, **_: function(x, tuple(axes.flat), keepdims=keep_dims)


def _divisor(y: Array) -> Array:
    if y.dtype.kind != "f" and not y.all():
        raise ZeroDivisionError("integer division by zero")
    return y


def _softmax(x: Array) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _bias_add(x: Array, bias: Array, data_format: str = "NHWC", **_: Any) -> Any:
    return x + (bias if data_format == "NHWC" else bias.reshape(-1, *[1] * (x.ndim - 2)))


def _cumsum(x: Array, axis: Array, exclusive: bool = False, reverse: bool = False, **_: Any) -> Any:
    order = slice(None, None, -1 if reverse else 1)
    sums = np.moveaxis(x, int(axis), 0)[order].cumsum(0)
    sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]]) if exclusive else sums
    return np.moveaxis(sums[order], 0, int(axis))


def _slice(x: Array, begin: Array, size: Array) -> Any:
    return x[tuple(slice(b, None if n < 0 else b + n) for b, n in zip(begin, size))]


def _strided_slice(x: Array, begin: Array, end: Array, strides: Array, **masks: Any) -> Any:
    def entry(at: int) -> Any:
        def has(mask: str) -> bool:
            return bool(masks.get(f"{mask}_mask", 0) >> at & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        span = None if has("begin") else begin[at], None if has("end") else end[at]
        return begin[at] if has("shrink_axis") else slice(*span, strides[at])

    return x[tuple(map(entry, range(len(begin))))]


def _split_v(x: Array, sizes: Array, axis: Array) -> Any:
    sizes = np.where(sizes < 0, x.shape[int(axis)] - sizes.sum() - 1, sizes)
    return np.split(x, sizes.cumsum()[:-1], int(axis))


def _gather(x: Array, indices: Array, axis: Array, batch_dims: int = 0, **_: Any) -> Any:
    along, shared = int(axis) % x.ndim, batch_dims + indices.ndim * (batch_dims < 0)
    if not shared:
        return np.take(x, indices, along)
    return np.stack([_gather(a, b, np.array(along - 1), shared - 1) for a, b in zip(x, indices)])


def _matmul(x: Array, y: Array, **flags: Any) -> Any:
    def side(z: Array, transposed: str, adjoint: str) -> Array:
        z = z.conj() if flags.get(adjoint) else z
        return z.swapaxes(-1, -2) if flags.get(transposed) or flags.get(adjoint) else z

    return side(x, "transpose_a", "adj_x") @ side(y, "transpose_b", "adj_y")


def _taps(x: Array, size: Sequence[int], fill: float, given: dict[str, Any]) -> Iterator[Array]:
    """For each place in a window, row by row: what all windows of an NHWC image see there."""
    axes = [given.get("data_format", "NHWC").index(name) for name in "HW"]
    margins, spans = [], []
    for length, taps, axis in zip(x.shape[1:3], size, axes):
        stride, dilation = given["strides"][axis], given.get("dilations", [1] * 4)[axis]
        extent = (taps - 1) * dilation + 1
        lack = max((math.ceil(length / stride) - 1) * stride + extent - length, 0)
        margin = (lack // 2, lack - lack // 2) if given["padding"] == "SAME" else (0, 0)
        if given["padding"] == "EXPLICIT":
            margin = tuple(given["explicit_paddings"][2 * axis :][:2])
        room = max(length + sum(margin) - extent + 1, 0)
        margins.append(margin)
        spans.append([slice(t * dilation, t * dilation + room, stride) for t in range(taps)])
    padded = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    return (padded[:, rows, columns] for rows in spans[0] for columns in spans[1])


def _conv(x: Array, filters: Array, **given: Any) -> Any:
    is_nchw = given.get("data_format") == "NCHW"
    x = x.transpose(0, 2, 3, 1) if is_nchw else x
    *size, depth, units = filters.shape
    groups = x.shape[3] // depth
    total: Any = 0
    for seen, tap in zip(_taps(x, size, 0, given), filters.reshape(-1, depth, units)):
        pairs = zip(np.split(seen, groups, 3), np.split(tap, groups, 1))
        total = total + np.concatenate([part @ matrix for part, matrix in pairs], 3)
    return total.transpose(0, 3, 1, 2) if is_nchw else total


def _depthwise_conv(x: Array, filters: Array, **given: Any) -> Any:
    return _conv(x, filters.reshape(*filters.shape[:2], 1, -1), **given)


def _max_pool_with_argmax(x: Array, ksize: list[int], **given: Any) -> Any:
    places = np.arange(x.size).reshape(x.shape)
    places = places if given.get("include_batch_in_index") else places % x[0].size
    seen, where = (
        np.stack([*_taps(each, ksize[1:3], fill, given)])
        for each, fill in ((x, -np.inf), (places, -1))
    )
    return [seen.max(0), np.take_along_axis(where, seen.argmax(0)[None], 0)[0]]


def _set_item(items: Items, index: Array, item: Array, **given: Any) -> Items:
    grows = given.get("resize_if_index_out_of_bounds")
    changed = [*items, *[None] * (int(index) + 1 - len(items) if grows else 0)]
    changed[int(index)] = item
    return tuple(changed)


def _filled(items: Items, shape: Array) -> list[Array]:
    """An item that was never set reads as zeros."""
    like = next((each.shape for each in items if each is not None), None)
    return [np.zeros(shape if like is None else like) if each is None else each for each in items]


_PLAIN: dict[str, Definition] = {
    "Abs ComplexAbs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Exp": np.exp, "Floor": np.floor,
    "Log": np.log, "Neg": np.negative, "Round": np.rint, "Sin": np.sin, "Sqrt": np.sqrt,
    "Square": np.square, "Tanh": np.tanh, "Identity StopGradient": np.copy, "Softmax": _softmax,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Erfc": np.vectorize(math.erfc, otypes=[float]),
    "Add AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv Div": np.divide,
    "Maximum": np.maximum, "Minimum": np.minimum, "Pow": np.power,
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "FloorDiv": lambda x, y: np.floor(x / y) if x.dtype.kind == "f" else x // _divisor(y),
    "FloorMod": lambda x, y: x % _divisor(y),
    "Equal": np.equal, "NotEqual": np.not_equal, "Less": np.less,
    "LessEqual": np.less_equal, "Greater": np.greater, "GreaterEqual": np.greater_equal,
    "Reshape": np.reshape, "Transpose": np.transpose, "BroadcastTo": np.broadcast_to,
    "Slice": _slice, "Tile": np.tile, "Pad": np.pad, "SplitV": _split_v,
    "PadV2": lambda x, margins, fill: np.pad(x, margins, constant_values=fill),
    "SelectV2": np.where,
    "ExpandDims": lambda x, axis: np.expand_dims(x, axis.item()),
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1], int(parts[-1])),
    "Real": np.real, "Imag": np.imag, "Conj": np.conj, "Angle": np.angle,
    "Complex": lambda real, imaginary: real + 1j * imaginary,
    "FFT": np.fft.fft, "IFFT": np.fft.ifft,
    "RFFT": lambda x, size: np.fft.rfft(x, size.item()),
    "IRFFT": lambda x, size: np.fft.irfft(x, size.item()),
    "RFFT2D": lambda x, size: np.fft.rfft2(x, size.tolist()),
    "TensorListReserve": lambda shape, count: (None,) * int(count),
    "TensorListFromTensor": lambda x, shape: tuple(x),
    "TensorListGetItem": lambda items, index, shape: _filled(items, shape)[int(index)],
    "TensorListStack": lambda items, shape: np.stack(_filled(items, shape)),
    "TensorListLength": len,
}  # fmt: skip
_WITH_ATTRIBUTES: dict[str, Definition] = {
    "Sum": _reduction(np.sum), "Max": _reduction(np.max), "Min": _reduction(np.min),
    "Mean": _reduction(np.mean), "Cumsum": _cumsum, "BiasAdd": _bias_add,
    "StridedSlice": _strided_slice, "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3": _matmul,
    "Pack": lambda *parts, axis=0, **_: np.stack(parts, axis), "GatherV2": _gather,
    "Einsum": lambda *operands, equation, **_: np.einsum(equation, *operands, optimize=True),
    "Conv2D": _conv, "DepthwiseConv2dNative": _depthwise_conv,
    "MaxPoolWithArgmax": _max_pool_with_argmax, "TensorListSetItem": _set_item,
}  # fmt: skip
DEFINITIONS = {
    name: function
    for names, function in ({k: _plain(f) for k, f in _PLAIN.items()} | _WITH_ATTRIBUTES).items()
    for name in names.split()
}
