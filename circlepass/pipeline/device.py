"""Runs the result in the target's own runtime, and tries again where that fails on it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from circlepass.ir import Model
from circlepass.pipeline.locate import operators_at_fault
from circlepass.pipeline.repair import Repair
from circlepass.pipeline.settings import Settings
from circlepass.report.summary import Report
from circlepass.targets import find_target
from circlepass.validate.runner import Runtime
from circlepass.validate.runtimes import run_in_each_mode
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import DIFFERENT, PARTLY_VALIDATED, Outcome

MAX_REPAIRS = 24
MAX_REPAIR_SECONDS = 900.0  # an emulator may take minutes for one run


class Candidate(NamedTuple):
    """A result that LiteRT has validated."""

    model: Model
    report: Report
    # The original and the result with one interface, and how to compare them.
    comparable: Callable[[], tuple[Model, Model, CompareSettings]]


def run_on_device(make: Callable[[Settings], Candidate], settings: Settings) -> Candidate:
    """What only the runtime gets wrong is no rewrite's fault: the target refuses such a model."""
    candidate = make(settings)
    target = find_target(settings.target) if settings.target else None
    own = target and target.runtime
    if runtime := settings.comparison.runtime or own:
        _ask(runtime, candidate, is_requested=settings.comparison.runtime is not None)
    if target and target.is_table_only:
        verdict, note = candidate.report.validation, f"only a table of {target.title} was consulted"
        verdict.reason = "; ".join(filter(None, [verdict.reason, note]))
    if target and own and runtime is own:
        return _repaired(candidate, make, settings, Repair(target), own)
    return candidate


def _ask(runtime: Runtime, candidate: Candidate, is_requested: bool) -> None:
    """Add what the runtime makes of the result to the verdict."""
    verdict = candidate.report.validation
    if verdict.status == DIFFERENT or not verdict.outputs:  # LiteRT gives nothing to compare with
        return
    verdict.runs = run_in_each_mode(runtime, *candidate.comparable())
    first, last = verdict.runs[0], verdict.runs[-1]
    is_absent = last.outcome in (Outcome.MISSING, Outcome.BROKEN)
    if verdict.equal and not last.is_good and (is_requested or not is_absent):
        verdict.status = PARTLY_VALIDATED
    if first.is_good and last.blames_the_model:
        candidate.report.warnings.append(f"{last}; have the application compute in float32")


def _repaired(
    first: Candidate,
    make: Callable[[Settings], Candidate],
    settings: Settings,
    repair: Repair,
    runtime: Runtime,
) -> Candidate:
    """What the table refuses, the runtime does too, so only a result that passes it is searched."""
    candidate, deadline = first, time.monotonic() + MAX_REPAIR_SECONDS
    for _ in range(MAX_REPAIRS):
        if not _fails(candidate) or time.monotonic() > deadline:
            break
        if candidate.report.refusals:
            if not repair.give_up_on(candidate.model):
                break
        elif not _learn(repair, runtime, candidate, settings):
            break
        following = make(replace(settings, target=repair.target))
        _ask(runtime, following, is_requested=False)
        if not following.report.validation.runs:  # LiteRT does not bear that form out
            break
        candidate = following
    _say_what_happened(candidate, repair)
    return candidate


def _fails(candidate: Candidate) -> bool:
    return any(run.blames_the_model for run in candidate.report.validation.runs[:1])


def _learn(repair: Repair, runtime: Runtime, candidate: Candidate, settings: Settings) -> bool:
    settings.progress(f"looking for the operator at which {runtime.name} fails")
    (_, model, how), failed = candidate.comparable(), candidate.report.validation.runs[0]
    count = len(repair.lessons)
    for node, found in operators_at_fault(runtime, model, failed, how):
        repair.learn(node, found)
    return len(repair.lessons) > count


def _say_what_happened(candidate: Candidate, repair: Repair) -> None:
    report = candidate.report
    if _fails(candidate):
        report.refusals = report.refusals or [str(report.validation.runs[0])]
    elif repair.lessons and report.validation.runs[0].is_good:
        report.refusals = []  # only what was learnt can be among them, and the run disproves it
        titles = ", ".join(dict.fromkeys(each.example.title for each in repair.lessons))
        report.warnings.append(f"worked around {titles}: {repair.lessons[0].reason}")
