"""Recognises a WHILE as one direction of a recurrent layer."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from circlepass.analysis.affine import PRODUCTS, Form, Forms
from circlepass.analysis.loops import FORWARDS, Count, Loop, list_operation
from circlepass.analysis.tracing.elements import (
    MAX_TRACED_SIZE,
    Elements,
    Tracer,
    filled_with,
    open_size_for,
)
from circlepass.analysis.tracing.sequences import BATCH, FEATURES, TIME, Layout, earliest
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import has_effects
from circlepass.passes.recurrent.cells import Step, read_steps
from circlepass.passes.recurrent.layer import GATES, Cell
from circlepass.passes.recurrent.loop_limits import Extent, is_backwards, scanned
from circlepass.passes.recurrent.loop_masks import Masks
from circlepass.passes.recurrent.sweep import STATE_AXES, Mask, Sweep, arranged, state_layout
from circlepass.rewrite import Declined, Operand, known, require

_SEQUENCE_AXES = TIME + BATCH + FEATURES
_OTHER_RESULT = "it has a result that is not the layer's output or state"


class _Update(NamedTuple):
    """A state variable, and what it becomes in a step that the mask lets count."""

    variable: int
    new: Elements
    mask: Mask | None


def sweep_of_loop(node: Node, cell: Cell) -> Sweep:
    return _reader(node, cell).sweep()


def _reader(node: Node, cell: Cell) -> _LoopReader:
    loop = Loop(node)
    sides = (node.operands, node.outputs, loop.cond.inputs, loop.body.inputs, loop.body.outputs)
    require(len(set(map(len, sides))) == 1, "its graphs do not fit its operands")
    require(not node.pinned, "the file says more about it than circlepass understands")
    require(not any(value.is_variable for value in node.operands), "it reads a variable tensor")
    for inner in (*loop.cond.nodes, *loop.body.nodes):
        is_pure = not has_effects(inner) or list_operation(inner) in ("GetItem", "SetItem")
        require(is_pure, f"{inner.title} inside it has effects")
    return _LoopReader(loop, cell)


def likely_cell(node: Node) -> Cell:
    """The cell that a WHILE resembles most, by the size of its weights."""
    products = [inner for inner in node.options["body"].nodes if inner.op in PRODUCTS]
    weights = sum(abs(math.prod(inner.input(1).shape)) for inner in products)
    with suppress(Declined):
        reader = _reader(node, "gru")
        for update in reader.updates:
            gate = update.new.width * (update.new.width + reader.x.size(FEATURES))
            return min(GATES, key=lambda cell: abs(GATES[cell] * gate - weights))
    return "gru"


class _LoopReader:
    def __init__(self, loop: Loop, cell: Cell) -> None:
        self.loop, self.cell = loop, cell
        values = [value for node in loop.body.nodes for value in node.outputs]
        self.scans = {v: scan for v in values if v.type.is_float and (scan := loop.scan(v))}
        require(self.scans, "it does not read a float sequence step by step")
        require(len(set(self.scans.values())) == 1, "it reads several sequences step by step")
        self.x = scanned(next(iter(self.scans.values())), STATE_AXES)
        self.batch = self.x.size(BATCH)
        is_open = self.batch == UNKNOWN
        self.tracer = Tracer(open_size_for(loop.body.nodes) if is_open else self.batch)
        self.forms = Forms(self.tracer, loop.outer)
        self.masks = Masks(loop, self.tracer, self.x)
        self.updates = [each for each in map(self._update, range(len(loop.body.inputs))) if each]

    def _update(self, variable: int) -> _Update | None:
        before, after = self.loop.body.inputs[variable], self.loop.body.outputs[variable]
        layout = state_layout(before)
        if before.type.dtype != "FLOAT32" or before in self.loop.outer or layout is None:
            return None
        shape = (self.tracer.open_size, layout.size(FEATURES))
        if not self.tracer.size(before) == self.tracer.size(after) == shape[0] * shape[1] > 0:
            return None
        require(self.tracer.size(before) <= MAX_TRACED_SIZE, "its state is too large to analyse")
        new = self.tracer.whole(after, shape[1])
        for choice in self.masks.choices(new):
            if self.forms.of(choice.skipped).equals(self._before(variable)):
                return _Update(variable, choice.taken, choice.mask)
        return _Update(variable, new, None)

    def _before(self, variable: int) -> Form:
        return Form.of(self.tracer.whole(self.loop.body.inputs[variable]))

    def _cell(self) -> tuple[Step, list[_Update]]:
        """The step that the body takes, and its state variables."""
        reasons = []
        for update in self.updates:
            try:
                for step in read_steps(self.forms, update.new, self.cell, may_be_first=False):
                    if states := self._states(step, update):
                        return step, states
                raise Declined("its cell does not run on the loop's own states and input")
            except Declined as declined:
                is_read = bool(self.loop.body.inputs[update.variable].uses)
                reasons.append((not is_read, str(declined)))
        raise Declined(min(reasons, key=lambda r: r[0])[1] if reasons else "it has no float state")

    def _states(self, step: Step, update: _Update) -> list[_Update]:
        h, x = step.states[0], self.forms.of(step.x).leaf
        if not step.is_complete or h is None or not h.equals(self._before(update.variable)):
            return []
        if x is None or x.value not in self.scans or not self.tracer.is_whole(x):
            return []
        if step.memory is None:
            return [update]
        c = known(step.states[1], "it has no cell state")
        for other in self.updates:
            is_memory = other is not update and c.equals(self._before(other.variable))
            if is_memory and self.forms.of(other.new).equals(step.memory.argument):
                require(other.mask == update.mask, "its two states are not masked alike")
                return [update, other]
        return []

    def sweep(self) -> Sweep:
        step, states = self._cell()
        node, mask = self.loop.node, states[0].mask
        lengths = mask.lengths if mask else None
        require(lengths is None or not self.x.flip, "it counts its lengths from the end")
        x = earliest(self.x, lengths)
        x = self.x if lengths is not None and x.flip is True else x
        firsts = [node.input(state.variable) for state in states]
        direction = step.direction(tuple(self._initial(v, states[0].new.width) for v in firsts))
        finals = [self._result(node.outputs[state.variable]) for state in states]
        reads = [x.value, *firsts, *self.masks.reads(mask)]
        sweep = Sweep(self.cell, direction, node, x, reads, {node}, finals, mask=mask)
        extent = Extent(self.loop, x, lengths)
        fills = {
            self._output(sweep, extent, variable, states[0])
            for variable in range(len(node.outputs))
            if node.outputs[variable].uses and all(variable != s.variable for s in states)
        } - {None}
        require(len(fills) <= 1, "its outputs are masked in different ways")
        sweep.masked_output = "carry" if "carry" in fills else "zero"
        # A layer puts out zeros beyond a row's length, and ends a backward row at its first step.
        is_plain = lengths is None or not ("carry" in fills or sweep.lasts)
        require(is_plain, "it repeats or picks an output beyond a row's length")
        sweep.effects += [
            value.producer
            for value in node.operands
            if value.producer and list_operation(value.producer) in ("Reserve", "FromTensor")
        ]
        return sweep

    def _initial(self, value: Value, units: int) -> Operand:
        if filled_with(value) == 0:
            return None
        layout = state_layout(value)
        if layout is None or layout.size(FEATURES) != units:
            raise Declined("its initial state is not [batch, units]")
        batch = layout.size(BATCH)
        require(batch == self.batch or UNKNOWN in (batch, self.batch), "its batch sizes differ")
        array = real_values(value)
        if array is not None:
            return Value.constant(array.reshape(-1, units))
        return arranged(value, layout.axes, STATE_AXES)

    def _result(self, value: Value) -> Layout:
        return known(state_layout(value), _OTHER_RESULT)

    def _output(self, sweep: Sweep, extent: Extent, variable: int, state: _Update) -> str | None:
        """Add a result of the loop to the sweep. Gives what it holds at masked steps, if any."""
        loop, result = self.loop, self.loop.node.outputs[variable]
        before, first = loop.body.inputs[variable], loop.node.input(variable)
        if before in loop.outer:
            sweep.others[result] = first
            sweep.reads.append(first)
            return None
        if count := loop.count(before):
            require(extent.steps != UNKNOWN and not extent.stops_early, "its counter is a result")
            last = count.start + count.stride * extent.steps
            sweep.others[result] = Value.constant(np.full_like(first.array, last))
            return None
        write = loop.write(variable)
        if write is None:
            sweep.lasts.append(self._result(result))
            return self._fill(loop.body.outputs[variable], state)
        stacks = self._stacks(sweep, result)
        if write.position == Count(0, 0) and extent.capacity(first) == 1:
            sweep.lasts += map(self._result, stacks)
        else:
            extent.require_fit(first)
            flip = write.position != FORWARDS and is_backwards(write.position, extent.steps)
            require(all(each.type.rank == 3 for each in stacks), _OTHER_RESULT)
            sweep.sequences += [Layout.of(each, _SEQUENCE_AXES, flip) for each in stacks]
        return self._fill(write.item, state)

    def _stacks(self, sweep: Sweep, result: Value) -> list[Value]:
        """The tensors that hold what the loop wrote."""
        if result.type.dtype != "VARIANT":
            return [result]
        require(all(list_operation(user) == "Stack" for user in result.users), _OTHER_RESULT)
        sweep.effects += result.users
        return [user.output for user in result.users]

    def _fill(self, item: Value, state: _Update) -> Literal["zero", "carry"] | None:
        """Decline unless the item is the step's output."""
        layout = state_layout(item)
        require(layout and self.tracer.size(item) == state.new.index.size, _OTHER_RESULT)
        require(self.tracer.shape(item)[-1] == state.new.width, _OTHER_RESULT)
        output, new = self.tracer.whole(item), self.forms.of(state.new)
        if state.mask is None:
            require(self.forms.of(output).equals(new), _OTHER_RESULT)
            return None
        for choice in self.masks.choices(output):
            if choice.mask == state.mask and self.forms.of(choice.taken).equals(new):
                skipped = self.forms.of(choice.skipped)
                if not skipped.terms:
                    return "zero"
                if any(self._carries(each, skipped, state) for each in self.updates):
                    return "carry"
        raise Declined("a masked step puts out neither zeros nor the output before it")

    def _carries(self, update: _Update, form: Form, state: _Update) -> bool:
        """Whether the form is a variable that starts at zero and keeps the latest output."""
        return (
            form.equals(self._before(update.variable))
            and update.mask == state.mask
            and self.forms.of(update.new).equals(self.forms.of(state.new))
            and filled_with(self.loop.node.input(update.variable)) == 0
        )
