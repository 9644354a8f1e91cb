"""What the variables of a WHILE are: counters, invariants, scanned inputs and stacked outputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.analysis.tracing.elements import Elements, Tracer, is_plain, keeps_order
from circlepass.ir import Array, Graph, Node, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import Index, slice_index, takes_all
from circlepass.ops.kernels import evaluate
from circlepass.ops.table import SLICES

# Their results change by a fixed amount in each iteration if their operands do.
_LINEAR = frozenset({"ADD", "SUB", "NEG", "CONCATENATION", "PACK", "CAST"})
_LIST_PREFIX = "FlexTensorList"
_LIST_OPERANDS = {"Reserve": 2, "FromTensor": 2, "GetItem": 3, "SetItem": 3, "Stack": 2}
MAX_DEPTH = 32


class Count(NamedTuple):
    """An integer that is start + stride * i in iteration i."""

    start: int
    stride: int


FORWARDS = Count(0, 1)


class Scan(NamedTuple):
    """One position along an axis of a value from outside the loop."""

    sequence: Value
    axis: int
    position: Count


class Write(NamedTuple):
    """One position along the first axis of a variable, or of a TensorList, is set."""

    item: Value
    position: Count


def list_operation(node: Node | None) -> str | None:
    """What a Flex TensorList operator does: Reserve, SetItem, Stack..."""
    if node is None or node.op != "CUSTOM" or len(node.outputs) != 1:
        return None
    _, _, name = str(node.options["custom_code"]).partition(_LIST_PREFIX)
    return name if len(node.operands) == len(node.inputs) == _LIST_OPERANDS.get(name) else None


def unviewed(value: Value) -> Value:
    """The value before any operators that keep its elements in their order."""
    while (node := value.producer) and keeps_order(node) and is_plain(node):
        value = node.input(0)
    return value


def integer_at(value: Value) -> int | tuple[Value, int] | None:
    """An integer tensor's first element: a number, or the tensor and axis whose size it is."""
    if value.type.size < 1:
        return None
    origin = Tracer().origin(Elements(value, np.array([[0]])))
    at, numbers = int(origin.index[0, 0]), ints(origin.value)
    if numbers is not None:
        return numbers[at]
    if (node := origin.value.made_by("SHAPE")) and at < node.input(0).type.rank:
        dim = node.input(0).shape[at]
        return dim if dim >= 0 else (node.input(0), at)
    return None


def _single_position(entry: Index) -> int | None:
    if not isinstance(entry, slice):
        return entry
    is_single = entry.start is not None and (entry.stop, entry.step or 1) == (entry.start + 1, 1)
    return entry.start if is_single else None


