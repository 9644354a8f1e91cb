"""Runs the result in the target's own runtime, and adds what that showed to the verdict."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.ir import Model
from circlepass.pipeline.settings import Settings
from circlepass.report.summary import Report
from circlepass.rewrite import Context
from circlepass.targets import find_target
from circlepass.validate.runtimes import compare_in
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import DIFFERENT, PARTLY_VALIDATED

Comparable = Callable[[Context], tuple[Model, Model, CompareSettings]]


def run_on_device(ctx: Context, report: Report, settings: Settings, comparable: Comparable) -> None:
    """What only that runtime gets wrong is no rewrite's fault."""
    verdict = report.validation
    own = find_target(settings.target).runtime if settings.target else None
    runtime = settings.comparison.runtime or (own if own and own.is_installed else None)
    if not runtime or not verdict.equal or verdict.by_rewrite:
        return
    there = compare_in(runtime, *comparable(ctx))
    if there.equal:
        outcome = f"also in {runtime.name}"
    else:
        outcome = str(there) if there.status == DIFFERENT else there.reason
        verdict.status = PARTLY_VALIDATED
        if runtime is own and not report.refusals:
            report.refusals.append(outcome)
    verdict.reason = "; ".join(filter(None, [verdict.reason, outcome]))
