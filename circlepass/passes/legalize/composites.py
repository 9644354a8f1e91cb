"""Composites replaced by their decompositions."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.passes.recurrent.contract import faster_form
from circlepass.rewrite import Context, Operand, op, require, rule
from circlepass.rewrite.inline import inlined


@rule(lambda: op.STABLEHLO_COMPOSITE(...), quantized=True)
def inline_composites(node: Node, ctx: Context) -> list[Operand]:
    """Replace each composite with the plain operators of its decomposition.

    In the default pipeline only the composites that the pipeline made itself are inlined: those
    that the exporter wrote are there for an accelerator.
    """
    require(
        not ctx.policy.inlines_composites or node.stored is None,
        "an accelerator may want the exporter's composite",
    )
    results = faster_form(node, ctx) or inlined(node.options["decomposition"], node.operands)
    require(len(results) == len(node.outputs), "it does not fit its decomposition")
    return results
