"""Operators that join, split and rearrange tensors, in terms of the basic ones."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from circlepass.ir import UNKNOWN, Node, Value
from circlepass.passes.legalize.pieces import MAX_PARTS, joined, sliced
from circlepass.passes.legalize.shaping import (
    axes_of,
    constant_ints,
    require_one_scale,
    scaled_like,
    viewed,
)
from circlepass.rewrite import Operand, op, require, rule


@rule(lambda x: op(["SQUEEZE", "EXPAND_DIMS"])(x, ...))
def view_to_reshape(x: Value, out: Value) -> Operand:
    """Replace SQUEEZE and EXPAND_DIMS with RESHAPE."""
    return viewed(x, out.shape)


@rule(lambda: op.PACK(...), quantized=True)
def decompose_pack(node: Node, out: Value) -> Operand:
    """Write PACK as RESHAPE and CONCATENATION."""
    require_one_scale(out, *node.operands)
    axis = node.options["axis"] % out.type.rank
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    return joined([viewed(value, shape) for value in node.operands], axis)


@rule(lambda: op.CONCATENATION(...), quantized=True)
def decompose_concatenation(node: Node, out: Value) -> Operand:
    """Write a CONCATENATION of more than 10 inputs as a tree of smaller ones."""
    require(len(node.inputs) > MAX_PARTS, f"it has at most {MAX_PARTS} inputs")
    require_one_scale(out, *node.operands)
    return joined(node.operands, node.options["axis"])


@rule(lambda x: op.UNPACK(x), aliases=["convert_torch_unbind"])
def unpack_to_split(x: Value, node: Node) -> Operand:
    """Write UNPACK as SPLIT and RESHAPE."""
    count, axis = len(node.outputs), node.options["axis"] % x.type.rank
    parts = op.SPLIT(axis, x, num_splits=count).results() if count > 1 else [x]
    return [viewed(part, value.shape) for part, value in zip(parts, node.outputs)]


@rule(lambda x, sizes, axis: op.SPLIT_V(x, sizes, axis))
def decompose_split_v(x: Value, sizes: Value, axis: Value) -> Operand:
    """Write SPLIT_V as SLICEs."""
    along, lengths = axes_of(axis, x.type.rank)[0], constant_ints(sizes, "sizes")
    if UNKNOWN in lengths:
        require(x.shape[along] != UNKNOWN, "it splits an open dimension")
        lengths = tuple(x.shape[along] - sum(lengths) - 1 if n < 0 else n for n in lengths)
    starts = accumulate(lengths, initial=0)
    return [sliced(x, along, start, n) for start, n in zip(starts, lengths)]


@rule(lambda axis, x: op.SPLIT(axis, x))
def split_to_slices(axis: Value, x: Value, node: Node) -> Operand:
    """Write SPLIT as SLICEs."""
    along = axes_of(axis, x.type.rank)[0]
    require(x.shape[along] != UNKNOWN, "it splits an open dimension")
    length = x.shape[along] // len(node.outputs)
    parts = enumerate(node.outputs)
    return [sliced(x, along, n * length, length) if part.uses else None for n, part in parts]


@rule(lambda x: op(["SPACE_TO_DEPTH", "DEPTH_TO_SPACE"])(x))
def decompose_space_to_depth(x: Value, node: Node, out: Value) -> Operand:
    """Write SPACE_TO_DEPTH and DEPTH_TO_SPACE as RESHAPE and a TRANSPOSE of rank 4."""
    require(x.type.rank == 4 and x.type.is_static, "its shapes are open")
    block, is_to_depth = node.options["block_size"], node.op == "SPACE_TO_DEPTH"
    batch, height, width, depth = (out if is_to_depth else x).shape
    middle = (block, width) if is_to_depth else (width, block)
    blocks = viewed(x, (batch * height, *middle, depth // block))
    return viewed(op.TRANSPOSE(blocks, [0, 2, 1, 3]), out.shape)


@rule(lambda x, block, amounts: op.SPACE_TO_BATCH_ND(x, block, amounts), quantized=True)
def decompose_space_to_batch(x: Value, block: Value, amounts: Value, out: Value) -> Operand:
    """Write SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND as RESHAPE, TRANSPOSE, and PAD or SLICE."""
    sizes, paddings = _block(x, block, amounts)
    padded = scaled_like(op.PAD(x, paddings), x) if np.any(paddings) else x
    cut = [dim for pair in zip(out.shape[1:], sizes) for dim in pair]
    end = len(cut) + 1
    order = [*range(2, end, 2), 0, *range(1, end, 2), end]
    return viewed(op.TRANSPOSE(viewed(padded, (x.shape[0], *cut, x.shape[-1])), order), out.shape)


@decompose_space_to_batch.also(lambda x, block, amounts: op.BATCH_TO_SPACE_ND(x, block, amounts))
def _batch_to_space(x: Value, block: Value, amounts: Value, out: Value) -> Operand:
    sizes, crops = _block(x, block, amounts)
    count = len(sizes)
    order = [count, *(a for i in range(count) for a in (count + 1 + i, i)), 2 * count + 1]
    moved = op.TRANSPOSE(viewed(x, (*sizes, out.shape[0], *x.shape[1:])), order)
    whole = viewed(moved, [dim + sum(crop) for dim, crop in zip(out.shape, crops)])
    return op.SLICE(whole, [crop[0] for crop in crops], list(out.shape)) if np.any(crops) else whole


def _block(x: Value, block: Value, amounts: Value) -> tuple[tuple[int, ...], list[list[int]]]:
    """The block sizes, and the padding or cropping of every axis."""
    sizes, flat = constant_ints(block, "block sizes"), constant_ints(amounts, "amounts")
    require(x.type.is_static, "its shapes are open")
    require(x.type.rank == len(sizes) + 2 and len(flat) == 2 * len(sizes), "its block does not fit")
    return sizes, [[0, 0], *np.reshape(flat, (-1, 2)).tolist(), [0, 0]]
