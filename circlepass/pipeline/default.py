"""The default pipeline: every pass that names a phase, phase by phase."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from circlepass.rewrite import Context, Pass, Phase
from circlepass.rewrite.driver import run_group

MAX_ROUNDS = 6  # two or three are usual
_LAST = ("propagate_layout",)  # its search is costly, so the other passes shrink the graph first


def run_default(ctx: Context, registered: Iterable[Pass], skipped: Collection[str]) -> None:
    """Go through the phases until none finds anything, so that a second run changes nothing.

    One round is not enough: clean-up can uncover a pattern that an earlier phase looks for.
    """
    passes = sorted(registered, key=lambda each: each.name in _LAST)
    groups = {
        phase: [each for each in passes if phase in each.phases and each.name not in skipped]
        for phase in Phase
    }
    settled_at: dict[Phase, int] = {}  # how many rewrites had been made when it last finished
    ctx.must_gain = True
    try:
        # Callees are rewritten first, but it is their callers that show a stated shape to be wrong.
        run_group([each for each in groups[Phase.PREPARE] if each.name == "infer_types"], ctx)
        for phase in list(Phase) * MAX_ROUNDS:
            if settled_at.get(phase) != ctx.applied.total():
                run_group(groups[phase], ctx)
                settled_at[phase] = ctx.applied.total()
    finally:
        ctx.must_gain = False
