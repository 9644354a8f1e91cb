"""PADs and crops into the padding of convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from circlepass.ir import UNKNOWN, Node, Shape, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.indexing import Amounts, margins_of
from circlepass.ops.quantization import grid_of
from circlepass.ops.table import CONVOLUTIONS, PADS, SLICES, VIEWS
from circlepass.passes.fuse.trail import Trail, trail_to
from circlepass.rewrite import Declined, Operand, Term, known, op, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied

_CONSTANT_PADS = PADS - {"MIRROR_PAD"}
AXIS_NAMES = {1: "h", 2: "w"}


class Window(NamedTuple):
    """How a convolution or pool moves along one axis."""

    extent: int  # of the kernel, with its dilation
    stride: int

    def same_padding(self, size: int) -> Amounts:
        total = max(0, self.extent - 1 - (size - 1) % self.stride)
        return total // 2, total - total // 2

    def pads_like_same(self, size: int, amounts: Amounts) -> bool:
        """Whether VALID after this padding is SAME. Padding that no window reaches is free."""
        if size == UNKNOWN and self.stride > 1:
            return False
        size = max(size, 1)
        count = (size + sum(amounts) - self.extent) // self.stride + 1
        return amounts[0] == self.same_padding(size)[0] and count == -(-size // self.stride)


def _window(node: Node, axis: int, **changes: Any) -> Window:
    name, options = AXIS_NAMES[axis], node.options | changes
    if node.op == "MAX_POOL_2D":
        size = options["filter_height" if axis == 1 else "filter_width"]
    else:
        require(node.input(1).type.rank == 4, "its weights are not of rank 4")
        size = node.input(1).shape[axis]
    stride, dilation = options[f"stride_{name}"], options.get(f"dilation_{name}_factor", 1)
    require(min(size, stride, dilation) > 0, "its window has no known size")
    return Window((size - 1) * dilation + 1, stride)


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
        _window(node, axis, **changes).pads_like_same(*given.get(axis, (1, (0, 0))))
        for axis in (1, 2)
    )


@rule(
    lambda image, activation: op((*CONVOLUTIONS, "MAX_POOL_2D"))(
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
        require(number <= _lower_bound(x), "the padding could be the maximum of a window")
    else:
        require(number == 0, "it does not pad with zeros")
    require(is_same_padding(node, x, axes, amounts), "its amounts are not those of SAME")
    return reapplied(node, as_image(x, axes), *node.inputs[1:], padding="SAME").typed(out.type)


def _lower_bound(x: Value) -> float:
    if grid := grid_of(x.type):
        return grid.low
    node = trail_to(x).source.producer
    if node is not None and not node.pinned and {node.op, node.activation} & {"RELU", "RELU6"}:
        return 0.0
    return float(np.finfo(np.float32).min)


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
    for axis in (1, 2):
        window, size = _window(host, axis), out.shape[axis]
        is_whole = full.shape[axis] == (x.shape[axis] - 1) * window.stride + window.extent
        is_same = size == x.shape[axis] * window.stride
        require(
            is_whole and is_same and -margins[axis][0] == window.same_padding(size)[0],
            "its amounts are not those of SAME",
        )
    return reapplied(host, list(out.shape), *host.inputs[1:], padding="SAME").typed(out.type)
