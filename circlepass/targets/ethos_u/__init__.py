"""What Vela 5.2 places on an Ethos-U55 or U65. The U85 takes all of that, and more."""

from __future__ import annotations

import math

from circlepass.formats.tensors import planned_shape
from circlepass.ir import UNKNOWN, Node
from circlepass.ops.constants import ints
from circlepass.ops.table import PADS
from circlepass.ops.windows import windows_of
from circlepass.targets.ethos_u.runner import RUNTIME
from circlepass.targets.limits import (
    DENSE_WEIGHTS,
    NO_FLOATS,
    PLAIN_LSTM,
    computed,
    has_type,
    max_rank,
)
from circlepass.targets.target import ANY, Limit, Target

_NEED_NO_SCALE = PADS | {"ARG_MAX", "EXPAND_DIMS", "TRANSPOSE", "CUSTOM", "SHAPE"}
_WITH_WEIGHTS = "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV"
_MAX_MEAN_AXIS = 4096
_MAX_MEAN_ELEMENTS = {"INT8": 1 << 24, "UINT8": 1 << 23, "INT16": 1 << 16}


def _lacks_scale(node: Node) -> bool:
    unscaled = [v for v in node.outputs if v.type.quant is None and v.type.dtype != "INT32"]
    return bool(unscaled) and node.op not in _NEED_NO_SCALE


def _has_scalar(node: Node) -> bool:
    tensors = (*node.operands, *node.outputs)
    return any(v.type.ranked and not v.shape and not v.is_constant for v in tensors)


def _is_odd_transpose_conv(node: Node) -> bool:
    axes = [*zip(windows_of(node), node.input(2).shape[1:3], node.output.shape[1:3])]
    strides = {w.stride for w, before, _ in axes if (before, w.stride, w.size) != (1, 1, 1)}
    is_valid = node.options["padding"] == "VALID"
    return strides not in (set(), {1}, {2}) or any(
        after != before * w.stride + is_valid * max(w.size - w.stride, 0)
        for w, before, after in axes
    )


def _strides_too_far(node: Node) -> bool:
    if max(node.options["stride_h"], node.options["stride_w"]) <= 3:
        return False
    axes = zip(windows_of(node), node.input(0).shape[1:3], node.output.shape[1:3])
    is_plain = all(w.dilation == 1 and not any(w.padding(*sizes)) for w, *sizes in axes)
    return node.op == "DEPTHWISE_CONV_2D" or not is_plain


def _pools_too_wide(node: Node) -> bool:
    height, width = (window.size for window in windows_of(node))
    if node.op == "AVERAGE_POOL_2D" and node.options["padding"] == "SAME":
        return bool(max(height, width) > 8)
    return bool(height > 256 or height * width > 1 << 16)


def _is_odd_resize(node: Node) -> bool:
    before, after = node.input(0).shape[1:3], node.output.shape[1:3]
    if before in ((1, 1), after):
        return False
    corner = int(node.options["align_corners"])
    factors = {(b - corner) / max(a - corner, 1) for a, b in zip(before, after) if (a, b) != (1, 1)}
    only_doubles = node.op == "RESIZE_BILINEAR" and node.options["half_pixel_centers"]
    return len(factors) > 1 or not factors <= ({2} if only_doubles else {2, 4, 8})


def _is_odd_mean(node: Node) -> bool:
    shape = node.input(0).shape
    axes = {axis % len(shape) for axis in ints(node.input(1)) or () if shape}
    if len(shape) == 4 and (shape[0] > 1 or (3 in axes and 1 not in shape[1:])):
        return True
    return len(shape) == 3 and 2 in axes and 1 not in shape


def _averages_too_many(node: Node) -> bool:
    x = node.input(0)
    lengths = [x.shape[axis % x.type.rank] for axis in ints(node.input(1)) or () if x.shape]
    most = _MAX_MEAN_ELEMENTS[x.type.dtype]
    return max(lengths, default=0) > _MAX_MEAN_AXIS or math.prod(lengths) > most


def _is_odd_int32_transpose(node: Node) -> bool:
    """It can only swap the last two axes, or those before the last."""
    x = node.input(0)
    if x.type.dtype != "INT32" or not x.shape:
        return False
    added = 4 - x.type.rank
    order = [*range(added), *(axis % x.type.rank + added for axis in ints(node.input(1)) or ())]
    has_batch = added == 0 and x.shape[0] > 1
    return order not in ([0, 1, 2, 3], [0, 1, 3, 2]) and (has_batch or order != [0, 2, 1, 3])


def _is_odd_stride(node: Node) -> bool:
    strides = ints(node.input(3)) or (1,)
    over_others = {*strides[:-3], strides[-1]} != {1}
    return min(strides) < 1 or over_others or node.options["offset"]


