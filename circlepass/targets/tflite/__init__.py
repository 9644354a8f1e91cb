"""The stock TFLite (LiteRT) interpreter, with its builtin kernels and no Flex delegate."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.ops.tensorflow.definitions import is_odd_transform
from circlepass.rewrite.policy import Preferences
from circlepass.targets.limits import NO_CIRCLE_OPERATORS, max_rank, with_bias
from circlepass.targets.replacers import RESOLVE
from circlepass.targets.target import Limit, Target

# Custom operators that the builtin resolver registers.
_BUILT_IN = {"TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc", "NumericVerify"}


def _leaves_xnnpack(node: Node) -> str:
    """An operator that XNNPACK does not take cuts its part of the graph in two."""
    if node.op == "SPLIT" and len(node.outputs) > 4:
        return "XNNPACK does not take a SPLIT into so many"
    if node.op == "PRELU" and set(node.input(1).shape[:-1]) - {1}:
        return "XNNPACK takes only a slope for each channel"
    return "XNNPACK does not take SPLIT_V" if node.op == "SPLIT_V" else ""


XNNPACK = Preferences(_leaves_xnnpack, max_joined=5, is_vectorised=True, pairs_directions=True)

TARGET = Target(
    "TFLite",
    prefers=XNNPACK,
    limits=[
        NO_CIRCLE_OPERATORS,
        Limit(
            "CUSTOM",
            lambda node: node.options.get("custom_code") not in _BUILT_IN,
            "the interpreter has no kernel for it",
            RESOLVE,
        ),
        Limit("RFFT2D", is_odd_transform, "its length is no power of 2", "decompose_complex"),
        with_bias("CONV_2D"),
        Limit(
            "FULLY_CONNECTED",
            lambda node: node.activation in ("TANH", "SIGN_BIT"),
            "the kernel lacks its fused activation",
        ),
        max_rank("PAD PADV2 BATCH_MATMUL", 5),
    ],
)
