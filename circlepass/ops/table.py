"""One row per operator that is a pure function of its inputs, and the sets that share a trait.

The rows of elementwise operators come from `elementwise.py`. An operator without a row is opaque:
it counts as having effects, and survives.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from circlepass.ir import Node, Value
from circlepass.ops.elementwise import FUNCTIONS, UNBOUNDED


class Row(NamedTuple):
    operands: tuple[str, ...]  # "name?" may be absent; "name*" repeats
    traits: frozenset[str]
    results: int | None  # None: depends on the options


ROWS: dict[str, Row] = {}


def _rows(ops: str, operands: str, traits: str = "", results: int | None = 1) -> None:
    for op in ops.split():
        ROWS[op] = Row(tuple(operands.split()), frozenset(traits.split()), results)


for _op, _function in FUNCTIONS.items():
    _rows(_op, "x y" if "binary" in _function.traits else "x", _function.traits)
_rows("CAST", "x", "conversion picks step")
_rows("QUANTIZE", "x", "conversion small_step")
_rows("DEQUANTIZE", "x", "conversion picks")
_rows("SELECT SELECT_V2", "condition x y", "select picks")
_rows("MEAN SUM", "x axes", "reduction blends")
_rows("REDUCE_PROD REDUCE_ANY REDUCE_ALL", "x axes", "reduction")
_rows("REDUCE_MAX REDUCE_MIN", "x axes", "reduction picks")
_rows("RESHAPE", "x shape?", "view moves_data")
_rows("SQUEEZE", "x", "view moves_data")
_rows("EXPAND_DIMS", "x axis", "view moves_data")
_rows("TRANSPOSE", "x permutation", "moves_data")
_rows("SLICE", "x begin size", "slice moves_data")
_rows("STRIDED_SLICE", "x begin end strides", "slice moves_data")
_rows("GATHER GATHER_ND", "x indices", "moves_data")
_rows("TILE", "x multiples", "moves_data")
_rows("BROADCAST_TO", "x shape", "moves_data")
_rows("REVERSE_V2", "x axes", "moves_data")
_rows("REVERSE_SEQUENCE", "x lengths", "moves_data")
_rows("SPACE_TO_DEPTH DEPTH_TO_SPACE", "x", "moves_data image")
_rows("SPLIT", "axis x", "split moves_data", None)
_rows("SPLIT_V", "x sizes axis", "split moves_data", None)
_rows("UNPACK", "x", "moves_data", None)
_rows("CONCATENATION PACK", "parts*", "join picks")
_rows("ADD_N", "parts*", "sum keeps_shape")
_rows("PAD MIRROR_PAD", "x paddings", "pad picks")
_rows("PADV2", "x paddings fill?", "pad picks")
_rows("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", "x block amounts", "image picks")
# Shuffled weights add a workspace to the results.
_rows("FULLY_CONNECTED", "x weights bias?", "linear host rescales", None)
_rows("CONV_2D DEPTHWISE_CONV_2D", "x weights bias?", "linear convolution image host rescales")
_rows("TRANSPOSE_CONV", "shape weights x bias?", "linear image host rescales")
_rows("CONV_3D", "x weights bias?", "linear image host")
_rows("CONV_3D_TRANSPOSE", "shape weights x bias?", "linear image")
_rows("BATCH_MATMUL BROADCAST_ARGS", "x y")
_rows("MATRIX_SET_DIAG", "x y", "picks")
_rows("AVERAGE_POOL_2D", "x", "pool image host blends")
_rows("L2_POOL_2D", "x", "pool image host")
_rows("MAX_POOL_2D", "x", "pool image host picks")
_rows("RESIZE_BILINEAR", "x size", "resize image blends")
_rows("RESIZE_NEAREST_NEIGHBOR", "x size", "resize image picks")
_rows("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION", "x", "last_axis keeps_shape")
_rows("LOCAL_RESPONSE_NORMALIZATION", "x", "image keeps_shape")
_rows("ZEROS_LIKE", "x", "keeps_shape")
_rows("FAKE_QUANT", "x", "keeps_shape small_step")
_rows("SHAPE RANK REAL IMAG COMPLEX_ABS BITCAST", "x")
_rows("DENSIFY MATRIX_DIAG", "x", "picks")
_rows("WHERE BUCKETIZE", "x", "step")
_rows("ARG_MAX ARG_MIN", "x axis", "small_step")
_rows("CUMSUM", "x axis", "keeps_shape blends")
_rows("RFFT2D", "x size")
_rows("FILL", "shape fill", "picks")
_rows("RANGE", "start limit step")
_rows("ONE_HOT", "indices depth on off", "picks")
_rows("EMBEDDING_LOOKUP", "indices x", "picks")
_rows("SEGMENT_SUM", "x segments")
_rows("SCATTER_ND", "indices updates shape", "picks")
_rows("SPARSE_TO_DENSE", "indices shape values fill", "picks")
_rows("DYNAMIC_UPDATE_SLICE", "x update start", "picks")
_rows("TOPK_V2", "x k", "picks small_step", 2)
_rows("UNIQUE", "x", "step", 2)
_rows("INSTANCE_NORM", "x gamma beta", "image host keeps_shape")
_rows("RMS_NORM", "x gamma", "keeps_shape")
_rows("ROPE", "x sin cos", "keeps_shape")
_rows("GRU", "x input_weights input_bias? state_weights state_bias? state")
_rows("BCQ_FULLY_CONNECTED", "x scales binary bias? clusters")
_rows("BCQ_GATHER", "scales binary indices clusters")
_rows("WHILE IF STABLEHLO_COMPOSITE", "parts*", "calls", None)


def _with(trait: str) -> frozenset[str]:
    return frozenset(op for op, row in ROWS.items() if trait in row.traits)


# Element by element
UNARY = _with("unary")  # keeps the type
CONVERSIONS = _with("conversion")
BINARY = _with("binary")
SELECTS = _with("select")
BROADCASTING = BINARY | {"SELECT_V2"}
ELEMENTWISE = UNARY | CONVERSIONS | BROADCASTING
ARITHMETIC = _with("arithmetic")  # + - * /
COMPARISONS = _with("comparison")
COMMUTATIVE = _with("commutative")

# Moving elements
MOVES_DATA = _with("moves_data")  # copies the stored numbers of "x", so is bound to its scale
VIEWS = _with("view")  # same elements in the same order
LAYOUT = VIEWS | {"TRANSPOSE"}  # same elements in any order
SLICES = _with("slice")
SPLITS = _with("split")
JOINS = _with("join")
COPIES = MOVES_DATA | JOINS
PADS = _with("pad")

# Along axes
REDUCTIONS = _with("reduction")
ON_LAST_AXIS = _with("last_axis")
KEEP_SHAPE = _with("keeps_shape")  # the result has the shape and dtype of the first operand
ON_IMAGES = _with("image")  # channels come last
POOLS = _with("pool")
RESIZES = _with("resize")
CONVOLUTIONS = _with("convolution")  # in two dimensions, and not transposed
LINEAR = _with("linear")  # has weights and a bias
PRODUCTS = LINEAR | {"BATCH_MATMUL"}  # sums of products

# Clamps, and the operators that apply one to their own result. Recurrent operators have the same
# option, but for the activation inside their cell, and CONCATENATION's kernels ignore theirs.
CLAMPS = {op: FUNCTIONS[op].range for op in sorted(_with("clamp"))}
BOUNDS = _with("bound")  # clamp one side, at their other operand
FUSABLE = _with("fusable")
FUSED_CLAMPS = {"NONE": UNBOUNDED} | {op: CLAMPS[op] for op in sorted(FUSABLE)}
HOSTS = _with("host")
RESCALING_HOSTS = _with("rescales")  # a quantised result may have any scale

# Rounding
# Each element of the result is one of an operand, a limit, or such a number with another sign.
PICKING = MOVES_DATA | _with("picks")
SUMS = _with("sum")  # addends can cancel
BLENDS = _with("blends")  # sums or averages elements, so an error that they share comes out again
STEPS = _with("step")  # the result jumps; that of a CAST only if it leaves the floats
# These jump too, but only to the next number of a fine grid, between elements that nearly tie, or
# from pi to -pi.
SMALL_STEPS = _with("small_step")

RANGES = {op: function.range for op, function in FUNCTIONS.items()} | {"SOFTMAX": (0, 1)}
NEUTRAL = {op: f.neutral for op, f in FUNCTIONS.items() if f.neutral is not None}


@cache
def position_of(op: str, operand: str) -> int:
    """Where an operand stands, such as the "x" of SPLIT or TRANSPOSE_CONV."""
    return [name.rstrip("?*") for name in ROWS[op].operands].index(operand)


def source_of(value: Value, through: Collection[str] = MOVES_DATA) -> Node | None:
    """The operator that computed the numbers of a value."""
    node = value.producer
    while node is not None and node.op in through and not node.pinned:
        node = node.input(position_of(node.op, "x")).producer
    return node


def is_well_formed(node: Node) -> bool:
    """Whether a node has the operands and results that its row says. Rules see no others."""
    row = ROWS.get(node.op)
    if row is None:
        return True
    if not node.outputs or row.results not in (None, len(node.outputs)):
        return False
    if row.operands[0].endswith("*"):
        return None not in node.inputs and ("calls" in row.traits or bool(node.inputs))
    if len(node.inputs) == len(row.operands) and None not in node.inputs:
        return True
    return len(node.inputs) <= len(row.operands) and all(
        name.endswith("?") or node.optional_input(i) is not None
        for i, name in enumerate(row.operands)
    )


def has_effects(node: Node) -> bool:
    """Whether running the node may matter beyond its results, or give other results next time."""
    row = ROWS.get(node.op)
    if row is None or node.pinned:
        return True
    for value in node.inputs:
        if value is not None and value.is_variable:
            return True
    if "calls" in row.traits:
        return any(has_effects(inner) for graph in node.subgraphs for inner in graph.nodes)
    return node.outputs[0].is_variable
