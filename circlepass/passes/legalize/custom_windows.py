"""Custom pools and convolutions as builtins."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from circlepass.ir import Array, Node, Value
from circlepass.ops.windows import Window, windows
from circlepass.rewrite import Operand, op, require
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
    require(not node.outputs[1].uses, "its indices are used")
    own = dict(options)
    require(own.pop("activation") == 0, "it has a fused activation")
    return [op.MAX_POOL_2D(node.input(0), **own), None]


def mediapipe_transpose_conv(node: Node, options: Mapping[str, Any]) -> list[Operand]:
    (x, weights, bias), out = node.operands, node.output.type
    require(x.type.is_static and out.is_static, "its size is open")
    require(min(x.type.size, out.size) > 1, "its stated shapes are placeholders")
    # The builtin insists that the opposite convolution gives the input's size back.
    opposite = op.CONV_2D(Value(out), weights, **options)
    require(opposite.shape[:3] == x.shape[:3], "TRANSPOSE_CONV cannot give its size")
    return [op.TRANSPOSE_CONV(list(out.shape), weights, x, bias, **options)]


def _max_pool(x: Value, padding: str, window: list[int], strides: list[int]) -> Apply:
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
