"""A whole layer as plain operators: fast for LiteRT, or unrolled for runtimes with no loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlepass.analysis.tracing.sequences import BATCH, FEATURES, TIME
from circlepass.ir import UNKNOWN
from circlepass.passes.legalize.pieces import joined, sliced
from circlepass.passes.recurrent.blocks import Lane, Progress, dimension, looped
from circlepass.passes.recurrent.cost import beats_a_loop, block_sizes, operators_per_step
from circlepass.passes.recurrent.layer import STATES, Direction, Layer
from circlepass.passes.recurrent.paired import can_pair, stacked, unstacked, with_biases_moved
from circlepass.passes.recurrent.step import Stepper
from circlepass.passes.recurrent.sweep import arranged
from circlepass.rewrite import Operand, op, require
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.terms import applications

AROUND_THE_STEPS = 16  # operators, at most


def require_gain(layer: Layer, unrolled: int) -> None:
    """Decline unless the tuned form is faster than the original.

    `unrolled` is the number of operators in the original's steps, or 0 if it is a loop.
    """
    if not unrolled:
        require(beats_a_loop(layer), "its time goes into products that would be no faster")
        return
    # A model that was exported with no loop may be meant for a runtime that has none.
    lanes = _lanes(layer)
    require(layer.steps > 2 and not block_sizes(lanes), "its steps are unrolled already")
    operators = layer.steps * sum(map(operators_per_step, lanes)) + AROUND_THE_STEPS
    is_leaner = operators < unrolled * (1.0 if can_pair(layer) else 0.8)  # pairing halves them
    require(is_leaner, "its unrolled steps would take about as many operators")


def require_leaner(layer: Layer, operators: int) -> None:
    """Decline unless the lean form's loop has fewer operators than the original's loops."""
    loops = (term for term in applications(lean(layer), lambda _: False) if term.op == "WHILE")
    own = sum(len(term.full_options[key]) for term in loops for key in ("cond", "body"))
    require(own < operators, "its loop is lean already")


def tuned(layer: Layer) -> list[Operand]:
    """The layer's results, with several steps of each direction to an iteration of one loop."""
    lanes = _lanes(layer)
    return _results(layer, lanes, looped(lanes, _starts(lanes), block_sizes(lanes)))


def lean(layer: Layer) -> list[Operand]:
    """Like `tuned`, in the least memory: one step to an iteration, and nothing computed ahead."""
    lanes = _lanes(layer)
    return _results(layer, lanes, looped(lanes, _starts(lanes), [1], projects_ahead=False))


def paired(layer: Layer) -> list[Operand]:
    """Like `forwards`, with both directions in the same operators. See `can_pair`."""
    return forwards(with_biases_moved(layer), together=True)


def can_stop_early(layer: Layer) -> bool:
    """Whether the steps beyond the longest row, which only a run knows, put out just zeros."""
    is_given = layer.lengths is not None and layer.lengths.array is None
    is_blank = layer.output != "last" and layer.masked_output == "zero"
    return is_given and is_blank and layer.steps != UNKNOWN


def forwards(layer: Layer, together: bool = False) -> list[Operand]:
    """Like `tuned`, with a reverse direction turned round. It stops early if it can."""
    lengths = layer.lengths if can_stop_early(layer) else None
    needed = None if lengths is None else op.REDUCE_MAX(lengths, [0], keep_dims=True)
    lanes = [_forward(lane, lengths) if lane.reverse else lane for lane in _lanes(layer)]
    if together:
        both, start = stacked(lanes)
        ends = unstacked(*looped([both], [start], block_sizes([both]), needed))
    else:
        ends = looped(lanes, _starts(lanes), block_sizes(lanes), needed)
    ends = [
        end._replace(parts=[_turned(joined(end.parts, 1), lengths)])
        if direction.reverse and end.parts
        else end
        for direction, end in zip(layer.directions, ends)
    ]
    return _results(layer, lanes, ends)


def _forward(lane: Lane, lengths: Operand) -> Lane:
    stepper = Stepper(lane.stepper.layer, replace(lane.stepper.direction, reverse=False))
    keep = lane.keep if lane.keep is None or lengths is not None else _turned(lane.keep)
    return Lane(stepper, _turned(lane.x, lengths), keep)


