"""From a float model to a quantised one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from circlepass.analysis.linear import LAYERS
from circlepass.errors import UsageError
from circlepass.ir import Model, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.integers import Range
from circlepass.quantize.account import layers_of
from circlepass.quantize.build import Source
from circlepass.quantize.calibrate import moments_of, ranges_of
from circlepass.quantize.consumers import takes
from circlepass.quantize.dataset import Dataset, generated_calls
from circlepass.quantize.gaps import gaps
from circlepass.quantize.masks import clamp_masks
from circlepass.quantize.precisions import DTYPES, FLOAT, MAX_RANGE, Choices, is_data
from circlepass.quantize.running import Call, Meter
from circlepass.quantize.scales import unshare_constants, with_headroom
from circlepass.quantize.search import Search
from circlepass.quantize.states import carried_states, is_plausible, keeps_state
from circlepass.quantize.weights import Store, Techniques, table_of
from circlepass.report.quantization import Quantized
from circlepass.targets.replacers import how_to_request
from circlepass.targets.target import Target
from circlepass.validate import traits
from circlepass.validate.sandbox import RunError, RunKilledError

MAX_BLAMED = 3
MAX_WORK_IN_BOTH = 1 << 23  # elements a call; the builtin int4 kernel is too slow to search in


class Request(NamedTuple):
    ladder: Sequence[str]
    target: Target | None
    seed: int
    progress: Callable[[str], None]


class Outcome(NamedTuple):
    model: Model
    summary: Quantized
    at_fault: list[str]  # the layers that harm it most
    is_widest: bool  # a higher budget would give the same
    gaps: list[str]  # what the samples did not show


@contextmanager
def needing_it_to_run(model: Model) -> Iterator[None]:
    try:
        yield
    except RunKilledError:
        raise MemoryError from None
    except RunError as error:
        raise UsageError(f"{model.label}: only what runs can be measured, and {error}") from None


def _meters(model: Model, calls: list[Call], target: Target | None) -> list[Meter]:
    """For each set of kernels that runs it. The builtin ones are closer to a device's."""
    is_device, found = target is not None and target.fixed_sizes, list[Meter]()
    for delegated in (not is_device, is_device):
        if found and traits.work(model) > MAX_WORK_IN_BOTH:
            break
        try:
            found.append(Meter(model, calls, delegated))
        except RunError as error:
            if isinstance(error, RunKilledError) or (delegated == is_device and not found):
                raise
    return found


class Quantizer:
    """Calibrates once. Raises UsageError if the model holds nothing to quantise."""

    def __init__(self, original: Model, data: Dataset | None, request: Request) -> None:
        self._data, self._request, self._model = data, request, copy_model(original)
        model, (ladder, target, seed, progress) = self._model, request
        tuning = list(data.calls(data.tuning)) if data else generated_calls(model, seed)
        self._meters = _meters(original, tuning, target)
        # The search sees what clipping costs, since the samples that tune give it no range.
        ranges, self._all_ranges = self._ranges() if ladder[0] in DTYPES else ({}, {})
        states = [s for g in model.entries for s in carried_states(g) if is_plausible(s, ranges)]
        layers = [node for node in model.nodes() if node.op in LAYERS and table_of(node)]
        moments = (
            moments_of(model, layers, self._calls("fitting"), self._is_fast) if self._count else {}
        )
        source = Source(model, ranges, Store(model, moments), states, takes(target, ladder[0]))
        choices = Choices(model, ranges, target, "fp16" in ladder)
        self._search = Search(source, choices, self._meters[0], ladder, progress)
        if set(self._search.all_at(ladder[0]).values()) <= {FLOAT}:
            is_opaque = any(v.is_variable and is_data(v) for n in model.nodes() for v in n.operands)
            hint = f"; {how_to_request('unroll_sequence_ops')}" * is_opaque
            raise UsageError(
                f"{model.label}: it has nothing in floats that {ladder[0]} takes{hint}"
            )
        self._search.measure_in_the_worse(*self._meters)

    def within(self, min_snr: float | None) -> Outcome:
        search = self._search
        plan, is_widest = search.run(min_snr, may_fit=self._count > 0)
        source = replace(search.source, ranges=self._all_ranges)
        used = [name for name in Techniques._fields if self._count and getattr(search.how, name)]
        layers = layers_of(search, source, plan)
        summary = Quantized(search.ladder[0], self._count, used, layers)
        worst = sorted(search.harms, key=search.harms.__getitem__, reverse=True)[:MAX_BLAMED]
        unknown = [*dict.fromkeys(gaps(self._model, plan, search.source.ranges, self._all_ranges))]
        built = source.build(plan, search.how)
        return Outcome(built, summary, list(map(str, worst)), is_widest, unknown)

    @property
    def _count(self) -> int:
        data = self._data
        return len(data.fitting + data.tuning) if data and data.fitting else 0

    @property
    def _is_fast(self) -> bool:
        return any(meter.delegated for meter in self._meters)

    def _calls(self, part: str) -> Iterator[Call]:
        assert self._data is not None
        numbers = getattr(self._data, part)
        for done, number in enumerate(numbers, 1):
            self._request.progress(f"calibrating on sample {done:,} of {len(numbers):,}")
            yield from self._data.calls([number])

    def _ranges(self) -> tuple[dict[Value, Range], dict[Value, Range]]:
        """On the samples that fit, and on those that tune as well."""
        unshare_constants(self._model)
        fitted = ranges_of(self._model, self._calls("fitting"), self._is_fast)
        if clamp_masks(self._model, fitted):
            fitted = ranges_of(self._model, self._calls("fitting"), self._is_fast)
        calls, data = self._calls("tuning"), self._data
        if data and keeps_state(self._model):  # a state may grow for as long as the stream lasts
            calls = data.streamed_calls(data.fitting + data.tuning)
        every = ranges_of(self._model, calls, self._is_fast)
        for value, (low, high) in fitted.items():
            other = every.get(value, (low, high))
            is_usable = max(map(abs, other)) < MAX_RANGE
            every[value] = (min(low, other[0]), max(high, other[1])) if is_usable else (low, high)
        count = len(self._data.fitting) if self._data else 0
        return with_headroom(fitted, count), with_headroom(every, self._count)
