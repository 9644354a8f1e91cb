"""Runs the result in the target's own runtime, and adds what that showed to the verdict."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.ir import Model
from circlepass.pipeline.settings import Settings
from circlepass.report.summary import Report
from circlepass.rewrite import Context
from circlepass.targets import find_target
from circlepass.validate.runtimes import run_in_each_mode
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import PARTLY_VALIDATED

Comparable = Callable[[Context], tuple[Model, Model, CompareSettings]]


def run_on_device(ctx: Context, report: Report, settings: Settings, comparable: Comparable) -> None:
    """What only that runtime gets wrong is no rewrite's fault."""
    verdict = report.validation
    own = find_target(settings.target).runtime if settings.target else None
    runtime = settings.comparison.runtime or (own if own and own.is_installed else None)
    if not runtime or not verdict.equal or verdict.by_rewrite:
        return
    verdict.runs = run_in_each_mode(runtime, *comparable(ctx))
    if not (last := verdict.runs[-1]).is_good:
        verdict.status = PARTLY_VALIDATED
        if runtime is own and last.blames_the_model and not report.refusals:
            report.refusals.append(str(last))