def unrolled(layer: Layer) -> list[Operand]:
    """The layer's results, with no loop."""
    require(layer.steps != UNKNOWN, "its length is open; pin it with --input-shape")
    lanes = _lanes(layer)
    return _results(layer, lanes, looped(lanes, _starts(lanes), ()))


def _starts(lanes: Sequence[Lane]) -> list[Progress]:
    return [lane.start() for lane in lanes]


def _lanes(layer: Layer) -> list[Lane]:
    x, keep = swapped(layer.x) if layer.time_major else layer.x, None
    if layer.is_masked:
        mask = _mask(layer, x)
        keep = op.CAST(mask, out_data_type="FLOAT32")
        # Padding may hold anything, and 0 * NaN is not 0.
        x = op.SELECT_V2(op.EXPAND_DIMS(mask, 2), x, np.float32(0))
    return [Lane(Stepper(layer, direction), x, keep) for direction in layer.directions]


def _turned(x: Operand, lengths: Operand = None) -> Operand:
    """With its steps in reverse order, or the first `lengths` of each row."""
    return op.REVERSE_V2(x, [1]) if lengths is None else op.REVERSE_SEQUENCE(x, lengths, seq_dim=1)


def _mask(layer: Layer, x: Operand) -> Operand:
    if layer.mask is not None:
        return swapped(layer.mask) if layer.time_major else layer.mask
    times: Operand
    if layer.steps == UNKNOWN:
        times = op.RANGE(0, op.RESHAPE(dimension(x, 1), []), 1)
    else:
        times = np.arange(layer.steps, dtype=np.int32)[None]
    # The GPU gets a constant of integers right only as a second operand, and at the full rank.
    return op.GREATER(op.RESHAPE(layer.lengths, [layer.batch, 1]), times)


def swapped(x: Operand) -> Operand:
    """With the batch and the steps in each other's place."""
    rest = FEATURES * (x.type.rank - 2)
    return arranged(x, TIME + BATCH + rest, BATCH + TIME + rest)


def _results(layer: Layer, lanes: Sequence[Lane], ends: Sequence[Progress]) -> list[Operand]:
    sequences = [end.parts and joined(end.parts, 1) for end in ends]
    lasts = [lane.stepper.latest(end.carried) for lane, end in zip(lanes, ends)]
    states = [end.carried[: STATES[layer.cell]] for end in ends]
    if layer.output == "sequence" and layer.steps != UNKNOWN and not layer.is_masked:
        # After a loop, onert spoils an output that another operator reads too.
        for direction, sequence, held in zip(layer.directions, sequences, states):
            held[0] = last_of(direction, sequence)
    return assembled(layer, sequences, lasts, states)


def last_of(direction: Direction, sequence: Operand) -> Operand:
    """What the direction put out last, from [batch, steps, units] in order of time."""
    batch, steps, units = sequence.type.shape
    return reshaped(sliced(sequence, 1, 0 if direction.reverse else steps - 1, 1), (batch, units))


def assembled(
    layer: Layer,
    sequences: Sequence[Operand],
    lasts: Sequence[Operand],
    states: Sequence[Sequence[Operand]],
) -> list[Operand]:
    """The layer's results from those of its directions. Only what it puts out is read."""
    results = []
    if layer.output == "sequence":
        outputs = [_ordered(layer, d, y) for d, y in zip(layer.directions, sequences)]
        results = [swapped(y) if layer.time_major else y for y in _merged(layer, outputs)]
    elif layer.output == "last":
        results = _merged(layer, list(lasts))
    return results + [state for held in states for state in held if layer.final_states]


def _ordered(layer: Layer, direction: Direction, sequence: Operand) -> Operand:
    turns = direction.reverse and direction.step_order
    return _turned(sequence, layer.lengths) if turns else sequence


def _merged(layer: Layer, outputs: list[Operand]) -> list[Operand]:
    if len(outputs) == 1 or layer.merge == "none":
        return outputs
    if layer.merge == "concat":
        return [joined(outputs, outputs[0].type.rank - 1)]
    if layer.merge == "product":
        return [op.MUL(*outputs)]
    return [op.ADD(*outputs) * 0.5 if layer.merge == "average" else op.ADD(*outputs)]
