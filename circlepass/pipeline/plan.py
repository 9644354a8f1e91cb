"""Turns settings into the passes that run."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from circlepass.ir import Model
from circlepass.passes.fold.shapes import reopen_shapes
from circlepass.passes.surgery.shapes import pin_shapes, warn_dynamic
from circlepass.pipeline.default import run_default
from circlepass.pipeline.in_place import no_overwritten_tensor
from circlepass.pipeline.registry import DEFAULT, Registry
from circlepass.pipeline.report import Report
from circlepass.pipeline.settings import Settings
from circlepass.pipeline.targeting.guards import guarded, no_harm, no_new_refusals
from circlepass.pipeline.targeting.legalize import chosen_target, leftovers, legalize
from circlepass.pipeline.targeting.target import Target
from circlepass.rewrite import Context, Pass, Phase
from circlepass.rewrite.driver import run_group


def run_passes(ctx: Context, settings: Settings, report: Report) -> None:
    """Rewrite `ctx.model` in place. The same settings always make the same rewrites."""
    registry = Registry(settings.plugins)
    chosen = registry.parse(
        [*settings.plugins, DEFAULT] if settings.passes is None else settings.passes
    )
    skipped = {each.name for each in registry.parse(settings.skip) if isinstance(each, Pass)}
    chosen = [each for each in chosen if not isinstance(each, Pass) or each.name not in skipped]
    report.requested = [each.name for each in chosen if isinstance(each, Pass)]
    target = chosen_target(settings.target, settings.max_runtime)
    if target and settings.format is None and ctx.format not in target.formats:
        ctx.format = target.formats[0]
    if is_compiled(ctx.model):
        ctx.warn(
            "left as it is: Vela compiled this model, and its memory plan fits only this graph"
        )
    else:
        with guarded(ctx, [no_overwritten_tensor]):
            _Plan(ctx, settings, registry, skipped, target).run(chosen)
    if target:
        report.refusals = leftovers(ctx, target)


def is_compiled(model: Model) -> bool:
    return any(node.options.get("custom_code") == "ethos-u" for node in model.main.nodes)


class _Plan:
    def __init__(
        self,
        ctx: Context,
        settings: Settings,
        registry: Registry,
        skipped: Collection[str],
        target: Target | None,
    ) -> None:
        self.ctx, self.settings, self.registry = ctx, settings, registry
        self.skipped, self.target = {*skipped}, target

    def run(self, chosen: Sequence[Pass | str]) -> None:
        ctx, settings, target = self.ctx, self.settings, self.target
        reopen_shapes(ctx.model)
        is_pinned = bool(settings.input_shapes) or settings.batch is not None
        # Stages come from ONE's commands, and its compiler takes the stated sizes for fixed.
        is_for_compiler = bool(settings.stages) or (target is not None and target.fixed_sizes)
        ctx.expect.fixed_sizes = is_pinned or is_for_compiler
        if is_pinned:
            pin_shapes(ctx, settings.input_shapes, settings.batch)
        if (ctx.model.format, ctx.format) == ("circle", "tflite"):
            self._run_each(["decompose_circle_ops"])
        if settings.stages:
            for stage in settings.stages:
                self._run_named(stage)
        else:
            for each in chosen:
                if isinstance(each, Pass):
                    self._run_named([each])
                else:
                    self._run_each(target.prepare.split() if target else [])
                    self._optimise(self.skipped)
        if target and self._legalize(target) and DEFAULT in chosen:
            # Unrolled layers must not be fused again.
            recurrent = {p.name for p in self.registry.passes if Phase.RECURRENT in p.phases}
            self._optimise(self.skipped | recurrent)
            self._legalize(target)
        if is_pinned:
            warn_dynamic(ctx)

    def _run_each(self, specs: Sequence[str]) -> None:
        for each in self.registry.parse(specs):
            if isinstance(each, Pass) and each.name not in self.skipped:
                run_group([each], self.ctx)

    def _run_named(self, passes: Sequence[Pass]) -> None:
        """The user asked for them, so only --max-runtime holds them back."""
        release = chosen_target(None, self.settings.max_runtime)
        with guarded(self.ctx, [no_new_refusals(release, self.ctx)] if release else []):
            run_group(passes, self.ctx)

    def _optimise(self, skipped: Collection[str]) -> None:
        ctx = self.ctx
        guards = [no_new_refusals(self.target, ctx)] if self.target else []
        with guarded(ctx, guards if self.settings.target else [*guards, *no_harm(ctx)]):
            run_default(ctx, self.registry, skipped)

    def _legalize(self, target: Target) -> bool:
        return legalize(self.ctx, target, self.registry, self.skipped)
