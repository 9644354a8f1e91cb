"""One run: copy the model, rewrite it, verify it, validate it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from circlepass.errors import (
    CirclepassError,
    DoesNotFitError,
    NotValidatedError,
    OutputsDifferError,
)
from circlepass.formats.metadata import drop_memory_plans
from circlepass.formats.writer import seal
from circlepass.ir import Model
from circlepass.ir.copy import copy_model
from circlepass.ir.memory import collection_paused
from circlepass.ir.verify import verify
from circlepass.pipeline.budget import check_budget, needs_original, with_memory_fitted
from circlepass.pipeline.classes import add_accuracy
from circlepass.pipeline.device import Candidate, run_on_device
from circlepass.pipeline.footprint import is_target
from circlepass.pipeline.lean import Lean, renumber
from circlepass.pipeline.plan import run_passes
from circlepass.pipeline.quantizing import quantized
from circlepass.pipeline.settings import Settings
from circlepass.pipeline.validation import Validation
from circlepass.report.sketch import collect_examples
from circlepass.report.summary import Report, Summary
from circlepass.rewrite import Context
from circlepass.targets.micro.plans import plan_refusal, without_plan
from circlepass.validate.verdict import DIFFERENT, NOT_VALIDATED


def run(original: Model, settings: Settings) -> tuple[Model, Report]:
    """Raises OutputsDifferError, or NotValidatedError. `original` is not changed."""
    result, report = attempt(original, settings)
    if error := objection(original.label, report, settings):
        raise error
    return result, report


def attempt(original: Model, settings: Settings, is_spare: bool = False) -> tuple[Model, Report]:
    """As `run`, but the caller must ask `objection` whether the result may be used.

    `is_spare`: the caller has no more use for `original`, so only validation needs a copy of it.
    """
    check_budget(original, settings)
    faults = plan_refusal(original) if is_target(settings.target, "micro") else []
    original = without_plan(original) if faults else original
    lean = Lean(original, settings, lambda other: rewrite(original, other)[0])
    is_spare = is_spare and not (lean.before or needs_original(original, settings))
    model, report = _attempt(original, settings, is_spare)
    if lean.is_exceeded_by(model) and (leaner := lean.leaner_settings()):
        model, report = _attempt(original, leaner, False)
        report.options = settings.options()
        report.notes.append(lean.note(leaner))
    report.warnings += [f"{fault}; it is dropped" for fault in faults]
    return with_memory_fitted(original, model, report, settings), report


def _attempt(original: Model, settings: Settings, is_spare: bool) -> tuple[Model, Report]:
    make = partial(_validated if settings.validate else _unvalidated, original)
    if settings.quantize:
        make = partial(quantized, original, rewritten=make)
    elif not settings.validate and settings.labels is None:
        make = partial(_unvalidated, original, in_place=is_spare)
    found = run_on_device(make, settings)
    if settings.last_stage and found.report.validation.status != DIFFERENT:
        found = settings.last_stage(found, settings)
    if settings.labels is not None and not settings.quantize:
        add_accuracy(found, settings)
    return found.model, found.report


def _unvalidated(original: Model, settings: Settings, in_place: bool = False) -> Candidate:
    ctx, report = rewrite(original, settings, in_place=in_place)
    if settings.comparison.inputs:
        report.warnings.append("the samples of --inputs were not run, since validation is off")
    return Candidate(ctx.model, report, lambda: (original, ctx.model, settings.comparison))


def _validated(original: Model, settings: Settings) -> Candidate:
    validation = Validation(original, settings, lambda hook: rewrite(original, settings, hook)[0])
    ctx, report = rewrite(original, settings, validation.attach)
    validation.conclude(ctx, report)
    return Candidate(ctx.model, report, partial(validation.comparable, ctx))


def objection(label: str, report: Report, settings: Settings) -> CirclepassError | None:
    verdict = report.validation
    if verdict.status == DIFFERENT:
        fault = verdict.fault
        advice = f". Leave it out with --skip {fault.pass_name}" if fault else ""
        if verdict.snr is not None and not fault:
            advice = ". A lower --min-snr, or --min-snr none, accepts that"
            option = "--input_data" if settings.last_stage else "--inputs"
            advice += f"; {option} measures it on real samples" * (not verdict.samples)
        return OutputsDifferError(f"{label}: {verdict}{advice}")
    if report.memory and report.memory.shortfall:
        return DoesNotFitError(f"{label}: {report.memory.shortfall}")
    if report.is_changed and verdict.status == NOT_VALIDATED:
        way = "Nothing was written; --no-validate writes the model unchecked"
        return NotValidatedError(f"{label}: {verdict}. {way}")
    if settings.strict and not verdict.equal:
        return NotValidatedError(f"{label}: {verdict}")
    return None


def rewrite(
    original: Model,
    settings: Settings,
    hook: Callable[[Context], None] = lambda _: None,
    in_place: bool = False,
) -> tuple[Context, Report]:
    """`hook` gets the context before the passes do."""
    with collection_paused():
        before = Summary.as_read(original)
        report = Report(before, before, model=original.label, target=settings.target_name)
        ctx = Context(original if in_place else copy_model(original), settings.format)
        ctx.observers.append(lambda made: settings.progress(made.pass_name))
        collect_examples(ctx, report.examples)
        hook(ctx)
        run_passes(ctx, settings, report)
        report.options = settings.options()
        verify(ctx.model)
        ctx.model.format = ctx.format
        if settings.lean:
            renumber(ctx.model)
        report.warnings = ctx.warnings + drop_memory_plans(ctx.model)
        report.applied, report.near_misses = dict(+ctx.applied), ctx.near_misses()
        seal(ctx.model)
        report.after = Summary.of(ctx.model, ctx.format)
    return ctx, report
