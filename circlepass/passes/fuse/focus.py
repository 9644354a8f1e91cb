"""conv(space_to_depth(x, b), w, stride s) = conv(x, depth_to_space(w, b), stride s * b)

YOLO's focus layer is such a SPACE_TO_DEPTH, spelt with slices or gathers and in its own order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from circlepass.analysis.linear import Layer
from circlepass.analysis.tracing.elements import MAX_TRACED_SIZE
from circlepass.ir import Array, Graph, Node, Value
from circlepass.ops.kernels import moved
from circlepass.ops.table import JOINS, LAYOUT, SLICES
from circlepass.ops.windows import windows_of
from circlepass.rewrite import Context, Declined, Operand, graph_pass, known, op, require
from circlepass.rewrite.inline import altered

MAX_MOVES = 64
_MOVES = LAYOUT | SLICES | JOINS | {"GATHER", "GATHER_ND"}


class _Focus(NamedTuple):
    axes: Sequence[int]  # the permutation that makes an image of the source
    block: int
    channels: Array  # for each of the convolution's, the one that SPACE_TO_DEPTH would give


@graph_pass()
def fuse_focus(graph: Graph, ctx: Context) -> None:
    """Fold a space-to-depth rearrangement, such as YOLO's focus layer, into the next CONV_2D.

    Its kernel and its stride grow by the block size, and it keeps its number of weights.
    """
    for node in graph.nodes:
        if node.op == "CONV_2D" and node.graph and (source := _source_of(node.input(0))):
            with ctx.attempt(node):
                focus = _focus(source, node.input(0))
                ctx.replace(node, {node.output: _widened(node, source, focus)})


def _moved_operands(value: Value) -> list[Value]:
    node = value.made_by(*_MOVES)
    if node is None or node.pinned or node.activation != "NONE":
        return []
    operands = node.operands if node.op in JOINS else node.operands[:1]
    return operands if all(each.type.quant == value.type.quant for each in operands) else []


def _source_of(image: Value) -> Value | None:
    """The one tensor that the image's elements come from, if it could be a larger image."""
    seen, pending, sources = set[Value](), [image], set[Value]()
    while pending and len(seen) < MAX_MOVES:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += (operands := _moved_operands(value))
            sources |= set() if operands else {value}
    if pending or len(sources) != 1 or not all(value.type.is_static for value in seen):
        return None
    (source,) = sources
    is_image = source.type.rank == image.type.rank == 4 and source.type.size == image.type.size
    return source if is_image and _layouts(source, image) else None


def _layouts(source: Value, image: Value) -> list[tuple[Sequence[int], int]]:
    """The permutations and block sizes that fit the two shapes."""
    batch, height, width, depth = image.shape
    return [
        (axes, block)
        for block in range(2, math.isqrt(depth) + 1)
        if depth % block**2 == 0
        for axes in permutations(range(4))
        if [source.shape[a] for a in axes]
        == [batch, height * block, width * block, depth // block**2]
    ]


def _focus(source: Value, image: Value) -> _Focus:
    require(0 < source.type.size <= MAX_TRACED_SIZE, "its input is too large to trace")
    numbered = np.arange(source.type.size, dtype=np.int32).reshape(source.shape)
    found = _positions(image, {source: numbered})
    batch, height, width, _ = image.shape
    for axes, block in _layouts(source, image):
        blocks = numbered.transpose(axes).reshape(batch, height, block, width, block, -1)
        wanted = blocks.transpose(0, 1, 3, 2, 4, 5).reshape(image.shape)
        channels = np.argsort(wanted[0, 0, 0])[np.argsort(np.argsort(found[0, 0, 0]))]
        if np.array_equal(found, wanted[..., channels]):
            return _Focus(axes, block, channels)
    raise Declined("its input is rearranged, but not from space to depth")


def _positions(value: Value, found: dict[Value, Array]) -> Array:
    """Where in the source each element lies."""
    if value not in found:
        node, data = value.producer, _moved_operands(value)
        assert node is not None
        inputs = [_positions(v, found) if v in data else v.array for v in node.operands]
        (found[value],) = known(moved(node, inputs), "its input is rearranged at run time")
    return found[value]


def _widened(node: Node, source: Value, focus: _Focus) -> Operand:
    block, windows, image = focus.block, windows_of(node), node.input(0)
    require(all(each.dilation == 1 for each in windows), "it is dilated")
    x: Operand = (
        source if list(focus.axes) == [0, 1, 2, 3] else op.TRANSPOSE(source, list(focus.axes))
    )
    sides = zip(windows, image.shape[1:3], node.output.shape[1:3])
    margins = [window.padding(length, count) for window, length, count in sides]
    is_same = all(before == after for before, after in margins)
    if not is_same:
        amounts = [[0, 0], *(block * np.array(margins)).tolist(), [0, 0]]
        padded = op.PAD(x, amounts)
        x = padded.typed(padded.type._replace(quant=image.type.quant))
    return altered(
        node,
        x=x,
        weights=_spread_weights(Layer(node), focus),
        padding=node.options["padding"] if is_same else "VALID",
        stride_h=windows[0].stride * block,
        stride_w=windows[1].stride * block,
    )


def _spread_weights(layer: Layer, focus: _Focus) -> Operand:
    stored, block = layer.stored, focus.block
    array = known(stored.array, "its weights are no plain constant")
    units, height, width, depth = array.shape
    require(depth == len(focus.channels), "it has groups")
    quant = stored.type.quant
    require(not quant or not (quant.details or quant.axis), "its scales are not by output channel")
    ordered = array[..., np.argsort(focus.channels)].reshape(units, height, width, block, block, -1)
    spread = ordered.transpose(0, 1, 3, 2, 4, 5).reshape(units, height * block, width * block, -1)
    weights = Value.constant(spread, quant=quant)
    return weights if stored is layer.weights else op.DEQUANTIZE(weights)
