"""PADs and crops into the padding of convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlepass.ir import UNKNOWN, Node, Shape, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.indexing import Amounts, margins_of
from circlepass.ops.signs import floor_of, may_become_nan
from circlepass.ops.table import CONVOLUTIONS, PADS, SLICES, VIEWS
from circlepass.ops.windows import Window, windows
from circlepass.passes.fuse.trail import Trail, trail_to
from circlepass.rewrite import Declined, Operand, Term, known, op, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied

_CONSTANT_PADS = PADS - {"MIRROR_PAD"}
_LOWEST = float(np.finfo(np.float32).min)


def pads_like_same(window: Window, size: int, amounts: Amounts) -> bool:
    """Whether VALID after this padding is SAME. Padding that no window reaches is free."""
    if size == UNKNOWN and window.stride > 1:
        return False
    size = max(size, 1)
    count = window.places(size, "SAME")
    is_as_long = window.places(size + sum(amounts), "VALID") == count
    return is_as_long and amounts[0] == window.padding(size, count)[0]


def _windows(node: Node, **changes: Any) -> dict[int, Window]:
    """By the axis of the image."""
    weights = node.optional_input(1)
    require(weights is None or weights.type.rank == 4, "its weights are not of rank 4")
    found = windows(node.options | changes, weights.shape if weights else ())
    require(min(map(min, found)) > 0, "its window has no known size")
    return dict(enumerate(found, 1))


def image_axes(outer: Shape, image: Shape, trail: Trail) -> tuple[int, ...]:
    """Which axes of an NHWC image are the spatial ones of `outer`: both, or one for a 1-D layer."""
    is_sure = outer.count(UNKNOWN) <= 1 or all(node.op != "RESHAPE" for node in trail.steps)
    if is_sure and len(image) == 4:
        if outer == image:
            return (1, 2)
        for added in (1, 2):
            if len(outer) == 3 and image == (*outer[:added], 1, *outer[added:]):
                return (3 - added,)
    raise Declined("a RESHAPE between them regroups the axes")


def as_image(x: Operand, axes: Sequence[int]) -> Operand:
    if len(axes) == 2:
        return x
    added, shape = 3 - axes[0], x.shape
    if shape.count(UNKNOWN) > 1:
        return op.EXPAND_DIMS(x, added)
    return reshaped(x, (*shape[:added], 1, *shape[added:]))


def is_same_padding(
    node: Node, x: Value, axes: Sequence[int], amounts: Sequence[Amounts], **changes: Any
) -> bool:
    given = dict(zip(axes, zip(x.shape[1:], amounts)))
    return all(
        pads_like_same(window, *given.get(axis, (1, (0, 0))))
        for axis, window in _windows(node, **changes).items()
    )


@rule(
    lambda image, activation: op(CONVOLUTIONS | {"MAX_POOL_2D"})(
        image @ op(_CONSTANT_PADS | VIEWS)(...),
        ...,
        padding="VALID",
        fused_activation_function=activation,
    ),
    quantized=True,
)
def fuse_pad(image: Value, node: Node, out: Value) -> Term:
    """Turn a PAD before a convolution or MAX_POOL_2D, or a crop after a TRANSPOSE_CONV, into SAME
    padding, where the amounts are those that SAME gives.

    A pool takes zeros for padding only if its input cannot be negative.
    """
    trail = trail_to(image, VIEWS)
    pad = trail.host(_CONSTANT_PADS, "PAD")
    x, axes = pad.input(0), image_axes(pad.output.shape, image.shape, trail)
    require(x.type.quant == image.type.quant, "PAD changes the scale")
    batch, *amounts, channels = known(margins_of(pad), "its amounts are not constant")
    require(min(map(min, amounts)) >= 0, "its amounts do not fit")
    require(batch == channels == (0, 0), "it pads the batch or the channels")
    fill = pad.optional_input(2)
    number = 0.0 if fill is None else known(uniform_value(fill), "its fill is not constant")
    if node.op == "MAX_POOL_2D":
        loses = number <= _LOWEST or (number <= floor_of(x) and not may_become_nan(x))
        require(loses, "the padding could be the maximum of a window")
    else:
        require(number == 0, "it does not pad with zeros")
    require(is_same_padding(node, x, axes, amounts), "its amounts are not those of SAME")
    return reapplied(node, as_image(x, axes), *node.inputs[1:], padding="SAME").typed(out.type)


@fuse_pad.also(
    lambda full, activation: op(SLICES)(
        full @ op.TRANSPOSE_CONV(..., padding="VALID", fused_activation_function=activation), ...
    ),
    quantized=True,
)
def _fuse_crop(full: Value, node: Node, out: Value) -> Term:
    host = known(full.producer, "it follows no TRANSPOSE_CONV")
    margins, x = known(margins_of(node), "it is no plain crop"), host.input(2)
    require(out.type.is_static and x.type.is_static and x.type.rank == 4, "its size is open")
    require(out.type.quant == full.type.quant, "it changes the scale")
    require(out.shape[::3] == full.shape[::3], "it cuts the batch or the channels")
    for axis, window in _windows(host).items():
        count, size, start = x.shape[axis], out.shape[axis], -margins[axis][0]
        is_whole = full.shape[axis] == (count - 1) * window.stride + window.extent
        is_same = size == count * window.stride and start == window.padding(size, count)[0]
        require(is_whole and is_same, "its amounts are not those of SAME")
    return reapplied(host, list(out.shape), *host.inputs[1:], padding="SAME").typed(out.type)
