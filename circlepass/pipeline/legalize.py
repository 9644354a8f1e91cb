"""Runs the passes that refusals name, and only on the operators that are refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from circlepass.pipeline.registry import Registry
from circlepass.rewrite import Context, Pass, Rewrite, narrow, require
from circlepass.rewrite.commit import Guard
from circlepass.rewrite.driver import run_group
from circlepass.targets import find_target
from circlepass.targets.guards import would_refuse
from circlepass.targets.limits import release_limits
from circlepass.targets.replacers import ON_REQUEST, how_to_request
from circlepass.targets.target import Refusal, Target

# What one pass leaves, the next round mends. Chains are short; this ends data that has a cycle.
MAX_ROUNDS = 12
NOT_REFUSED = "the target takes it as it is"


def chosen_target(name: str | Target | None, max_runtime: str | None) -> Target | None:
    """What `--target` and `--max-runtime` ask for together."""
    target = None if name is None else find_target(name)
    if max_runtime is None:
        return target
    target = target or Target(f"TFLite {max_runtime}", formats=("tflite", "circle"))
    return replace(target, limits=[*target.limits, *release_limits(max_runtime)])


def legalize(ctx: Context, target: Target, registry: Registry, skipped: Collection[str]) -> None:
    run_mends(ctx, target, registry, {*skipped, *ON_REQUEST})


def run_mends(ctx: Context, target: Target, registry: Registry, skipped: Collection[str]) -> None:
    for _ in range(MAX_ROUNDS):
        before = ctx.applied.total()
        refusals = list(target.refusals(ctx.model))
        for spec in _mends_in_turn(refusals):
            (mend,) = registry.parse([spec])
            if isinstance(mend, Pass) and mend.name not in skipped:
                guard = _mending(target, spec, refusals)
                run_group([narrow(mend.name, mend.doc, mend, guard=guard)], ctx)
        if ctx.applied.total() == before:
            break


def pass_name(spec: str) -> str:
    return spec.partition(":")[0]


def _mends_in_turn(refusals: list[Refusal]) -> list[str]:
    """An order of the passes in which none comes before one that some refusal prefers to it."""
    place: dict[str, int] = {}
    lists = list(dict.fromkeys(refusal.passes for refusal in refusals))
    for mends in lists * 2:
        earliest = 0
        for spec in mends:
            place[spec] = max(place.get(spec, 0), earliest)
            earliest = place[spec] + 1
    return sorted(place, key=place.__getitem__)


def _mending(target: Target, spec: str, refusals: list[Refusal]) -> Guard:
    """Lets a pass rewrite only what names it, and only into what is or can become legal."""
    # A guard sees old and new readers side by side, which hides a fault that depends on them.
    silent = (target.refusal(r.node) for r in refusals if r.is_silent and r.node.graph is not None)
    hidden = {each.node: each for each in silent if each}

    def guard(rewrite: Rewrite) -> None:
        touched = [rewrite.root, *rewrite.removed]
        if rewrite.root.op in ("DEQUANTIZE", "DENSIFY"):  # it makes its users' weights non-constant
            touched += [user for user in rewrite.root.output.users if user.graph is not None]
        found = [*target.refusals_below(dict.fromkeys(touched)), hidden.get(rewrite.root)]
        refused = [each for each in found if each and spec in each.passes]
        require(refused, NOT_REFUSED)
        # Mending the root is a gain, even if a refused RESHAPE only moves from before it to after.
        mended = {r.case for r in [r for r in refused if r.node is rewrite.root] or refused}
        if not rewrite.root.subgraphs:  # what comes out of a graph was refused in it, too
            for each in target.refusals_below(rewrite.added):
                if each.case in mended or not each.passes:
                    raise would_refuse(target, each)

    return guard


def format_refusal(target: Target, format: str) -> list[str]:
    if format in target.formats:
        return []
    return [f"the file: {target.title} does not read .{format}; write a .{target.formats[0]} file"]


def leftovers(ctx: Context, target: Target) -> list[str]:
    """One line for each kind of refusal, with the reason that its pass gave for declining."""
    refusals = list(target.refusals(ctx.model))
    counts = Counter(each.kind for each in refusals)
    first = {each.kind: each for each in reversed(refusals)}
    declined = {(miss.pass_name, miss.operator): miss.reason for miss in ctx.near_misses()}
    lines = format_refusal(target, ctx.format)
    for kind, count in counts.items():
        node, reason, mends, _ = first[kind]
        more = f" and {count - 1} more" if count > 1 else ""
        why_not = [
            f"; {name} declined: {declined[name, str(node)]}"
            for name in map(pass_name, mends)
            if declined.get((name, str(node)), NOT_REFUSED) != NOT_REFUSED
        ]
        notes = why_not[-1:] or [f"; {how_to_request(m)}" for m in mends if m in ON_REQUEST]
        lines.append(f"{node}{more}: {reason}{''.join(notes)}")
    return lines
