"""Both directions in the same operators.

Small layers spend their time on starting operators, not in them. So the two directions are stacked
along the batch, with the reverse one's input turned round, and BATCH_MATMUL gives each its weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlepass.ir import UNKNOWN, Array, Shape, Value
from circlepass.passes.legalize.pieces import joined, sliced
from circlepass.passes.recurrent.blocks import Lane, Progress
from circlepass.passes.recurrent.layer import Direction, Layer
from circlepass.passes.recurrent.step import Product, Stepper, gate_groups
from circlepass.rewrite import Operand, op
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.terms import Apply


def can_pair(layer: Layer) -> bool:
    kinds = {
        (
            *(d.units, d.reset_after, d.activation, d.gate_activation, d.output_activation),
            d.cell_clip,
            *(d.state_weights.stored.type.dtype, len(Stepper(layer, d).initial)),
        )
        for d in layer.directions
    }
    is_float = layer.directions[0].state_weights.stored.type.is_float
    return len(layer.directions) == 2 and len(kinds) == 1 and is_float


def with_biases_moved(layer: Layer) -> Layer:
    """BATCH_MATMUL has no bias, so each state bias that can joins the input's."""

    def moved(direction: Direction) -> Direction:
        input_bias, state_bias = direction.biases
        stays = np.zeros_like(state_bias)
        if layer.cell == "gru" and direction.reset_after:
            stays[-direction.units :] = state_bias[-direction.units :]
        return replace(direction, input_bias=input_bias + (state_bias - stays), state_bias=stays)

    return replace(layer, directions=tuple(map(moved, layer.directions)))


class PairedStepper(Stepper):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer, layer.directions[0])
        self.reverse = False
        self.halves = [Stepper(layer, direction) for direction in layer.directions]
        self.recur = [
            _product(
                np.stack([d.state_weights.array[start:stop].T for d in layer.directions]),
                np.stack([d.biases[1][None, start:stop] for d in layer.directions]),
            )
            for start, stop in gate_groups(layer.cell, self.direction)
        ]

    def project(self, x: Operand) -> Operand:
        is_joined = isinstance(x, Apply) and x.op == "CONCATENATION"
        parts = x.operands if is_joined else op.SPLIT(0, x, num_splits=2).results()
        return joined([half.project(part) for half, part in zip(self.halves, parts)], 0)

    def rows(self, batch: int) -> Shape:
        """Of rank 4 in all: the GPU misplaces a constant of rank 3 whose first axis is not 1."""
        return 1, 2, UNKNOWN if batch == UNKNOWN else batch // 2


def _product(weights: Array, bias: Array) -> Product:
    stored, offset = Value.constant(weights), Value.constant(bias)
    matrices = stored if weights.dtype == np.float32 else op.DEQUANTIZE(stored)
    if bias.any():
        return lambda h: op.BATCH_MATMUL(h, matrices) + offset
    return lambda h: op.BATCH_MATMUL(h, matrices)


def stacked(lanes: Sequence[Lane]) -> tuple[Lane, Progress]:
    """One lane for the two, which both run forward, and its start."""
    x = joined([lane.x for lane in lanes], 0)
    keep = None if lanes[0].keep is None else joined([lane.keep for lane in lanes], 0)
    carried = [joined(pair, 0) for pair in zip(*(lane.start().carried for lane in lanes))]
    return Lane(PairedStepper(lanes[0].stepper.layer), x, keep), Progress(carried, [])


def unstacked(end: Progress) -> list[Progress]:
    sequences = [op.SPLIT(0, joined(end.parts, 1), num_splits=2)] if end.parts else []
    return [
        Progress([_half(state, n) for state in end.carried], [each[n] for each in sequences])
        for n in range(2)
    ]


def _half(state: Operand, number: int) -> Operand:
    """By SLICE, since the GPU miscomputes a SPLIT whose parts are joined again."""
    rows, units = state.type.shape
    rows = UNKNOWN if rows == UNKNOWN else rows // 2
    return reshaped(sliced(reshaped(state, (2, rows, units)), 0, number, 1), (rows, units))
