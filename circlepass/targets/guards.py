"""Guards that keep optimisation from bringing in what a consumer refuses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from circlepass.analysis.stated import as_stated
from circlepass.passes.recurrent.contract import is_layer
from circlepass.rewrite import Context, Declined, Rewrite, require
from circlepass.rewrite.commit import Guard
from circlepass.rewrite.policy import Preferences
from circlepass.targets import find_target
from circlepass.targets.target import Refusal, Target

COMPOSITE = "STABLEHLO_COMPOSITE"


@contextmanager
def guarded(ctx: Context, guards: Iterable[Guard]) -> Iterator[None]:
    """They go first, since they are cheaper than the guards that run a model."""
    before = list(ctx.guards)
    ctx.guards[:0] = guards
    try:
        yield
    finally:
        ctx.guards[:] = before


def would_refuse(target: Target, refusal: Refusal) -> Declined:
    verb = "not get right" if refusal.is_silent else "refuse"
    return Declined(f"{target.title} would {verb} its {refusal.node.title}: {refusal.reason}")


def no_new_refusals(target: Target, ctx: Context) -> Guard:
    """A rewrite may trade refusals for fewer or as many, but not for one that no pass legalises."""

    def guard(rewrite: Rewrite) -> None:
        if target.guard:
            target.guard(rewrite)
        if rewrite.added:
            with as_stated(rewrite.added + rewrite.removed):
                compare(rewrite)

    def compare(rewrite: Rewrite) -> None:
        if _is_inlining(rewrite, ctx):
            return
        gained = list(target.refusals_below(rewrite.added))
        if ctx.policy.inlines_composites:
            gained = [each for each in gained if each.node.op != COMPOSITE]
        if not gained:
            return
        lost = list(target.refusals_below(rewrite.removed))
        is_loop = any(node.subgraphs for node in rewrite.removed)
        if len(gained) > len(lost) and not (lost and is_loop):
            raise would_refuse(target, gained[0])
        known = {each.kind for each in lost}
        for each in gained:
            if not each.passes and each.kind not in known:
                raise would_refuse(target, each)

    return guard


def no_slower_form(prefers: Preferences) -> Guard:
    """A rewrite may move or trade forms that the target runs slowly, and not add any."""

    def guard(rewrite: Rewrite) -> None:
        gained = list(filter(None, map(prefers.slow_form, rewrite.added)))
        if gained and rewrite.root.op != COMPOSITE:  # its content was weighed when it was fused
            lost = sum(bool(prefers.slow_form(node)) for node in rewrite.removed)
            require(len(gained) <= lost, gained[0])

    return guard


def _is_inlining(rewrite: Rewrite, ctx: Context) -> bool:
    """Of a composite that the default pipeline made. Its content was checked when it was fused."""
    is_gone = rewrite.root.op == COMPOSITE and all(node.op != COMPOSITE for node in rewrite.added)
    return ctx.policy.inlines_composites and is_gone


def no_harm(ctx: Context) -> list[Guard]:
    """With no target: what ran on a GPU, an NPU, in TFLite Micro or in onert still does."""
    names = ["onert"] if ctx.format == "circle" else ["micro", "hexagon"]
    guards = [
        no_new_refusals(target, ctx)
        for target in map(find_target, names)
        if all(each.reason in target.survivable for each in target.refusals(ctx.model))
    ]
    is_quantised = any(v.type.quant for node in ctx.model.main.nodes for v in node.outputs)
    if ctx.format == "tflite" and is_quantised:
        guards.append(_stays_on_npu(find_target("ethos-u"), ctx))
    if ctx.format == "tflite":
        guards.append(_stays_on_gpu(find_target("gpu"), ctx))
        guards.append(_no_new_faults(find_target("hexagon")))
    return guards


def _stays_on_gpu(gpu: Target, ctx: Context) -> Guard:
    """It runs what it can of any model, so no model may gain an operator that it miscomputes.

    Only of a model that it took whole does it matter what it refuses of a recurrent layer.
    """
    check, took_all = no_new_refusals(replace(gpu, guard=None), ctx), gpu.takes(ctx.model)

    def guard(rewrite: Rewrite) -> None:
        if gpu.guard:
            gpu.guard(rewrite)
        if not rewrite.added or _is_inlining(rewrite, ctx):
            return
        with as_stated(rewrite.added + rewrite.removed):
            gained = [r for r in gpu.refusals_below(rewrite.added) if r.node.op != COMPOSITE]
            lost = list(gpu.refusals_below(rewrite.removed)) if gained else []
        _require_no_more_faults(gpu, gained, lost)
        if gained and (took_all or not (lost or any(map(is_layer, rewrite.added)))):
            check(rewrite)

    return guard


def _no_new_faults(target: Target) -> Guard:
    """Even of a model that it takes only in part, it must not miscompute more."""

    def guard(rewrite: Rewrite) -> None:
        with as_stated(rewrite.added + rewrite.removed):
            if gained := list(target.refusals_below(rewrite.added)):
                _require_no_more_faults(target, gained, target.refusals_below(rewrite.removed))

    return guard


def _require_no_more_faults(target: Target, gained: list[Refusal], lost: Iterable[Refusal]) -> None:
    faults = [each for each in gained if each.is_silent]
    if faults and len(faults) > sum(each.is_silent for each in lost):
        raise would_refuse(target, faults[0])


def _stays_on_npu(npu: Target, ctx: Context) -> Guard:
    """Vela takes every model in part, so what counts is each operator that it places."""
    check = no_new_refusals(npu, ctx)

    def guard(rewrite: Rewrite) -> None:
        with as_stated(rewrite.removed):
            was_placed = not all(map(npu.refusal, rewrite.removed))
        if was_placed:
            check(rewrite)

    return guard
