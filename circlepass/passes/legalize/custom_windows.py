"""Custom pools and convolutions as builtins."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ops import mediapipe
from circlepass.ops.tensorflow.attributes import tensorflow_name
from circlepass.ops.windows import Window, windows
from circlepass.passes.legalize.shaping import viewed
from circlepass.rewrite import Operand, known, op, require
from circlepass.rewrite.terms import Apply


def max_pool_with_argmax(node: Node, attributes: Mapping[str, Any]) -> list[Operand]:
    x, indices = node.input(0), node.outputs[1]
    window, strides = attributes["ksize"], attributes["strides"]
    is_spatial = all(len(each) == 4 and each[0] == each[3] == 1 for each in (window, strides))
    require(is_spatial, "its window spans the batch or the channels")
    pool = _max_pool(x, attributes["padding"], window[1:3], strides[1:3])
    if not indices.uses:
        return [pool, None]
    require(x.type.is_static, "its indices depend on an open size")
    require(indices.type.dtype in ("INT32", "INT64"), "its indices are not integers")
    flat = _argmax(x, pool, bool(attributes.get("include_batch_in_index")))
    return [pool, flat if indices.type.dtype == "INT32" else op.CAST(flat, out_data_type="INT64")]


def mediapipe_max_pool(node: Node, options: Mapping[str, Any]) -> list[Operand]:
    # What an index means differs between runtimes, so only MediaPipe's own reader may have it.
    require(len(node.outputs[1].uses) == len(unpoolings(node)), "its indices are used")
    own = dict(options)
    require(own.pop("activation") == 0, "it has a fused activation")
    return [op.MAX_POOL_2D(node.input(0), **own), None]


def unpoolings(pool: Node) -> list[Node]:
    """Those that read the indices of MediaPipe's pool."""
    uses = pool.outputs[1].uses if tensorflow_name(pool) == mediapipe.MAX_POOL else ()
    return [user for user, at in uses if tensorflow_name(user) == mediapipe.UNPOOL and at == 1]


def unpooled(node: Node, pool: Node, results: Mapping[Value, Operand]) -> Operand:
    """Each number goes where its window had its maximum, and the rest is zero."""
    own, theirs = (
        known(mediapipe.window_options(each.options), "its options are damaged")
        for each in (node, pool)
    )
    axes, pooled = windows(theirs), results[pool.output]
    is_tiled = windows(own) == axes and all(each.size == each.stride for each in axes)
    require(is_tiled and not own["activation"], "its windows overlap, or are not its unpooling's")
    x: Operand = pool.input(0)
    y = results.get(node.input(0), node.input(0))
    require(y.type.admits_shape(pooled.type) and not node.pinned, "its unpooling does not fit it")
    require(UNKNOWN not in x.shape[1:3], "its size is open")
    is_whole = not any(length % each.size for length, each in zip(x.shape[1:3], axes))
    require(is_whole or own["padding"] == "VALID", "no runtime here shows how its unpooling pads")
    for axis, window in enumerate(axes, 1):
        taps = _taps(window, x.shape[axis], pooled.shape[axis]).ravel()
        x = x if np.array_equal(taps, range(x.shape[axis])) else op.GATHER(x, taps, axis=axis)
    height, width = (window.size for window in axes)

    def spread(small: Operand) -> Operand:
        is_exact = (height * width).bit_count() == 1  # else a float may round to the window before
        return op.RESIZE_NEAREST_NEIGHBOR(small, [*x.shape[1:3]], half_pixel_centers=not is_exact)

    # Of equal maxima XNNPACK takes the first, going down each column in turn.
    down = (np.arange(x.shape[1]) % height)[:, None, None]
    across = (np.arange(x.shape[2]) % width)[:, None] * height
    is_maximum = op.CAST(op.EQUAL(x, spread(pooled)), out_data_type="FLOAT32")
    rank = is_maximum * (height * width) - down[None] - across[None, None]
    best = _max_pool(rank, "VALID", [height, width], [height, width])
    return op.SELECT_V2(op.EQUAL(rank, spread(best)), spread(y), np.float32(0))


