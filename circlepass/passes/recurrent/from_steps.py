"""Rolls a chain of unrolled steps back up into one direction of a recurrent layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import permutations

import numpy as np

from circlepass.analysis.affine import ACTIVATIONS, EXPANDED, Form
from circlepass.analysis.tracing.elements import Elements, Tracer, moved_operands
from circlepass.analysis.tracing.sequences import FEATURES, TIME, UNIT, Layout, family
from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ir.walk import reachable, upstream
from circlepass.ops.table import SELECTS
from circlepass.passes.recurrent.chains import Link
from circlepass.passes.recurrent.first_step import constant_states
from circlepass.passes.recurrent.sweep import STATE_AXES, Mask, Sweep, arranged, state_layout
from circlepass.rewrite import Operand, known, op, require
from circlepass.rewrite.build import reshaped


def sweep_of_steps(chain: list[Link], tracer: Tracer) -> Sweep:
    first, last = chain[0].step, chain[-1]
    states = first.states if first.is_complete else constant_states(first, last.step)
    firsts = [known(state, "its first state is lost") for state in states or ()]
    inputs = [link.step.x for link in chain]
    sources = [tracer.origin(each).value for each in inputs]
    sources += [state.leaf.value for state in firsts if state.leaf is not None]
    finals = [last.output]
    if last.memory is not None:
        finals.append(known(state_layout(last.memory.value), "its c is not [batch, units]"))
    operands = _Operands(tracer)
    initial = tuple(operands.state(state, last.output.size(FEATURES)) for state in firsts)
    sweep = Sweep(
        last.step.cell,
        last.step.direction(initial),
        last.node,
        operands.sequence(inputs),
        operands.reads,
        _between(set(sources), [final.value for final in finals]),
        finals,
        steps=[link.output for link in chain],
    )
    if last.masking is not None:
        # Each step's state is its output, and a layer puts out zeros until its first step.
        require(not firsts[0].terms, "it is unrolled and masked, and starts from a given state")
        marks = operands.sequence([link.masking.condition for link in chain if link.masking])
        sweep.mask, sweep.masked_output = Mask(marks, not last.masking.holds), "carry"
    _require_private(sweep)
    return sweep


class _Operands:
    """Makes the layer's operands from what the steps read."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.reads: list[Value] = []

    def state(self, state: Form, units: int) -> Operand:
        if state.leaf is not None:
            return self._matrix(state.leaf)
        shape = (len(np.atleast_2d(state.offset)), units)
        return Value.constant(np.broadcast_to(state.offset, shape).astype(np.float32))

    def sequence(self, steps: list[Elements]) -> Layout:
        """The earliest value that holds all the steps and nothing else, or else their stack."""
        paths = [{each.value: each for each in self._tracer.path(step)} for step in steps]
        for value in reversed(paths[0]):
            if all(value in path for path in paths):
                index = np.stack([path[value].index for path in paths])
                for layout, positions in self._layouts(value, index.shape):
                    if np.array_equal(positions, index) and _is_as_open(layout, steps[0].value):
                        self.reads.append(value)
                        return layout
        stack: Operand = op.PACK(*map(self._matrix, steps), axis=0)
        return Layout.of(stack, TIME + STATE_AXES)

    def _layouts(self, value: Value, sizes: tuple[int, ...]) -> Iterator[tuple[Layout, Array]]:
        """Each layout that the value may have, with its elements' positions by time and batch."""
        size = {role: n for role, n in zip(TIME + STATE_AXES, sizes) if n != 1}
        dims = [dim for dim in self._tracer.shape(value) if dim != 1]
        for roles in permutations(size):
            if [size[role] for role in roles] == dims:
                order = [roles.index(role) for role in size]
                at = np.arange(self._tracer.size(value)).reshape(dims).transpose(order)
                own = iter(roles)
                axes = "".join(UNIT if dim == 1 else next(own) for dim in value.shape)
                yield Layout(value, axes), at.reshape(sizes)
                yield Layout(value, axes, True), at.reshape(sizes)[::-1]

    def _matrix(self, elements: Elements) -> Operand:
        """The elements as a tensor [batch, width]."""
        for each in self._tracer.copies(elements):
            layout = state_layout(each.value)
            if layout and layout.size(FEATURES) == each.width and self._tracer.is_whole(each):
                self.reads.append(each.value)
                return arranged(each.value, layout.axes, STATE_AXES)
        origin = self._tracer.origin(elements)
        require(origin.value.type.is_static, "it reads part of a tensor of an open size")
        self.reads.append(origin.value)
        return op.GATHER(reshaped(origin.value, [origin.value.type.size]), origin.index)


def _is_as_open(sequence: Layout, step: Value) -> bool:
    """The tracer gives an open dimension a size, which fixed steps may fill by chance."""
    is_fixed = UNKNOWN not in (sequence.size(TIME), sequence.size(FEATURES))
    return is_fixed and sequence.value.type.is_static == step.type.is_static


def _between(sources: set[Value], results: Iterable[Value]) -> set[Node]:
    """The operators that compute the results from the sources, constants and masks."""

    def maker(value: Value) -> Node | None:
        node = value.producer if value.type.is_float and value not in sources else None
        return node if node and (node.op in EXPANDED | SELECTS or moved_operands(node)) else None

    return set(filter(None, map(maker, upstream(results, maker))))


def _require_private(sweep: Sweep) -> None:
    """A gate that something else reads would keep all the steps before it alive."""
    public, inside = family(*sweep.steps, *sweep.finals), sweep.inside
    gates = [n for n in inside if n.op in ACTIVATIONS or n.activation != "NONE"]
    for node in reachable(gates, lambda n: [u for v in n.outputs for u in v.users if u in inside]):
        is_private = all(v in public or inside.issuperset(v.users) for v in node.outputs)
        require(is_private, "a value inside a step has another user")
