"""The passes that can do without an operator, or without one type of it. All targets share them."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.ops.constants import is_computed_from_constants
from circlepass.ops.options import is_circle_only
from circlepass.ops.table import CONVERSIONS, MOVES_DATA

UNROLL = "unroll_loops:max_steps=4096"
FOLD = "fold_constants:max_growth=16777216"
EXPAND_WEIGHTS = "expand_fp16_weights expand_quantized_weights expand_sparse_weights"
RESOLVE = "resolve_custom_ops decompose_complex lists_to_tensors"
IN_INTEGERS = ("GELU", "HARD_SWISH", "LEAKY_RELU")
# These change what a model does, so a target suggests them and never runs them.
ON_REQUEST = {"unroll_sequence_ops": "each call then starts from a zero state"}

_ROWS = {
    UNROLL: "WHILE",
    "decompose_transpose_conv": "TRANSPOSE_CONV",
    "lower_to_gather": "RESIZE_NEAREST_NEIGHBOR MIRROR_PAD EMBEDDING_LOOKUP",
    "lower_by_negation": "CEIL",
    "decompose_neg": "NEG",
    "lower_by_negation decompose_reduction": "REDUCE_MIN",
    "inline_composites": "STABLEHLO_COMPOSITE",
    RESOLVE: "CUSTOM",
    "decompose_complex": "RFFT2D COMPLEX_ABS REAL IMAG",
    "expand_sparse_weights": "DENSIFY",
    "fold_shapes": "SHAPE RANK ZEROS_LIKE",
    "fuse_dilation decompose_space_to_batch": "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
    "decompose_space_to_depth": "SPACE_TO_DEPTH DEPTH_TO_SPACE",
    "view_to_reshape": "SQUEEZE EXPAND_DIMS",
    "gather_to_slice": "GATHER STRIDED_SLICE",
    "decompose_gather_nd": "GATHER_ND",
    "decompose_reverse": "REVERSE_V2",
    "decompose_reverse_sequence": "REVERSE_SEQUENCE",
    "decompose_update_slice": "DYNAMIC_UPDATE_SLICE",
    "decompose_broadcast_to": "BROADCAST_TO",
    "decompose_tile": "TILE",
    "decompose_pack": "PACK",
    "unpack_to_split": "UNPACK",
    "decompose_split_v": "SPLIT_V",
    "split_to_slices": "SPLIT",
    "slice_to_strided_slice": "SLICE",
    "decompose_select select_to_v2": "SELECT",
    "decompose_select": "SELECT_V2",
    "decompose_reduction": "REDUCE_MAX REDUCE_PROD SUM",
    "decompose_logical": "REDUCE_ANY REDUCE_ALL LOGICAL_NOT LOGICAL_OR",
    "decompose_top_k": "TOPK_V2",
    "decompose_one_hot": "ONE_HOT",
    "decompose_add_n": "ADD_N",
    "decompose_square": "SQUARE POW",
    "decompose_squared_difference": "SQUARED_DIFFERENCE",
    "decompose_l2_norm": "L2_NORMALIZATION",
    "decompose_gelu": "GELU",
    "decompose_hardswish": "HARD_SWISH",
    "decompose_leaky_relu": "LEAKY_RELU PRELU",
    "decompose_clamp": "RELU_0_TO_1 RELU_N1_TO_1",
    "decompose_softmax": "SOFTMAX LOG_SOFTMAX",
    "bmm_to_fc decompose_batch_matmul": "BATCH_MATMUL",
    "fc_to_conv": "FULLY_CONNECTED",
}
_SAME_OPERATOR = "use_plain_forms decompose_activation fc_to_rank2 equalize_ranks raise_rank"
_LAST_RESORTS = (
    "decompose_bias explicit_broadcast decompose_strided_slice decompose_concatenation copy_input"
)
_REPLACERS = {op: tuple(passes.split()) for passes, ops in _ROWS.items() for op in ops.split()}


def replacers(node: Node) -> tuple[str, ...]:
    """The passes to try in turn."""
    if is_circle_only(node.op):
        return ("decompose_circle_ops",)
    if "DIRECTIONAL_SEQUENCE" in node.op:
        # Unrolled, it forgets its state between calls, which is all that a one-step layer has.
        steps = node.input(0).shape[0 if node.options["time_major"] else 1 :][:1]
        return () if steps == (1,) else ("unroll_sequence_ops",)
    return (*_folding(node), *_REPLACERS.get(node.op, ()), *_in_other_type(node))


def replacing(node: Node) -> str:
    """The same, as the passes of a `Limit`."""
    return " ".join(replacers(node))


def other_forms(node: Node) -> tuple[str, ...]:
    """The passes to try where a runtime fails for no known reason: the cheap ones first."""
    return (*_SAME_OPERATOR.split(), *replacers(node), *_LAST_RESORTS.split())


def how_to_request(name: str) -> str:
    return f"--pass {name},default may legalise it, but {ON_REQUEST[name]}"


def _folding(node: Node) -> list[str]:
    is_constant = node.operands and all(value.is_constant for value in node.operands)
    if node.op == "DEQUANTIZE" and is_computed_from_constants(node.output):
        return EXPAND_WEIGHTS.split()
    return [FOLD] if is_constant else []


def _in_other_type(node: Node) -> list[str]:
    if node.op in MOVES_DATA and node.output.type.dtype == "BOOL":
        return ["compute_in_float"]
    is_quantised = any(value.type.quant for value in node.operands if not value.is_constant)
    return ["compute_in_float"] if is_quantised and node.op not in CONVERSIONS else []
