"""What the accelerator takes, and then miscomputes or crashes on. The CPU gets no chance at it."""

from __future__ import annotations

import math

from circlepass.analysis.linear import Layer
from circlepass.formats.tensors import planned_shape
from circlepass.ir import Node
from circlepass.ops.constants import ints, real_values
from circlepass.ops.signs import floor_of
from circlepass.ops.table import ARITHMETIC, BINARY, COMMUTATIVE
from circlepass.ops.windows import windows_of
from circlepass.targets.gpu.fusions import READERS, SPLITTING, fault_of
from circlepass.targets.gpu.layout import RANK, held, is_misaligned, is_packed, is_stored, with_rank
from circlepass.targets.limits import Test, is_hybrid
from circlepass.targets.replacers import EXPAND_WEIGHTS, replacing
from circlepass.targets.target import Limit

_BINARY = " ".join(sorted(BINARY))
_PADS = "PAD PADV2 MIRROR_PAD"


def _misplaces_constant(node: Node) -> bool:
    """A real constant is aligned at its last axis, and any other operand at its first."""
    stored = [value for value in node.operands if is_stored(value)]
    if len(stored) != 1:
        return False
    shape, rank = planned_shape(stored[0]), node.output.type.rank
    if not (stored[0].type.is_float or stored[0].type.quant) and math.prod(shape) > 1:
        return any(is_misaligned(value, rank) for value in node.operands)
    if with_rank(shape) != held(with_rank(shape, rank)):  # every row then meets the first
        numbers = real_values(stored[0]) if stored[0].array is None else stored[0].array
        if numbers is None or (numbers != numbers[0]).any():
            return True
    (other,) = (value for value in node.operands if value is not stored[0])
    batches = (held(planned_shape(value))[0] for value in (other, node.output))
    return is_misaligned(other, rank) or len(set(batches)) > 1


def _swaps_integers(node: Node) -> bool:
    first = node.input(0)
    is_array = first.is_constant and first.type.size > 1
    return is_array and first.type.dtype == "INT32" and node.op not in COMMUTATIVE


def _requantises_broadcast(node: Node) -> bool:
    x, y = node.input(0), node.input(1)
    return bool(x.type.quant) and x.type.rank != y.type.rank and not (is_stored(x) or is_stored(y))


def _flattens(node: Node) -> bool:
    """It is run as a 1x1 convolution over the channels, of which a vector has one."""
    return held(planned_shape(node.input(0)))[-1:] != node.input(1).shape[-1:]


def _reshapes_quantised_product(node: Node) -> bool:
    rows = held(planned_shape(node.input(0)))[:-1]
    return node.input(1).type.is_quantized and rows != held(planned_shape(node.output))[:-1]


def _has_computed_bias(node: Node) -> bool:
    bias = Layer(node).bias
    return bias is not None and not is_stored(bias)


def _has_strided_point_kernel(node: Node) -> bool:
    windows = windows_of(node)
    return all(each.size == 1 for each in windows) and any(each.stride > 1 for each in windows)


def _has_groups(node: Node) -> bool:
    return node.input(0).shape[-1:] != node.input(1).shape[-1:]


def _crops_elsewhere(node: Node) -> bool:
    """It works out SAME padding from the size of the input, where it should from the result's."""
    if node.options["padding"] != "SAME":
        return False
    sizes = zip(planned_shape(node.input(2))[1:3], planned_shape(node.output)[1:3])
    return any(
        window.padding(count, window.places(count, "SAME"))[0] != window.padding(length, count)[0]
        for window, (count, length) in zip(windows_of(node), sizes)
        if window.stride > 0
    )


def _has_negative(position: int) -> Test:
    return lambda node: min(ints(node.input(position)) or (0,)) < 0


def _misaligns_condition(node: Node) -> bool:
    return node.op == "SELECT_V2" and is_misaligned(node.input(0), node.output.type.rank)


