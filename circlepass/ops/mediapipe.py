"""MediaPipe's custom operators. Their options are the interpreter's own C structures."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

from circlepass.ir import UNKNOWN, Node, Shape
from circlepass.ops.windows import windows

TRANSPOSE_CONV = "Convolution2DTransposeBias"
MAX_POOL, UNPOOL = "MaxPoolingWithArgmax2D", "MaxUnpooling2D"

_PADDINGS = {1: "SAME", 2: "VALID"}
_STRIDES = ("stride_w", "stride_h")
_POOL = (*_STRIDES, "filter_width", "filter_height", "activation")
_SIZES = {TRANSPOSE_CONV: _STRIDES, MAX_POOL: _POOL, UNPOOL: _POOL}  # they follow the padding


def window_options(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """By the names that builtins have for them. None for another operator, or if damaged."""
    names, stored = _SIZES.get(options.get("custom_code", "")), options.get("custom_options") or b""
    if names is None or len(stored) < 4 + 4 * len(names):
        return None
    padding, *numbers = struct.unpack_from(f"<{1 + len(names)}i", stored)
    is_valid = padding in _PADDINGS and min(numbers[:4]) > 0
    return dict(zip(names, numbers), padding=_PADDINGS[padding]) if is_valid else None


def enlarged(x: Shape, options: Mapping[str, Any], weights: Shape = ()) -> list[int]:
    """The usual height and width after a transposed convolution or an unpooling."""
    is_valid = options["padding"] == "VALID"
    return [
        UNKNOWN if dim == UNKNOWN else dim * each.stride + is_valid * (each.size - each.stride)
        for dim, each in zip(x[1:3], windows(options, weights))
    ]


def implied_options(node: Node) -> dict[str, Any]:
    """XNNPACK gives a transposed convolution the size that the file states, of several that fit.

    `overhang` is how far that lies from the usual one, which it does at any input size.
    """
    options = window_options(node.options)
    tensors = [value.type for value in (*node.operands, *node.outputs)]
    if options is None or node.options["custom_code"] != TRANSPOSE_CONV or len(tensors) != 4:
        return {}
    x, weights, _, result = tensors
    is_stated = min(x.size, result.size) > 1  # a converter that does not know a shape writes ones
    if not is_stated or {x.rank, weights.rank, result.rank} != {4}:
        return {}
    usual = enlarged(x.shape, options, weights.shape)
    overhang = tuple(a - b for a, b in zip(result.shape[1:3], usual))
    return {"overhang": overhang} if any(overhang) else {}
