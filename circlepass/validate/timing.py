"""Times models in the TFLite interpreter, in turns, so that a busy machine slows them alike."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from circlepass.errors import ModelError
from circlepass.formats import write_model
from circlepass.ir import Array, Model
from circlepass.validate import inputs
from circlepass.validate.entries import Entry, shared_entries
from circlepass.validate.litert import open_interpreter, set_inputs
from circlepass.validate.lowering import lowered
from circlepass.validate.samples import user_samples
from circlepass.validate.sandbox import RunError, Sandbox
from circlepass.validate.sources import Records, Samples, read_samples

TURN_SECONDS = 0.01
MIN_TURNS = 5
LIMIT_SECONDS = 60.0  # for loading a model, or for one call
OPEN_SIZES = inputs.Sizes(batch=1, other=64)

_child = Sandbox("circlepass.validate.litert:preload")
_loaded: list[Any] = []  # the interpreters, in the child


class Latency(NamedTuple):
    """Seconds for a call: the median of the turns, and their quartiles."""

    median: float
    low: float
    high: float
    calls: int
    shapes: list[tuple[int, ...]]  # of the inputs


def measure_latency(
    models: Sequence[Model], seconds: float, threads: int = 1, samples: Samples | None = None
) -> list[Latency]:
    """Time the main graphs for about `seconds` each. Raises ModelError if one does not run."""
    records = read_samples(samples)
    feeds = [_feed(model, records) for model in models]

    def call(index: int, function: str, *arguments: Any) -> Any:
        try:
            return _child.call(f"{__name__}:{function}", index, *arguments, seconds=LIMIT_SECONDS)
        except RunError as error:
            raise ModelError(f"{models[index].label}: it does not run: {error}") from None

    with tempfile.TemporaryDirectory(prefix="circlepass-") as folder:
        counts = []
        for index, model in enumerate(models):
            path = Path(folder, f"{index}.tflite")
            write_model(lowered(model), path, "tflite")
            call(index, "load", str(path), feeds[index], threads)
            counts.append(max(1, int(TURN_SECONDS / max(call(index, "turn", 1, threads), 1e-6))))
        turns: list[list[float]] = [[] for _ in models]
        deadline = time.monotonic() + seconds * len(models)
        while len(turns[0]) < MIN_TURNS or time.monotonic() < deadline:
            for index, count in enumerate(counts):
                turns[index].append(call(index, "turn", count, threads))
    return list(map(_summary, turns, counts, feeds))


def _feed(model: Model, records: Records) -> dict[int, Array]:
    values = dict(enumerate(model.main.inputs))
    entry = Entry(None, model.main, values, {i: value.type for i, value in values.items()}, {})
    if records:  # which may go by the names in a signature
        named = next(
            (e for e in shared_entries(model, model) if e.graph is model.main and e.key), entry
        )
        arrays = user_samples(records, [named], may_resize=True)[0].calls[named.key]
        return {model.main.inputs.index(named.inputs[slot]): each for slot, each in arrays.items()}
    try:
        return inputs.generate(entry, OPEN_SIZES, 0)[0]
    except inputs.NoInputsError as error:
        raise ModelError(f"{model.label}: {error}; give them with --inputs") from None


def _summary(turns: list[float], count: int, feed: dict[int, Array]) -> Latency:
    low, median, high = statistics.quantiles(turns, n=4, method="inclusive")
    return Latency(median, low, high, count * len(turns), [a.shape for a in feed.values()])


def load(index: int, path: str, feed: dict[int, Array], threads: int) -> None:
    """In the child. The first call packs weights, so it is made here."""
    interpreter = open_interpreter(path, True, num_threads=threads)
    set_inputs(interpreter, feed)
    interpreter.invoke()
    _loaded[index:] = [interpreter]


def turn(index: int, count: int, threads: int) -> float:
    """In the child: seconds for a call. One thread's CPU time leaves out other programs' turns."""
    fine = time.get_clock_info("thread_time").implementation.startswith("clock_gettime")
    clock = time.thread_time if threads == 1 and fine else time.perf_counter
    invoke = _loaded[index].invoke
    if count > 1:
        invoke()  # the other model has emptied the caches
    started = clock()
    for _ in range(count):
        invoke()
    return (clock() - started) / count