def _pads_wrong_axes(node: Node) -> bool:
    shapes = planned_shape(node.input(0)), planned_shape(node.output)
    return len(shapes[0]) == 3 and any(shape[0] != 1 for shape in shapes)


def _is_unusual_one_hot(node: Node) -> bool:
    shape = planned_shape(node.input(0))
    return not shape or math.prod(shape[1:-1]) > 1


def _is_along_channels(node: Node) -> bool:
    rank = node.input(0).type.rank
    return rank > 1 and not {-1, rank - 1}.isdisjoint(ints(node.input(1)) or ())


def _reverses_ragged_channels(node: Node) -> bool:
    """Channels are held in slices of four, and the last slice may not be full."""
    return _is_along_channels(node) and node.output.shape[-1] > 4 and node.output.shape[-1] % 4 > 0


def _searches_ragged_channels(node: Node) -> bool:
    """The zeros that fill the last slice take part."""
    x = node.input(0)
    return _is_along_channels(node) and x.shape[-1] % 4 > 0 and floor_of(x) < 0


def _has_whole_exponent(node: Node) -> bool:
    """Only the square and the cube are products. Any other power of a negative number is NaN."""
    exponents = real_values(node.input(1))
    if exponents is None or (exponents.size == 1 and exponents.item() in (2, 3)):
        return False
    return bool((exponents % 1 == 0).any()) and floor_of(node.input(0)) < 0


def _has_one_scale(node: Node) -> bool:
    quant = node.input(1).type.quant
    channels = node.input(1).shape[3 if node.op == "DEPTHWISE_CONV_2D" else 0]
    return quant is not None and quant.per_tensor and quant.axis == 0 and channels > 1


def _adds_a_batch(node: Node) -> bool:
    return planned_shape(node.input(0))[0] == 1 < planned_shape(node.output)[0]


def _is_unusual_cumsum(node: Node) -> bool:
    return bool(node.options["exclusive"] or node.options["reverse"])


