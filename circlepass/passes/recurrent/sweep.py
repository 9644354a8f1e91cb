"""One direction of a layer as a graph holds it, and how to rearrange the tensors around it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from circlepass.analysis.tracing.sequences import BATCH, FEATURES, TIME, UNIT, Layout
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.passes.recurrent.layer import Cell, Direction
from circlepass.rewrite import Operand, op
from circlepass.rewrite.build import reshaped

STATE_AXES = BATCH + FEATURES


class Mask(NamedTuple):
    """The steps that count: those that `sequence` marks, or the first `lengths` of each row."""

    sequence: Layout | None = None
    inverted: bool = False
    lengths: Value | None = None


@dataclass
class Sweep:
    """The flip of each layout here is against the order in which the steps are made."""

    cell: Cell
    direction: Direction
    root: Node  # the WHILE, or the last operator of the last step
    x: Layout
    reads: list[Value]  # every value of the graph that `x`, the mask and the states are made from
    inside: set[Node]  # the operators that the layer stands for
    finals: list[Layout]  # h, and for an LSTM c
    sequences: list[Layout] = field(default_factory=list)
    lasts: list[Layout] = field(default_factory=list)  # the output of the last step
    steps: list[Layout] = field(default_factory=list)  # if it is unrolled: each step's output
    mask: Mask | None = None
    masked_output: Literal["zero", "carry"] = "zero"
    others: dict[Value, Operand] = field(default_factory=dict)  # a loop's other results
    effects: list[Node] = field(default_factory=list)  # operators with effects that go with it

    @property
    def lengths(self) -> Value | None:
        return self.mask.lengths if self.mask else None


def state_layout(value: Value) -> Layout | None:
    """For a tensor [batch, units] with any further axes of size 1."""
    if not value.type.rank or sum(dim != 1 for dim in value.shape[:-1]) > 1:
        return None
    return Layout.of(value, BATCH * (value.type.rank - 1) + FEATURES)


def arranged(x: Operand, axes: str, wanted: str) -> Operand:
    """`x`, whose axes have these roles, with those that are wanted. An unshared role has size 1."""
    size = {role: dim for role, dim in zip(axes, x.type.shape) if role != UNIT and role in wanted}
    before = [role for role in axes if size.get(role, 1) != 1]
    after = [role for role in wanted if size.get(role, 1) != 1]
    if axes == wanted:
        return x
    if before == after and list(size.values()).count(UNKNOWN) <= 1:
        return reshaped(x, [size.get(role, 1) for role in wanted])
    units = [axis for axis, role in enumerate(axes) if role not in before]
    if len(axes) == len(wanted):
        order = [axes.index(role) if role in after else units.pop() for role in wanted]
        return x if order == sorted(order) else op.TRANSPOSE(x, order)
    x = op.SQUEEZE(x, squeeze_dims=units) if units else x
    x = x if before == after else op.TRANSPOSE(x, [before.index(role) for role in after])
    for axis, role in enumerate(wanted):
        x = x if role in after else op.EXPAND_DIMS(x, axis)
    return x


def flipped(x: Operand, axes: str, flips: Iterable[bool | Value]) -> Operand:
    """`x` after two flips of time, which undo each other if they are the same."""
    first, second = flips
    for flip in () if first is second else (first, second):
        if isinstance(flip, Value):
            x = op.REVERSE_SEQUENCE(x, flip, seq_dim=axes.index(TIME), batch_dim=axes.index(BATCH))
        elif flip:
            x = op.REVERSE_V2(x, [axes.index(TIME)])
    return x