TARGET = Target(
    "Ethos-U",
    operators={
        ANY: "CUSTOM(ethos-u) SHAPE QUANTIZE DEQUANTIZE",
        "INT8 UINT8 INT16": f"{_WITH_WEIGHTS} ABS ARG_MAX AVERAGE_POOL_2D CONCATENATION EXP "
        "HARD_SWISH LEAKY_RELU LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM PACK PAD PADV2 PRELU "
        "REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR SLICE SOFTMAX SPLIT SPLIT_V SQUARED_DIFFERENCE STRIDED_SLICE "
        "TANH TILE UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK",
        "INT8 UINT8 INT16 INT32": "ADD SUB MUL NEG SUM RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE "
        "MIRROR_PAD",
        "INT8 INT16": "LOG RSQRT",
        "INT8 UINT8": "GELU",
        "INT8": "BATCH_MATMUL ELU",
    },
    limits=[
        NO_FLOATS,
        Limit(ANY, _lacks_scale, "its result is not quantised"),
        Limit(
            ANY,
            lambda node: any(UNKNOWN in value.shape[1:] for value in node.outputs),
            "only the first dimension may be open (--input-shape pins inputs)",
        ),
        Limit(
            "SHAPE",
            lambda node: node.output.is_output,
            "Vela can only fold it into its readers",
            "fold_shapes",
        ),
        Limit(ANY, _has_scalar, "it reads or writes a scalar that is computed at run time"),
        Limit(
            "ADD SUB MUL",
            lambda node: node.output.type.dtype == "INT32" and node.activation != "NONE",
            "it fuses no activation in int32",
        ),
        Limit(
            "SOFTMAX",
            lambda node: math.prod(planned_shape(node.input(0))[-3:-1]) >= 1 << 16,
            "it has 65,536 rows or more",
        ),
        DENSE_WEIGHTS,
        PLAIN_LSTM,
        Limit(
            _WITH_WEIGHTS,
            has_type(1, "INT16", "INT4", "INT2"),
            "its weights do not have 8 bits",
            "widen_weights",
        ),
        Limit(
            "FULLY_CONNECTED",
            lambda node: computed(1)(node) and node.input(0).type.dtype != "INT8",
            "it takes computed weights only in int8",
        ),
        Limit("CONV_2D DEPTHWISE_CONV_2D", computed(1, 2), "its weights are not constant"),
        Limit("FULLY_CONNECTED", computed(2), "its bias is not constant"),
        Limit(
            "MEAN PAD PADV2 MIRROR_PAD SLICE STRIDED_SLICE TRANSPOSE TILE",
            computed(1, 2, 3),
            "its parameters are computed at run time",
        ),
        Limit(
            "CONV_2D DEPTHWISE_CONV_2D AVERAGE_POOL_2D MAX_POOL_2D",
            _strides_too_far,
            "its stride is above 3",
        ),
        Limit(
            "TRANSPOSE_CONV",
            _is_odd_transpose_conv,
            "it does not scale both axes by exactly 1 or 2",
            "decompose_transpose_conv",
        ),
        Limit("AVERAGE_POOL_2D MAX_POOL_2D", _pools_too_wide, "its window is too large"),
        Limit(
            "MAXIMUM MINIMUM",
            lambda node: any(v.type.quant != node.output.type.quant for v in node.operands),
            "its operands and its result differ in scale",
        ),
        Limit(
            "MEAN",
            _is_odd_mean,
            "it has a batch, or reduces the depth of a volume",
            "flatten_reduction",
        ),
        Limit(
            "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
            _is_odd_resize,
            "it does not scale both axes by 2, 4 or 8",
            "lower_to_gather",
        ),
        Limit(
            "STRIDED_SLICE",
            _is_odd_stride,
            "it has an offset, or steps backwards or over the batch or the channels",
            "decompose_strided_slice",
        ),
        Limit(
            "ARG_MAX",
            lambda node: (
                node.input(0).shape[-1] > 127
                or ints(node.input(1)) not in ((-1,), (node.input(0).type.rank - 1,))
            ),
            "it does not search at most 127 channels",
        ),
        Limit(
            "ARG_MAX",
            lambda node: math.prod(planned_shape(node.input(0))[:-3]) > 1,
            "it has a batch, on which Vela aborts",
            "flatten_arg_max",
        ),
        Limit("MEAN", _averages_too_many, "it averages too many elements"),
        Limit("TRANSPOSE", _is_odd_int32_transpose, "it has no such permutation in int32"),
        max_rank("MEAN", 4),
    ],
    runtime=RUNTIME,
    fixed_sizes=True,
)
