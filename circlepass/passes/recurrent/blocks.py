"""Steps in blocks, and loops over blocks.

No tensor changes its shape from one iteration to the next, and only operators that every runtime
has are used. So outputs are gathered in a queue of fixed length: each iteration drops the oldest
part and appends its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlepass.ir import UNKNOWN, TensorType, Value
from circlepass.passes.legalize.pieces import joined, sliced
from circlepass.passes.recurrent.step import Stepper
from circlepass.rewrite import Operand, build_graph, op

EFFICIENT_ROWS = 12  # of a matrix product


class Progress(NamedTuple):
    """Where a direction stands after some steps."""

    carried: list[Operand]
    parts: list[Operand]  # the outputs so far, each [batch, some steps, units], in order of time


class Lane(NamedTuple):
    """A direction with its input."""

    stepper: Stepper
    x: Operand  # [batch, steps, features]
    keep: Operand  # see Stepper.run
    is_projected: bool = False  # `x` has been multiplied by the input weights

    def projected(self) -> Lane:
        x = self.x if self.is_projected else self.stepper.project(self.x)
        return self._replace(x=x, is_projected=True)

    @property
    def reverse(self) -> bool:
        return self.stepper.reverse

    @property
    def collects(self) -> bool:
        return self.stepper.layer.output == "sequence"

    def start(self) -> Progress:
        carried = [self._for_each_row(state) for state in self.stepper.initial]
        return Progress(carried, [])

    def extended(self, parts: list[Operand], newer: list[Operand]) -> list[Operand]:
        return newer + parts if self.reverse else parts + newer

    def zeros(self, *dims: Operand) -> Operand:
        """[batch, *dims]. A dimension is a number, or an int32 [1] that holds one."""
        sizes = [dimension(self.x, 0), *dims]
        shape = tuple(size if isinstance(size, int) else UNKNOWN for size in sizes)
        listed = joined([[s] if isinstance(s, int) else s for s in sizes], 0)
        filled = op.FILL(listed if UNKNOWN in shape else list(shape), np.float32(0))
        return filled.typed(TensorType("FLOAT32", shape))

    def _for_each_row(self, state: Operand) -> Operand:
        shape = (self.x.type.shape[0], self.stepper.units)
        if state.type.shape == shape:
            return state
        if state.array is not None and UNKNOWN not in shape:
            return Value.constant(np.broadcast_to(state.array, shape))
        return op.ADD(self.zeros(shape[1]), state).typed(TensorType("FLOAT32", shape))


def dimension(x: Operand, axis: int) -> Operand:
    """A number, or where it is open an int32 [1]."""
    size = x.type.shape[axis]
    return op.SLICE(op.SHAPE(x), [axis], [1]) if size == UNKNOWN else int(size)


def _block(lane: Lane, before: Progress) -> Progress:
    """Take all the steps of the lane."""
    sequence, carried = lane.stepper.run(lane.x, lane.keep, before.carried)
    return Progress(carried, lane.extended(before.parts, [sequence] if lane.collects else []))


def _part(lane: Lane, done: int, count: int) -> Lane:
    """Only the `count` steps that the lane takes after `done` others."""
    start = lane.x.type.shape[1] - done - count if lane.reverse else done
    x, keep = (None if v is None else sliced(v, 1, start, count) for v in (lane.x, lane.keep))
    return lane._replace(x=x, keep=keep)


def looped(
    lanes: Sequence[Lane],
    starts: Sequence[Progress],
    blocks: Sequence[int],
    needed: Operand = None,
    projects_ahead: bool = True,
) -> list[Progress]:
    """Take every step. `blocks` has the steps in an iteration of each loop, from the outermost.

    Forward lanes may stop after `needed` steps, an int32 [1], and put out zeros for the others.
    """
    steps = lanes[0].x.type.shape[1]
    # The input is multiplied in the smallest pieces that are efficient, so as to stay in the cache.
    rows = max(lanes[0].stepper.layer.batch, 1)
    if not blocks or (projects_ahead and rows * blocks[0] < EFFICIENT_ROWS):
        lanes = [lane.projected() for lane in lanes]
    if not blocks:
        return list(map(_block, lanes, starts))
    block, *inner = blocks
    if steps == UNKNOWN:
        return _open_loops(lanes, starts, block)
    if steps < 2 * block:
        return looped(lanes, starts, inner, needed)
    done = steps // block * block
    ends = [Progress(start.carried, _queue(lane, done)) for lane, start in zip(lanes, starts)]
    limit = done if needed is None else op.MINIMUM(needed, done)
    # The loop gets its own part: onert frees a tensor early if both a WHILE and others read it.
    taken, ends = _loop([_part(lane, 0, done) for lane in lanes], ends, 0, limit, block, inner)
    if needed is not None:
        ends = [end._replace(parts=[_rotated(queue, taken) for queue in end.parts]) for end in ends]
    ends = [
        Progress(end.carried, lane.extended(start.parts, end.parts))
        for lane, start, end in zip(lanes, starts, ends)
    ]
    if done == steps:
        return ends
    return looped([_part(lane, done, steps - done) for lane in lanes], ends, inner)


def _open_loops(lanes: Sequence[Lane], starts: Sequence[Progress], block: int) -> list[Progress]:
    """One loop over whole blocks and one over single steps, which fill the same queue."""
    steps = dimension(lanes[0].x, 1)
    # The queue has a spare block, so that the loop's shapes hold also for a short input.
    ends = [Progress(s.carried, _queue(lane, steps + block)) for lane, s in zip(lanes, starts)]
    done: Operand = 0
    if block > 1:
        done, ends = _loop(lanes, ends, 0, steps + (1 - block), block, ())
    _, ends = _loop(lanes, ends, done, steps, 1, ())
    return [
        Progress(end.carried, [_dropped(lane, queue, block) for queue in end.parts])
        for lane, end in zip(lanes, ends)
    ]


def _queue(lane: Lane, steps: Operand) -> list[Operand]:
    return [lane.zeros(steps, lane.stepper.units)] if lane.collects else []


def _rotated(queue: Operand, taken: Operand) -> Operand:
    """The queue with its newest `taken` steps in front of the zeros that it started with."""
    steps = queue.type.shape[1]
    positions = _counting(taken * -1 + steps, steps)
    return op.GATHER(joined([queue, queue], 1), positions, axis=1)


def _dropped(lane: Lane, queue: Operand, count: int) -> Operand:
    """The queue without its oldest steps."""
    steps = queue.type.shape[1]
    if not lane.reverse or steps != UNKNOWN:
        left = UNKNOWN if steps == UNKNOWN else steps - count
        return sliced(queue, 1, 0 if lane.reverse else count, left)
    return op.STRIDED_SLICE(queue, [0, 0, 0], [0, -count, 0], [1, 1, 1], begin_mask=7, end_mask=5)


def _loop(
    lanes: Sequence[Lane],
    starts: Sequence[Progress],
    first: Operand,
    limit: Operand,
    block: int,
    inner: Sequence[int],
) -> tuple[Operand, list[Progress]]:
    """A WHILE over the blocks that start from step `first` and before `limit`, which are like
    `dimension`. It also returns the number of steps that are done then."""
    loop = _While()
    counter = loop.variable(_counted(first))
    bound = loop.invariant(_counted(limit))
    loop.update(counter, op.ADD(counter, block))
    pieces, held = [], []
    for lane, start in zip(lanes, starts):
        times = loop.variable(_times(lane, first, block))
        loop.update(times, op.ADD(times, -block if lane.reverse else block))
        x, keep = (
            None if whole is None else op.GATHER(loop.invariant(whole), times, axis=1)
            for whole in (lane.x, lane.keep)
        )
        pieces.append(lane._replace(x=x, keep=keep))
        held.append(Progress(*([loop.variable(v) for v in group] for group in start)))
    ends = looped(pieces, [Progress(each.carried, []) for each in held], inner)
    for lane, before, after in zip(lanes, held, ends):
        for variable, value in zip(before.carried, after.carried):
            loop.update(variable, value)
        for queue in before.parts:
            parts = lane.extended([_dropped(lane, queue, block)], after.parts)
            loop.update(queue, joined(parts, 1))
    final = loop.finish(counter, bound)
    return final[counter], [
        Progress(*([final[v] for v in group] for group in each)) for each in held
    ]


def _counted(number: Operand) -> Operand:
    return Value.constant(np.array([number], np.int32)) if isinstance(number, int) else number


def _times(lane: Lane, done: Operand, block: int) -> Operand:
    """The positions in the input of the block that follows `done` steps, rising."""
    # Only ADD and MUL take int32 in every runtime.
    start = dimension(lane.x, 1) + (done + block) * -1 if lane.reverse else done
    return _counting(start, block)


def _counting(start: Operand, count: int) -> Operand:
    """As a row, since the GPU adds only the first element of some constant vectors."""
    offsets = np.arange(count, dtype=np.int32)
    if isinstance(start, int):
        return Value.constant(start + offsets)
    return start if count == 1 else op.RESHAPE(start + offsets[None], [count])


class _While:
    """Gathers the variables of a WHILE."""

    def __init__(self) -> None:
        self._initial: dict[Value, Operand] = {}
        self._next: dict[Value, Operand] = {}
        self._invariants: dict[Operand, Value] = {}

    def variable(self, initial: Operand) -> Value:
        variable = Value(initial.type)
        self._initial[variable], self._next[variable] = initial, variable
        return variable

    def invariant(self, outer: Operand) -> Operand:
        if outer.array is not None:
            return outer
        if outer not in self._invariants:
            self._invariants[outer] = self.variable(outer)
        return self._invariants[outer]

    def update(self, variable: Value, value: Operand) -> None:
        self._next[variable] = value

    def finish(self, counter: Value, bound: Operand) -> dict[Value, Operand]:
        """Each variable's value after a loop that runs while `counter` is under `bound`."""
        variables = list(self._initial)
        own = {variable: variable.clone() for variable in variables}
        cond = build_graph(list(own.values()), [op.LESS(own[counter], own.get(bound, bound))])
        body = build_graph(variables, self._next.values())
        loop = op.WHILE(*self._initial.values(), cond=cond, body=body)
        return dict(zip(variables, loop.typed(*(v.type for v in variables)).results()))
