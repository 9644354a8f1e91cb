"""Result types of convolutions, pools and the other operators on NHWC images."""

from __future__ import annotations

import math

from circlepass.ir import UNKNOWN, Shape, TensorType
from circlepass.ops import mediapipe
from circlepass.ops.infer.call import Call, NotInferableError, Rule
from circlepass.ops.table import CONVOLUTIONS, POOLS, RESIZES
from circlepass.ops.windows import windows


def _scaled(dim: int, times: int = 1, over: int = 1, plus: int = 0) -> int:
    return UNKNOWN if dim == UNKNOWN else (dim * times + plus) // over


def _window_counts(call: Call, weights: Shape = ()) -> list[int]:
    if len(call.shape()) != 4:
        raise ValueError("its input must have 4 dimensions")
    axes = zip(windows(call.options, weights), call.shape()[1:3], strict=True)
    return [max(UNKNOWN, window.places(dim, call.options["padding"])) for window, dim in axes]


def _convolution(call: Call) -> TensorType:
    weights = call.shape(1)
    channels = weights[0 if call.op == "CONV_2D" else 3]
    shape = (call.shape()[0], *_window_counts(call, weights), channels)
    return TensorType(call.type().dtype, shape)


def _pool(call: Call) -> TensorType:
    return call.type().with_shape((call.shape()[0], *_window_counts(call), call.shape()[3]))


def _resize(call: Call) -> TensorType:
    return call.type().with_shape((call.shape()[0], *call.dims(1), call.shape()[3]))


def _margins(call: Call) -> list[int | None]:
    """For each spatial axis, the sum of its two paddings or crops."""
    amounts = call.partial_ints(2)
    pairs = zip(amounts[::2], amounts[1::2])
    return [None if before is None or after is None else before + after for before, after in pairs]


def _space_to_batch(call: Call) -> TensorType:
    (batch, *dims), block = call.shape(), call.ints(1)
    for i, (size, pad) in enumerate(zip(block, _margins(call), strict=True)):
        dims[i] = UNKNOWN if pad is None else _scaled(dims[i], over=size, plus=pad)
    return call.type().with_shape((_scaled(batch, times=math.prod(block)), *dims))


def _batch_to_space(call: Call) -> TensorType:
    (batch, *dims), block = call.shape(), call.ints(1)
    for i, (size, crop) in enumerate(zip(block, _margins(call), strict=True)):
        dims[i] = UNKNOWN if crop is None else _scaled(dims[i], times=size, plus=-crop)
    return call.type().with_shape((_scaled(batch, over=math.prod(block)), *dims))


def _trade_depth(call: Call) -> TensorType:
    (batch, height, width, depth), block = call.shape(), call.options["block_size"]
    grow, shrink = (block, 1) if call.op == "DEPTH_TO_SPACE" else (1, block)
    space = (_scaled(dim, grow, shrink) for dim in (height, width))
    return call.type().with_shape((batch, *space, _scaled(depth, shrink**2, grow**2)))


def mediapipe_results(call: Call) -> TensorType | list[TensorType]:
    name, options = call.options.get("custom_code"), mediapipe.window_options(call.options)
    ranks = [each and each.type.rank for each in call.inputs]
    if options and name == mediapipe.MAX_POOL and ranks == [4]:
        return [_pool(call._replace(options=options))] * 2  # its indices are floats too
    if options and name == mediapipe.UNPOOL and ranks == [4, 4]:
        batch, *_, channels = call.shape()
        if all(window.size == window.stride for window in windows(options)):
            shape = (batch, *mediapipe.enlarged(call.shape(), options), channels)
            return call.type().with_shape(shape)
    if options and name == mediapipe.TRANSPOSE_CONV and ranks[:2] == [4, 4]:
        usual = mediapipe.enlarged(call.shape(), options, call.shape(1))
        overhang = call.options.get("overhang", (0, 0))
        space = (_scaled(dim, plus=more) for dim, more in zip(usual, overhang))
        return call.type().with_shape((call.shape()[0], *space, call.shape(1)[0]))
    raise NotInferableError


RULES: dict[str, Rule] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "TRANSPOSE_CONV": lambda call: TensorType(call.type(2).dtype, tuple(call.dims(0))),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(RESIZES, _resize),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "SPACE_TO_DEPTH": _trade_depth,
    "DEPTH_TO_SPACE": _trade_depth,
}
