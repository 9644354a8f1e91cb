"""Edits of a model's interface: its inputs, its outputs and their shapes."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.ir import Model
from circlepass.rewrite import Context, Pass, model_pass


def as_pass(name: str, edit: Callable[[Context], None]) -> Pass:
    """An edit with its arguments, for a run of its own."""

    def only_pass(model: Model, ctx: Context) -> None:
        edit(ctx)

    only_pass.__name__ = name
    return model_pass(is_surgery=True)(only_pass)
