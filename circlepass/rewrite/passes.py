"""Passes, and the decorators that make them. A function's name and docstring become the pass's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from circlepass.errors import UsageError, did_you_mean
from circlepass.rewrite.commit import Guard
from circlepass.rewrite.patterns import check_pattern
from circlepass.rewrite.terms import Term, Var

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Step:
    """One function of a pass: a rule, or a function of a whole graph or model."""

    function: Function
    scope: str  # "rule", "graph" or "model"
    options: dict[str, Any]
    make_pattern: Callable[..., Term] | None = None
    guard: Guard | None = None
    # What a rule opts in to; see `rule`.
    shared: bool = False
    quantized: bool = False
    effects: bool = False
    backwards: bool = False
    is_surgery: bool = False  # see `model_pass`

    @cached_property
    def is_builtin(self) -> bool:
        return self.function.__module__.startswith("circlepass.")

    @cached_property
    def variables(self) -> dict[str, Var]:
        names = _positional_names(self.make_pattern) if self.make_pattern else ()
        return {name: Var(name) for name in names}

    @cached_property
    def pattern(self) -> Term:
        assert self.make_pattern is not None
        return self.make_pattern(*self.variables.values())

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return _positional_names(self.function)


@dataclass(eq=False)
class Pass:
    name: str
    doc: str
    steps: list[Step]
    aliases: tuple[str, ...] = ()
    approximate: bool = False  # it changes results on purpose
    module: str = field(default="", repr=False)

    @property
    def summary(self) -> str:
        return " ".join(self.doc.split("\n\n")[0].split())

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for step in self.steps for key, value in step.options.items()}

    def configured(self, **options: Any) -> Pass:
        """The same pass with other settings of its options."""
        for key in options.keys() - self.options.keys():
            raise UsageError(f"{self.name} has no option {key}{did_you_mean(key, self.options)}")
        steps = [
            replace(step, options={key: options.get(key, old) for key, old in step.options.items()})
            for step in self.steps
        ]
        return replace(self, steps=steps)

    def also(self, pattern: Callable[..., Term], **opt_ins: bool) -> Callable[[Function], Function]:
        """Decorator: add another rule to this pass. It takes the opt-ins of `rule`."""

        def decorate(function: Function) -> Function:
            self.steps.append(_step(function, "rule", make_pattern=pattern, **opt_ins))
            return function

        return decorate


def rule(
    pattern: Callable[..., Term],
    *,
    shared: bool = False,
    quantized: bool = False,
    effects: bool = False,
    backwards: bool = False,
    aliases: Iterable[str] = (),
    approximate: bool = False,
) -> Callable[[Function], Pass]:
    """Make a pass from a function that maps a match of `pattern` to its replacement.

    The function asks by parameter name for the pattern's variables, `out` (the matched value),
    `node` (its producer) and `ctx`. Its keyword-only parameters are the pass's options.

    The engine declines a match with a fused activation that the pattern does not name, and,
    unless the rule opts in, one whose inner values have other users (`shared`), that computes on
    quantised numbers (`quantized`), or that has effects (`effects`). A `backwards` rule is tried
    from the outputs up, so that a pattern with an optional tail takes all of it.
    """
    opt_ins = {"shared": shared, "quantized": quantized, "effects": effects, "backwards": backwards}
    return _decorator("rule", aliases, approximate, make_pattern=pattern, **opt_ins)


def graph_pass(
    *, aliases: Iterable[str] = (), approximate: bool = False
) -> Callable[[Function], Pass]:
    """Make a pass from `function(graph, ctx)`. It gets every graph, and edits through `ctx`."""
    return _decorator("graph", aliases, approximate)


def model_pass(
    *, aliases: Iterable[str] = (), approximate: bool = False, is_surgery: bool = False
) -> Callable[[Function], Pass]:
    """Make a pass from `function(model, ctx)`. It runs once, after the others of its group.

    Surgery may edit the model freely, and adds an adapter to `ctx.expect` for validation.
    """
    return _decorator("model", aliases, approximate, is_surgery=is_surgery)


def narrow(
    name: str, doc: str, *passes: Pass, guard: Guard | None = None, aliases: Iterable[str] = ()
) -> Pass:
    """A pass that makes those rewrites of `passes` that `guard` does not decline."""
    steps = [
        replace(step, guard=_both(guard, step.guard)) for each in passes for step in each.steps
    ]
    approximate = any(each.approximate for each in passes)
    return Pass(name, inspect.cleandoc(doc), steps, tuple(aliases), approximate)


def _both(first: Guard | None, second: Guard | None) -> Guard | None:
    if first is None or second is None:
        return first or second

    def guard(rewrite: Any) -> None:
        first(rewrite)
        second(rewrite)

    return guard


def _decorator(
    scope: str,
    aliases: Iterable[str],
    approximate: bool,
    **step: Any,
) -> Callable[[Function], Pass]:
    def decorate(function: Function) -> Pass:
        return Pass(
            function.__name__,
            inspect.cleandoc(function.__doc__ or ""),
            [_step(function, scope, **step)],
            tuple(aliases),
            approximate,
            function.__module__,
        )

    return decorate


def _step(function: Function, scope: str, **fields: Any) -> Step:
    step = Step(function, scope, dict(function.__kwdefaults__ or {}), **fields)
    if step.make_pattern is not None:
        check_pattern(function.__name__, step.pattern)
    return step


def _positional_names(function: Function) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]
