"""Finds the step of a run after which the whole model first differs, by stopping reruns early."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from circlepass.rewrite import Context
from circlepass.rewrite.commit import Rewrite
from circlepass.validate.audit import blame
from circlepass.validate.verdict import Comparison, Fault

# Makes the same rewrites again on a fresh copy. Its argument gets the context before they start.
Rerun = Callable[[Callable[[Context], None]], Context]


def first_fault(rerun: Rerun, difference: Callable[[Context], Comparison | None]) -> Fault | None:
    """`difference` compares a partly rewritten model with the original."""
    fault, good, bad = None, 0, _Steps(rerun, last=None).count + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        steps = _Steps(rerun, middle)
        if (found := difference(steps.ctx)) is None:
            good = middle
        elif steps.rewrite is None:
            bad, fault = (
                middle,
                Fault(steps.pass_name, "the whole model first differs after its edits"),
            )
        else:
            bad, fault = middle, blame(steps.rewrite, found)
            fault.problem = "the whole model first differs after this rewrite"
    return fault


class _Stop(BaseException):
    """Not an Exception, which the driver would report as a bug of the pass."""


class _Steps:
    """A rerun that ends after step `last`. A step is a rewrite, or the end of a whole pass."""

    def __init__(self, rerun: Rerun, last: int | None) -> None:
        self.last, self.count = last, 0
        self.pass_name = ""
        self.rewrite: Rewrite | None = None
        with suppress(_Stop):
            rerun(self._attach)

    def _attach(self, ctx: Context) -> None:
        self.ctx = ctx
        ctx.observers.append(lambda rewrite: self._step(rewrite.pass_name, rewrite))
        ctx.after_pass.append(lambda: self._step(ctx.pass_name, None))

    def _step(self, pass_name: str, rewrite: Rewrite | None) -> None:
        self.pass_name, self.rewrite = pass_name, rewrite
        self.count += 1
        if self.count == self.last:
            raise _Stop
