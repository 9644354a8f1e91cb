"""Lists what a target refuses. A pass is named as the mend only if it does mend that operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from circlepass.errors import UsageError
from circlepass.ir import UNKNOWN, Model, Node
from circlepass.ir.copy import copy_model
from circlepass.ir.walk import with_callees
from circlepass.pipeline.footprint import is_target, micro_footprint
from circlepass.pipeline.lean import only_resizing
from circlepass.pipeline.legalize import chosen_target, format_refusal, pass_name, run_mends
from circlepass.pipeline.registry import DEFAULT, Registry
from circlepass.pipeline.run import rewrite
from circlepass.pipeline.settings import Settings
from circlepass.report.check import Check, Finding
from circlepass.rewrite import Context, Rewrite
from circlepass.targets.micro.plans import plan_refusal
from circlepass.targets.replacers import ON_REQUEST, how_to_request
from circlepass.targets.target import Refusal, Target

TRIAL_LENGTH = 32  # for an open dimension other than the batch
ROUTES = {
    DEFAULT: "the default pipeline",
    "--batch": "optimising with --batch",
    "--input-shape": "optimising with --input-shape",
}


def check_model(model: Model, settings: Settings) -> Check:
    target = chosen_target(settings.target, settings.max_runtime)
    if target is None:
        raise UsageError("check needs --target or --max-runtime (see `circlepass check --help`)")
    is_micro = is_target(settings.target, "micro")
    if settings.batch or settings.input_shapes:
        model = rewrite(model, only_resizing(model, settings, lean=is_micro))[0].model
    found = findings(model, target, Registry(settings.plugins))
    found = with_routes(found, model, replace(settings, batch=None, input_shapes={}))
    return Check(
        target.title,
        sum(map(len, model.graphs())),
        format_refusal(target, model.format) + (plan_refusal(model) if is_micro else []),
        [each._replace(advice=_advice(each.mend)) for each in found],
        sorted({node.title for node in model.nodes()}) if target.lists_kernels else None,
        micro_footprint(model) if is_micro else None,
        target.is_table_only,
    )


def _advice(mend: str | None) -> str:
    if mend is None:
        return "no pass mends it"
    return how_to_request(mend) if mend in ON_REQUEST else f"mended by {ROUTES.get(mend, mend)}"


def findings(model: Model, target: Target, registry: Registry | None = None) -> list[Finding]:
    """Found by legalising a copy."""
    ctx = Context(copy_model(model))
    found = [
        (refusal, refusal.node.outputs[0].name if refusal.node.outputs else None)
        for refusal in target.refusals(ctx.model)
    ]
    removed_by: dict[Node, str] = {}
    moved_by: dict[Node, str] = {}  # the pass that inlined or unrolled the graph which held it

    def record(made: Rewrite) -> None:
        removed_by.update(dict.fromkeys(made.removed, made.pass_name))
        moved_by.update(dict.fromkeys(with_callees(made.removed), made.pass_name))

    ctx.observers.append(record)
    run_mends(ctx, target, registry or Registry(), ())
    left = list(target.refusals(ctx.model))
    left_nodes, left_kinds = {each.node for each in left}, {each.kind for each in left}

    def mend(refusal: Refusal) -> str | None:
        node = refusal.node
        if node in removed_by:
            return removed_by[node]
        if node in left_nodes or (node in moved_by and refusal.kind in left_kinds):
            return None
        return pass_name(refusal.passes[0]) if refusal.passes else moved_by.get(node)

    return [Finding(each.node.title, tensor, each.reason, mend(each)) for each, tensor in found]


def with_routes(found: list[Finding], model: Model, settings: Settings) -> list[Finding]:
    """Where no single pass mends a refusal, a whole run may: as it is, or with pinned inputs."""
    target = chosen_target(settings.target, settings.max_runtime)
    for route, how in _routes(model, settings):
        if target is None or all(each.mend for each in found):
            break
        with suppress(UsageError):  # the model cannot take the trial shapes
            left = {each.node.title for each in target.refusals(rewrite(model, how)[0].model)}
            found = [
                each if each.mend or each.operator in left else each._replace(mend=route)
                for each in found
            ]
    return found


def _routes(model: Model, settings: Settings) -> Iterator[tuple[str, Settings]]:
    yield DEFAULT, settings
    inputs = model.main.inputs
    if any(value.shape[:1] == (UNKNOWN,) for value in inputs):
        yield "--batch", replace(settings, batch=1)
    shapes: dict[str | None, Sequence[int]] = {
        value.name: [UNKNOWN, *(TRIAL_LENGTH if dim == UNKNOWN else dim for dim in value.shape[1:])]
        for value in inputs
        if UNKNOWN in value.shape[1:]
    }
    if shapes:
        yield "--input-shape", replace(settings, batch=1, input_shapes=shapes)
