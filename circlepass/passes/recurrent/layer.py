"""What a recurrent layer computes, apart from how any file spells it.

With a = W x + input_bias and b = U h + state_bias, each cut into one block of rows per gate,
`gate` the gate activation and `f` the activation:

    rnn           h' = f(a + b)
    gru   z r n   h' = z h + (1 - z) n,  z = gate(a_z + b_z),  r = gate(a_r + b_r)
                  n = f(a_n + r b_n) if reset_after, else f(a_n + U_n (r h) + state_bias_n)
    lstm  i f g o c' = gate(a_f + b_f) c + gate(a_i + b_i) f(a_g + b_g),  h' = gate(a_o + b_o) f(c')
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from circlepass.ir import UNKNOWN, Array, Quantization, Value
from circlepass.ops.constants import real_values
from circlepass.ops.quantization import scales_at
from circlepass.rewrite import Operand, known, op, require

Cell = Literal["gru", "rnn", "lstm"]
Merge = Literal["concat", "sum", "average", "product", "none"]

GATES: dict[Cell, int] = {"rnn": 1, "gru": 3, "lstm": 4}
STATES = {"rnn": 1, "gru": 1, "lstm": 2}


class Activation(NamedTuple):
    """NONE, a unary operator with no options (TANH, LOGISTIC, RELU, RELU6, ELU...), or
    HARD_SIGMOID, which is clip(slope * x + offset, 0, top)."""

    name: str
    slope: float = 0.0
    offset: float = 0.5
    top: float = 1.0


LINEAR = Activation("NONE")
TANH = Activation("TANH")
SIGMOID = Activation("LOGISTIC")


@dataclass(frozen=True)
class Weights:
    """A matrix [outputs, inputs], as small as the file had it."""

    stored: Value  # a dense constant: float32, float16, or int8 with its quantisation
    hybrid: bool = False  # FULLY_CONNECTED reads the int8 itself, with no DEQUANTIZE between
    asymmetric: bool = False  # its asymmetric_quantize_inputs
    _cuts: dict[tuple[int, int], Weights] = field(default_factory=dict, init=False, compare=False)

    @property
    def operand(self) -> Operand:
        """What a product reads."""
        is_direct = self.hybrid or self.stored.type.dtype == "FLOAT32"
        return self.stored if is_direct else op.DEQUANTIZE(self.stored)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def real(self) -> Array:
        return known(real_values(self.stored), "its weights cannot be read").astype(np.float32)

    @property
    def array(self) -> Array:
        return known(self.stored.array, "its weights cannot be read")

    def rows(self, start: int, stop: int) -> Weights:
        """The same range gives the same constant, so that the file holds it once."""
        if (start, stop) == (0, self.shape[0]):
            return self
        if (start, stop) not in self._cuts:
            self._cuts[start, stop] = self._part(0, slice(start, stop))
        return self._cuts[start, stop]

    def apart(self, units: int) -> tuple[Weights, Weights]:
        """W and U, of a kernel [W U]."""
        return self._part(1, slice(None, -units)), self._part(1, slice(-units, None))

    def _part(self, axis: int, part: slice) -> Weights:
        quant = scales_at(self.stored.type.quant, part, axis)
        array = self.array[:, part] if axis else self.array[part]
        return replace(self, stored=Value.constant(array, quant=quant))

    @staticmethod
    def stacked(parts: Sequence[Weights]) -> Weights:
        """The rows of all the parts. Declines if they are stored in different ways."""
        ways = {(part.stored.type.dtype, part.hybrid, part.asymmetric) for part in parts}
        require(len(ways) == 1, "the weights of its gates are stored in different ways")
        if len(parts) == 1:
            return parts[0]
        array = np.concatenate([part.array for part in parts])
        return replace(parts[0], stored=Value.constant(array, quant=_stacked_scales(parts)))


def _stacked_scales(parts: Sequence[Weights]) -> Quantization | None:
    first = parts[0].stored.type.quant
    if (first is None or first.per_tensor) and all(p.stored.type.quant == first for p in parts):
        return first
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    for part in parts:
        quant = known(part.stored.type.quant, "only some of its gates are quantised")
        require(quant.per_tensor or quant.axis == 0, "its weights have a scale for each column")
        repeats = part.shape[0] if quant.per_tensor else 1
        scales += quant.scale * repeats
        zero_points += quant.zero_point * repeats
    return Quantization(scales, zero_points)


@dataclass(frozen=True)
class Direction:
    input_weights: Weights  # W: [gates * units, features]
    state_weights: Weights  # U: [gates * units, units]
    input_bias: Array | None = None  # float32 [gates * units]
    state_bias: Array | None = None
    # h, and for an LSTM then c: float32 [batch or 1, units] each. None, or no entry, is zeros.
    initial: tuple[Operand, ...] = ()
    reverse: bool = False  # it reads the last step first
    step_order: bool = False  # if reverse: its outputs stay in the order made, not the input's
    activation: Activation = TANH
    gate_activation: Activation = SIGMOID
    reset_after: bool = True  # GRU only
    output_activation: Activation | None = None  # LSTM only: applied to c', if not `activation`
    cell_clip: float = 0.0  # LSTM only: if positive, the most that c' may differ from zero
    # [W U], if hybrid products read [x h]. They quantise it with one scale, so they stay whole.
    kernel: Weights | None = None

    @property
    def step_weights(self) -> Weights:
        """What is multiplied in each step."""
        return self.kernel or self.state_weights

    @property
    def units(self) -> int:
        return self.state_weights.shape[1]

    @property
    def biases(self) -> tuple[Array, Array]:
        """Both biases, with zeros for an absent one."""
        zeros = np.zeros(self.state_weights.shape[0], np.float32)
        first, second = (zeros if b is None else b for b in (self.input_bias, self.state_bias))
        return first.astype(np.float32), second.astype(np.float32)


@dataclass(frozen=True)
class Layer:
    """Its results are the output (one for each direction if `merge` is "none"), and then, with
    `final_states`, each direction's h and for an LSTM c."""

    cell: Cell
    x: Operand  # float32 [batch, steps, features]; batch and steps may be open
    directions: tuple[Direction, ...]  # one or two
    time_major: bool = False  # x, the mask and a sequence output start with steps, then batch
    # "last" is [batch, units]: what each direction puts out at the last step that it takes.
    output: Literal["sequence", "last", "none"] = "sequence"
    merge: Merge = "concat"
    final_states: bool = False
    mask: Operand = None  # bool [batch, steps]; a step that is False leaves the states as they are
    # What such a step puts out: zeros, or the output before it (zeros if there is none).
    masked_output: Literal["zero", "carry"] = "zero"
    # int32 [batch], in place of a mask: only so many steps at the start of each row count.
    # `step_order` then turns round only those.
    lengths: Operand = None

    @property
    def steps(self) -> int:
        return int(self.x.type.shape[0 if self.time_major else 1])

    @property
    def batch(self) -> int:
        return int(self.x.type.shape[1 if self.time_major else 0])

    @property
    def is_masked(self) -> bool:
        return self.mask is not None or self.lengths is not None

    def initial_states(self, direction: Direction) -> list[Operand]:
        """One for each state of the cell, with a constant [1, units] for zeros."""
        given = [*direction.initial, None, None][: STATES[self.cell]]
        zeros = np.zeros((1, direction.units), np.float32)
        states = [zeros if state is None else state for state in given]
        return [Value.constant(s) if isinstance(s, np.ndarray) else s for s in states]

    def checked(self) -> Layer:
        """The layer; declines if its parts do not fit each other."""
        x = self.x.type
        require(x.dtype == "FLOAT32" and x.rank == 3, "its input is not float32 of rank 3")
        require(0 not in x.shape, "its input is empty")
        require(self.mask is None or self.lengths is None, "it has both a mask and lengths")
        for direction in self.directions:
            rows = GATES[self.cell] * direction.units
            features = direction.input_weights.shape[1] if x.shape[2] == UNKNOWN else x.shape[2]
            shapes = (direction.input_weights.shape, direction.state_weights.shape)
            fit = shapes == ((rows, features), (rows, direction.units))
            fit &= all(b.shape == (rows,) for b in direction.biases)
            fit &= not (direction.kernel and self.cell == "gru" and direction.reset_after)
            require(fit, "its weights do not fit")
        return self
