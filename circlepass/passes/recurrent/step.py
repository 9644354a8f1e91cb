"""A run of steps, as plain operators on matrices with a row for each batch entry.

Several steps lie side by side in a row, so an open batch needs no arithmetic on shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from circlepass.ir import UNKNOWN, Array, Shape, Value
from circlepass.passes.legalize.pieces import joined
from circlepass.passes.recurrent.layer import LINEAR, Activation, Direction, Layer, Weights
from circlepass.rewrite import Operand, op
from circlepass.rewrite.build import reshaped

Product = Callable[[Operand], Operand]

FUSABLE = ("NONE", "RELU", "RELU6")


def product(weights: Weights, bias: Array) -> Product:
    """x -> weights x + bias, as a matrix. Every use shares its constants."""
    matrix, offset = weights.operand, Value.constant(bias)

    def multiplied(x: Operand) -> Operand:
        if matrix.type.is_quantized and x.type.rank > 2:  # the GPU would not merge the rows itself
            x = op.RESHAPE(x, [-1, matrix.shape[1]])
        return op.FULLY_CONNECTED(x, matrix, offset, asymmetric_quantize_inputs=weights.asymmetric)

    return multiplied


def gate_groups(cell: str, direction: Direction) -> list[tuple[int, int]]:
    """The ranges of rows of the state weights that are multiplied in one go."""
    units, rows = direction.units, direction.state_weights.shape[0]
    return [(0, 2 * units), (2 * units, rows)] if cell == "gru" else [(0, rows)]


class Stepper:
    """Takes steps of one direction.

    It carries the cell's states from step to step, and after them the latest output where that is
    needed and a mask lets it differ from h.
    """

    def __init__(self, layer: Layer, direction: Direction) -> None:
        self.layer, self.direction, self.units = layer, direction, direction.units
        self.reverse = direction.reverse
        input_bias, step_bias = direction.biases
        self.width, features = direction.input_weights.shape
        self.input_product = product(direction.input_weights, input_bias)
        if direction.kernel:
            self.width, step_bias = features, input_bias + step_bias
        self.recur = [
            product(direction.step_weights.rows(start, stop), step_bias[start:stop])
            for start, stop in gate_groups(layer.cell, direction)
        ]
        self.initial = layer.initial_states(direction)
        self.states = len(self.initial)
        self.repeats = layer.masked_output == "carry"
        differs = not is_zero(self.initial[0]) if self.repeats else layer.output == "last"
        if layer.is_masked and layer.output != "none" and differs:
            self.initial.append(Value.constant(np.zeros((1, self.units), np.float32)))
        self._ints: dict[tuple[int, ...], Value] = {}

    def project(self, x: Operand) -> Operand:
        """[batch, steps, features] times the input weights: the `a` of `run`."""
        if self.direction.kernel:
            return x
        shape = (*x.type.shape[:2], self.width)
        flat = self.input_product(x)  # not every runtime obeys keep_num_dims
        if shape.count(UNKNOWN) <= 1:
            return reshaped(flat, shape)
        dims = joined([op.SLICE(op.SHAPE(x), [0], [2]), [self.width]], 0)
        return op.RESHAPE(flat, dims).typed(flat.type.with_shape(shape))

    def run(
        self, a: Operand, keep: Operand, carried: Sequence[Operand]
    ) -> tuple[Operand, list[Operand]]:
        """The outputs [batch, steps, units], and what is carried on.

        `a` [batch, steps, width] is the input times its weights, or with a joint kernel the input
        itself. `keep` [batch, steps] is 1.0 at the steps that count and 0.0 at the others, or None.
        """
        (batch, steps, _), width = a.type.shape, self.width
        rows = self.rows(batch)
        a = reshaped(a, (*rows, steps * width))
        carried = [reshaped(each, (*rows, self.units)) for each in carried]
        if keep is not None:
            keep = reshaped(keep, (*rows, steps))
            skip = op.SUB(1.0, keep)
        outputs = [None] * steps
        for step in range(steps)[:: -1 if self.reverse else 1]:
            new = self._cell(a, step * width, carried)
            if keep is None:
                outputs[step], carried = new[0], new
            else:
                kept, skipped = self._columns(keep, step, 1), self._columns(skip, step, 1)
                outputs[step], carried = self._masked(new, carried, kept, skipped)
        sequence = reshaped(joined(outputs, len(rows)), (batch, steps, self.units))
        if self.layer.steps == 1 and keep is not None:
            # A copy: through a view, LiteRT would let the merge write over the state too.
            sequence = op.PACK(*outputs, axis=1)
        return sequence, [reshaped(each, (batch, self.units)) for each in carried]

    def rows(self, batch: int) -> Shape:
        """The leading dimensions of the tensors within a run."""
        return (batch,)

    def latest(self, carried: Sequence[Operand]) -> Operand:
        return carried[-1 if len(carried) > self.states else 0]

    def _masked(
        self, new: list[Operand], old: Sequence[Operand], kept: Operand, skipped: Operand
    ) -> tuple[Operand, list[Operand]]:
        """By arithmetic, since XNNPACK has no SELECT and would hand back at every step."""
        parts = [state * kept for state in new]
        carried = [part + op.MUL(state, skipped) for part, state in zip(parts, old)]
        if len(old) > self.states:
            carried.append(parts[0] + op.MUL(old[-1], skipped) if self.repeats else parts[0])
        return self.latest(carried) if self.repeats else parts[0], carried

    def _cell(self, a: Operand, at: int, states: Sequence[Operand]) -> list[Operand]:
        """The next states. The step's share of `a` starts at column `at`."""
        units, h = self.units, states[0]
        f, gate = self.direction.activation, self.direction.gate_activation
        x = self._columns(a, at, self.width) if self.direction.kernel else None

        def applied(activation: Activation, group: int, state: Operand) -> Operand:
            if x is not None:
                return activated(activation, self.recur[group](joined([x, state], 1)))
            b = self.recur[group](state)
            own = self._columns(a, at + 2 * units * group, b.type.shape[-1])
            return _activated_sum(activation, own, b)

        if self.layer.cell == "rnn":
            return [applied(f, 0, h)]
        if self.layer.cell == "lstm":
            total = applied(LINEAR, 0, h)
            gates = activated(gate, total)
            i, forget, o = (self._columns(gates, n * units, units) for n in (0, 1, 3))
            c = forget * states[1] + i * activated(f, self._columns(total, 2 * units, units))
            if clip := self.direction.cell_clip:
                c = op.MINIMUM(op.MAXIMUM(c, -clip), clip)
            return [o * activated(self.direction.output_activation or f, c), c]
        gates = applied(gate, 0, h)
        z, r = self._columns(gates, 0, units), self._columns(gates, units, units)
        if self.direction.reset_after:
            n = _activated_sum(f, self._columns(a, at + 2 * units, units), r * self.recur[1](h))
        else:
            n = applied(f, 1, r * h)
        return [n + z * op.SUB(h, n)]

    def _columns(self, x: Operand, start: int, count: int) -> Operand:
        *rows, columns = x.type.shape
        if count == columns:
            return x
        return op.SLICE(x, self._shared(*[0] * len(rows), start), self._shared(*rows, count))

    def _shared(self, *ints: int) -> Value:
        if ints not in self._ints:
            self._ints[ints] = Value.constant(np.array(ints, np.int32))
        return self._ints[ints]


def is_zero(state: Operand) -> bool:
    return state.array is not None and not state.array.any()


def activated(activation: Activation, x: Operand) -> Operand:
    if activation.name == "HARD_SIGMOID":  # RELU_0_TO_1 would need a newer runtime
        scaled = op.MUL(x, activation.slope)
        positive = op.ADD(scaled, activation.offset, fused_activation_function="RELU")
        return op.MINIMUM(positive, activation.top)
    return x if activation.name == "NONE" else op(activation.name)(x)


def _activated_sum(activation: Activation, a: Operand, b: Operand) -> Operand:
    if activation.name in FUSABLE:
        return op.ADD(a, b, fused_activation_function=activation.name)
    return activated(activation, op.ADD(a, b))
