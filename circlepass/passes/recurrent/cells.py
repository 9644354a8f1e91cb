"""Reads a form as one step of a GRU, RNN or LSTM cell. A gate is known by its role alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from circlepass.analysis.affine import Activated, Form, Forms, Product
from circlepass.analysis.tracing.elements import Elements
from circlepass.ir import Array
from circlepass.passes.recurrent.gates import Block, Gate, joint_kernel
from circlepass.passes.recurrent.layer import LINEAR, Activation, Cell, Direction, Weights
from circlepass.rewrite import Declined, Operand, known, require

_NOT_AFFINE = "a gate is not W x + U h + b with constant weights"
_NO_UPDATE = {
    "gru": "its state is not updated as z * h + (1 - z) * n",
    "lstm": "its states are not updated as c = f * c + i * g and h = o * act(c)",
    "rnn": _NOT_AFFINE,
}


class Applied(NamedTuple):
    activation: Activation
    argument: Form
    source: Elements | None = None


@dataclass(frozen=True)
class Step:
    """One reading of a form. In a first step, whatever meets a constant state may be folded away:
    a state, a gate or a gate's state weights are then None."""

    cell: Cell
    gates: tuple[Gate | None, ...]  # in the order of `Direction`
    x: Elements
    states: tuple[Form | None, ...]  # before the step: h, and for an LSTM c
    activation: Activation
    gate_activation: Activation
    reset_after: bool = True
    memory: Applied | None = None  # an LSTM's new c, and what is applied to it

    @property
    def is_complete(self) -> bool:
        return all(gate is not None and gate.state is not None for gate in self.gates)

    def direction(self, initial: tuple[Operand, ...]) -> Direction:
        gates = [known(gate, _NOT_AFFINE) for gate in self.gates]
        on_memory = self.memory.activation if self.memory else self.activation
        on_x = [known(gate.input, _NOT_AFFINE) for gate in gates]
        on_h = [known(gate.state, _NOT_AFFINE) for gate in gates]
        w, u = (Weights.stacked([block.weights() for block in side]) for side in (on_x, on_h))
        return Direction(
            w,
            u,
            np.concatenate([gate.bias for gate in gates]).astype(np.float32),
            np.concatenate([gate.state_bias for gate in gates]).astype(np.float32),
            initial,
            activation=self.activation,
            gate_activation=self.gate_activation,
            reset_after=self.reset_after,
            output_activation=None if on_memory == self.activation else on_memory,
            kernel=joint_kernel(on_x + on_h, w, u),
        )


def read_steps(forms: Forms, new_state: Elements, cell: Cell, may_be_first: bool) -> list[Step]:
    """Every way to read the elements as the new h of such a cell. Declines if there is none."""
    steps, reason = [], None
    form = forms.expanded(new_state)
    for read in _READERS[cell](form, partial(_Reader, forms, new_state.width, may_be_first)):
        try:
            steps.append(read())
        except Declined as declined:
            reason = reason or str(declined)
    require(steps, reason or _NO_UPDATE[cell])
    return steps


def _applied(form: Form) -> Applied:
    """The activation that the form is of another; the identity if it is none."""
    atom = next(iter(form.atoms), None)
    if not isinstance(atom, Activated):
        return Applied(LINEAR, form)
    is_bare, (low, top) = form.equals(Form.of(atom)), atom.bounds
    if is_bare and atom.name != "CLIP":
        return Applied(Activation(atom.name), atom.argument, atom.source)
    if is_bare and atom.bounds == (0, math.inf):
        return Applied(Activation("RELU"), atom.argument, atom.source)
    if (low, top) == (0, 1) and form.equals(Form.of(atom) * Form.of(6.0)):
        return Applied(Activation("RELU6"), atom.argument * Form.of(6.0), atom.source)
    if is_bare and low == 0:
        factors = [factor for term, factor in atom.argument.terms.items() if term]
        slope = abs(float(factors[0])) if factors and factors[0].ndim == 0 else 1.0
        argument = (atom.argument - Form.of(top / 2)) * Form.of(1 / slope)
        return Applied(Activation("HARD_SIGMOID", slope, top / 2, top), argument, atom.source)
    return Applied(LINEAR, form)


def _factors(form: Form) -> Iterator[tuple[Applied, Form, Form]]:
    """Each gate g of the form, with the a and b that make the form a + g * b."""
    atoms = [atom for atom in form.atoms if isinstance(atom, Activated)]
    for atom in sorted(atoms, key=lambda atom: atom.serial):
        gate = _applied(Form.of(atom))
        if gate.activation != LINEAR:
            yield gate, *form.split(atom)


