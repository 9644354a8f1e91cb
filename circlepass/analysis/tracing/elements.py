"""Follows elements of a tensor back through the operators that only move them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np

from circlepass.analysis.tracing.axes import carried_axes
from circlepass.ir import UNKNOWN, Array, Node, Shape, Value
from circlepass.ir.dims import concrete
from circlepass.ops.constants import real_values, uniform_value
from circlepass.ops.kernels import KERNELS, moved
from circlepass.ops.table import (
    COPIES,
    JOINS,
    SELECTS,
    SLICES,
    VIEWS,
    has_effects,
    position_of,
)

OPEN_SIZE = 7  # the least that stands for an open dimension; above 1, so that a transposition shows
MAX_TRACED_SIZE = 1 << 23

MOVES = COPIES & KERNELS.keys()


class Elements:
    """Some elements of a value, arranged as a matrix: `index` holds their flat positions."""

    __slots__ = ("_key", "index", "value")

    def __init__(self, value: Value, index: Array) -> None:
        self.value, self.index = value, index
        self._key = (value, index.shape, index.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elements) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def width(self) -> int:
        return int(self.index.shape[1])

    def columns(self, start: int, stop: int) -> Elements:
        return Elements(self.value, self.index[:, start:stop])


class Selection(NamedTuple):
    """For each row: `taken` where the condition's truth value is `holds`, and else `skipped`."""

    condition: Elements  # one column
    holds: bool
    taken: Elements
    skipped: Elements


def is_plain(node: Node) -> bool:
    """It has no effects, and its results are unquantised and of known rank."""
    return not has_effects(node) and all(v.type.ranked and not v.type.quant for v in node.outputs)


def keeps_order(node: Node) -> bool:
    """Its result has the elements of its first operand, in their order."""
    return node.op in VIEWS or (
        node.op == "CAST" and node.input(0).type.dtype == node.output.type.dtype
    )


def moved_operands(node: Node) -> list[Value]:
    """The operands whose elements the node passes on unchanged, if that is all that it does."""
    if not (node.op in MOVES or keeps_order(node)) or node.activation != "NONE":
        return []
    if not is_plain(node):
        return []
    return node.operands if node.op in JOINS else [node.input(position_of(node.op, "x"))]


def filled_with(value: Value) -> float | None:
    """The number in every element: of a constant, or of a tensor made to a shape at run time."""
    node = value.made_by("FILL", "ZEROS_LIKE", "BROADCAST_TO", "TILE", *VIEWS)
    if node is None or not is_plain(node):
        return uniform_value(value)
    return 0.0 if node.op == "ZEROS_LIKE" else filled_with(node.input(int(node.op == "FILL")))


def open_size_for(nodes: Iterable[Node]) -> int:
    """One that shares no factor with a fixed size beside an open one, and so acts as a symbol.

    Seven units of an open batch could otherwise trade places with it unseen.
    """
    shapes = (value.shape for node in nodes for value in node.outputs if UNKNOWN in value.shape)
    fixed = math.prod({dim for shape in shapes for dim in shape if dim > 0})
    return next(size for size in count(OPEN_SIZE) if math.gcd(size, fixed) == 1)


