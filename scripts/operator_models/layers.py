"""Operators with weights or windows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from circlepass.ir import Shape, TensorType, Value
from circlepass.ops.quantization import packed, with_scales
from circlepass.rewrite import op
from circlepass.rewrite.terms import Apply
from scripts.operator_models.kit import Forms, Kit, per_channel

_STORED = {"int8": np.int8, "int4": ml_dtypes.int4, "int2": ml_dtypes.int2, "int16": np.int16}
_WEIGHT_KINDS = {  # the first is the usual one
    "FLOAT32": ["float", "int8", "int8 per channel", "int4 per channel"],
    "INT8": ["int8 per channel", "int8", "int4 per channel", "int2 per channel"],
    "INT16": ["int8 per channel", "int8", "int4 per channel", "int16"],
    "UINT8": ["uint8"],
}


def _weights(kit: Kit, shape: Shape, kind: str, axis: int = 0) -> Value:
    """Of a size that keeps the result's near the input's."""
    reach = (3 * shape[axis] / math.prod(shape)) ** 0.5
    shares = kit.rng.uniform(-1, 1, shape)
    if kind == "float":
        return Value.constant((shares * reach).astype(np.float32))
    if kind == "uint8":
        stored = np.round(shares * 120 + 125).astype(np.uint8)
        return Value.constant(stored, quant=with_scales([reach / 120], 125))
    dtype = _STORED[kind.split()[0]]
    most = 2 ** (int(kind.split()[0].removeprefix("int")) - 1) - 1
    scales = reach / most * kit.rng.uniform(0.6, 1, shape[axis] if "channel" in kind else 1)
    quant = per_channel(scales, axis if "channel" in kind else 0)
    return packed(np.round(shares * most).astype(np.int16).astype(dtype), quant)


def _bias(kit: Kit, x: Value, weights: Value, count: int) -> Value:
    real = kit.rng.uniform(-1, 1, count)
    if x.type.quant is None or weights.type.quant is None:
        return Value.constant(real.astype(np.float32))
    scales = x.type.quant.scale[0] * np.array(weights.type.quant.scale)
    dtype = np.int64 if kit.dtype == "INT16" else np.int32
    return Value.constant(np.round(real / scales).astype(dtype), quant=per_channel(scales, 0))


def _variants(kit: Kit, own: dict[str, dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    usual, *others = _WEIGHT_KINDS.get(kit.dtype, [""])
    if usual:
        shared: dict[str, dict[str, Any]] = {"plain": {}, "no bias": {"has_bias": False}}
        shared |= {f"{kind} weights": {"kind": kind} for kind in others}
        shared |= {name: {"fused_activation_function": name} for name in ("RELU", "RELU6")}
        for label, settings in (shared | own).items():
            yield label, {"kind": usual, "has_bias": True} | settings


def _layer(
    kit: Kit, name: str, x: Value, shape: Shape, kind: str, has_bias: bool, **options: Any
) -> Apply:
    axis = 3 if name == "DEPTHWISE_CONV_2D" else 0
    weights = _weights(kit, shape, kind, axis)
    bias = _bias(kit, x, weights, shape[axis]) if has_bias else None
    return kit.result(Apply([name], x, weights, bias, **options), 8)


def dense(kit: Kit) -> Forms:
    a, b, _ = kit.shape(3)
    depth, units = 8 * kit.size(1, 3), 2 * kit.size()
    own: dict[str, dict[str, Any]] = {
        "a batch": {"x": (a, depth)},
        "rank 1": {"x": (depth,)},
        "rank 3": {"x": (1, a, depth), "keep_num_dims": True},
        "rank 4": {"x": (2, a, b, depth), "keep_num_dims": True},
        "rank 3 to rank 2": {"x": (a, b, depth)},
        "flattens": {"x": (1, a, 2, depth // 2)},
    }
    for label, settings in _variants(kit, own):
        x = kit.input(*settings.pop("x", (1, depth)))
        yield label, _layer(kit, "FULLY_CONNECTED", x, (units, depth), **settings)
    if kit.is_real:
        term = op.FULLY_CONNECTED(kit.input(a, depth), _symmetric(kit, units, depth), None)
        yield "computed weights", kit.result(term, 64)


def _symmetric(kit: Kit, *shape: int) -> Value:
    quant = with_scales([1 / 32]) if kit.dtype == "INT8" else kit.type(shape).quant
    return Value(TensorType(kit.dtype, shape, quant), "y")


def matrix_products(kit: Kit) -> Forms:
    if not kit.is_real:
        return
    m, k, n = kit.shape(3)
    shapes: dict[str, tuple[Shape, Shape, dict[str, bool]]] = {
        "rank 2": ((m, k), (k, n), {}),
        "rank 3": ((2, m, k), (2, k, n), {}),
        "rank 4": ((1, 3, m, k), (1, 3, k, n), {}),
        "rank 5": ((2, 2, 3, m, k), (2, 2, 3, k, n), {}),
        "broadcast": ((2, 3, m, k), (2, 1, k, n), {}),
        "two ranks": ((2, m, k), (k, n), {}),
        "adj_x": ((2, k, m), (2, k, n), {"adj_x": True}),
        "adj_y": ((2, m, k), (2, n, k), {"adj_y": True}),
    }
    for label, (left, right, options) in shapes.items():
        term = op.BATCH_MATMUL(kit.input(*left), kit.input(*right, name="y"), **options)
        yield label, kit.result(term, 48)
    for kind in _WEIGHT_KINDS[kit.dtype][:2]:
        if "channel" not in kind:
            term = op.BATCH_MATMUL(kit.input(2, m, k), _weights(kit, (k, n), kind))
            yield f"{kind} weights", kit.result(term, 8)
    term = op.BATCH_MATMUL(kit.constant(kit.numbers(m, k)), kit.input(2, k, n))
    yield "constant first", kit.result(term, 48)


def _strides(h: int, w: int) -> dict[str, Any]:
    return {"stride_h": h, "stride_w": w}


def convolutions(kit: Kit) -> Forms:
    own: dict[str, dict[str, Any]] = {
        "valid": {"padding": "VALID"},
        "stride 2": _strides(2, 2),
        "strides 1 and 3": _strides(1, 3),
        "stride 4": _strides(4, 4),
        "patches": {**_strides(4, 4), "window": (4, 4), "padding": "VALID"},
        "dilated": {"dilation_h_factor": 2, "dilation_w_factor": 3},
        "1x1": {"window": (1, 1)},
        "a batch": {"batch": 2},
        "groups or a multiplier": {"factor": 2},
    }
    for name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        for label, settings in _variants(kit, own):
            window, factor = settings.pop("window", (3, 3)), settings.pop("factor", 1)
            depth, units = 2 * kit.size(2, 4), 2 * kit.size(2, 4)
            x = kit.input(settings.pop("batch", 1), kit.size(9, 13), kit.size(9, 13), depth)
            shape = (units, *window, depth // factor)
            if name == "DEPTHWISE_CONV_2D":
                shape, settings["depth_multiplier"] = (1, *window, depth * factor), factor
            yield label, _layer(kit, name, x, shape, **settings)
    if kit.dtype == "FLOAT32":
        weights = _weights(kit, (2, 2, 2, 3, 4), "float")
        term = op.CONV_3D(kit.input(1, 4, 4, 4, 3), weights, kit.constant(kit.numbers(4)))
        yield "plain", term.typed(kit.type((1, 4, 4, 4, 4)))


def transposed_convolutions(kit: Kit) -> Forms:
    own: dict[str, dict[str, Any]] = {
        "valid": {"padding": "VALID"},
        "stride 1": _strides(1, 1),
        "stride 3": _strides(3, 3),
        "strides 1 and 2": _strides(1, 2),
    }
    for label, settings in _variants(kit, own):
        _, h, w, depth = image = kit.shape(4, 1)
        x, units, options = kit.input(*image), 2 * kit.size(1, 3), _strides(2, 2) | settings
        weights = _weights(kit, (units, 3, 3, depth), options.pop("kind"))
        bias = [_bias(kit, x, weights, units)] if options.pop("has_bias") else []
        extra = options.get("padding") == "VALID"
        shape = [1, h * options["stride_h"] + extra, w * options["stride_w"] + extra, units]
        yield (
            label,
            op.TRANSPOSE_CONV(shape, weights, x, *bias, **options).typed(kit.type(shape, 6)),
        )


def pools(kit: Kit) -> Forms:
    cases = {
        "2x2": (1, 2, 2, "VALID"),
        "3x3 same": (1, 3, 2, "SAME"),
        "stride 4": (1, 4, 4, "VALID"),
        "9x9 same": (1, 9, 1, "SAME"),
        "a batch": (2, 2, 1, "SAME"),
    }
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D") if kit.is_real else ():
        for label, (batch, size, stride, padding) in cases.items():
            x = kit.input(batch, kit.size(9, 13), kit.size(9, 13), kit.size())
            window = {"filter_height": size, "filter_width": size, **_strides(stride, stride)}
            yield label, Apply([name], x, padding=padding, **window)


def resizes(kit: Kit) -> Forms:
    _, h, w, _ = image = kit.shape(4, 1)
    sizes = {"by 2": [2 * h, 2 * w], "by 4": [4 * h, 4 * w], "unevenly": [h + 4, w - 1]}
    for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR") if kit.is_real else ():
        for label, size in sizes.items():
            for flags in ((), ("align_corners",), ("half_pixel_centers",)):
                term = Apply([name], kit.input(*image), size, **dict.fromkeys(flags, True))
                yield " ".join([label, *flags]), term


def embeddings(kit: Kit) -> Forms:
    for kind in _WEIGHT_KINDS["FLOAT32"][1:] if kit.dtype == "FLOAT32" else ():
        rows, count = kit.size(9, 12), kit.size()
        term = op.EMBEDDING_LOOKUP(kit.input(count, dtype="INT32"), _weights(kit, (rows, 8), kind))
        yield f"{kind} weights", term.typed(kit.type((count, 8)))


def at_size(kit: Kit) -> Forms:
    """Forms of real models that small sizes do not reach."""
    if kit.dtype not in ("FLOAT32", "INT8"):
        return
    usual = _WEIGHT_KINDS[kit.dtype][0]
    for depth in (1, 3, 8):
        for window in ((7, 7), (10, 4)):
            x = kit.input(1, kit.size(40, 50), kit.size(10, 20), depth)
            layer = _layer(kit, "CONV_2D", x, (16, *window, depth), usual, True, **_strides(2, 2))
            yield f"first layer {window} of {depth}", layer
    for depth in (64, 4 * kit.size(9, 60) + 1):
        x = kit.input(1, depth)
        yield f"wide, of {depth}", _layer(kit, "FULLY_CONNECTED", x, (64, depth), "int8", True)
    grid = kit.rng.integers(0, 9, (kit.size(), kit.size()))
    yield "of matrices by a grid", op.GATHER(kit.input(9, 2, 8), grid)
    yield "of matrices by a grid", op.GATHER_ND(kit.input(9, 2, 8), grid[..., None])


FAMILIES = [
    at_size,
    dense,
    matrix_products,
    convolutions,
    transposed_convolutions,
    pools,
    resizes,
    embeddings,
]
