"""The comparison that users ask for: in LiteRT and, on request, in a target's runtime too."""

from __future__ import annotations

from dataclasses import replace

from circlepass.errors import ModelError
from circlepass.ir import Model
from circlepass.validate.compare import compare_models, conclude
from circlepass.validate.diverge import first_divergence
from circlepass.validate.entries import shared_entries
from circlepass.validate.runnable import ScratchError, runnable
from circlepass.validate.runner import Runtime
from circlepass.validate.sandbox import RunKilledError
from circlepass.validate.trial import CompareSettings, Probe, Trial
from circlepass.validate.verdict import DIFFERENT, Comparison, Evidence


def compare_in_full(a: Model, b: Model, settings: CompareSettings) -> Comparison:
    """Compare in each runtime that is asked for, and say where models that differ part."""
    comparison = compare_models(a, b, settings)
    if comparison.status == DIFFERENT:
        settings.progress("looking for the first tensor that diverges")
        comparison.diverges_at = first_divergence(a, b, comparison.witness, settings)
    elif comparison.outputs and settings.runtime:
        there = compare_in(settings.runtime, a, b, settings)
        return there if comparison.equal or not there.equal else comparison
    return comparison


def compare_in(runtime: Runtime, a: Model, b: Model, settings: CompareSettings) -> Comparison:
    """`b` in the runtime against `a` in LiteRT, since a target often cannot run the original."""
    how, probe = replace(settings, fixed_sizes=True), Probe(edges=False, xnnpack=False)
    try:
        with runnable(a) as first, runtime.load(b) as second:
            found = conclude(Trial((a, b), shared_entries(a, b), first, second, how, probe))
    except (ModelError, RunKilledError, ScratchError) as error:
        found = Comparison.of(Evidence.FAILED, "", refusal=str(error))
    if found.refusal:
        return Comparison.of(Evidence.FAILED, f"{runtime.name} does not run it: {found.refusal}")
    where = f"in {runtime.name}" if found.status == DIFFERENT else f"also in {runtime.name}"
    return replace(found, reason=", ".join(filter(None, [where, found.reason])))