class Tracer:
    """Runs the operators on the elements' positions. Every open dimension gets one size."""

    def __init__(self, open_size: int = OPEN_SIZE) -> None:
        self.open_size = open_size
        self._positions = np.arange(0)
        self._maps: dict[Node, list[Array] | None] = {}
        self._origins: dict[Elements, Elements] = {}
        self._copies: dict[Elements, list[Elements]] = {}

    def shape(self, value: Value) -> Shape:
        return concrete(value.shape, self.open_size) if UNKNOWN in value.shape else value.shape

    def size(self, value: Value) -> int:
        return math.prod(self.shape(value))

    def whole(self, value: Value, width: int | None = None) -> Elements:
        """All of a value, in rows of `width`, by default its last dimension."""
        width = width or (1, *self.shape(value))[-1] or 1
        return Elements(value, np.arange(self.size(value)).reshape(-1, width))

    def is_whole(self, elements: Elements) -> bool:
        return np.array_equal(elements.index.ravel(), np.arange(self.size(elements.value)))

    def path(self, elements: Elements) -> list[Elements]:
        """The same numbers in each value that they came through, the latest first."""
        path = [elements]
        while (earlier := self._before(path[-1])) is not None:
            path.append(earlier)
        return path

    def origin(self, elements: Elements) -> Elements:
        if elements not in self._origins:
            path = self.path(elements)
            self._origins[elements] = path[-1]
            self._copies.setdefault(path[-1], []).extend(reversed(path))
        return self._origins[elements]

    def copies(self, elements: Elements) -> list[Elements]:
        """The origin, and every other place where its numbers have been met so far."""
        return self._copies[self.origin(elements)]

    def numbers(self, elements: Elements) -> Array | None:
        """What the elements hold, if they are constant."""
        origin = self.origin(elements)
        array = real_values(origin.value)
        if array is not None:
            return np.asarray(array.ravel()[origin.index])
        fill = filled_with(origin.value)
        return None if fill is None else np.full(origin.index.shape, fill)

    def broadcast(self, elements: Elements, operand: Value) -> Elements | None:
        """The elements of an elementwise operator's operand that give these of its result."""
        own, wanted = self.shape(operand), self.shape(elements.value)
        if own == wanted:
            return Elements(operand, elements.index)
        try:
            return Elements(operand, np.broadcast_to(self._at(own), wanted).flat[elements.index])
        except ValueError:
            return None

    def selections(self, elements: Elements) -> Iterator[Selection]:
        """Both ways to read the elements, if they come from a choice that is made row by row."""
        origin = self.origin(elements)
        node = origin.value.made_by(*SELECTS)
        if node is None or not is_plain(node):
            return
        condition, first, second = (self.broadcast(origin, value) for value in node.operands)
        if node.op == "SELECT" and node.input(0).type.rank == 1 < node.output.type.rank:
            row = math.prod(self.shape(node.output)[1:])  # it then picks along the first axis
            condition = Elements(node.input(0), origin.index // row)
        if condition is None or first is None or second is None:
            return
        condition, first, second = map(self.origin, (condition, first, second))
        if (condition.index == condition.index[:, :1]).all():
            yield Selection(condition.columns(0, 1), True, first, second)
            yield Selection(condition.columns(0, 1), False, second, first)

    def _before(self, elements: Elements) -> Elements | None:
        value, node = elements.value, elements.value.producer
        if node is None or not (sources := moved_operands(node)):
            return None
        if keeps_order(node):
            fits = sources[0].type.ranked and self.size(sources[0]) == self.size(value)
            return Elements(sources[0], elements.index) if fits else None
        if node not in self._maps:
            self._maps[node] = self._map(node, sources)
        maps = self._maps[node]
        if maps is None:
            return None
        index = maps[node.outputs.index(value)].flat[elements.index]
        for source in sources:  # joined operands are numbered one after the other
            if index.min() < self.size(source):
                return Elements(source, index) if index.max() < self.size(source) else None
            index = index - self.size(source)
        return None

    def _map(self, node: Node, sources: list[Value]) -> list[Array] | None:
        """For each result, the position that each of its elements came from."""
        sizes = [self.size(source) for source in sources]
        if max(sum(sizes), self.size(node.output)) > MAX_TRACED_SIZE or _cuts_open_axis(node):
            return None
        starts = iter(accumulate(sizes, initial=0))
        inputs = [
            self._at(self.shape(value), next(starts)) if value in sources else value.array
            for value in node.operands
        ]
        maps = moved(node, inputs) or []
        return maps if [m.shape for m in maps] == list(map(self.shape, node.outputs)) else None

    def _at(self, shape: Shape, start: int = 0) -> Array:
        stop = start + math.prod(shape)
        if stop > len(self._positions):
            self._positions = np.arange(2 * stop)
        return self._positions[start:stop].reshape(shape)


def _cuts_open_axis(node: Node) -> bool:
    """What holds for one size of an open dimension must hold for all."""
    source = moved_operands(node)[0].type
    if any(value.type.unknown_dims != source.unknown_dims for value in node.outputs):
        return True
    if source.is_static or node.op not in SLICES:
        return not source.ranked
    carried = carried_axes(node)
    return any(dim == UNKNOWN and axis not in carried for axis, dim in enumerate(source.shape))
