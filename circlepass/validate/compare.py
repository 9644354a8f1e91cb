"""Compares two whole models, and says what that showed."""

from __future__ import annotations

from contextlib import nullcontext

from circlepass.errors import ModelError
from circlepass.ir import Model
from circlepass.validate import traits
from circlepass.validate.entries import InterfaceError, shared_entries
from circlepass.validate.measure import Tolerance
from circlepass.validate.pair import DiffersError
from circlepass.validate.runnable import Runnable, ScratchError, interpreter, runnable
from circlepass.validate.sandbox import RunKilledError
from circlepass.validate.schedule import run_all
from circlepass.validate.trial import WHOLE, CompareSettings, Probe, Trial
from circlepass.validate.verdict import Comparison, Evidence

__all__ = ["CompareSettings", "compare_models", "conclude", "default_tolerance", "interpreter"]

MAX_NAMES_SHOWN = 3
OUT_OF_MEMORY = "there is too little memory to run the models"


def compare_models(
    a: Model,
    b: Model,
    settings: CompareSettings | None = None,
    probe: Probe = WHOLE,
    first: Runnable | None = None,
) -> Comparison:
    """Compare in LiteRT. `a` is the reference: if it does not run, nothing is validated.

    `first` runs in place of `a`, which then only describes it.
    """
    try:
        entries = shared_entries(a, b)
    except InterfaceError as error:
        return Comparison.of(Evidence.DIFFERS, str(error))
    interpreter.start()
    is_copy = b is not a and b.stored is a.stored  # a result, whose file does not exist yet
    try:
        reference = nullcontext(first) if first else runnable(a)
        with reference as first, runnable(b, as_written=is_copy) as second:
            settings = settings or CompareSettings()
            return conclude(Trial((a, b), entries, first, second, settings, probe))
    except ModelError as error:
        reason = str(error).removeprefix(f"{a.label}: ").removeprefix(f"{b.label}: ")
        return Comparison.of(_why_nothing_ran(a), reason)
    except ScratchError as error:
        return Comparison.of(Evidence.FAILED, str(error))
    except (RunKilledError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError)
        return Comparison.of(Evidence.FAILED, OUT_OF_MEMORY if is_memory else str(error))


def default_tolerance(model: Model) -> Tolerance:
    return Tolerance(rounded=traits.rounds_inside(model))


def conclude(trial: Trial) -> Comparison:
    """Put every entry to the trial."""
    try:
        samples = run_all(trial)
        found = _verdict(trial)
        found.samples = samples
    except DiffersError as error:
        found = Comparison.of(
            Evidence.DIFFERS, str(error), witness=error.cases, refusal=error.refusal
        )
    found.outputs = {name: each.worst for name, each in trial.tallies.items() if each.worst}
    return found


def _verdict(trial: Trial) -> Comparison:
    if trial.settings.approximate and trial.tallies:
        return _held_to_budget(trial)
    if trial.excess:
        reason, cases = trial.excess
        return Comparison.of(Evidence.DIFFERS, reason, witness=cases, only_numbers=True)
    if trial.used_allowance:
        at_best = Evidence.CLOSE if trial.rounds else Evidence.AGREES
        return _agreement(trial, at_best, "within what the original differs from itself")
    return _agreement(trial, Evidence.AGREES)


def _held_to_budget(trial: Trial) -> Comparison:
    name, snr = min(((n, t.decibels) for n, t in trial.tallies.items()), key=lambda x: x[1])
    budget, passes = trial.settings.min_snr, ", ".join(trial.settings.approximate)
    reason = f"{passes} changes results on purpose: signal to noise {snr:.1f} dB"
    if budget is not None and snr < budget:
        reason += f" in '{name}', below the {budget:g} dB of --min-snr"
        return Comparison.of(Evidence.DIFFERS, reason, only_numbers=True, snr=snr)
    if not trial.excess:
        found = _agreement(trial, Evidence.AGREES, reason)
    else:
        found = _agreement(trial, Evidence.PART if budget is None else Evidence.CLOSE, reason)
    found.snr = snr
    return found


def _agreement(trial: Trial, at_best: Evidence, remark: str = "") -> Comparison:
    """No output differed. That counts only for those that gave something to compare."""
    silent = _silent_outputs(trial)
    gaps = list(dict.fromkeys(trial.gaps)) + _unshown(trial, silent)
    if trial.is_cut_short and len(silent) == len(trial.tallies):
        return Comparison.of(Evidence.FAILED, gaps[0])
    if not trial.tallies:
        return Comparison.of(_why_nothing_ran(trial.model), gaps[0] if gaps else "it has no output")
    if len(silent) == len(trial.tallies):
        evidence = _why_nothing_ran(trial.model) if trial.gaps else Evidence.SILENT
        evidence = Evidence.FAILED if set(silent.values()) == {"NaN"} else evidence
        return Comparison.of(evidence, "; ".join(gaps) or "no output depends on an input")
    reason = "; ".join(filter(None, [remark, *gaps, *trial.notes]))
    return Comparison.of(Evidence.PART if gaps else at_best, reason, weakness=trial.weakness)


def _silent_outputs(trial: Trial) -> dict[str, str]:
    """A region is fed its own breakpoints, so one that stays constant has shown all it does."""
    harmless = ("", "constants", "numbers near zero") if trial.probe.is_region else ("",)
    return {name: t.silence for name, t in trial.tallies.items() if t.silence not in harmless}


def _unshown(trial: Trial, silent: dict[str, str]) -> list[str]:
    """The silent outputs that may hide something. A loop's counter and the count of a detector's
    boxes do not, since the other results of their operator vary."""
    lively = {t.output.made_by("WHILE", "CUSTOM") for t in trial.tallies.values() if not t.silence}
    names: dict[str, list[str]] = {}
    for name, what in silent.items():
        tally = trial.tallies[name]
        is_count = what == "constants" and tally.output.producer in lively - {None}
        if tally.is_data and not is_count:
            names.setdefault(what, []).append(name)
    return [f"the original gives only {what} in {_listed(each)}" for what, each in names.items()]


def _why_nothing_ran(model: Model) -> Evidence:
    return Evidence.SILENT if traits.needs_other_runtime(model) else Evidence.REFUSED


def _listed(names: list[str]) -> str:
    more = len(names) - MAX_NAMES_SHOWN
    return ", ".join(f"'{name}'" for name in names[:MAX_NAMES_SHOWN]) + f" and {more} more" * (
        more > 0
    )
