"""Norms fused straight into Circle's operators, which is all that ONE's flags for them do."""

from __future__ import annotations

from circlepass.ir import Model
from circlepass.passes.fuse.norms import fuse_instance_norm
from circlepass.passes.legalize.circle_norms import lower_to_circle_ops
from circlepass.rewrite import Context, Declined, Pass, Rewrite, model_pass, narrow, require
from circlepass.rewrite.driver import run_group


def circle_only(name: str, doc: str, fusion: Pass) -> Pass:
    """The fusion, with its composites lowered. ONE's tools cannot read a composite."""

    @model_pass()
    def fuse_and_lower(model: Model, ctx: Context) -> None:
        def guard(rewrite: Rewrite) -> None:
            if ctx.format != "circle":
                reason = "TFLite has no operator for this norm; write a .circle file"
                ctx.warn(f"{name}: {reason}")
                raise Declined(reason)
            for node in rewrite.added:
                if node.op == "STABLEHLO_COMPOSITE":  # make none that would have to stay
                    lower_to_circle_ops.steps[0].function(node, ctx)

        run_group([narrow(name, doc, fusion, guard=guard)], ctx)
        run_group([narrow(lower_to_circle_ops.name, doc, lower_to_circle_ops, guard=_is_new)], ctx)

    return narrow(name, doc, fuse_and_lower)


def _is_new(rewrite: Rewrite) -> None:
    require(rewrite.root.stored is None, "the model came with this composite")


PASSES = [
    circle_only(
        "fuse_instnorm", "Turn an instance norm into Circle's INSTANCE_NORM.", fuse_instance_norm
    )
]
