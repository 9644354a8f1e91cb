"""What a consumer of models takes, as data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from circlepass.ir import Model, Node
from circlepass.ir.walk import with_callees
from circlepass.ops.table import CONVERSIONS, ROWS, is_well_formed
from circlepass.ops.versions import data_operand
from circlepass.rewrite.commit import Guard
from circlepass.rewrite.policy import Preferences
from circlepass.targets.replacers import IN_INTEGERS, replacers
from circlepass.validate.runner import Runtime

ANY = "*"  # every operator, or every type


class Limit(NamedTuple):
    """A case that a target refuses, of operators that it has."""

    operators: str  # separated by spaces, or ANY
    applies: Callable[[Node], object]
    reason: str | Callable[[Node], str]
    passes: str | Callable[[Node], str] = ""  # passes to try in turn, separated by spaces
    is_silent: bool = False  # the target takes it, and then gives wrong values or crashes


class Refusal(NamedTuple):
    node: Node
    reason: str
    passes: tuple[str, ...]
    is_silent: bool = False

    @property
    def kind(self) -> tuple[str, str]:
        return self.node.title, self.reason

    @property
    def case(self) -> tuple[object, ...]:
        """The kind and the types. A rewrite that leaves the same case has gained nothing."""
        return *self.kind, *(value.type.dtype for value in self.node.operands[:2])


@dataclass(frozen=True)
class Target:
    title: str
    # Types of the data operand, and the operators that take them; both separated by spaces.
    # A custom operator is written CUSTOM(name). The default is every operator in every type.
    operators: Mapping[str, str] = field(default_factory=lambda: {ANY: ANY})
    limits: Sequence[Limit] = ()  # the first that applies is the refusal
    formats: Sequence[str] = ("tflite",)
    prefers: Preferences = field(default_factory=Preferences)
    runtime: Runtime | None = None  # if it runs here
    prepare: str = ""  # passes that run before the default pipeline
    finish: str = ""  # passes that run last
    guard: Guard | None = None  # vetoes harm that shows in no single operator
    survivable: Sequence[str] = ()  # reasons despite which a model may run, and so is protected
    fixed_sizes: bool = False  # it compiles for the sizes in the file, so no input is resized
    is_table_only: bool = False  # its compiler cannot be installed
    lists_kernels: bool = False  # applications must register each kernel that they use

    def refusal(self, node: Node) -> Refusal | None:
        """Why the target refuses this operator, whatever lies in the graphs that it calls."""
        op = node.op
        types = self._types.get(node.title if op == "CUSTOM" else op) or self._types.get(ANY)
        if not is_well_formed(node):
            return Refusal(node, "its operands do not fit the operator", ())
        if types is None:
            return Refusal(node, f"{self.title} has no such operator", self._replacers(node))
        if ANY not in types and (dtype := data_operand(node).type.dtype) not in types:
            reason = f"{self.title} does not take it in {dtype.lower()}"
            return Refusal(node, reason, self._replacers(node))
        for limit in self._limits.get(op) or self._limits[ANY]:
            if limit.applies(node):
                reason, passes = (t if isinstance(t, str) else t(node) for t in limit[2:4])
                reason = f"miscomputed when {reason}" if limit.is_silent else reason
                return Refusal(node, reason, tuple(dict.fromkeys(passes.split())), limit.is_silent)
        return None

    def refusals(self, model: Model) -> Iterator[Refusal]:
        return filter(None, map(self.refusal, model.nodes()))

    def refusals_below(self, nodes: Iterable[Node]) -> Iterator[Refusal]:
        """Of these operators, and of all in the graphs that they call."""
        return filter(None, map(self.refusal, with_callees(nodes)))

    def has(self, op: str, dtype: str) -> bool:
        """Whether it has the operator for data of this type, though perhaps not in every case."""
        return not {dtype, ANY}.isdisjoint(self._types.get(op) or self._types.get(ANY) or ())

    def takes(self, model: Model) -> bool:
        return not any(self.refusals(model))

    def _replacers(self, node: Node) -> tuple[str, ...]:
        """No other operators can stand in for one in a type that the target cannot even reshape."""
        if node.op in ROWS and node.op not in CONVERSIONS and not node.subgraphs:
            tensor = data_operand(node).type
            if tensor.dtype == "UINT8" and tensor.quant and self.has(node.op, "INT8"):
                return ("uint8_to_int8", *replacers(node))
            if tensor.dtype == "INT64" and self.has(node.op, "INT32"):
                return ("narrow_indices", *replacers(node))
            if not self.has("RESHAPE", tensor.dtype):
                return ()
            shuns_floats = self.prefers.saves_memory or not self.has("MUL", "FLOAT32")
            if shuns_floats and tensor.quant and node.op in IN_INTEGERS:
                return ("decompose_in_integers", *replacers(node))
        return replacers(node)

    @cached_property
    def _types(self) -> dict[str, frozenset[str]]:
        found: dict[str, frozenset[str]] = {}
        for types, operators in self.operators.items():
            for op in operators.split():
                found[op] = found.get(op, frozenset()) | frozenset(types.split())
        return found

    @cached_property
    def _limits(self) -> dict[str, list[Limit]]:
        named = [({*limit.operators.split()}, limit) for limit in self.limits]
        return {
            op: [limit for ops, limit in named if op in ops or ANY in ops]
            for op in {ANY}.union(*(ops for ops, _ in named))
        }
