"""Chains of operators that only rearrange."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.analysis.strides.chains import chain_above, view_through
from circlepass.ir import Graph, Node, Value
from circlepass.ops.table import VIEWS
from circlepass.passes.simplify.spelling import USUAL_RANK, Cost, Step, spelled, spelling
from circlepass.rewrite import Context, graph_pass, require


@graph_pass()
def merge_views(graph: Graph, ctx: Context) -> None:
    """Give each chain of RESHAPE, SQUEEZE, EXPAND_DIMS and TRANSPOSE its shortest form.

    Slices, PACKs and reductions that keep every element count as links. Among equally short forms
    the one of least rank wins, so a channel shuffle needs no tensor of rank 5.
    """
    for node in reversed(graph.nodes):  # from a chain's end, to replace all of it at once
        end = node.output if node.graph is not None and len(node.outputs) == 1 else None
        while end is not None and end.uses and (chain := chain_above(end)):
            end = _shortened(chain, ctx)


def _shortened(chain: list[Node], ctx: Context) -> Value | None:
    """Returns what then stands for the chain's end, or None if nothing was gained."""
    last = chain[-1]
    if len(chain) == 1 and last.op in VIEWS and last.input(0).shape != last.output.shape:
        return None
    if len(chain) > 1:
        ctx.decline(last, "no form of this chain is shorter")  # unless an attempt says otherwise
    # Links up to the last one with a second user stay, whatever happens here.
    kept = max((i for i, node in enumerate(chain) if len(node.input(0).uses) > 1), default=0)
    for start in range(len(chain)):
        view, x = view_through(chain[start:]), chain[start].input(0)
        steps = view and spelling(view)
        if steps is None:
            continue
        old = Cost.total(map(Cost.of_node, chain[max(start, kept) :]))
        new = Cost.total(Cost.of_step(step, x.type) for step in steps)
        # At equal cost it pays to start above a shared link: that may then lose all its users.
        if new.is_within(old) and (new != old or start < kept):
            with ctx.attempt(last):
                require(_is_lower(steps, chain), "it would need a higher rank")
                return ctx.replace(last, {last.output: spelled(x, steps)}).new[0]
    return None


def _is_lower(steps: Sequence[Step], chain: Sequence[Node]) -> bool:
    ranks = [value.type.rank for node in chain for value in (node.input(0), node.output)]
    return all(len(step.shape) <= max(USUAL_RANK, *ranks) for step in steps)
