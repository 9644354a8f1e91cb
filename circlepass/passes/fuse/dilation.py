"""Convolutions that are dilated by moving space into the batch and back."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import Amounts
from circlepass.ops.kernels import evaluate
from circlepass.ops.table import CONVOLUTIONS, JOINS, SLICES, VIEWS, has_effects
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
MAX_ELEMENTS = 16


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
    unknowns: dict[Value, int] = {}
    (pad_labels, padded), (crop_labels, cropped) = (
        (part.ravel() for part in _traced(value, unknowns, MAX_DEPTH)) for value in (pads, crops)
    )
    require((pad_labels == crop_labels).all(), "what it pads and what it crops are computed apart")
    net = (padded - cropped).tolist()
    return list(zip(net[::2], net[1::2]))


def _traced(value: Value, unknowns: dict[Value, int], depth: int) -> tuple[Array, Array]:
    """Each integer as an unknown plus a constant: the unknowns' labels (0: none), the constants."""
    require(0 <= value.type.size <= MAX_ELEMENTS, "its amounts have no known size")
    zeros, node = np.zeros(value.shape, np.int32), value.producer
    if value.array is not None:
        return zeros, value.array
    if node is not None and depth and node.activation == "NONE" and not has_effects(node):
        if node.op == "ADD" and any(each.array is not None for each in node.operands):
            first, second = (_traced(each, unknowns, depth - 1) for each in node.operands)
            return first[0] + second[0], first[1] + second[1]
        moved = len(node.inputs) if node.op in JOINS else 1
        rest = [each.array for each in node.operands[moved:]]
        if node.op in VIEWS | SLICES | JOINS and all(a is not None for a in rest):
            parts = [_traced(each, unknowns, depth - 1) for each in node.operands[:moved]]
            labels, constants = (evaluate(node, [*side, *rest]) for side in zip(*parts))
            if labels and constants:
                return labels[0], constants[0]
    first_label = 1 + MAX_ELEMENTS * unknowns.setdefault(value, len(unknowns))
    return first_label + np.arange(zeros.size, dtype=np.int32).reshape(value.shape), zeros
