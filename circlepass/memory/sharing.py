"""Which tensors can lie in the same bytes.

A view, a run of rows, or a part of a CONCATENATION can lie where its numbers are already: the
kernel then copies each byte onto itself. An elementwise result can overwrite an operand that
nothing reads later. Neither depends on the order in which a kernel visits the elements, so both
hold for optimised kernels too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

from circlepass.formats.tensors import planned_shape
from circlepass.ir import Node, Value
from circlepass.memory.kernels import elements
from circlepass.memory.lifetimes import ALIGNMENT, Span, Timeline, byte_size
from circlepass.ops.constants import ints
from circlepass.ops.table import ELEMENTWISE, VIEWS

MIN_SHARE_OF_SOURCE = 0.3  # a smaller slice is copied, since it would leave a hole to plan around

Members = dict[Value, int]  # the tensors of one block, and the offset of each


def copies(node: Node) -> Iterator[tuple[Value, int]]:
    """Each operand of which the result is a plain copy where they overlap, if the operand starts
    this many bytes after the result."""
    if node.op in VIEWS:
        yield node.input(0), 0
    elif node.op == "SLICE" and (start := _start_of_run(node)) is not None:
        yield node.input(0), -start
    elif node.op == "CONCATENATION" and _joins_runs(node):
        start = 0
        for part in node.operands:
            yield part, start
            start += byte_size(part)


def _start_of_run(node: Node) -> int | None:
    """In bytes, if the slice is one stretch of its source."""
    whole, part, begin = (
        planned_shape(node.input(0)),
        planned_shape(node.output),
        ints(node.input(1)),
    )
    if begin is None or not len(whole) == len(part) == len(begin) or 0 in whole:
        return None
    axis = next((axis for axis, dim in enumerate(part) if dim > 1), len(part))
    if whole[axis + 1 :] != part[axis + 1 :]:
        return None
    start = sum(index * math.prod(whole[at + 1 :]) for at, index in enumerate(begin))
    return start * byte_size(node.input(0)) // math.prod(whole)


def _joins_runs(node: Node) -> bool:
    result = node.output
    is_alike = all(v.type.quant == result.type.quant for v in node.operands)
    return is_alike and math.prod(planned_shape(result)[: node.options["axis"]]) == 1


def may_overwrite(node: Node, operand: Value) -> bool:
    """Whether each element of the result is computed from the one that it would replace."""
    if node.op not in ELEMENTWISE or node.pinned or operand not in node.inputs:
        return False
    return all(size(operand) == size(node.output) for size in (elements, byte_size))


class Sharing:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.spans = timeline, timeline.spans
        self._block: dict[Value, Members] = {value: {value: 0} for value in self.spans}
        self._needed: dict[int, list[Value]] = {}  # by block: the members that may still be live
        self._sliced: dict[Value, int] = {}  # the bytes of all slices of a tensor
        for node in filter(None, timeline.steps):
            if node.op == "SLICE":
                source = node.input(0)
                self._sliced[source] = self._sliced.get(source, 0) + byte_size(node.output)
        for now, step in enumerate(timeline.steps):
            span = self.spans.get(step.output) if step and step.outputs else None
            if step and span and span.first == now:
                self._share(step, now)

    def blocks(self) -> list[Members]:
        return list({id(block): block for block in self._block.values()}.values())

    def occupied(self, block: Members) -> list[Span]:
        """The block in parts that do not overlap, each with the steps in which it is in use."""
        ranges = [(at, at + self.spans[v].size, self.spans[v]) for v, at in block.items()]
        edges = sorted({edge for start, end, _ in ranges for edge in (start, end)})
        place = {edge: index for index, edge in enumerate(edges)}
        parts = [Span(end - start, 1 << 60, -1, start) for start, end in pairwise(edges)]
        for start, end, span in ranges:
            for part in parts[place[start] : place[end]]:
                part.first, part.last = min(part.first, span.first), max(part.last, span.last)
        return parts

    def live_bytes(self) -> list[int]:
        parts = (part for block in self.blocks() for part in self.occupied(block))
        return self.timeline.live_bytes([*parts, *self.timeline.scratch])

    def _share(self, node: Node, now: int) -> None:
        result = node.output
        for source, start in copies(node):
            if source not in self.spans or start % ALIGNMENT:
                continue
            if node.op != "CONCATENATION":
                if self._is_worth_viewing(source, result):
                    self._join(result, source, -start)
            elif self._fills_its_block(source) and self._block[source] is not self._block[result]:
                self._join(source, result, start)
        for operand in node.operands if node.op in ELEMENTWISE else ():
            if operand in self.spans and self._is_free(operand, node, now):
                self._join(result, operand, 0)
                break

    def _is_worth_viewing(self, source: Value, result: Value) -> bool:
        size = byte_size(source)
        return self._sliced.get(source, 0) >= size or (
            byte_size(result) >= MIN_SHARE_OF_SOURCE * size
        )

    def _fills_its_block(self, part: Value) -> bool:
        """Else its neighbours in the result would be written over other tensors, or its padding."""
        size = byte_size(part)
        return all(at + self.spans[v].size <= size for v, at in self._block[part].items())

    def _is_free(self, operand: Value, node: Node, now: int) -> bool:
        if not may_overwrite(node, operand):
            return False
        block = self._block[operand]
        needed = [v for v in self._live_members(block) if self.spans[v].last >= now]
        self._needed[id(block)] = needed
        start, end = block[operand], block[operand] + self.spans[operand].size
        return all(
            self.spans[v].last == now
            and v not in self.timeline.returned
            and block[v] == start
            and may_overwrite(node, v)
            for v in needed
            if block[v] < end and start < block[v] + self.spans[v].size
        )

    def _live_members(self, block: Members) -> list[Value]:
        return self._needed.pop(id(block), None) or list(block)

    def _join(self, guest: Value, host: Value, distance: int) -> None:
        """The guest's block, which it starts, goes into the host's."""
        old, new = self._block[guest], self._block[host]
        needed = self._live_members(new)
        needed += self._live_members(old)
        self._needed[id(new)] = needed
        for value, offset in old.items():
            new[value] = new[host] + distance + offset
            self._block[value] = new