def convolution(node: Node, attributes: Mapping[str, Any]) -> list[Operand]:
    """Conv2D, with or without groups, and DepthwiseConv2dNative."""
    layout, padding = attributes.get("data_format", "NHWC"), attributes["padding"]
    order, filters = [layout.index(axis) for axis in "NHWC"], node.input(1)
    x = node.input(0) if layout == "NHWC" else op.TRANSPOSE(node.input(0), order)
    strides, rates = (np.take(attributes.get(k, [1] * 4), order) for k in ("strides", "dilations"))
    require({*strides[::3], *rates[::3]} == {1}, "its window spans the batch or the channels")
    require(filters.type.is_static and filters.type.size, "the size of its filters is open")
    require(max(x.shape[3], 0) % filters.shape[2] == 0, "its depth does not fit")
    if padding == "EXPLICIT":
        x, padding = op.PAD(x, np.reshape(attributes["explicit_paddings"], (4, 2))[order]), "VALID"
    options = {"padding": padding}
    for name, stride, rate in zip("hw", strides[1:].tolist(), rates[1:].tolist()):
        options |= {f"stride_{name}": stride, f"dilation_{name}_factor": rate}
    *size, depth, units = filters.shape
    if tensorflow_name(node) == "Conv2D":
        array, last_first = filters.array, [3, 0, 1, 2]
        weights = op.TRANSPOSE(filters, last_first) if array is None else np.moveaxis(array, 3, 0)
        y = op.CONV_2D(x, weights, np.zeros(units), **options)
    else:
        weights, bias = viewed(filters, [1, *size, depth * units]), np.zeros(depth * units)
        y = op.DEPTHWISE_CONV_2D(x, weights, bias, depth_multiplier=units, **options)
    return [y if layout == "NHWC" else op.TRANSPOSE(y, [0, 3, 1, 2])]


def mediapipe_transpose_conv(node: Node, options: Mapping[str, Any]) -> list[Operand]:
    (x, weights, bias), out = node.operands, node.output.type
    require(x.type.is_static and out.is_static, "its size is open")
    require(min(x.type.size, out.size) > 1, "its stated shapes are placeholders")
    # The builtin insists that the opposite convolution gives the input's size back.
    opposite = op.CONV_2D(Value(out), weights, **options)
    require(opposite.shape[:3] == x.shape[:3], "TRANSPOSE_CONV cannot give its size")
    return [op.TRANSPOSE_CONV(list(out.shape), weights, x, bias, **options)]


def _max_pool(x: Operand, padding: str, window: list[int], strides: list[int]) -> Apply:
    require(x.type.rank == 4 and padding in ("SAME", "VALID"), "it is no plain 2-D pool")
    require(min(*window, *strides) > 0, "its window is empty")
    return op.MAX_POOL_2D(
        x,
        padding=padding,
        filter_height=window[0],
        filter_width=window[1],
        stride_h=strides[0],
        stride_w=strides[1],
    )


def _argmax(x: Value, pool: Apply, include_batch: bool) -> Operand:
    """The flat index in `x` of the first maximum of each window."""
    batch, height, width, channels = x.shape
    rows, columns = map(_taps, windows(pool.options), x.shape[1:3], pool.shape[1:3])
    pixels = rows[:, None, :, None] * width + columns[None, :, None, :]
    pixels = pixels.reshape(len(rows) * len(columns), -1)  # [window, tap]
    seen = op.GATHER(op.RESHAPE(x, [batch, height * width, channels]), pixels, axis=1)
    tap = op.ARG_MAX(seen, 2, output_type="INT32")
    first_taps = np.arange(0, pixels.size, pixels.shape[1])[:, None]
    flat = op.GATHER(pixels.ravel() * channels, tap + first_taps, axis=0) + np.arange(channels)
    if include_batch and batch > 1:
        flat += np.arange(batch)[:, None, None] * height * width * channels
    return op.RESHAPE(flat, list(pool.shape))


def _taps(window: Window, length: int, count: int) -> Array:
    """[window, tap] along one axis. A tap in the padding repeats the edge, which wins no tie."""
    starts = np.arange(count) * window.stride - window.padding(length, count)[0]
    return np.asarray(np.clip(starts[:, None] + np.arange(window.size), 0, length - 1))
