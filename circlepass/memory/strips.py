"""Computes a run of layers a few rows at a time, so that no tensor between them exists whole.

Each strip asks the last layer for some rows, which asks the one before it, and so on. The same
kernels compute each number from the same operands, so no bit changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from circlepass.formats.tensors import planned_shape
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.memory.lifetimes import ALIGNMENT, byte_size
from circlepass.ops.indexing import margins_of
from circlepass.ops.options import default_options
from circlepass.ops.table import CONVOLUTIONS, ELEMENTWISE, POOLS, has_effects, is_well_formed
from circlepass.ops.windows import Window, windows_of

MAX_PARTS = 10  # of a CONCATENATION in TFLite Micro
_WINDOWED = CONVOLUTIONS | POOLS
_PADS = ("PAD", "PADV2")
_DTYPES = ("FLOAT32", "INT8", "INT16")  # SLICE, PAD and CONCATENATION take all of them

Rows = tuple[int, int]  # the first, and the one after the last


class Overlap(Enum):
    """What becomes of the rows that two strips both need."""

    KEPT_AND_PADDED = 0  # no multiplication is added, but a PAD copies each convolution's input
    KEPT = 1  # a convolution pads for itself, and its rows at a strip's edge are thrown away
    RECOMPUTED = 2  # the fewest operators


class _Piece(NamedTuple):
    tensor: Value
    origin: int  # the row of the whole that its first row stands for
    rows: Rows  # those that are right


class _Step(NamedTuple):
    """How an operator gives some rows."""

    reads: Rows
    gives: Rows
    padding: Rows | None = None  # rows of padding to add, where that is not as in the original


def strip_axis(node: Node) -> int | None:
    """Down the image, or across if it is one row, as audio is. None if it cannot be cut."""
    is_known = node.op in _WINDOWED | ELEMENTWISE or node.op in (*_PADS, "CONCATENATION")
    if not is_known or not is_well_formed(node) or has_effects(node) or not _is_image(node.output):
        return None
    shape = node.output.shape
    axis = 1 if shape[1] > 1 else 2
    cut = _cut_operands(node, axis)
    if shape[axis] < 2 or not cut or not all(_is_image(v) and not v.is_constant for v in cut):
        return None
    if node.op == "CONCATENATION":
        return None if node.options["axis"] % 4 == axis else axis
    if node.op in ELEMENTWISE:
        return axis
    has_constants = all(value.is_constant for value in node.operands[1:])
    return axis if has_constants and (node.op in _WINDOWED or margins_of(node)) else None


def _is_image(value: Value) -> bool:
    tensor = value.type
    is_plain = tensor.dtype in _DTYPES and not tensor.has_many_scales
    if not (is_plain and tensor.rank == 4 and min(tensor.shape[1:]) > 0):
        return False
    return tensor.shape[0] != UNKNOWN or planned_shape(value)[0] == 1


def _cut_operands(node: Node, axis: int) -> list[Value]:
    """The others are weights, or are broadcast along the axis."""
    if node.op in ELEMENTWISE:
        return [v for v in node.operands if (1, 1, 1, 1, *v.shape)[axis - 4] != 1]
    return node.operands if node.op == "CONCATENATION" else node.operands[:1]


def in_strips(
    nodes: Sequence[Node], results: Collection[Value], count: int, overlap: Overlap, upwards: bool
) -> list[Node]:
    """Operators, in no graph yet, that give `results`. All `nodes` have one `strip_axis`."""
    strips = _Strips(nodes, overlap)
    for index in sorted(range(count), reverse=upwards):
        heights = ((value, value.shape[strips.axis]) for value in results)
        strips.compute({v: (h * index // count, h * (index + 1) // count) for v, h in heights})
    for value in results:
        strips.join(strips.parts(value, (0, value.shape[strips.axis])), value)
    return strips.ordered()


class _Strips:
    def __init__(self, nodes: Sequence[Node], overlap: Overlap) -> None:
        self.layers, self.overlap, self.axis = nodes, overlap, strip_axis(nodes[0]) or 1
        self.cut = {node: _cut_operands(node, self.axis) for node in nodes}
        self.pieces: dict[Value, list[_Piece]] = {node.output: [] for node in nodes}
        self.nodes: list[Node] = []
        # A slice is taken as soon as it can be, so that the rest of its source is free sooner.
        self.slices: defaultdict[Value | None, list[Node]] = defaultdict(list)
        self._constants: dict[object, Value] = {}

    def compute(self, wanted: dict[Value, Rows]) -> None:
        steps = []
        for node in reversed(self.layers):
            rows = self._missing(node.output, wanted.get(node.output, (0, 0)))
            if rows[0] < rows[1]:
                steps.append((node, rows, step := self._step(node, rows)))
                for value in self.cut[node]:
                    first, end = wanted.get(value, step.reads)
                    is_empty = first == end
                    hull = min(first, step.reads[0]), max(end, step.reads[1])
                    wanted[value] = step.reads if is_empty else hull
        for node, rows, step in reversed(steps):
            self.pieces[node.output].append(_Piece(self._apply(node, step), step.gives[0], rows))

    def parts(self, value: Value, rows: Rows) -> list[Value]:
        """Tensors that hold these rows between them."""
        whole = [_Piece(value, 0, (0, value.shape[self.axis]))]
        (at, end), parts = rows, []
        while at < end:
            pieces = reversed(self.pieces.get(value, whole))
            piece = next(each for each in pieces if each.rows[0] <= at < each.rows[1])
            stop = min(end, piece.rows[1])
            parts.append(self._slice(piece.tensor, at - piece.origin, stop - at, value))
            at = stop
        return parts

    def join(self, parts: list[Value], result: Value | None = None) -> Value:
        while len(parts) > MAX_PARTS:
            parts = [self.join(parts[i : i + MAX_PARTS]) for i in range(0, len(parts), MAX_PARTS)]
        if len(parts) == 1 and result is None:
            return parts[0]
        result = result or self._like(parts[0], sum(part.shape[self.axis] for part in parts))
        options = {**default_options("CONCATENATION"), "axis": self.axis}
        self.nodes.append(Node("CONCATENATION", parts, [result], options))
        return result

    def ordered(self) -> list[Node]:
        followed = (each for node in self.nodes for each in (node, *self.slices[node.output]))
        return [*self.slices[None], *followed]

    def _missing(self, value: Value, rows: Rows) -> Rows:
        first, end = rows
        for piece in () if self.overlap is Overlap.RECOMPUTED else self.pieces[value]:
            if piece.rows[0] <= first < piece.rows[1]:
                first = piece.rows[1]
            elif piece.rows[0] < end <= piece.rows[1]:
                end = piece.rows[0]
        return first, end

    def _step(self, node: Node, rows: Rows) -> _Step:
        if node.op in _WINDOWED:
            window, length = windows_of(node)[self.axis - 1], node.input(0).shape[self.axis]
            is_same = node.options["padding"] == "SAME"
            pads = self.overlap is Overlap.KEPT_AND_PADDED and node.op in CONVOLUTIONS
            return _window_step(window, length, rows, is_same, pads and window.extent > 1)
        if node.op not in _PADS:
            return _Step(rows, rows)
        before, length = (margins_of(node) or ())[self.axis][0], node.input(0).shape[self.axis]
        first = min(max(rows[0] - before, 0), length - 1)  # at least one row is read
        end = min(max(rows[1] - before, first + 1), length)
        gives = min(rows[0], first + before), max(rows[1], end + before)
        return _Step((first, end), gives, (first + before - gives[0], gives[1] - end - before))

    def _apply(self, node: Node, step: _Step) -> Value:
        cut = {v: self.join(self.parts(v, step.reads)) for v in dict.fromkeys(self.cut[node])}
        inputs = [value and cut.get(value, value) for value in node.inputs]
        result = self._like(node.output, step.gives[1] - step.gives[0])
        options: Mapping[str, Any] = node.options
        if step.padding and node.op in _PADS:
            inputs[1] = self._margins(margins_of(node) or (), step.padding)
        elif step.padding:
            inputs[0] = self._padded(cut[node.input(0)], node, step.padding)
            options = {**options, "padding": "VALID"}
        self.nodes.append(made := Node(node.op, inputs, [result], options))
        made.version, made.origins = node.version, node.origins
        return result

    def _padded(self, x: Value, convolution: Node, rows: Rows) -> Value:
        sizes = zip(windows_of(convolution), x.shape[1:3], convolution.output.shape[1:3])
        margins = [(0, 0), *(window.padding(*lengths) for window, *lengths in sizes), (0, 0)]
        margins[self.axis] = rows
        if not any(map(any, margins)):
            return x
        result = Value(x.type.with_shape(dim + sum(m) for dim, m in zip(x.shape, margins)))
        self.nodes.append(Node("PAD", [x, self._margins(margins, rows)], [result], {}))
        return result

    def _margins(self, margins: Sequence[Rows], rows: Rows) -> Value:
        return self._constant((*margins[: self.axis], rows, *margins[self.axis + 1 :]))

    def _slice(self, x: Value, first: int, count: int, whole: Value) -> Value:
        height = x.shape[self.axis]
        if count == height:
            return x
        result = self._like(x, count)
        begin = tuple(first * (axis == self.axis) for axis in range(4))
        node = Node("SLICE", [x, self._constant(begin), self._constant(result.shape)], [result], {})
        if whole in self.pieces:
            self.slices[x].append(node)
        elif byte_size(x) // height % ALIGNMENT == 0 and max(x.shape[: self.axis]) <= 1:
            self.slices[None].append(node)  # a plan leaves it where it is
        else:
            self.nodes.append(node)
        return result

    def _like(self, value: Value, height: int) -> Value:
        shape = value.shape
        return Value(
            value.type._replace(shape=(*shape[: self.axis], height, *shape[self.axis + 1 :]))
        )

    def _constant(self, numbers: tuple[object, ...]) -> Value:
        if numbers not in self._constants:
            self._constants[numbers] = Value.constant(np.array(numbers, np.int32))
        return self._constants[numbers]


@cache
def _window_step(window: Window, length: int, rows: Rows, is_same: bool, pads: bool) -> _Step:
    before = window.padding(length, window.places(length, "SAME"))[0] if is_same else 0
    low = rows[0] * window.stride - before
    high = (rows[1] - 1) * window.stride - before + window.extent
    reads = max(low, 0), min(high, length)
    if not is_same:
        return _Step(reads, rows)
    if pads:
        return _Step(reads, rows, (reads[0] - low, high - reads[1]))
    # SAME padding follows the length, so a few more rows may have to put the windows in place.
    for above, below in sorted(product(range(window.stride), repeat=2), key=sum):
        first, end = max(reads[0] - above, 0), min(reads[1] + below, length)
        count = window.places(end - first, "SAME")
        origin, shift = divmod(
            first + before - window.padding(end - first, count)[0], window.stride
        )
        if not shift and origin <= rows[0] and rows[1] <= origin + count:
            return _Step((first, end), (origin, origin + count))
    return _Step((0, length), (0, window.places(length, "SAME")))