_WRONG = [
    Limit(_BINARY, _misplaces_constant, "its constant meets the wrong axes", "raise_rank"),
    Limit(_BINARY, _swaps_integers, "its first operand is a constant of int32", "use_plain_forms"),
    Limit(_BINARY, _requantises_broadcast, "its quantised operands differ in rank", "raise_rank"),
    Limit(
        " ".join(sorted(ARITHMETIC)),
        lambda node: node.activation != "NONE" and node.output.type.dtype == "INT32",
        "it has a fused activation in int32",
    ),
    Limit(
        "ATAN2",
        lambda node: any(is_stored(v) or v.shape != node.output.shape for v in node.operands),
        "it has a constant or a broadcast",
    ),
    Limit("FULLY_CONNECTED", _flattens, "it flattens its input", "fc_to_rank2"),
    Limit(
        "FULLY_CONNECTED",
        _reshapes_quantised_product,
        "it has quantised weights, and merges the leading axes",
        "fc_to_rank2",
    ),
    Limit(
        "FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D",
        _has_computed_bias,
        "its bias is computed at run time",
        f"{EXPAND_WEIGHTS} decompose_bias",
    ),
    Limit(
        "FULLY_CONNECTED",
        lambda node: not is_stored(node.input(1)) and Layer(node).bias,
        "it has a bias, and its weights are computed at run time",
        "decompose_bias",
    ),
    Limit(
        "CONV_2D DEPTHWISE_CONV_2D",
        lambda node: not is_stored(node.input(1)) and _has_groups(node),
        "it has groups or a depth multiplier, and its weights are computed at run time",
        f"{EXPAND_WEIGHTS} decompose_grouped_conv",
    ),
    Limit(
        "CONV_2D",
        lambda node: node.input(1).type.dtype == "INT8" and _has_strided_point_kernel(node),
        "it has 1x1 weights of int8 and a stride",
        "decompose_stride",
    ),
    Limit(
        "DEPTHWISE_CONV_2D",
        lambda node: _has_groups(node) and _has_strided_point_kernel(node),
        "it has 1x1 weights, a depth multiplier and a stride",
        "decompose_stride",
    ),
    Limit(
        "TRANSPOSE_CONV",
        _crops_elsewhere,
        "its SAME padding would be cropped from the wrong side",
        "decompose_cropping",
    ),
    Limit(_PADS, _pads_wrong_axes, "it has rank 3 and a first axis above 1", "raise_rank"),
    Limit("SOFTMAX", lambda node: node.output.type.rank == 1, "it reads a vector", "raise_rank"),
    Limit("REVERSE_V2", _reverses_ragged_channels, "it reverses the channels", "decompose_reverse"),
    Limit("CUMSUM", _is_unusual_cumsum, "it is exclusive or reversed"),
    Limit("CUMSUM TRANSPOSE", _has_negative(1), "an axis is negative", "use_plain_forms"),
    Limit(
        "CUMSUM",
        lambda node: ints(node.input(1)) == (0,) and node.output.type.rank < RANK,
        "it runs along the first axis",
        "raise_rank",
    ),
    Limit(
        "LEAKY_RELU",
        lambda node: not 0 <= node.options["alpha"] <= 1,
        "its slope is not between 0 and 1",
        "decompose_leaky_relu compute_in_float",
    ),
    Limit(" ".join(sorted(SPLITTING)), fault_of, fault_of, replacing),
    Limit(" ".join(sorted(READERS)), fault_of, fault_of, "copy_input"),
    Limit(
        "CONCATENATION",
        lambda node: len(node.inputs) == 1 and planned_shape(node.output)[:1] == (1,),
        "it has one input",
        "remove_identities",
    ),
    Limit(
        "TOPK_V2", lambda node: node.input(0).shape[-1] % 4, "its rows are no multiple of 4 long"
    ),
    Limit("ARG_MAX", _searches_ragged_channels, "its rows are no multiple of 4 long", "raise_rank"),
    Limit("POW", _has_whole_exponent, "a negative base has a whole exponent", "decompose_square"),
    Limit(
        "MAXIMUM MINIMUM",
        lambda node: node.input(0).type.quant != node.input(1).type.quant,
        "its operands differ in scale, which the CPU ignores",
    ),
    Limit(
        f"{_BINARY} GATHER SELECT SELECT_V2",
        lambda node: any(v.is_constant and v.type.dtype == "INT16" for v in node.operands),
        "it has a constant of int16",
    ),
    Limit(
        "DEPTHWISE_CONV_2D EMBEDDING_LOOKUP",
        lambda node: is_hybrid(node) and _has_one_scale(node),
        "its weights have one scale for all channels",
        f"use_plain_forms {EXPAND_WEIGHTS}",
    ),
    Limit(
        "CAST",
        lambda node: node.input(0).type.dtype == "INT16" and "INT8" in node.output.type.dtype,
        "it narrows int16, which the CPU wraps round",
    ),
    Limit(_PADS, _adds_a_batch, "it pads a batch of one"),
    Limit(
        "PACK SELECT SELECT_V2",
        lambda node: any(map(is_packed, node.operands)),
        "an operand is a float16 constant",
        EXPAND_WEIGHTS,
    ),
    Limit("SELECT_V2", _misaligns_condition, "its condition meets the wrong axes", "raise_rank"),
    Limit(
        "ONE_HOT", _is_unusual_one_hot, "its indices are no vector or matrix", "decompose_one_hot"
    ),
    Limit(
        "EMBEDDING_LOOKUP",
        lambda node: node.input(1).type.rank != 2 or not node.output.type.is_float,
        "its table is no matrix, or its result is quantised",
        "lower_to_gather",
    ),
]
FAULTS = [limit._replace(is_silent=True) for limit in _WRONG]
