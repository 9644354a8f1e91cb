"""What passes share during a run: settings to read, and the one record of what happened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from circlepass.errors import InternalError
from circlepass.ir import Model, Node, Value
from circlepass.rewrite.commit import Guard, Rewrite, commit
from circlepass.rewrite.decline import Declined, require
from circlepass.rewrite.edits import Editor
from circlepass.rewrite.last_bit import require_last_bit_unseen
from circlepass.rewrite.policy import Policy
from circlepass.rewrite.terms import Operand

ALREADY_FUSED = "it is part of a composite already"

# Given the original and the result, two models with one interface that must compute the same.
Adapter = Callable[[Model, Model], tuple[Model, Model]]
# The largest element that a statistic of each value has on the samples. Empty if nothing runs.
Measure = Callable[[Sequence[Value], Callable[[Value], Operand]], Mapping[Value, float]]


class NearMiss(NamedTuple):
    pass_name: str
    operator: str
    reason: str


@dataclass
class Expectations:
    """What passes tell validation about changes that they make on purpose."""

    reset_state: bool = False  # the result keeps state between calls where the original did not
    fixed_sizes: bool = False  # the result need not hold for resized inputs
    approximate: list[str] = field(default_factory=list)  # passes that change results
    adapters: list[Adapter] = field(default_factory=list)  # one per change of the interface
    # Where the original cannot be compared with the result at all: a model that stands in for it,
    # and a function of the original and the settings whose comparison shows that it may.
    reference: Model | None = None
    premise: Callable[..., Any] | None = None
    is_guessed: bool = False  # the reference itself rests on a guess, so agreeing proves only part
    remarks: list[str] = field(default_factory=list)  # what the verdict must say was compared


def _no_nested_composite(rewrite: Rewrite) -> None:
    """A decomposition spells out its composite, so it would be fused again without end."""
    is_fusion = any(node.op == "STABLEHLO_COMPOSITE" for node in rewrite.added)
    require(not is_fusion or rewrite.root.op == "STABLEHLO_COMPOSITE", ALREADY_FUSED)


class Context:
    def __init__(self, model: Model, format: str | None = None) -> None:
        self.model = model
        self.format = format or model.format  # of the file that will be written
        self.policy = Policy()
        self.guards: list[Guard] = []  # each may veto any rewrite, in this order
        self.observers: list[Callable[[Rewrite], None]] = []  # told of each one once it is made
        self.after_pass: list[Callable[[], None]] = []  # told when a whole-graph pass has ended
        self.expect = Expectations()
        self.applied: Counter[str] = Counter()
        self.warnings: list[str] = []
        self.pass_name = ""  # the pass that is running, and its own guard; the driver sets both
        self.pass_guard: Guard | None = None
        self.in_composite = False  # the graph being rewritten is part of a decomposition
        self.largest: Measure = lambda values, statistic: {}
        self.edit = Editor(model, lambda: self.pass_name, self.applied)
        self._declined: dict[tuple[str, Node], str] = {}

    def replace(
        self, root: Node, replacements: Mapping[Value, Operand], erase: Iterable[Node] = ()
    ) -> Rewrite:
        """Make one rewrite, or raise Declined and change nothing. See `commit`."""
        guards = [*filter(None, [self.pass_guard]), self._guard_last_bit, *self.guards]
        if self.in_composite:
            guards = [_no_nested_composite, *guards]
        if root.graph is None:
            raise InternalError(f"{self.pass_name} rewrote an operator that is already erased")
        with self.edit.rewriting(root.graph):
            rewrite = commit(self.pass_name, root.graph, root, replacements, guards, erase)
        self.applied[self.pass_name] += 1
        for observer in self.observers:
            observer(rewrite)
        return rewrite

    def _guard_last_bit(self, rewrite: Rewrite) -> None:
        require_last_bit_unseen(rewrite, self.model, is_optional=self.policy.keeps_rounding)

    @contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """In a whole-graph pass: a `require` that fails in this block is a near miss at `node`."""
        try:
            yield
        except Declined as declined:
            self.decline(node, str(declined))

    def decline(self, node: Node, reason: str) -> None:
        self._declined[self.pass_name, node] = reason

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def near_misses(self) -> list[NearMiss]:
        """The declines at operators that are still in the model."""
        graphs = set(self.model.graphs())
        return [
            NearMiss(pass_name, str(node), reason)
            for (pass_name, node), reason in self._declined.items()
            if node.graph in graphs and reason != ALREADY_FUSED
        ]
