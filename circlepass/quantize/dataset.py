"""The user's samples, kept on the disk and parted by what each is used for."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from circlepass.errors import UsageError
from circlepass.ir import Array, Model, Value
from circlepass.quantize.masks import is_mask
from circlepass.quantize.running import MAX_STREAM, Call, elements, running
from circlepass.quantize.states import State, carried_states, keeps_state
from circlepass.validate import inputs, traits
from circlepass.validate.cases import Case, Role
from circlepass.validate.containers import Spool
from circlepass.validate.entries import Entry, shared_entries
from circlepass.validate.samples import each_sample
from circlepass.validate.sources import Record

MIN_SAMPLES = 4  # two for the verdict, one to choose precisions on, one to calibrate
SHARE, MAX_PART = 4, 256  # one sample in so many is held back, and as many tune
TUNING_WORK, MIN_TUNING = 1 << 30, 4  # elements that a model reads on those, which run many times
MAX_KEPT_ELEMENTS = 1 << 25  # of the inputs and outputs of either part, which are in memory at once
GENERATED = 8

Calls = dict[str | None, dict[Any, Array]]  # of one sample, by entry


class Dataset:
    """Until it is parted, every sample is held for the verdict, and nothing is fitted."""

    def __init__(
        self, model: Model, records: Iterable[Record], progress: Callable[[str], None]
    ) -> None:
        self._model, self._progress = model, progress
        self._entries = {entry.key: entry for entry in shared_entries(model, model)}
        self._samples = Spool[tuple[str, Calls]]()
        self._seen: dict[Value, bool] = {}  # whether each input was ever more than zeros
        # By the entries that they are for: the number of each sample that repeats no other.
        self._distinct: dict[tuple[str | None, ...], dict[Hashable, int]] = {}
        self.fed_back: list[State] = []
        self._is_stream = keeps_state(model)
        for label, calls in _single_rows(each_sample(records, [*self._entries.values()])):
            progress(f"reading sample {len(self) + 1:,}")
            self._distinct.setdefault((*calls,), {}).setdefault(self._identity(calls), len(self))
            self._samples.append((label, calls))
            self._note(label, calls)
        self.held, self.fitting = list(range(len(self))), list[int]()
        self.tuning = self.held[: self._most_to_tune()]

    def __len__(self) -> int:
        return len(self._samples)

    def calls(self, numbers: Iterable[int]) -> Iterator[Call]:
        for case in self.cases(numbers):
            yield _as_call(self._model, self._entries[case.key], case.arrays)

    def cases(self, numbers: Iterable[int]) -> Iterator[Case]:
        for number in numbers:
            label, calls = self._samples[number]
            yield from (Case(key, arrays, Role.GIVEN, label) for key, arrays in calls.items())

    def stream(self, numbers: list[int]) -> Iterator[Case]:
        """For a model that keeps state, the other samples run between them, and do not count."""
        wanted, length = set(numbers), self.stream_length * self._is_stream
        for number in sorted(wanted.union(range(length))):
            for case in self.cases([number]):
                yield case if number in wanted else replace(case, role=Role.EDGE)

    def streamed_calls(self, numbers: list[int]) -> Iterator[Call]:
        for case in self.stream(numbers):
            call = _as_call(self._model, self._entries[case.key], case.arrays)
            yield call._replace(counts=case.role is Role.GIVEN)

    @property
    def stream_length(self) -> int:
        """Of the first samples, that run in a row."""
        return min(len(self), self._most_to_keep(MAX_STREAM))

    def records(self, numbers: Iterable[int]) -> Iterator[Record]:
        """As a user would give them."""
        for case in self.cases(numbers):
            named = {f"{case.key}/{s}" if case.key else s: a for s, a in case.arrays.items()}
            yield Record(case.label, {**named})

    def part(self, seed: int) -> list[str]:
        """Each sample is used for one thing, so that no figure is measured on what was fitted.
        At random, since files are often sorted by class; each part in its order, for state.
        Each signature gets its share of each part. Returns what the user should know."""
        if problem := self.shortage(MIN_SAMPLES):
            raise UsageError(problem)
        rng, kinds = np.random.default_rng(seed), len(self._distinct)
        self.held, self.tuning, self.fitting = [], [], []
        parts = self.held, self.tuning, self.fitting
        for kind in self._distinct.values():
            held = max(2, min(len(kind) // SHARE, self._most_to_keep() // kinds))
            tuning = min(len(kind) // SHARE, max(1, self._most_to_tune() // kinds))
            ends = [held, held + tuning] if len(kind) >= MIN_SAMPLES else [0, 0]
            for part, numbers in zip(parts, np.split(rng.permutation([*kind.values()]), ends)):
                part[:] = sorted(part + numbers.tolist())
        copies = len(self) - sum(map(len, parts))
        return [f"samples that repeat another count once: {copies:,} of {len(self):,}"] * (
            copies > 0
        )

    def shortage(self, least: int) -> str:
        """The refusal, if some signature has fewer different samples than that."""
        label = self._model.label
        for entry in (entry for entry in self._entries.values() if entry.inputs):
            count = max((len(v) for k, v in self._distinct.items() if entry.key in k), default=0)
            if not count:
                return f"{label}: --inputs holds no sample for {entry}"
            if count < least:
                has_copies = sum(map(len, self._distinct.values())) < len(self)
                samples = f"{count} {'different ' * has_copies}sample{'s' * (count > 1)}"
                samples += f" for {entry}" * (len(self._entries) > 1)
                return (
                    f"{label}: {samples} {'are' if count > 1 else 'is'} too few to quantise with: "
                    f"give at least {least}, and better 100"
                )
        return ""

    def feed_back(self) -> list[str]:
        """A state of zeros would calibrate only a stream's first step. Returns what was done."""
        states = [state for graph in self._model.entries for state in carried_states(graph)]
        sources = {a: b for a, b in reversed(states) if self._seen.get(a) is False}
        if sources:
            self._samples, self._distinct = self._in_a_row(sources), {}
            self.fed_back = list(sources.items())
            for number, (_, calls) in enumerate(self._samples):
                self._distinct.setdefault((*calls,), {}).setdefault(self._identity(calls), number)
        done, name = "in every sample, so it got the previous sample's", self.name_of
        return [f"input '{name(a)}' is 0 {done} '{name(b)}'" for a, b in sources.items()]

    def name_of(self, value: Value) -> str | None:
        """As the application knows an input or an output."""
        named = (pair for each in self._model.signatures for pair in (*each.inputs, *each.outputs))
        return next((name for name, each in named if each is value), value.name)

    def _identity(self, calls: Calls) -> Hashable:
        """In a stream, equal samples meet different states."""
        arrays = (array for each in calls.values() for array in each.values())
        if self._is_stream:
            return object()
        return tuple((array.shape, hashlib.sha256(array.tobytes()).digest()) for array in arrays)

    def _in_a_row(self, sources: dict[Value, Value]) -> Spool[tuple[str, Calls]]:
        fed, last = Spool[tuple[str, Calls]](), dict[Value | None, Array]()
        with running(self._model, True) as call:
            for label, calls in self._samples:
                self._progress(f"carrying the state to sample {len(fed) + 1:,}")
                for key, arrays in calls.items():
                    entry = self._entries[key]
                    for slot, value in entry.inputs.items():
                        arrays[slot] = last.get(sources.get(value), arrays[slot])
                    (outputs,) = call([_as_call(self._model, entry, arrays)])
                    last.update(zip(entry.graph.outputs, outputs))
                fed.append((label, calls))
        return fed

    def _note(self, label: str, calls: Calls) -> None:
        for key, arrays in calls.items():
            for slot, array in arrays.items():
                value = self._entries[key].inputs[slot]
                odd = array[~np.isfinite(array)] if array.dtype.kind == "f" else np.zeros(0)
                if odd.size and not (np.isneginf(odd).all() and is_mask(value)):
                    raise UsageError(f"{label} holds NaN or infinity, on which nothing is measured")
                self._seen[value] = self._seen.get(value) or array.dtype != "f" or bool(array.any())

    def _most_to_keep(self, limit: int = MAX_PART) -> int:
        size = elements(v for graph in self._model.entries for v in graph.inputs + graph.outputs)
        return min(max(2, MAX_KEPT_ELEMENTS // max(size, 1)), limit)

    def _most_to_tune(self) -> int:
        affordable = max(TUNING_WORK // max(traits.work(self._model), 1), MIN_TUNING)
        return min(affordable, self._most_to_keep())


def generated_calls(model: Model, seed: int, count: int = GENERATED) -> list[Call]:
    """To measure on where there are no samples. Nothing is fitted to them."""
    try:
        return [
            _as_call(model, entry, arrays)
            for entry in shared_entries(model, model)
            for arrays in inputs.generate(entry, inputs.SIZES[0], seed + 1, ["normal"] * count)
        ]
    except inputs.NoInputsError as error:
        raise UsageError(f"{model.label}: {error}; give samples with --inputs") from None


def _as_call(model: Model, entry: Entry, arrays: dict[Any, Array]) -> Call:
    by_value = {entry.inputs[slot]: array for slot, array in arrays.items()}
    return Call(model.entries.index(entry.graph), [by_value[v] for v in entry.graph.inputs])


def _single_rows(samples: Iterable[tuple[str, Calls, int]]) -> Iterator[tuple[str, Calls]]:
    for label, calls, rows in samples:
        for row in range(rows) if rows > 1 else ():
            parts = {k: {s: a[[row]] for s, a in each.items()} for k, each in calls.items()}
            yield f"row {row + 1} of {label}", parts
        if rows == 1:
            yield label, calls
