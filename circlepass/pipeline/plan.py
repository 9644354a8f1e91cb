"""Turns settings into the passes that run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from circlepass.errors import UsageError
from circlepass.formats.metadata import is_compiled, require_uncompiled
from circlepass.passes.fold.shapes import infer_types, refine_outputs, reopen_shapes
from circlepass.pipeline.default import PHASES, run_default
from circlepass.pipeline.in_place import no_overwritten_tensor
from circlepass.pipeline.legalize import chosen_target, leftovers, legalize, pass_name
from circlepass.pipeline.registry import DEFAULT, Registry
from circlepass.pipeline.settings import Settings
from circlepass.pipeline.sizes import (
    fix_sizes_for,
    run_at_any_size,
    set_input_sizes,
    try_at_stated_sizes,
)
from circlepass.report.summary import Report
from circlepass.rewrite import Context, Pass
from circlepass.rewrite.commit import Guard
from circlepass.rewrite.driver import run_group
from circlepass.rewrite.policy import Preferences, unasked
from circlepass.surgery.resize import Resizing, make_layers_lean
from circlepass.surgery.shapes import warn_dynamic
from circlepass.targets import find_target
from circlepass.targets.guards import guarded, no_harm, no_new_refusals, no_slower_form
from circlepass.targets.target import Target
from circlepass.validate.peaks import largest

# The folders and modules of the passes that are named to get a form which some consumer needs, even
# if it holds at one size only.
_LOWERINGS = tuple(f"circlepass.passes.{name}" for name in ("legalize", "recurrent", "fuse.rope"))


def run_passes(ctx: Context, settings: Settings, report: Report) -> None:
    """Rewrite `ctx.model` in place. The same settings always make the same rewrites."""
    registry = Registry(settings.plugins)
    target = chosen_target(settings.target, settings.max_runtime)
    usual: list[str | Pass] = [*_own_passes(settings.plugins, target), DEFAULT]
    chosen = registry.parse(usual if settings.passes is None else settings.passes)
    skipped = {each.name for each in registry.parse(settings.skip) if isinstance(each, Pass)}
    chosen = [each for each in chosen if not isinstance(each, Pass) or each.name not in skipped]
    report.requested = [each.name for each in chosen if isinstance(each, Pass)]
    if target and settings.format is None and ctx.format not in target.formats:
        ctx.format = target.formats[0]
    ctx.largest = partial(largest, ctx.model, settings.comparison)
    if is_compiled(ctx.model):
        asked = Resizing.asked(ctx, settings.input_shapes, settings.batch)
        if asked.changes or asked.rows:
            raise UsageError(f"{ctx.model.label}: its CUSTOM(ethos-u) is compiled for one size")
        if any(step.is_surgery for p in chosen if isinstance(p, Pass) for step in p.steps):
            require_uncompiled(ctx.model)
        ctx.warn(
            "left as it is: Vela compiled this model, and its memory plan fits only this graph"
        )
    else:
        with guarded(ctx, [no_overwritten_tensor]):
            _Plan(ctx, settings, registry, skipped, target).run(chosen)
    if target:
        report.refusals = leftovers(ctx, target)


def _own_passes(plugins: Sequence[Pass], target: Target | None) -> list[Pass]:
    """A rule that a limit of the target names runs only where that limit applies."""
    limits = (limit.passes for limit in (target.limits if target else ()))
    named = {
        pass_name(spec) for passes in limits if isinstance(passes, str) for spec in passes.split()
    }
    return [each for each in plugins if each.name not in named]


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
        reopen_shapes(ctx)
        is_pinned = bool(settings.input_shapes) or settings.batch is not None
        # Stages come from ONE's commands, and its compiler takes the stated sizes for fixed.
        is_for_compiler = bool(settings.stages) or (target is not None and target.fixed_sizes)
        ctx.expect.fixed_sizes = settings.fixed_sizes or is_for_compiler
        if is_pinned:
            set_input_sizes(ctx, settings.input_shapes, settings.batch)
            if self._preferences().saves_memory:
                make_layers_lean(ctx)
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
            recurrent = set(PHASES["recurrent"])
            self._optimise(self.skipped | recurrent)
            self._legalize(target)
        self._run_each(target.finish.split() if target else [])
        if is_pinned:
            refine_outputs(ctx)  # a custom operator that hid a size may be gone
            warn_dynamic(ctx)

    def _run_each(self, specs: Sequence[str]) -> None:
        for each in self.registry.parse(specs):
            if isinstance(each, Pass) and each.name not in self.skipped:
                self._run_group([each], [])

    def _run_named(self, passes: Sequence[Pass]) -> None:
        """The user asked for them, so only --max-runtime holds them back."""
        release = chosen_target(None, self.settings.max_runtime)
        self._run_group(passes, [no_new_refusals(release, self.ctx)] if release else [])

    def _run_group(self, passes: Sequence[Pass], guards: Sequence[Guard]) -> None:
        ctx = self.ctx
        run = partial(run_group, passes, ctx)
        if all(map(_changes_the_model_as_stated, passes)):
            with guarded(ctx, guards):
                run()
            return
        runs_once = any(step.scope == "model" for each in passes for step in each.steps)
        infer = any(each.name == infer_types.name for each in passes)
        run_at_any_size(ctx, run, guards, infer, repeat=not runs_once)
        # By step, so that one of ONE's flags counts as the pass that it narrows.
        if all(s.function.__module__.startswith(_LOWERINGS) for p in passes for s in p.steps):
            fix_sizes_for(ctx, run, guards)
        else:
            trial = partial(run_group, list(map(_as_trial, passes)), ctx)
            try_at_stated_sizes(ctx, trial, guards)

    def _preferences(self) -> Preferences:
        prefers = find_target(self.settings.target or "tflite").prefers
        if self.settings.lean:
            return prefers._replace(saves_memory=True, pairs_directions=False)
        return prefers

    def _optimise(self, skipped: Collection[str]) -> None:
        ctx = self.ctx
        guards = [no_new_refusals(self.target, ctx)] if self.target else []
        guards += [] if self.settings.target else no_harm(ctx)
        policy = unasked(self._preferences())
        guards.insert(0, no_slower_form(policy.prefers))
        run = partial(run_default, ctx, self.registry.passes, skipped, policy)
        run_at_any_size(ctx, run, guards, infer=infer_types.name not in skipped)
        if self.settings.explains:
            trials = [_as_trial(each) for each in self.registry.passes]
            try_at_stated_sizes(ctx, partial(run_default, ctx, trials, skipped, policy), guards)

    def _legalize(self, target: Target) -> bool:
        """Returns whether anything changed."""
        ctx, before = self.ctx, self.ctx.applied.total()
        run = partial(legalize, ctx, target, self.registry, self.skipped)
        if target.fixed_sizes:
            run()  # it plans with the shapes in the file, also those of custom operators
        elif not target.takes(ctx.model):
            run_at_any_size(ctx, run, [])
            fix_sizes_for(ctx, run, [])
        return ctx.applied.total() > before


def _changes_the_model_as_stated(each: Pass) -> bool:
    """Our whole-model passes edit names, storage and the interface, and look after sizes alone."""
    return all(step.scope == "model" and step.is_builtin for step in each.steps)


def _as_trial(each: Pass) -> Pass:
    """Only the steps of which a guard sees every change. Others may edit the graph directly."""
    steps = [s for s in each.steps if s.scope == "rule" or (s.scope == "graph" and s.is_builtin)]
    return replace(each, steps=[] if each.name == infer_types.name else steps)
