"""Runs a result in a target's runtime, and compares it with the original in LiteRT."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from circlepass.errors import ModelError, UsageError
from circlepass.formats.tensors import planned_shape
from circlepass.ir import Model, Quantization, TensorType, Value
from circlepass.ops.table import source_of
from circlepass.rewrite import build_graph, op
from circlepass.validate import inputs, traits
from circlepass.validate.cases import Case, Role
from circlepass.validate.compare import compare_models, conclude
from circlepass.validate.diverge import first_divergence
from circlepass.validate.entries import Entry, shared_entries
from circlepass.validate.inputs import NoInputsError
from circlepass.validate.measure import Difference
from circlepass.validate.runnable import ScratchError, runnable
from circlepass.validate.runner import Arithmetic, Device, LeftOnCpuError, Runtime
from circlepass.validate.samples import user_samples
from circlepass.validate.sandbox import RunError, RunKilledError, RunTimeoutError
from circlepass.validate.schedule import CALLS_FOR_A_RATIO
from circlepass.validate.tally import Tally
from circlepass.validate.trial import BASE_SECONDS, WHOLE, CompareSettings, Probe, Trial
from circlepass.validate.verdict import (
    DIFFERENT,
    PARTLY_VALIDATED,
    Comparison,
    DeviceRun,
    Evidence,
    Outcome,
)

FLOAT16_RTOL = 2.0**-9  # a few roundings to 16 bits
SCORE_ERROR = 0.01  # of a probability
FLIPPED_SHARE = 0.01
COMPILED_ELEMENTS_PER_SECOND = 100_000


def compare_in_full(a: Model, b: Model, settings: CompareSettings) -> Comparison:
    """Compare in each runtime that is asked for, and say where models that differ part."""
    comparison = compare_models(a, b, settings)
    if comparison.status == DIFFERENT:
        settings.progress("looking for the first tensor that diverges")
        comparison.diverges_at = first_divergence(a, b, comparison.witness, settings)
    elif comparison.outputs and settings.runtime:
        comparison.runs = run_in_each_mode(settings.runtime, a, b, settings)
        if (last := comparison.runs[-1]).outcome is Outcome.DIFFERS:
            return Comparison.of(Evidence.DIFFERS, "", runs=comparison.runs)
        if comparison.equal and not last.is_good:
            comparison.status = PARTLY_VALIDATED
    return comparison


def run_in_each_mode(
    runtime: Runtime, a: Model, b: Model, settings: CompareSettings
) -> list[DeviceRun]:
    """Up to the first run that is not good."""
    runs = [run_on(runtime, a, b, settings)]
    for mode in runtime.other_modes:
        if runs[-1].is_good:
            runs.append(run_on(mode, a, b, settings))
    return runs


def run_on(runtime: Runtime, a: Model, b: Model, settings: CompareSettings) -> DeviceRun:
    """`b` in the runtime against `a` in LiteRT, since a target often cannot run the original."""
    if not runtime.is_installed:
        return _run(runtime, Outcome.MISSING, runtime.installation.command)
    settings.progress(f"running in {runtime.name}")
    try:
        found = _attempt(runtime, a, b, settings)
    except UsageError as error:
        if runtime.resizes or all(value.type.is_static for value in b.main.inputs):
            raise
        hint = f"{runtime.name} runs only the size that the file states, which --input-shape sets"
        raise UsageError(f"{error}; {hint}") from None
    if found.outcome is Outcome.REFUSED and not found.tensors and (cause := breakage(runtime)):
        return _run(runtime, Outcome.BROKEN, cause)
    return found


def breakage(runtime: Runtime) -> str:
    """Why an installed runtime fails on a model that every one takes. Else nothing."""
    model = _simplest_model(quantised=runtime.arithmetic is Arithmetic.NONE)
    found = _attempt(runtime, model, model, CompareSettings())
    if not found.is_good:  # an earlier failure may have left the child in any state
        runtime.installation.child.stop()
        found = _attempt(runtime, model, model, CompareSettings())
    needs = runtime.installation.also_needs
    return "" if found.is_good else found.detail + (f" (it needs {needs})" if needs else "")


def _simplest_model(quantised: bool) -> Model:
    dtype, quant = ("INT8", Quantization((0.125,), (0,), 0)) if quantised else ("FLOAT32", None)
    x, y = (Value(TensorType(dtype, (1, 4, 4, 4), quant), name) for name in "xy")
    graph = build_graph([x, y], [op.ADD(x, y).typed(x.type)], "main")
    graph.outputs[0].name = "sum"
    return Model([graph], "tflite")


def _run(runtime: Runtime, outcome: Outcome, detail: str = "") -> DeviceRun:
    return DeviceRun(runtime.name, outcome, detail, runtime.arithmetic is Arithmetic.FLOAT16)


def _attempt(runtime: Runtime, a: Model, b: Model, settings: CompareSettings) -> DeviceRun:
    try:
        with runtime.load(b) as device:
            seconds = BASE_SECONDS + traits.work(b) / COMPILED_ELEMENTS_PER_SECOND
            device.compile(settings.timeout or seconds + sum(map(len, b.graphs())))
            if runtime.arithmetic is Arithmetic.NONE:
                return _run(runtime, Outcome.COMPILED)
            return _compared(runtime, device, a, b, settings)
    except (ModelError, NoInputsError, ScratchError, RunKilledError, RunTimeoutError) as error:
        return _run(runtime, Outcome.UNKNOWN, str(error))
    except RunError as error:
        tensors = error.tensors if isinstance(error, LeftOnCpuError) else ()
        return replace(_run(runtime, Outcome.REFUSED, str(error)), tensors=tensors)


def _compared(
    runtime: Runtime, device: Device, a: Model, b: Model, settings: CompareSettings
) -> DeviceRun:
    is_half = runtime.arithmetic is Arithmetic.FLOAT16
    rounds = runtime.arithmetic is Arithmetic.OWN_ROUNDING and traits.rounds_inside(a)
    has_budget = is_half or rounds or bool(settings.approximate)
    how = replace(settings, fixed_sizes=True)
    if has_budget:  # the trial only measures; each output is judged below
        rtol = FLOAT16_RTOL if is_half and how.rtol is None else how.rtol
        how = replace(how, approximate=[runtime.name], min_snr=-math.inf, rtol=rtol)
    entries = shared_entries(a, b)
    if not runtime.resizes:
        entries = [at_stated_sizes(entry, b) for entry in entries]
    is_heavy = traits.work(a) > WHOLE.heavy_above
    is_rationed = has_budget or (is_heavy and runtime.max_work)
    cases = _few_cases(runtime, a, entries, how) if is_rationed else ()
    probe = Probe(edges=False, xnnpack=is_heavy, cases=cases)
    with runnable(a) as reference:
        trial = Trial((a, b), entries, reference, device, how, probe)
        # No device promises what becomes of a NaN or an infinity.
        trial.score = trial.score._replace(is_region=True)
        found = conclude(trial)
    if found.refusal:
        return _run(runtime, Outcome.REFUSED, found.refusal)
    if found.status == DIFFERENT:
        return _run(runtime, Outcome.DIFFERS, found.reason)
    if not any(tally.has_numbers for tally in trial.tallies.values()):
        return _run(runtime, Outcome.UNKNOWN, found.reason)
    ran = _run(runtime, Outcome.AGREES)
    return _held_to_budget(ran, trial, settings.min_snr) if has_budget else ran


def _held_to_budget(ran: DeviceRun, trial: Trial, min_snr: float | None) -> DeviceRun:
    """An output that hardly varies has a low ratio even if only its last bits are off."""
    snr = min(tally.decibels for tally in trial.tallies.values())
    low = {
        name: tally
        for name, tally in trial.tallies.items()
        if min_snr is not None and tally.decibels < min_snr and _is_off(tally.worst)
    }
    wrong = [(tally.decibels, name) for name, tally in low.items() if not _is_saturated(tally)]
    if wrong:
        snr, name = min(wrong)
        detail = f"signal to noise {snr:.1f} dB in '{name}', below the {min_snr:g} dB of --min-snr"
        return replace(ran, outcome=Outcome.DIFFERS, detail=detail, snr=snr)
    if low:
        detail = f"'{next(iter(low))}' hardly varies on these inputs; give samples that move it"
        return replace(ran, outcome=Outcome.UNKNOWN, detail=detail, snr=snr)
    return replace(ran, snr=snr)


def _is_saturated(tally: Tally) -> bool:
    """A detector's score stays near 0 on noise, where a device's table for LOGISTIC is coarse."""
    source, ratio = source_of(tally.output), tally.ratio
    is_score = source is not None and source.op == "LOGISTIC" and tally.output.type.is_float
    return is_score and ratio.noise <= ratio.count * SCORE_ERROR**2


def _is_off(worst: Difference | None) -> bool:
    """Any rounding flips a few comparisons of numbers that nearly tie."""
    if worst is None or worst.severity <= 1:
        return False
    return worst.unit != "elements" or worst.error > FLIPPED_SHARE * worst.full_scale


def at_stated_sizes(entry: Entry, model: Model) -> Entry:
    """With each open dimension as the file states it, which is mostly 1."""
    graph = next(
        (s.graph for s in model.signatures if entry.key and s.key == entry.key), model.main
    )
    named = {name: v for s in model.signatures if s.key == entry.key for name, v in s.inputs}
    values: dict[Any, Value] = {**dict(enumerate(graph.inputs)), **named}
    types = {
        slot: tensor if tensor.is_static else tensor.with_shape(planned_shape(values[slot]))
        for slot, tensor in entry.input_types.items()
    }
    return entry._replace(input_types=types)


def _few_cases(
    runtime: Runtime, model: Model, entries: list[Entry], how: CompareSettings
) -> list[Case]:
    """The user's samples, since real numbers may stay in range where generated ones overflow.

    Without them, none, which stands for the usual ones, unless the runtime is too slow for those.
    """
    most = runtime.max_work and max(1, runtime.max_work // max(traits.work(model), 1))
    cases = [
        Case(key, arrays, Role.GIVEN, sample.label, sample.rows)
        for sample in user_samples(how.inputs, entries)[:most]
        for key, arrays in sample.calls.items()
    ]
    if cases or not most or most > CALLS_FOR_A_RATIO:
        return cases
    return [
        Case(entry.key, arrays, Role.ORDINARY, "normal inputs")
        for entry in entries
        for arrays in inputs.generate(entry, inputs.SIZES[0], how.seed, ["normal"] * most)
    ]
