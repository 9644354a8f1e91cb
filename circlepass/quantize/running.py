"""Runs a model on calls in LiteRT, and measures it against the float model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from circlepass.ir import Array, Model, Signature, Value
from circlepass.quantize.states import State, keeps_state
from circlepass.validate.runnable import runnable
from circlepass.validate.sandbox import RunError, RunKilledError
from circlepass.validate.tally import SignalToNoise
from circlepass.validate.traits import SIZE_IF_OPEN
from circlepass.validate.trial import BASE_SECONDS, BYTES_PER_SECOND

MAX_CALLS_AT_ONCE, MAX_ELEMENTS_AT_ONCE = 256, 1 << 25  # that go to the interpreter together
MAX_STREAM = 4096  # calls at once of a model that keeps state, which starts anew with each lot

Outputs = Iterator[list[Array]]
Output = tuple[int, int]  # the entry, and the place among its outputs


class Call(NamedTuple):
    entry: int  # which of the model's entry graphs
    arrays: list[Array]  # in the order of its inputs
    counts: bool = True  # or else it only moves the state on


def elements(values: Iterable[Value]) -> int:
    return sum(math.prod(SIZE_IF_OPEN if d < 0 else d for d in value.shape) for value in values)


@contextmanager
def running(model: Model, delegated: bool) -> Iterator[Callable[[Sequence[Call]], Outputs]]:
    """Gives a function from calls to their graphs' outputs, which raises RunError."""

    def call(some: Sequence[Call]) -> Outputs:
        named = [(str(c.entry), {f"_{i}": a for i, a in enumerate(c.arrays)}) for c in some]
        seconds = BASE_SECONDS + loaded.size / BYTES_PER_SECOND
        for outcome in loaded.run(named, delegated, seconds, False):
            if isinstance(outcome, RunError):
                raise outcome
            yield [outcome[f"_{i}"] for i in range(len(outcome))]

    signatures = [
        Signature(str(at), graph, _named(graph.inputs), _named(graph.outputs))
        for at, graph in enumerate(model.entries)
    ]
    with runnable(replace(model, signatures=signatures, edits=model.edits + 1)) as loaded:
        yield call


def run(model: Model, calls: Iterable[Call], delegated: bool) -> Iterator[tuple[Call, list[Array]]]:
    """Each call that counts with its outputs, a few at a time."""
    size = elements(value for graph in model.entries for value in graph.inputs + graph.outputs)
    most = MAX_STREAM if keeps_state(model) else MAX_CALLS_AT_ONCE
    count, pending = max(1, min(MAX_ELEMENTS_AT_ONCE // max(size, 1), most)), iter(calls)
    with running(model, delegated) as call:
        while some := list(islice(pending, count)):
            yield from (pair for pair in zip(some, call(some)) if pair[0].counts)


def _named(values: Sequence[Value]) -> list[tuple[str | None, Value]]:
    return [(f"_{at}", value) for at, value in enumerate(values)]


class Meter:
    """The noise of a model, as a share of the signal, in its worst output."""

    def __init__(self, model: Model, calls: Sequence[Call], delegated: bool) -> None:
        self.calls, self.delegated = calls, delegated
        self._expected = [outputs for _, outputs in run(model, calls, delegated)]

    def noise(self, model: Model, count: int | None = None, errors: float = 0.0) -> float:
        """On the first `count` calls, plus so many standard `errors`. Infinite if it fails."""
        found = self.noises(model, count, errors)
        is_usable = found is not None and not any(map(math.isnan, found.values()))
        return max((found or {}).values(), default=0.0) if is_usable else math.inf

    def noises(
        self, model: Model, count: int | None = None, errors: float = 0.0
    ) -> dict[Output, float] | None:
        try:
            ratios, each_call = self._measured(model, self.calls[:count])
        except RunKilledError:
            raise
        except RunError:
            return None
        spreads = {key: float(np.std(each) * len(each) ** 0.5) for key, each in each_call.items()}
        return {
            k: (r.noise + errors * spreads[k]) / r.signal for k, r in ratios.items() if r.signal
        }

    def _measured(
        self, model: Model, calls: Sequence[Call]
    ) -> tuple[dict[Output, SignalToNoise], dict[Output, list[float]]]:
        """Also the noise of each call."""
        ratios, noises = defaultdict[Output, SignalToNoise](SignalToNoise), defaultdict(list)
        for (call, outputs), expected in zip(run(model, calls, self.delegated), self._expected):
            for at, pair in enumerate(zip(expected, outputs)):
                if pair[0].shape != pair[1].shape:
                    raise RunError("an output has another shape")
                ratio = ratios[call.entry, at]
                before = ratio.noise
                ratio.add(*pair)
                noises[call.entry, at].append(ratio.noise - before)
        return ratios, noises


def streamed_noise(
    pair: tuple[Model, Model], calls: Iterable[Call], states: Sequence[State]
) -> float:
    """Of the worst output, if each model gets back its own states. Those are the first model's."""
    links = [
        (at, graph.inputs.index(state), graph.outputs.index(following))
        for at, graph in enumerate(pair[0].entries)
        for state, following in states
        if state in graph.inputs
    ]
    ratios = defaultdict[Output, SignalToNoise](SignalToNoise)
    last: dict[tuple[int, int], list[Array]] = {}  # by the model and the entry
    with running(pair[0], True) as first, running(pair[1], True) as second:
        for call in calls:
            for side, model in enumerate((first, second)):
                arrays = list(call.arrays)
                for entry, place, source in links if (side, call.entry) in last else ():
                    if entry == call.entry:
                        arrays[place] = last[side, entry][source]
                (last[side, call.entry],) = model([call._replace(arrays=arrays)])
            for at, both in enumerate(zip(last[0, call.entry], last[1, call.entry])):
                ratios[call.entry, at].add(*both)
    return max((each.noise / each.signal for each in ratios.values() if each.signal), default=0.0)


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf
