"""Cuts out the part of a model between tensors."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.ir.walk import reachable
from circlepass.rewrite import Context
from circlepass.surgery.boundary import Boundary
from circlepass.surgery.names import listed, title


def extract(
    ctx: Context, starts: Sequence[str], ends: Sequence[str], signature: str | None = None
) -> None:
    """With no `starts` the part begins at the inputs; with no `ends` it goes on to the outputs."""
    boundary = Boundary(ctx, signature)
    first, last = (list(dict.fromkeys(map(boundary.tensor, names))) for names in (starts, ends))
    boundary.keep_only_this_graph()
    boundary.exposed = []
    if last:
        boundary.outputs = [boundary.as_output(value) for value in last]
    elif first:
        reached = set(reachable(first, lambda v: (out for n in v.users for out in n.outputs)))
        boundary.outputs = [port for port in boundary.outputs if port.value in reached]
    named = [boundary.as_input(value) for value in first]
    boundary.settle()
    for port in named:
        if not port.value.uses:
            raise boundary.error(f"no output of the part is computed from {title(port.value)}")
    others = [port for port in boundary.inputs if port not in named and port.value.uses]
    if named and others:
        ctx.warn(f"the part also needs the input {listed(title(port.value) for port in others)}")
    boundary.inputs = named + others
    boundary.commit()


def change_outputs(ctx: Context, names: Sequence[str]) -> None:
    """Make the named tensors the main graph's outputs. Every input stays.

    Call it before other passes, while the tensors are still those of the original.
    """
    boundary = Boundary(ctx)
    values = dict.fromkeys(map(boundary.tensor, names))
    boundary.outputs = [boundary.as_output(value) for value in values]
    boundary.exposed = []
    boundary.commit()
