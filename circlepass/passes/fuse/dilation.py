"""Convolutions that are dilated by moving space into the batch and back."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.tracing.elements import Elements, Tracer, is_plain
from circlepass.ir import Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import Amounts
from circlepass.ops.table import CONVOLUTIONS, VIEWS
from circlepass.passes.fuse.trail import trail_to
from circlepass.passes.fuse.windows import (
    as_image,
    image_axes,
    is_same_padding,
)
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied

MAX_DEPTH = 8


@rule(lambda result, block, crops: op.BATCH_TO_SPACE_ND(result, block, crops), quantized=True)
def fuse_dilation(result: Value, block: Value, crops: Value, out: Value) -> Operand:
    """Turn SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND into a dilated convolution.

    The amounts may be computed at run time, if what is padded beyond a constant is cropped again.
    """
    after = trail_to(result, VIEWS)
    conv = after.host(CONVOLUTIONS, "convolution")
    before = trail_to(conv.input(0), VIEWS)
    spread = before.host(["SPACE_TO_BATCH_ND"], "SPACE_TO_BATCH_ND")
    x, factors = spread.input(0), known(ints(block), "its block is not constant")
    axes = image_axes(spread.output.shape, conv.input(0).shape, before)
    require(axes == image_axes(result.shape, conv.output.shape, after), "the axes are exchanged")
    require(ints(spread.input(1)) == factors and len(factors) == len(axes), "the blocks differ")
    require(conv.options["padding"] == "VALID", "the convolution pads")
    require(conv.options["stride_h"] == conv.options["stride_w"] == 1, "the convolution strides")
    require(x.type.quant == spread.output.type.quant, "SPACE_TO_BATCH_ND changes the scale")
    require(out.type.quant == result.type.quant, "BATCH_TO_SPACE_ND changes the scale")
    require(x.type.is_float == conv.input(1).type.is_float, "it quantises each batch on its own")
    amounts = _net_padding(spread.input(2), crops, len(axes))
    require(min(map(min, amounts)) >= 0, "it crops more than it pads")
    keys = ["dilation_h_factor" if axis == 1 else "dilation_w_factor" for axis in axes]
    changes = {key: conv.options[key] * factor for key, factor in zip(keys, factors)}
    padded: Operand = x
    if is_same_padding(conv, x, axes, amounts, **changes):
        changes["padding"] = "SAME"
    elif any(map(any, amounts)):
        padded = op.PAD(x, [(0, 0), *amounts, (0, 0)])
    dilated = reapplied(conv, as_image(padded, axes), *conv.inputs[1:], **changes)
    dilated = dilated.typed(dilated.type._replace(quant=out.type.quant))
    if len(axes) == 1 and out.type.unknown_dims > 1:
        return op.SQUEEZE(dilated, squeeze_dims=[3 - axes[0]])
    return dilated if len(axes) == 2 else reshaped(dilated, out.shape)


def _net_padding(pads: Value, crops: Value, count: int) -> list[Amounts]:
    """For each axis, what is padded and not cropped again."""
    fits = all(value.type.size == 2 * count for value in (pads, crops))
    require(fits, "its amounts do not fit")
    net = []
    for at in range(2 * count):
        amounts = (Elements(value, np.array([[at]])) for value in (pads, crops))
        (unknown, padded), (other, cropped) = map(_as_sum, amounts)
        require(unknown == other, "what it pads and what it crops are computed apart")
        net.append(padded - cropped)
    return list(zip(net[::2], net[1::2]))


def _as_sum(amount: Elements, depth: int = MAX_DEPTH) -> tuple[Elements | None, int]:
    """An integer as an unknown one, if it has any, plus a constant."""
    tracer = Tracer()
    origin = tracer.origin(amount)
    if (numbers := ints(origin.value)) is not None:
        return None, numbers[origin.index.item()]
    node = origin.value.made_by("ADD")
    if node and depth and node.activation == "NONE" and is_plain(node):
        for other, addend in (node.operands, node.operands[::-1]):
            first, second = (tracer.broadcast(origin, value) for value in (other, addend))
            if first and second and addend.array is not None:
                unknown, constant = _as_sum(first, depth - 1)
                return unknown, constant + _as_sum(second)[1]
    return origin, 0