class Loop:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.body: Graph = node.options["body"]
        self.cond: Graph = node.options["cond"]
        # The inputs of both graphs that never change, and the values outside that they hold.
        self.outer: dict[Value, Value] = {}
        self._counters: dict[Value, tuple[Array, Array]] = {}  # in the first two iterations
        variables = list(zip(node.operands, self.cond.inputs, self.body.inputs, self.body.outputs))
        for first, tested, before, after in variables:
            if after is before or (unviewed(after) is before and after.type == before.type):
                self.outer[tested] = self.outer[before] = first
        for first, tested, before, after in variables:
            stride = self._stride(before, after)
            if stride is not None and first.array is not None:
                start = first.array
                self._counters[tested] = self._counters[before] = (start, start + stride)

    def _stride(self, before: Value, after: Value) -> int | None:
        node = unviewed(after).made_by("ADD", "SUB")
        if node is None or node.activation != "NONE" or before.type.size != 1:
            return None
        first, second = node.operands[:: -1 if node.op == "ADD" and node.input(1) is before else 1]
        amount = ints(self.outer.get(second, second))
        if first is not before or amount is None or len(amount) != 1:
            return None
        return amount[0] if node.op == "ADD" else -amount[0]

    def count(self, value: Value) -> Count | None:
        pair = self._integers(value)
        if pair is None or pair[0].size != 1:
            return None
        return Count(pair[0].item(), pair[1].item() - pair[0].item())

    def _integers(self, value: Value, depth: int = MAX_DEPTH) -> tuple[Array, Array] | None:
        """What an integer tensor holds in the first two iterations, if it is linear in them."""
        if value.type.dtype not in ("INT32", "INT64"):
            return None
        if value in self._counters:
            return self._counters[value]
        if (array := self.outer.get(value, value).array) is not None:
            return array, array
        node = value.producer
        if node is None or not depth or node.activation != "NONE" or not is_plain(node):
            return None
        if node.op not in _LINEAR and not keeps_order(node):
            return None
        pairs = []
        for operand in node.operands:
            if (pair := self._integers(operand, depth - 1)) is None:
                return None
            pairs.append(pair)
        first, second = (evaluate(node, inputs) for inputs in zip(*pairs))
        return (first[0], second[0]) if first and second else None

    def limits(self) -> list[int | Value] | None:
        """The loop runs as many times as the least of these: numbers, or values outside it."""
        limits: list[int | Value] = []
        pending = list(self.cond.outputs)
        while pending:
            node = unviewed(pending.pop()).producer
            if node is not None and node.op == "LOGICAL_AND":
                pending += node.operands
            elif node is not None and (limit := self._limit(node)) is not None:
                limits.append(limit)
            else:
                return None
        return limits

    def _limit(self, node: Node) -> int | Value | None:
        if node.op not in ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
            return None
        low, high = node.operands[:: 1 if node.op.startswith("LESS") else -1]
        lower, upper, inclusive = self.count(low), self.count(high), node.op.endswith("EQUAL")
        if lower and upper and lower.stride - upper.stride == 1:
            return upper.start - lower.start + inclusive
        return self.outer.get(high) if lower == FORWARDS and not inclusive else None

    def scan(self, value: Value) -> Scan | None:
        """Where a value of the body comes from, if it is one step of an invariant."""
        node = value.producer
        if node is None or not node.operands or node.operands[0] not in self.outer:
            return None
        sequence = self.outer[node.input(0)]
        if list_operation(node) == "GetItem":
            made, position = sequence.producer, self.count(node.input(1))
            if made is None or list_operation(made) != "FromTensor" or position is None:
                return None
            return Scan(made.input(0), 0, position)
        found = self._moving_index(node)
        if found is None:
            return None
        axis, entries = found
        first, second = map(_single_position, entries)
        if first is None or second is None:
            return None
        return Scan(sequence, axis, Count(first, second - first))

    def _moving_index(self, node: Node) -> tuple[int, tuple[Index, ...]] | None:
        """The one axis that a slice does not take whole, and its index in two iterations."""
        if node.op not in SLICES | {"GATHER"} or not is_plain(node):
            return None
        pairs = [self._integers(operand) for operand in node.operands[1:]]
        indices = []
        for iteration in range(2):
            given = [pair and tuple(pair[iteration].ravel().tolist()) for pair in pairs]
            indices.append([e for e in slice_index(node, given) or () if e is not None])
        moving = [
            (axis, (first, second))
            for axis, (dim, first, second) in enumerate(zip(node.input(0).shape, *indices))
            if first != second or not (takes_all(first, dim) or (dim == 1 and first in (0, -1)))
        ]
        return moving[0] if len(moving) == 1 else None

    def write(self, variable: int) -> Write | None:
        """How the body changes a variable, if it sets one position of it."""
        buffer, result = self.body.inputs[variable], self.body.outputs[variable]
        node = unviewed(result).producer
        if node is None or len(node.operands) != 3 or not result.type.admits_shape(buffer.type):
            return None
        first, second, third = node.operands
        item, position = second, None
        if list_operation(node) == "SetItem" and first is buffer:
            item, position = third, self.count(second)
        elif node.op == "DYNAMIC_UPDATE_SLICE" and first is buffer:
            fits = second.shape == (1, *buffer.shape[1:])
            position = self._update_position(third) if fits else None
        elif node.op == "CONCATENATION" and node.activation == "NONE":
            is_first_axis = node.options["axis"] in (0, -buffer.type.rank)
            fits = is_first_axis and second.shape[:1] == (1,)
            position = self._gap(buffer, first, third) if fits else None
        return None if position is None else Write(item, position)

    def _update_position(self, start: Value) -> Count | None:
        pair = self._integers(start)
        if pair is None or pair[0].ndim != 1 or pair[0][1:].any() or pair[1][1:].any():
            return None
        return Count(int(pair[0][0]), int(pair[1][0] - pair[0][0]))

    def _gap(self, buffer: Value, head: Value, tail: Value) -> Count | None:
        """The position i, if the two are buffer[:i] and buffer[i + 1:]."""
        found = []
        for part in (head, tail):
            node = part.made_by("SLICE")
            moving = self._moving_index(node) if node and node.input(0) is buffer else None
            if moving is None or moving[0] != 0:
                return None
            found.append(moving[1])
        first, second = (entry.stop if isinstance(entry, slice) else None for entry in found[0])
        if first is None or second is None:
            return None
        wanted = [
            (slice(0, first), slice(0, second)),
            (slice(first + 1, None), slice(second + 1, None)),
        ]
        return Count(first, second - first) if found == wanted else None
