"""Judges the memory plan that a model came with, which the runtime follows without a check."""

from __future__ import annotations

from circlepass.formats.metadata import OFFLINE_PLAN, is_compiled
from circlepass.ir import Model
from circlepass.memory.order import with_operators
from circlepass.memory.plan import fault_of
from circlepass.targets.micro.results import are_identical


def plan_refusal(model: Model) -> list[str]:
    """A tool that rewrites a model and keeps its metadata leaves a wrong plan."""
    if model.edited or model.find_metadata(OFFLINE_PLAN) is None or is_compiled(model):
        return []
    fault = fault_of(model)
    # A plan may rely on the order in which a kernel writes, which the replay does not know.
    if not fault or are_identical(without_plan(model), model, 0, None):
        return []
    return [f"its {OFFLINE_PLAN} plan is wrong: {fault}"]


def without_plan(model: Model) -> Model:
    return with_operators(model, model.main.nodes)
