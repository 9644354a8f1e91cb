"""What the rest of the graph takes from a layer, and how to give it that from the fused one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from circlepass.analysis.tracing.elements import is_plain
from circlepass.analysis.tracing.sequences import (
    FEATURES,
    TIME,
    UNIT,
    Layout,
    family,
    in_use,
    last_step,
)
from circlepass.ir import Node, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.table import JOINS
from circlepass.passes.recurrent.layer import Merge
from circlepass.passes.recurrent.sweep import Sweep
from circlepass.rewrite import require

Family = dict[Value, Layout]
_MERGES: dict[str, Merge] = {"CONCATENATION": "concat", "ADD": "sum", "MUL": "product"}


@dataclass
class Demand:
    """The values that stand for one direction's results, and that something else reads."""

    sweep: Sweep
    outputs: list[Layout]
    steps: list[tuple[int, Layout]]  # single steps of the output
    finals: list[list[Layout]]


class Merged(NamedTuple):
    kind: Merge
    operands: list[Layout]  # one for each direction
    results: list[Layout]


class Demands(NamedTuple):
    output: Literal["sequence", "last", "none"]
    directions: list[Demand]
    merged: Merged | None


def demands(sweeps: Sequence[Sweep]) -> Demands:
    each = [_Uses(sweep) for sweep in sorted(sweeps, key=lambda sweep: bool(sweep.x.flip))]
    picks = [uses.last_picks() for uses in each]
    is_sequence = any(pick is None for pick in picks)
    for uses, pick in zip(each, picks):
        uses.choose(None if is_sequence else pick)
    for order in (each, each[::-1]) if len(each) == 2 else ():
        if merged := _merge(order, is_sequence):
            return Demands(
                "sequence" if is_sequence else "last", [u.demand() for u in order], merged
            )
    found = [uses.demand() for uses in each]
    is_last = any(demand.outputs for demand in found)
    return Demands("sequence" if is_sequence else "last" if is_last else "none", found, None)


class _Uses:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.ignored = set(sweep.inside)
        steps = [family(step) for step in sweep.steps]
        stacks = _stacks(steps)
        self.ignored.update(stacks)
        self.outputs = family(*sweep.sequences, *stacks.values(), lengths=sweep.lengths)
        self.steps = [(t, used) for t, step in enumerate(steps[:-1]) for used in self.used(step)]
        self.finals = [family(final) for final in sweep.finals]
        self.output_is_state = False

    def used(self, members: Family) -> list[Layout]:
        return in_use(members, self.ignored)

    def last_picks(self) -> list[Layout] | None:
        """The values that take the last step from the sequence; None if more of it is read."""
        picks = {
            node: pick
            for value, layout in self.outputs.items()
            for node, position in value.uses
            if position == 0 and self.sweep.lengths is None and (pick := last_step(node, layout))
        }
        needs_all = self.steps or in_use(self.outputs, self.ignored | picks.keys())
        return None if needs_all else list(picks.values())

    def choose(self, picks: list[Layout] | None) -> None:
        """Settle on the whole sequence, or with `picks` on the last step, as the output."""
        lasts, is_masked = family(*self.sweep.lasts, *picks or ()), self.sweep.mask is not None
        if is_masked and not self.sweep.steps:
            require(picks is not None or not self.used(lasts), "it has two kinds of masked output")
            self.outputs = self.outputs if picks is None else lasts
        elif picks is None:
            self.finals[0] |= lasts
        else:
            self.outputs, self.finals[0], self.output_is_state = lasts | self.finals[0], {}, True

    def merged_by(self, node: Node) -> None:
        self.ignored.add(node)
        if self.output_is_state:
            self.finals[0] = self.outputs
        self.outputs = {}

    def demand(self) -> Demand:
        finals = list(map(self.used, self.finals))
        return Demand(self.sweep, self.used(self.outputs), self.steps, finals)


def _stacks(steps: list[Family]) -> dict[Node, Layout]:
    """The operators that join the outputs of all unrolled steps, in order or reversed."""
    found = {}
    for node in [user for value in steps[0] for user in value.users] if len(steps) > 1 else ():
        if node.op not in JOINS or len(node.inputs) != len(steps):
            continue
        for flip in (False, True):
            parts = [step.get(v) for step, v in zip(steps[:: -1 if flip else 1], node.operands)]
            axes = {part and part.axes for part in parts}
            if len(axes) == 1 and parts[0] and node.activation == "NONE" and is_plain(node):
                roles, axis = list(parts[0].axes), node.options["axis"] % node.output.type.rank
                if node.op == "PACK" or roles.pop(axis) == UNIT:
                    roles.insert(axis, TIME)
                    found[node] = Layout.of(node.output, roles, flip)
    return found


def _merge(pair: list[_Uses], is_sequence: bool) -> Merged | None:
    """The operator that merges the two outputs, in this order, if nothing needs them apart."""
    for node in [user for value in pair[0].outputs for user in value.users]:
        if node.op not in _MERGES or len(node.inputs) != 2 or node.activation != "NONE":
            continue
        first, second = (uses.outputs.get(value) for uses, value in zip(pair, node.operands))
        if first is None or second is None or first.axes != second.axes or not is_plain(node):
            continue
        if node.op == "CONCATENATION":
            fits = FEATURES in first.axes and node.options["axis"] % len(
                first.axes
            ) == first.axes.index(FEATURES)
        else:
            fits = pair[0].sweep.direction.units == pair[1].sweep.direction.units
        for uses, operand in zip(pair, (first, second)):
            is_apart = uses.steps or in_use(uses.outputs, uses.ignored | {node})
            fits &= uses.output_is_state or not is_apart
            fits &= not operand.flip or operand.flip is uses.sweep.x.flip
        if fits:
            for uses in pair:
                uses.merged_by(node)
            half = _halved(node.output) if node.op == "ADD" else None
            result = Layout(half or node.output, first.axes)
            return Merged("average" if half else _MERGES[node.op], [first, second], [result])
    return None


def _halved(value: Value) -> Value | None:
    """The value's only user, if that takes half of it."""
    node = value.users[0] if len(value.uses) == 1 else None
    if node is None or node.op not in ("MUL", "DIV") or node.activation != "NONE":
        return None
    factor = node.input(0 if node.op == "MUL" and node.input(1) is value else 1)
    is_half = uniform_value(factor) == (0.5 if node.op == "MUL" else 2)
    return node.output if is_half and node.output.type == value.type and is_plain(node) else None
