"""Works around faults of a runtime that its target's table does not know.

Each fault becomes one more limit of the target, and the run is made again. So legalisation tries
the operator's other forms, the guards keep the default pipeline from making it, and whatever
changes is validated like any rewrite. A limit whose operator stays loses its passes: the next
run then avoids the form that led there, and tries the next.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from circlepass.formats.tensors import planned_shape
from circlepass.ir import Model, Node, Value
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.ops.constants import ints
from circlepass.targets.replacers import other_forms
from circlepass.targets.target import Limit, Target
from circlepass.validate.verdict import DeviceRun, Outcome

MAX_PARAMETERS = 16  # an integer constant of no more elements is part of an operator's form


@dataclass
class Lesson:
    """A form of an operator on which the runtime failed."""

    example: Node
    found: DeviceRun
    passes: str
    at_any_size: bool

    def covers(self, node: Node) -> bool:
        return _form(node, self.at_any_size) == _form(self.example, self.at_any_size)

    @property
    def reason(self) -> str:
        verb = "miscomputes" if self.found.outcome is Outcome.DIFFERS else "does not run"
        return f"{self.found.runtime} {verb} it: {self.found.detail}"


class Repair:
    def __init__(self, target: Target) -> None:
        self._table = target
        self.lessons: list[Lesson] = []

    @property
    def target(self) -> Target:
        """With all that is learnt. Dead ends come first, since the first limit counts."""
        lessons = sorted(self.lessons, key=lambda each: bool(each.passes))
        learnt = [Limit(e.example.op, e.covers, e.reason, e.passes) for e in lessons]
        return replace(self._table, limits=[*self._table.limits, *learnt])

    def learn(self, node: Node, found: DeviceRun) -> None:
        """A form that fails at two sizes is taken to fail at all, which saves a search for each."""
        if any(each.covers(node) for each in self.lessons):
            return
        is_repeated = any(_form(each.example, True) == _form(node, True) for each in self.lessons)
        known = (limit.passes for limit in self._table.limits if node.op in limit.operators.split())
        specs = [*(each if isinstance(each, str) else each(node) for each in known)]
        passes = " ".join([*other_forms(node), *specs])
        self.lessons.append(Lesson(node, found, passes, is_repeated))

    def give_up_on(self, model: Model) -> bool:
        """Take the passes from the forms that the model still has. Returns whether any had some."""
        stuck = [each for each in self.left_in(model) if each.passes]
        for each in stuck:
            each.passes = ""
        return bool(stuck)

    def left_in(self, model: Model) -> list[Lesson]:
        return [each for each in self.lessons if any(map(each.covers, model.nodes()))]


def _form(node: Node, at_any_size: bool) -> Hashable:
    def tensor(value: Value | None) -> Hashable:
        if value is None:
            return None
        is_copy = value.made_by("TILE") is not None  # which `copy_input` makes
        kind = value.type.dtype, value.type.rank, value.is_constant, is_copy
        is_parameter = value.is_constant and value.type.size <= MAX_PARAMETERS
        return kind if at_any_size else (*kind, planned_shape(value), is_parameter and ints(value))

    options = {k: v for k, v in node.options.items() if k not in {*SUBGRAPH_OPTIONS, "new_shape"}}
    return node.op, repr(sorted(options.items())), *map(tensor, node.inputs + node.outputs)
