"""When each tensor is live, counted as TFLite Micro's allocator counts it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from circlepass.formats.tensors import planned_shape
from circlepass.ir import Model, Node, Value
from circlepass.ir.types import ITEM_SIZES
from circlepass.memory.kernels import scratch_bytes

ALIGNMENT = 16
_CALLED = ("cond", "body", "then_branch", "else_branch", "init")  # in the allocator's order


@dataclass(slots=True, eq=False)
class Span:
    """Bytes that are in use from one step to another, both included."""

    size: int
    first: int
    last: int
    offset: int = 0  # in its block


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def byte_size(value: Value) -> int:
    return math.prod(planned_shape(value)) * ITEM_SIZES.get(value.type.dtype, 4)


def planned_size(value: Value) -> int:
    """0 for a tensor that lies in flash, or among the interpreter's own records."""
    if value.is_constant or value.is_variable or value.made_by("VAR_HANDLE"):
        return 0
    return aligned(byte_size(value))


class Timeline:
    """Each operator is a step, and so is entering a graph. A called graph follows its caller."""

    def __init__(
        self, inputs: Iterable[Value], nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> None:
        self.steps: list[Node | None] = []
        self.spans: dict[Value, Span] = {}
        self.scratch: list[Span] = []  # what kernels ask for
        self.returned: set[Value] = set()  # still read after their last step
        self._walk(inputs, nodes, outputs)

    @staticmethod
    def of(model: Model) -> Timeline:
        return Timeline(model.main.inputs, model.main.nodes, model.main.outputs)

    def _walk(
        self, inputs: Iterable[Value], nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> None:
        self.steps.append(None)
        self._use(inputs)
        for node in nodes:
            now = len(self.steps)
            self.steps.append(node)
            self._use(node.outputs)
            self.scratch += [Span(aligned(size), now, now) for size in scratch_bytes(node)]
            if node.subgraphs:
                for graph in filter(None, map(node.options.get, _CALLED)):
                    self._walk(graph.inputs, graph.nodes, graph.outputs)
                self._use(node.outputs)
            self._use(node.operands)
        self._use(outputs)
        self.returned.update(outputs)

    def _use(self, values: Iterable[Value]) -> None:
        now = len(self.steps) - 1
        for value in values:
            if span := self.spans.get(value):
                span.last = now
            elif size := planned_size(value):
                self.spans[value] = Span(size, now, now)

    def live_bytes(self, spans: Iterable[Span]) -> list[int]:
        """At each step."""
        changes = [0] * (len(self.steps) + 1)
        for span in spans:
            changes[span.first] += span.size
            changes[span.last + 1] -= span.size
        return list(accumulate(changes[:-1]))
