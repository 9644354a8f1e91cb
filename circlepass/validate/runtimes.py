"""The comparison that users ask for: in LiteRT and, on request, in onert too."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from circlepass.errors import ModelError, UsageError
from circlepass.ir import Model
from circlepass.validate import onert
from circlepass.validate.compare import compare_models, conclude
from circlepass.validate.diverge import first_divergence
from circlepass.validate.entries import shared_entries
from circlepass.validate.litert import Call, Outputs
from circlepass.validate.runnable import ScratchError, runnable
from circlepass.validate.sandbox import RunError, RunKilledError
from circlepass.validate.trial import CompareSettings, Probe, Trial
from circlepass.validate.verdict import DIFFERENT, Comparison, Evidence

RUNTIMES = ("litert", "onert")


def check_runtime(runtime: str) -> None:
    if runtime not in RUNTIMES:
        raise UsageError(f"the runtime must be one of {', '.join(RUNTIMES)}, not '{runtime}'")
    if runtime == "onert" and not onert.is_installed():
        raise UsageError("the runtime onert is not installed: pip install onert")


def compare_in_full(a: Model, b: Model, settings: CompareSettings) -> Comparison:
    """Compare in each runtime that is asked for, and say where models that differ part."""
    check_runtime(settings.runtime)
    comparison = compare_models(a, b, settings)
    if comparison.status == DIFFERENT:
        settings.progress("looking for the first tensor that diverges")
        comparison.diverges_at = first_divergence(a, b, comparison.witness, settings)
    elif comparison.outputs and settings.runtime == "onert":
        in_onert = compare_in_onert(a, b, settings)
        return in_onert if comparison.equal or not in_onert.equal else comparison
    return comparison


def compare_in_onert(a: Model, b: Model, settings: CompareSettings) -> Comparison:
    """`b` in onert against `a` in LiteRT, since onert often cannot run the original."""
    try:
        with runnable(a) as first, tempfile.TemporaryDirectory(prefix="circlepass-") as folder:
            second = _InOnert(onert.OnertModel(b, Path(folder)))
            how, probe = replace(settings, fixed_sizes=True), Probe(edges=False, xnnpack=False)
            comparison = conclude(Trial((a, b), shared_entries(a, b), first, second, how, probe))
    except (ModelError, RunKilledError, ScratchError, _RefusedError) as error:
        return Comparison.of(Evidence.FAILED, f"onert does not run it: {error}")
    where = "in onert" if comparison.status == DIFFERENT else "also in onert"
    return replace(comparison, reason=", ".join(filter(None, [where, comparison.reason])))


class _RefusedError(Exception):
    """Unlike a RunError, it does not make the models differ."""


class _InOnert:
    def __init__(self, model: onert.OnertModel) -> None:
        self.model = model

    def run(
        self, calls: Sequence[Call], delegated: bool, seconds: float, reset_state: bool
    ) -> list[Outputs]:
        try:
            return self.model.run(calls, seconds, reset_state)
        except RunError as error:
            raise _RefusedError(error) from None
