"""The last stage of a run: `--max-ram`, a new memory plan for an old one, and the figures."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from circlepass.errors import UsageError
from circlepass.formats.metadata import OFFLINE_PLAN, dropped_plan, require_uncompiled
from circlepass.ir import Model
from circlepass.ir.copy import copy_model
from circlepass.memory.lifetimes import byte_size
from circlepass.pipeline.footprint import footprint, is_target, micro_footprint, runs_on_micro
from circlepass.pipeline.settings import Settings
from circlepass.pipeline.shrinking import Form, Shrinker, measured, planned
from circlepass.report.memory import Footprint, Memory
from circlepass.report.summary import Report, Summary
from circlepass.rewrite import Context
from circlepass.rewrite.driver import run_group
from circlepass.surgery.streaming import make_streaming
from circlepass.targets import find_runtime
from circlepass.targets.ethos_u.sram import sram_of
from circlepass.targets.micro.results import are_identical
from circlepass.validate.compare import compare_models
from circlepass.validate.sandbox import RunError
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import DIFFERENT, Comparison

_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?|\.\d+) *([km]?)(?:i?b(?:ytes?)?)?", re.IGNORECASE)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def parse_size(given: int | str | None) -> int | None:
    if given is None:
        return None
    match = _SIZE.fullmatch(re.sub(r"_|,(?=\d{3})", "", str(given).strip()))
    if not match or not (size := int(float(match[1]) * _UNITS[match[2].lower()])):
        raise UsageError(f"--max-ram must be a size such as 65536, 64k or 1M, not {given!r}")
    return size


def check_budget(original: Model, settings: Settings) -> None:
    """Fail before the work, and not after it."""
    if settings.max_ram is None:
        return
    if is_target(settings.target, "ethos-u"):
        find_runtime("vela")
    elif not is_target(settings.target, "micro"):
        raise UsageError("--max-ram needs --target micro or --target ethos-u")
    if settings.format == "circle":
        raise UsageError("--max-ram needs a .tflite result")
    require_uncompiled(original)


def needs_original(original: Model, settings: Settings) -> bool:
    is_measured = settings.max_ram or is_target(settings.target, "micro")
    return bool(is_measured) or original.find_metadata(OFFLINE_PLAN) is not None


def with_memory_fitted(original: Model, result: Model, report: Report, settings: Settings) -> Model:
    if report.validation.status == DIFFERENT:
        return result
    if settings.max_ram and is_target(settings.target, "ethos-u"):
        return _for_vela(original, result, report, settings)
    is_for_micro = is_target(settings.target, "micro")
    lost_plan = dropped_plan(OFFLINE_PLAN) in report.warnings
    form, can_plan = Form(result), (lost_plan or settings.max_ram) and runs_on_micro(result)
    if can_plan and lost_plan and (is_for_micro or not settings.target):
        form = planned(form)
        report.warnings = [w for w in report.warnings if w != dropped_plan(OFFLINE_PLAN)]
    if can_plan and settings.max_ram:
        shrinker = Shrinker(result, settings.max_ram, settings.progress)
        is_enough = form.steps and (form := measured(form)).size <= settings.max_ram
        form = form if is_enough else shrinker.for_micro()
    if is_for_micro:
        after = footprint(form.model, form.size, form.source) if form.size else None
        report.memory = Memory(micro_footprint(original), after or micro_footprint(form.model))
    return _adopted(result, form, report, settings)


def _for_vela(original: Model, result: Model, report: Report, settings: Settings) -> Model:
    before = footprint(original, None, None)
    with suppress(RunError):
        if size := sram_of(original):  # none if nothing of it goes to the NPU
            before = replace(before, arena=size, arena_source="vela")
    try:
        form = Shrinker(result, settings.max_ram or 0, settings.progress).for_vela()
    except RunError as error:
        shortfall = f"--max-ram cannot be met, since Vela fails on it: {error}"
        report.memory = Memory(before, footprint(result, None, None), shortfall)
        return result
    report.memory = Memory(before, footprint(form.model, form.size, form.source))
    return _adopted(result, form, report, settings)


def _adopted(result: Model, form: Form, report: Report, settings: Settings) -> Model:
    """Put the form in the result's place, in the report too."""
    if settings.max_ram and report.memory and not 0 < form.size <= settings.max_ram:
        report.memory.shortfall = _shortfall(form, report, report.memory.after, settings.max_ram)
    elif form.model is not result and settings.validate:
        settings.progress("checking that no bit has changed")
        _validate(result, form, report, settings.comparison)
    if form.model is not result:
        report.after = Summary.as_read(form.model)
    report.notes += ["; ".join(form.steps)] if form.steps else []
    return form.model


def _validate(result: Model, form: Form, report: Report, how: CompareSettings) -> None:
    """Strips are also compared alone, since the layers after them can hide a wrong row."""
    pairs, verdict = [(result, form.model), *form.parts], report.validation
    same = {are_identical(a, b, how.seed, how.timeout) for a, b in pairs}
    if False in same:
        report.validation = Comparison(DIFFERENT, "saving memory changed its results in micro")
    elif None not in same:
        _remark(verdict, "saving memory changed no bit in micro")
    else:  # LiteRT ignores the plan, which was verified when it was made
        plain = CompareSettings(seed=how.seed, timeout=how.timeout, fixed_sizes=True)
        for found in (compare_models(a, b, plain) for a, b in form.parts):
            if not found.equal:
                report.validation, report.is_changed = found, True
                return
        _remark(
            verdict,
            "what saves memory did not run in micro" + ", only in LiteRT" * bool(form.parts),
        )


def _remark(verdict: Comparison, remark: str) -> None:
    verdict.reason = "; ".join(filter(None, [verdict.reason, remark]))


def _can_stream(model: Model) -> bool:
    ctx = Context(copy_model(model))
    run_group([make_streaming], ctx)
    return bool(+ctx.applied)


def _shortfall(form: Form, report: Report, after: Footprint, budget: int) -> str:
    if not form.size:
        cause = report.refusals[0] if report.refusals else "it is no TFLite model"
        return f"--max-ram cannot be met, since the target refuses it: {cause}"
    graph = form.model.main
    results = [value for node in form.model.nodes() for value in node.outputs]
    floats = sum(byte_size(value) for value in results if value.type.is_float)
    ways = ["--quantize int8"] * (2 * floats > sum(map(byte_size, results)))
    ways += [f"a smaller input (--input-shape; now {sum(map(byte_size, graph.inputs)):,} bytes)"]
    ways += ["one step a call (--pass make_streaming,default)"] * _can_stream(form.model)
    estimate = " by our estimate" * (form.source == "estimate")
    return (
        f"it does not fit in {budget:,} bytes: the least reached is {after.arena:,}{estimate}. "
        f"What else would help: {', '.join(ways)}"
    )
