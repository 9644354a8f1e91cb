"""Exact substitutes for operators and types that onert lacks."""

from __future__ import annotations

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, TensorType, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import margins_of
from circlepass.ops.table import BOUNDS, COMPARISONS, MOVES_DATA
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied

# Their results do not depend on whether the numbers are stored signed.
SIGN_BLIND = MOVES_DATA | COMPARISONS | BOUNDS | {"QUANTIZE", "MAX_POOL_2D"}
SIGN_BLIND |= {"ARG_MAX", "ARG_MIN", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"}
_SHIFT = 128


@rule(lambda activation: any_activation(SIGN_BLIND, activation), quantized=True)
def compute_in_uint8(node: Node) -> list[Operand]:
    """Run an int8 operator that only moves, compares or rounds numbers in uint8, exactly.

    A QUANTIZE on each side shifts the stored numbers by 128.
    """
    tensors = [value.type for value in node.operands + node.outputs]
    require(any(each.dtype == "INT8" for each in tensors), "it has no int8 tensor")
    if node.op == "QUANTIZE":
        require(not _is_shift(*tensors), "it only shifts between int8 and uint8")
    operands = [_unsigned_operand(value) for value in node.operands]
    term = reapplied(node, *operands).typed(*(_unsigned(value.type) for value in node.outputs))
    return [
        op.QUANTIZE(result).typed(old.type) if old.type.dtype == "INT8" else result
        for result, old in zip(term.results(), node.outputs)
    ]


def _is_shift(first: TensorType, second: TensorType) -> bool:
    return first.dtype != second.dtype and _unsigned(first) == _unsigned(second)


def _unsigned(tensor: TensorType) -> TensorType:
    if tensor.dtype != "INT8":
        return tensor
    quant = known(tensor.quant, "an int8 tensor has no scale")
    require(quant.per_tensor, "it has a scale per channel")
    shifted = quant._replace(zero_point=(quant.zero_point[0] + _SHIFT,))
    return tensor._replace(dtype="UINT8", quant=shifted)


def _unsigned_operand(value: Value) -> Operand:
    wanted = _unsigned(value.type)
    if wanted == value.type:
        return value
    if value.array is not None:
        shifted = (value.array.astype(np.int16) + _SHIFT).astype(np.uint8)
        return Value.constant(shifted, quant=wanted.quant)
    node = value.made_by("QUANTIZE")
    if node is not None and not node.pinned and node.input(0).type == wanted:
        return node.input(0)
    return op.QUANTIZE(value).typed(wanted)


@rule(lambda x, size: op.RESIZE_NEAREST_NEIGHBOR(x, size), quantized=True)
def lower_to_gather(x: Value, size: Value, node: Node) -> Operand:
    """Replace RESIZE_NEAREST_NEIGHBOR, MIRROR_PAD and EMBEDDING_LOOKUP with GATHER."""
    sizes = known(ints(size), "its size is computed at run time")
    require(x.type.rank == 4 and len(sizes) == 2 and min(sizes) > 0, "it does not resize an image")
    require(UNKNOWN not in x.shape[1:3], "the size of its input is open")
    picks = {axis: _nearest(x.shape[axis], sizes[axis - 1], node) for axis in (1, 2)}
    return _gathered(x, picks, node)


def _nearest(before: int, after: int, node: Node) -> Array:
    """In float32, as the kernel rounds."""
    corners = node.options["align_corners"]
    ends = int(corners and after > 1)
    scale = np.float32(before - ends) / np.float32(after - ends)
    offset = np.float32(0.5 if node.options["half_pixel_centers"] else 0)
    places = ((np.arange(after, dtype=np.float32) + offset) * scale).astype(np.float64)
    return np.asarray(np.clip(np.floor(places + 0.5 * corners), 0, before - 1))


@lower_to_gather.also(lambda x, amounts: op.MIRROR_PAD(x, amounts), quantized=True)
def _mirror_pad(x: Value, node: Node) -> Operand:
    margins = known(margins_of(node), "its amounts are computed at run time, or do not fit")
    pairs = {axis: pair for axis, pair in enumerate(margins) if any(pair)}
    require(all(min(pair) >= 0 for pair in margins), "its amounts do not fit")
    require(all(x.shape[axis] > 0 for axis in pairs), "a padded axis is open")
    mode = node.options["mode"].lower()
    picks = {axis: np.pad(np.arange(x.shape[axis]), pair, mode) for axis, pair in pairs.items()}
    return _gathered(x, picks, node)


@lower_to_gather.also(lambda indices, table: op.EMBEDDING_LOOKUP(indices, table), quantized=True)
def _embedding_lookup(indices: Value, table: Value, out: Value) -> Operand:
    require(table.type.dtype == out.type.dtype, "it also dequantises its table")
    return op.GATHER(table, indices, axis=0)


def _gathered(x: Operand, picks: dict[int, Array], node: Node) -> Operand:
    require(x.type.quant == node.output.type.quant, "it changes the scale")
    for axis, indices in picks.items():
        x = op.GATHER(x, indices.astype(np.int32), axis=axis)
    return x


@rule(lambda x, axes: op.REDUCE_MIN(x, axes) | op.CEIL(x))
def lower_by_negation(x: Value, axes: Value | None, node: Node) -> Operand:
    """Replace REDUCE_MIN with REDUCE_MAX, and CEIL with FLOOR, between two NEGs."""
    require(x.type.is_float, "the least integer has no negative")
    if axes is None:
        return -op.FLOOR(-x)
    largest = op.REDUCE_MAX(-x, axes, keep_dims=node.options["keep_dims"])
    return -largest.typed(node.output.type)
