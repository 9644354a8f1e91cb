"""Samsung ONE's compiler: Circle's own operators where they fit, and no composites."""

from __future__ import annotations

from circlepass.ops.constants import is_computed_from_constants
from circlepass.targets.target import Limit, Target

TARGET = Target(
    "ONE",
    limits=[
        Limit(
            "STABLEHLO_COMPOSITE",
            lambda node: True,
            "ONE does not read composites",
            "inline_composites",
        ),
        Limit(
            "FULLY_CONNECTED",
            lambda node: not is_computed_from_constants(node.input(1)),
            "its weights are computed at run time",
            "fc_to_bmm",
        ),
    ],
    formats=("circle",),
    # The exporter's composites are inlined first, so that what is fused is what the graph computes.
    prepare="inline_composites infer_types fold_shapes fold_constants fuse_rope fuse_instance_norm "
    "fuse_layer_norm fuse_rms_norm lower_to_circle_ops lower_to_circle_gru",
    fixed_sizes=True,
)
