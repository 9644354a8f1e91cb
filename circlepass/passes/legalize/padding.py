"""Padding as an operator of its own, for consumers that get some windows or depths wrong."""

from __future__ import annotations

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.windows import Window, windows_of
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.passes.legalize.shaping import require_float
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import altered, reapplied

_PADDABLE = frozenset({"CONV_2D", "FULLY_CONNECTED"})


@rule(
    lambda x, activation: op.AVERAGE_POOL_2D(x, fused_activation_function=activation),
)
def pad_average_pool(x: Value, activation: str, node: Node, out: Value) -> Operand:
    """Write a SAME average pool as PAD, a VALID pool, and a MUL that discounts the padding."""
    require(node.options["padding"] == "SAME", "it has no padding")
    require_float(x)
    require(UNKNOWN not in x.shape[1:3], "its shapes are open")
    axes = list(zip(windows_of(node), x.shape[1:3], out.shape[1:3]))
    margins = [list(window.padding(length, count)) for window, length, count in axes]
    padded = op.PAD(x, [[0, 0], *margins, [0, 0]])
    pooled = reapplied(node, padded, padding="VALID", fused_activation_function="NONE")
    factors = np.outer(*(_discount(*axis) for axis in axes))[None, :, :, None]
    return op.MUL(pooled, factors, fused_activation_function=activation)


def _discount(window: Window, length: int, count: int) -> Array:
    """At each place, the window's size over the part of it that lies inside."""
    starts = np.arange(count) * window.stride - window.padding(length, count)[0]
    return np.asarray(
        window.size / (np.minimum(starts + window.size, length) - np.maximum(starts, 0))
    )


@rule(
    lambda activation: op.TRANSPOSE_CONV(..., fused_activation_function=activation),
    quantized=True,
)
def crop_transpose_conv(node: Node, out: Value) -> Operand:
    """Write a SAME transposed convolution as a VALID one and a SLICE."""
    require(node.options["padding"] == "SAME", "it has no padding")
    require(out.type.is_static and node.input(2).type.is_static, "its shapes are open")
    axes = list(zip(windows_of(node), out.shape[1:3], node.input(2).shape[1:3]))
    is_usual = all(window.places(result, "SAME") == size for window, result, size in axes)
    require(is_usual, "its result's size does not fit its input's")
    margins = [(0, 0), *(window.padding(result, size) for window, result, size in axes), (0, 0)]
    whole = [dim + sum(margin) for dim, margin in zip(out.shape, margins)]
    uncropped = altered(node, shape=whole, padding="VALID").typed(out.type.with_shape(whole))
    return op.SLICE(uncropped, [before for before, _ in margins], list(out.shape))


@rule(lambda activation: any_activation(_PADDABLE, activation), quantized=True)
def pad_channels(node: Node, *, multiple: int = 8) -> Operand:
    """Pad the input channels of a float layer, and its weights, with zeros to a `multiple`."""
    x, weights = node.input(0), node.input(1)
    require_float(x)
    require(x.shape[-1:] == weights.shape[-1:], "it has groups, or flattens its input")
    require(multiple > 0 and x.shape[-1] % multiple, f"its channels are a multiple of {multiple}")
    quant = weights.type.quant
    array = real_values(weights) if quant is None else weights.array
    array = known(array, "its weights are no plain constant")
    require(not quant or (quant.is_symmetric and quant.axis == 0), "its weights have other scales")
    extra = [0, -x.shape[-1] % multiple]
    wider = Value.constant(np.pad(array, [[0, 0]] * (array.ndim - 1) + [extra]), quant=quant)
    return altered(node, x=op.PAD(x, [[0, 0]] * (x.type.rank - 1) + [extra]), weights=wider)
