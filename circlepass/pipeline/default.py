"""The default pipeline: which passes run, and in what order."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from circlepass.rewrite import Context, Pass
from circlepass.rewrite.driver import run_group
from circlepass.rewrite.policy import Policy

MAX_ROUNDS = 6  # two or three are usual

# The passes of a phase run together until nothing changes, so two that undo each other must not
# share one. At one operator, rules are tried in this order.
PHASES = {
    # Types, and whatever else makes the large patterns recognisable.
    "prepare": [
        "fold_constants",
        "infer_types",
        "fold_shapes",
        "remove_dead_code",
        "common_subexpression_elimination",
        "remove_identities",
    ],
    "recurrent": ["fuse_bidirectional_gru", "fuse_gru", "fuse_rnn", "fuse_lstm"],
    # Large patterns, before small fusions can eat their parts.
    "patterns": [
        "fuse_softmax",
        "fuse_gelu",
        "fuse_scaled_gelu",
        "fuse_hard_swish",
        "fuse_leaky_relu",
        "fuse_prelu",
        "fuse_layer_norm",
        "fuse_rms_norm",
        "fuse_instance_norm",
    ],
    "inline": ["inline_composites"],
    # The search for layouts is costly, so the other passes shrink the graph first.
    "simplify": [
        "fold_constants",
        "infer_types",
        "fold_shapes",
        "fuse_activation",
        "fuse_relu6",
        "fuse_affine_after",
        "fuse_affine_before",
        "merge_affine",
        "fuse_dilation",
        "fuse_rsqrt",
        "fuse_transpose_into_bmm",
        "bmm_to_fc",
        "remove_negligible_add",
        "fuse_attention_scale",
        "fuse_pad",
        "fuse_focus",
        "remove_broadcasts",
        "remove_negations",
        "merge_concatenations",
        "remove_dead_code",
        "common_subexpression_elimination",
        "remove_identities",
        "merge_margins",
        "absorb_views",
        "remove_redundant_quantize",
        "merge_reductions",
        "remove_unnecessary_reshape",
        "slices_to_split",
        "splitv_to_split",
        "merge_views",
        "propagate_layout",
    ],
    "finish": ["fuse_sibling_fc", "remove_duplicate_const"],
}


def is_default(name: str) -> bool:
    return any(name in names for names in PHASES.values())


def run_default(
    ctx: Context, registered: Iterable[Pass], skipped: Collection[str], policy: Policy
) -> None:
    """Go through the phases until none finds anything, so that a second run changes nothing.

    One round is not enough: clean-up can uncover a pattern that an earlier phase looks for.
    """
    passes = {each.name: each for each in registered}
    groups = {
        phase: [passes[name] for name in names if name not in skipped]
        for phase, names in PHASES.items()
    }
    settled_at: dict[str, int] = {}  # how many rewrites had been made when it last finished
    before, ctx.policy = ctx.policy, policy
    try:
        # Callees are rewritten first, but it is their callers that show a stated shape to be wrong.
        run_group([each for each in groups["prepare"] if each.name == "infer_types"], ctx)
        for phase in list(PHASES) * MAX_ROUNDS:
            if settled_at.get(phase) != ctx.applied.total():
                run_group(groups[phase], ctx)
                settled_at[phase] = ctx.applied.total()
    finally:
        ctx.policy = before
