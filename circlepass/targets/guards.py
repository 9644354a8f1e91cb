"""Guards that keep optimisation from bringing in what a consumer refuses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from circlepass.analysis.stated import as_stated
from circlepass.ir import Node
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
    return Declined(f"{target.title} would refuse its {refusal.node.title}: {refusal.reason}")


def no_new_refusals(target: Target, ctx: Context) -> Guard:
    """A rewrite may trade refusals for fewer or as many, but not for one that no pass legalises."""

    def guard(rewrite: Rewrite) -> None:
        if target.guard:
            target.guard(rewrite)
        if rewrite.added:
            with as_stated(rewrite.added + rewrite.removed):
                compare(rewrite)

    def compare(rewrite: Rewrite) -> None:
        if (
            ctx.policy.inlines_composites
            and rewrite.root.op == COMPOSITE
            and not _has_composite(rewrite.added)
        ):
            return  # its content was checked when it was fused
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


def _has_composite(nodes: Iterable[Node]) -> bool:
    return any(node.op == COMPOSITE for node in nodes)


def no_harm(ctx: Context) -> list[Guard]:
    """With no target: what ran on TFLite Micro, on an Ethos-U or in onert still does."""
    runtime = find_target("onert" if ctx.format == "circle" else "micro")
    may_run = all(each.reason in runtime.survivable for each in runtime.refusals(ctx.model))
    guards = [no_new_refusals(runtime, ctx)] if may_run else []
    is_quantised = any(v.type.quant for node in ctx.model.main.nodes for v in node.outputs)
    if ctx.format == "tflite" and is_quantised:
        guards.append(_stays_on_npu(find_target("ethos-u"), ctx))
    return guards


def _stays_on_npu(npu: Target, ctx: Context) -> Guard:
    """Vela takes every model in part, so what counts is each operator that it places."""
    check = no_new_refusals(npu, ctx)

    def guard(rewrite: Rewrite) -> None:
        with as_stated(rewrite.removed):
            was_placed = not all(map(npu.refusal, rewrite.removed))
        if was_placed:
            check(rewrite)

    return guard