class _Reader:
    """Reads the gates of one step, which must agree on their input and their activation."""

    def __init__(self, forms: Forms, units: int, may_be_first: bool) -> None:
        self.forms, self.units, self.may_be_first = forms, units, may_be_first
        self._inputs: list[Elements] = []
        self._activations: set[Activation] = set()

    def is_state(self, form: Form) -> bool:
        return form.leaf is not None or (self.may_be_first and form.constant is not None)

    def state_parts(self, product: Product) -> list[tuple[int, int]]:
        """Where the state may lie in what a product reads: it is all, or joined to the input."""
        width = product.input.width
        ends = [(width - self.units, width), (0, self.units)]
        return list(dict.fromkeys(ends)) if width >= self.units else []

    def operands(self, form: Form) -> list[Elements]:
        """What the products of the form read that is as wide as a state."""
        products = [atom for atom in form.atoms if isinstance(atom, Product)]
        return [each.input.columns(*part) for each in products for part in self.state_parts(each)]

    def states(self, form: Form) -> list[Form | None]:
        return [*filter(self.is_state, map(self.forms.of, self.operands(form))), None]

    def gate(self, gate: Applied, state: Form | None) -> Gate:
        self._activations.add(gate.activation)
        return self.affine(gate.argument, state)

    def affine(self, form: Form, state: Form | None) -> Gate:
        inputs, states = [], []
        require(all(factor.ndim <= 1 for factor in form.terms.values()), _NOT_AFFINE)
        for term, factor in form.terms.items():
            if not term:
                continue
            if len(term) > 1 or not isinstance(product := term[0], Product):
                raise Declined(_NOT_AFFINE)
            block = partial(Block, product.matrix, product.rows, factor)
            rest = (0, product.input.width)
            if part := self._find(product, state):
                states.append(block(part))
                rest = (0, part[0]) if part[0] else (part[1], rest[1])
            if rest[0] < rest[1]:
                inputs.append(block(rest))
                self._inputs.append(product.input.columns(*rest))
        require(len(inputs) <= 1 and len(states) <= 1, "a gate reads more than x and the state")
        bias: Array = np.broadcast_to(form.offset, self.units)
        return Gate(next(iter(inputs), None), next(iter(states), None), bias, np.zeros(self.units))

    def _find(self, product: Product, state: Form | None) -> tuple[int, int] | None:
        if state is None:
            return None
        form_of = self.forms.expanded if state.leaf is None else self.forms.of
        parts = self.state_parts(product)
        return next((p for p in parts if form_of(product.input.columns(*p)).equals(state)), None)

    def step(
        self,
        cell: Cell,
        gates: tuple[Gate | None, ...],
        states: tuple[Form | None, ...],
        activation: Activation,
        reset_after: bool = True,
        memory: Applied | None = None,
    ) -> Step:
        present = [gate for gate in gates if gate is not None]
        require(all(gate.input for gate in present), "a gate does not multiply the step's input")
        first, *others = map(self.forms.of, self._inputs)
        require(all(map(first.equals, others)), "its gates read different inputs")
        require(len(self._activations) <= 1, "its gates have different activations")
        on_gates = next(iter(self._activations), Activation("LOGISTIC"))
        x = self._inputs[0]
        is_first = states[0] is None or states[0].constant is not None
        require(is_first or all(g.state for g in present), "a gate does not multiply the state")
        return Step(cell, gates, x, states, activation, on_gates, reset_after, memory)


Attempts = Iterator[Callable[[], Step]]
NewReader = Callable[[], _Reader]


def _rnn(form: Form, new_reader: NewReader) -> Attempts:
    def read(reader: _Reader, h: Form | None) -> Step:
        return reader.step("rnn", (reader.affine(new.argument, h),), (h,), new.activation)

    new = _applied(form)
    for h in new_reader().states(new.argument):
        yield partial(read, new_reader(), h)


def _gru(form: Form, new_reader: NewReader) -> Attempts:
    is_state = new_reader().is_state
    for update, closed, change in _factors(form):
        opened = closed + change
        if is_state(opened):
            yield partial(_read_gru, new_reader(), update, opened, _applied(closed))
        # Some write the gate as the share of the candidate: 1 - sigmoid(a) is sigmoid(-a).
        is_sigmoid = update.activation.name in ("LOGISTIC", "HARD_SIGMOID")
        if is_state(closed) and is_sigmoid and update.activation.top == 1:
            mirrored = Applied(update.activation, Form() - update.argument)
            yield partial(_read_gru, new_reader(), mirrored, closed, _applied(opened))


def _read_gru(reader: _Reader, update: Applied, h: Form, new: Applied) -> Step:
    def step(reset: Applied | None, candidate: Gate, reset_after: bool) -> Step:
        gates = (reader.gate(update, h), reset and reader.gate(reset, h), candidate)
        return reader.step("gru", gates, (h,), new.activation, reset_after)

    for reset, outside, inside in _factors(new.argument):
        given, recurrent = reader.affine(outside, h), reader.affine(inside, h)
        require(not given.state and not recurrent.input, "its reset gate is in the wrong place")
        return step(reset, Gate(given.input, recurrent.state, given.bias, recurrent.bias), True)
    for read in map(reader.forms.expanded, reader.operands(new.argument)):
        for reset, rest, gated in _factors(read):
            if not rest.terms and gated.equals(h):
                return step(reset, reader.affine(new.argument, read), False)
    require(not h.terms, "its candidate has no reset gate, or an activation with no fused form")
    return step(None, reader.affine(new.argument, h), False)


def _lstm(form: Form, new_reader: NewReader) -> Attempts:
    def read(reader: _Reader, h: Form | None, c: Form, roles: _Roles) -> Step:
        gates = (
            reader.gate(roles.input, h),
            roles.forget and reader.gate(roles.forget, h),
            reader.affine(roles.new.argument, h),
            reader.gate(roles.output, h),
        )
        return reader.step("lstm", gates, (h, c), roles.new.activation, memory=roles.memory)

    for c, roles in _lstm_roles(form, new_reader().is_state):
        for h in new_reader().states(roles.output.argument):
            yield partial(read, new_reader(), h, c, roles)


class _Roles(NamedTuple):
    input: Applied
    forget: Applied | None
    new: Applied
    output: Applied
    memory: Applied


def _lstm_roles(form: Form, is_state: Callable[[Form], bool]) -> Iterator[tuple[Form, _Roles]]:
    for output, rest, shown in _factors(form):
        if rest.terms:
            continue
        memory = _applied(shown)
        forgotten = (None, memory.argument, Form())  # nothing is left of a zero c
        for forget, added, c in (*_factors(memory.argument), forgotten):
            for gate, extra, new in _factors(added) if is_state(c) else ():
                if not extra.terms:
                    yield c, _Roles(gate, forget, _applied(new), output, memory)


_READERS = {"rnn": _rnn, "gru": _gru, "lstm": _lstm}
