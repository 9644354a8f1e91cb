"""Forms that Qualcomm's compiler takes, and for which the emulator gives other values."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.ops.quantization import grid_of
from circlepass.ops.table import position_of
from circlepass.ops.windows import windows_of
from circlepass.targets.limits import is_hybrid
from circlepass.targets.replacers import FOLD
from circlepass.targets.target import Limit

TO_SLICES = "split_to_slices decompose_split_v"
_VECTOR = 32  # channels that the NPU computes together
_MAX_WINDOW = 8


def _needs_its_clamp(node: Node) -> bool:
    """Whether a RELU6 on a quantised operator does more than the range of the result."""
    grid = grid_of(node.output.type)
    is_wider = grid is not None and (grid.low < -grid.step or grid.high > 6 + grid.step)
    is_apart = node.op == "RELU6" and node.input(0).made_by("ADD", "SUB", "MUL") is not None
    return is_wider and (is_apart or node.activation == "RELU6")


def _is_odd_average(node: Node) -> bool:
    if not node.output.type.is_float or node.options["padding"] != "SAME":
        return False
    axes = zip(windows_of(node), node.input(0).shape[1:3])
    return any(
        w.stride == 1 and (w.size == 2 or w.size > _MAX_WINDOW or 1 < length < w.size == 3)
        for w, length in axes
    )


def _is_odd_first_layer(node: Node) -> bool:
    windows, depth = windows_of(node), node.input(0).shape[-1:]
    is_wide = all(w.stride == 2 for w in windows) and any(w.size > _MAX_WINDOW for w in windows)
    return node.output.type.is_float and is_wide and (0,) < depth <= (4,)


def _has_odd_depth(node: Node) -> bool:
    shape = node.input(1).shape
    return is_hybrid(node) and len(shape) == 2 and shape[0] > _VECTOR and shape[1] % 4 > 0


def _splits_gates(node: Node) -> bool:
    x = node.input(position_of(node.op, "x"))
    curve = x.made_by("LOGISTIC", "TANH", "GELU", "HARD_SWISH")
    if not (x.type.is_float and x.shape and curve and curve.input(0).made_by("ADD")):
        return False
    return all((_VECTOR,) <= part.shape[-1:] < x.shape[-1:] for part in node.outputs)


def _gathers_matrices_by_a_grid(node: Node) -> bool:
    """As in the interpolation of a vision transformer's position table."""
    x, indices = node.input(0).shape, node.input(1).shape
    return len(indices) > 2 and len(x) - indices[-1] > 1


def _reads_int8_volume(node: Node) -> bool:
    x = node.input(0)
    return x.producer is None and (x.type.dtype, x.type.rank) == ("INT8", 5)


_WRONG = [
    Limit(
        "ADD SUB MUL RELU6",
        _needs_its_clamp,
        "its RELU6 is narrower than its quantised range",
        "compute_in_float",
    ),
    Limit(
        "AVERAGE_POOL_2D",
        _is_odd_average,
        "it pads a window of 2, or of more than 8, at stride 1",
        "pad_average_pool",
    ),
    Limit(
        "CONV_2D",
        _is_odd_first_layer,
        "a window above 8 moves by 2 over at most 4 channels",
        "pad_channels",
    ),
    Limit(
        "FULLY_CONNECTED",
        _has_odd_depth,
        "the depth of its int8 weights is no multiple of 4",
        "pad_channels expand_quantized_weights",
    ),
    Limit(
        "SPLIT SPLIT_V",
        _splits_gates,
        f"it splits an activated sum into parts of {_VECTOR} channels or more",
        TO_SLICES,
    ),
    Limit(
        "TRANSPOSE_CONV",
        _needs_its_clamp,
        "its RELU6 is narrower than its quantised range",
        "decompose_transpose_conv",
    ),
    Limit(
        "GATHER_ND",
        _gathers_matrices_by_a_grid,
        "a grid of indices picks matrices",
        f"{FOLD} decompose_gather_nd",
    ),
    Limit(
        "LEAKY_RELU",
        lambda node: node.output.type.quant and node.options["alpha"] < 0,
        "it is quantised and its slope is negative",
        "compute_in_float",
    ),
    Limit(
        "PRELU",
        lambda node: node.input(0).shape != node.output.shape,
        "it broadcasts its input",
        "decompose_leaky_relu",
    ),
    Limit("RESHAPE", _reads_int8_volume, "it reads an int8 input of rank 5"),
]
FAULTS = [limit._replace(is_silent=True) for limit in _WRONG]
