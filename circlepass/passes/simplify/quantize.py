"""QUANTIZE and DEQUANTIZE operators that undo or repeat each other."""

from __future__ import annotations

from circlepass.ir import Node, TensorType, Value
from circlepass.ops.quantization import Grid, grid_of
from circlepass.ops.table import LAYOUT, SLICES
from circlepass.rewrite import Context, Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied

_MAX_RESCALE = 128  # XNNPACK takes no more; the builtin kernels overflow from 2**15 on
# What one QUANTIZE can convert.
_CONVERSIONS = {
    "FLOAT32": ("INT8", "UINT8", "INT16"),
    "INT8": ("INT8", "UINT8"),
    "UINT8": ("INT8", "UINT8"),
    "INT16": ("INT8", "INT16"),
}


def _grid(tensor: TensorType) -> Grid:
    require(tensor.dtype in ("INT8", "UINT8", "INT16"), f"it holds {tensor.dtype.lower()}")
    return known(grid_of(tensor), "it has a scale per channel, or none")


def _holds(wide: TensorType, narrow: TensorType) -> bool:
    """Whether every number of `narrow` is one of `wide`."""
    if wide.dtype == "FLOAT32" or narrow.dtype == "FLOAT32":
        return wide.dtype == "FLOAT32"
    return _grid(wide).step == _grid(narrow).step and _grid(wide).spans(_grid(narrow))


def _is_alike(first: TensorType, second: TensorType) -> bool:
    return (first.dtype, first.quant) == (second.dtype, second.quant)


@rule(lambda x: op.QUANTIZE(x), quantized=True)
def remove_redundant_quantize(x: Value, out: Value) -> Value:
    """Drop a QUANTIZE that changes nothing, and shorten chains of QUANTIZE and DEQUANTIZE.

    The result is exact or within one step. The default pipeline accepts that step only at an
    output, where no later operator can amplify it.
    """
    require(_is_alike(x.type, out.type), "it changes the type or the scale")
    return x


@remove_redundant_quantize.also(
    lambda x, middle: op.QUANTIZE(middle @ op(["QUANTIZE", "DEQUANTIZE"])(x)),
    quantized=True,
    shared=True,
)
def _skip_middle(x: Value, middle: Value, node: Node, out: Value, ctx: Context) -> Operand:
    is_lossless = _holds(middle.type, x.type)
    if is_lossless and _is_alike(x.type, out.type):
        return x
    require(out.type.dtype in _CONVERSIONS.get(x.type.dtype, ()), "no one operator converts that")
    require(len(middle.uses) == 1, "the tensor between them has another user")
    if x.type.dtype != "FLOAT32":
        is_safe = _grid(x.type).step <= _MAX_RESCALE * _grid(out.type).step
        require(is_safe, "an integer kernel could overflow between scales so far apart")
    if not is_lossless:
        first, last = _grid(middle.type), _grid(out.type)
        require(first.step <= last.step and first.spans(last), "the first one loses information")
    is_exact = _holds(out.type, middle.type) or (is_lossless and _holds(out.type, x.type))
    is_last = out.is_output and len(out.uses) == 1 and node.graph in ctx.model.entries
    require(
        is_exact or is_last or not ctx.policy.keeps_rounding,
        "later operators could amplify the rounding",
    )
    return op.QUANTIZE(x).typed(out.type)


@remove_redundant_quantize.also(
    lambda x, middle: op.DEQUANTIZE(middle @ op.QUANTIZE(x)), quantized=True
)
def _dequantize_directly(x: Value, middle: Value, out: Value) -> Operand:
    require(_holds(middle.type, x.type), "the rounding between them changes the numbers")
    return op.DEQUANTIZE(x).typed(out.type)


@remove_redundant_quantize.also(
    lambda x, moved: op.QUANTIZE(moved @ op(LAYOUT | SLICES)(op.DEQUANTIZE(x), ...)), quantized=True
)
def _move_quantized(x: Value, moved: Value, out: Value) -> Operand:
    require(_grid(x.type) and _is_alike(x.type, out.type), "it changes the type or the scale")
    move: Node = known(moved.producer, "it has no producer")
    return reapplied(move, x, *move.inputs[1:]).typed(out.type)
