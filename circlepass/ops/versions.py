"""The operator version that a node needs, by the rules of LiteRT's converter.

Where the converter stops at the first rule that fits, this takes the highest, so that a version
never names a kernel that lacks one of the node's features.
"""

from __future__ import annotations

from collections.abc import Callable

from circlepass.ir import Node, Value
from circlepass.ops.table import ROWS, position_of

# Versions that follow from the type of the data operand alone.
_BY_TYPE_ROWS: dict[str, dict[str, int]] = {
    "SPACE_TO_DEPTH DEPTH_TO_SPACE SUM LOG_SOFTMAX LESS_EQUAL SQUARED_DIFFERENCE L2_NORMALIZATION "
    "SPLIT_V GREATER": {"INT8": 2},
    "MAX_POOL_2D AVERAGE_POOL_2D TANH LOGISTIC MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU6 RSQRT "
    "LESS GREATER_EQUAL": {"INT8": 2, "INT16": 3},
    "EXP LOG REDUCE_PROD SQRT FLOOR_MOD": {"INT8": 2, "INT16": 2},
    "MAXIMUM MINIMUM SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {
        "INT8": 2, "INT16": 4,
    },
    "ABS": {"INT8": 2, "UINT8": 2, "INT16": 3, "INT32": 5},
    "ADD": {"INT8": 2, "INT64": 4, "FLOAT16": 6},
    "ARG_MAX ARG_MIN": {"INT8": 2, "BOOL": 3},
    "BATCH_MATMUL": {"INT8": 2, "INT16": 3},
    "BROADCAST_TO": {"INT8": 3, "INT16": 3},
    "CAST": {
        "UINT32": 2, "INT8": 3, "UINT16": 4, "FLOAT16": 5, "FLOAT64": 5, "INT4": 6, "BFLOAT16": 7,
        "INT2": 8, "UINT4": 8,
    },
    "CONCATENATION": {"INT8": 2, "INT16": 3, "UINT32": 4, "INT4": 5, "FLOAT16": 6},
    "CONV_2D": {"INT8": 3, "INT16": 4},
    "DEPTHWISE_CONV_2D": {"INT8": 3, "INT16": 5},
    "DEQUANTIZE": {"INT8": 2, "INT16": 3, "FLOAT16": 3, "INT4": 6, "INT2": 7, "UINT4": 8},
    "DYNAMIC_UPDATE_SLICE": {"FLOAT16": 3, "INT16": 4, "INT4": 5, "BFLOAT16": 6},
    "EMBEDDING_LOOKUP": {"INT4": 4, "INT2": 5},
    "EQUAL": {"INT8": 2, "STRING": 3, "INT16": 5},
    "FILL": {"BOOL": 2, "STRING": 2, "INT8": 3, "INT16": 3, "FLOAT16": 4},
    "FLOOR_DIV": {"FLOAT32": 2, "INT8": 3, "INT16": 3},
    "GATHER": {"INT8": 2, "BOOL": 3, "INT16": 4, "INT4": 7},
    "GATHER_ND": {"STRING": 2, "INT16": 3, "BOOL": 5},
    "GELU": {"INT8": 2, "UINT8": 2, "FLOAT16": 3},
    "LEAKY_RELU": {"INT16": 2},
    "MUL": {"INT8": 2, "INT16": 4, "INT64": 5, "COMPLEX64": 6, "UINT32": 7, "FLOAT16": 8},
    "NOT_EQUAL": {"INT8": 2, "STRING": 3, "INT16": 4},
    "PACK": {"INT8": 2, "INT16": 3, "UINT32": 4},
    "PAD PADV2": {"INT8": 2, "INT16": 3, "BOOL": 5},
    "RANGE": {"INT64": 2},
    "RELU": {"INT8": 2, "UINT8": 2, "INT16": 3},
    "REVERSE_V2": {"BOOL": 2, "INT8": 3},
    "SELECT": {"INT8": 2, "UINT32": 4},
    "SELECT_V2": {"UINT32": 2},
    "SIGN": {"INT32": 2},
    "SIN COS": {"FLOAT16": 2},
    "SLICE": {"INT8": 2, "STRING": 3, "INT16": 4, "UINT32": 6, "INT4": 7, "FLOAT16": 8},
    "SOFTMAX": {"INT8": 2, "INT16": 3, "FLOAT16": 4},
    "SPARSE_TO_DENSE": {"INT64": 2, "INT8": 3, "UINT8": 3},
    "SPLIT": {"INT8": 2, "INT32": 3, "INT16": 4},
    "SQUEEZE": {"STRING": 2},
    "STRIDED_SLICE": {"INT8": 2, "BOOL": 3, "STRING": 5, "UINT32": 7},
    "SUB": {"INT8": 2, "INT64": 4},
    "SVDF": {"INT8": 3},
    "TILE": {"STRING": 2, "INT8": 3},
    "TOPK_V2": {"INT8": 2, "INT16": 3},
    "TRANSPOSE": {"INT8": 2, "BOOL": 3, "INT16": 5, "INT4": 7, "BFLOAT16": 8, "FLOAT16": 9},
    "UNPACK": {"INT8": 2, "UINT8": 2, "BOOL": 3, "INT16": 4, "FLOAT16": 5, "BFLOAT16": 5},
}  # fmt: skip
_FLOAT8_VERSIONS = {
    "BROADCAST_TO": 4, "CAST": 9, "CONCATENATION": 7, "DEQUANTIZE": 9, "FILL": 5, "GATHER": 8,
    "GATHER_ND": 6, "PACK": 5, "PAD": 6, "PADV2": 6, "REVERSE_V2": 4, "SPLIT": 5, "SPLIT_V": 3,
    "UNPACK": 6,
}  # fmt: skip
_BY_TYPE = {
    op: row | {dtype: _FLOAT8_VERSIONS.get(op, 1) for dtype in ("FLOAT8_E4M3FN", "FLOAT8_E5M2")}
    for ops, row in _BY_TYPE_ROWS.items()
    for op in ops.split()
}
_DATA_POSITIONS = {op: position_of(op, "x") for op, row in ROWS.items() if "x" in row.operands}
_SUB_BYTE = ("INT4", "UINT4", "INT2")


def data_operand(node: Node) -> Value:
    """The operand whose type picks the kernel."""
    if node.op in ("FILL", "SPARSE_TO_DENSE", "ASSIGN_VARIABLE"):
        return node.operands[-1]
    return node.input(_DATA_POSITIONS.get(node.op, 0))


def _dtype(node: Node, position: int) -> str | None:
    value = node.optional_input(position)
    return value.type.dtype if value else None


def _rank(node: Node) -> int:
    return data_operand(node).type.rank


def _hybrid(node: Node, weights: int = 1) -> bool:
    is_quantised = _dtype(node, weights) in ("INT8", *_SUB_BYTE)
    return data_operand(node).type.dtype == "FLOAT32" and is_quantised


def _takes_or_gives(node: Node, dtype: str) -> bool:
    return any(value.type.dtype == dtype for value in (*node.operands, *node.outputs))


def _per_channel(value: Value) -> bool:
    return value.type.quant is not None and len(value.type.quant.scale) > 1


def _blockwise(value: Value) -> bool:
    details = value.type.quant and value.type.quant.details
    return bool(details and dict(details[1]).get("block_shape"))


def _asymmetric(node: Node) -> bool:
    return bool(node.options.get("asymmetric_quantize_inputs"))


def _typed_bias(node: Node) -> bool:
    return (
        data_operand(node).type.dtype == "INT16"
        and node.options["quantized_bias_type"] != "FLOAT32"
    )


def _plain_int16(node: Node) -> bool:
    return _dtype(node, 0) == "INT16" and node.input(0).type.quant is None


def _wide_broadcast(node: Node) -> bool:
    x, y = node.input(0).shape, node.input(1).shape
    return x != y and max(len(x), len(y)) > 4


def _rescales_up(node: Node) -> bool:
    x, y, out = (v.type.quant for v in (node.input(0), node.input(1), node.output))
    if not (x and y and out and x.scale and y.scale and out.scale):
        return False
    return x.scale[0] * y.scale[0] >= out.scale[0]


def _grouped(node: Node) -> bool:
    x, weights = node.input(0).shape, node.input(1).shape
    return len(x) == len(weights) == 4 and x[3] > 0 and x[3] != weights[3]


def _dilated(node: Node) -> bool:
    return (node.options["dilation_w_factor"], node.options["dilation_h_factor"]) != (1, 1)


def _recurrent(node: Node) -> dict[int, bool]:
    hybrid = _hybrid(node, 2 if "LSTM" in node.op else 1)
    return {2: hybrid, 3: hybrid and _asymmetric(node)}


# Versions that follow from anything else: each version, and whether the node needs it.
_BY_FEATURE_ROWS: dict[str, Callable[[Node], dict[int, bool]]] = {
    "ABS": lambda n: {4: _plain_int16(n)},
    "ADD": lambda n: {
        3: _dtype(n, 0) == "INT16" and not n.options["pot_scale_int16"],
        5: _plain_int16(n),
    },
    "BATCH_MATMUL": lambda n: {
        4: _hybrid(n) and _asymmetric(n),
        5: _dtype(n, 1) in _SUB_BYTE,
    },
    "BROADCAST_TO": lambda n: {2: True},  # version 1 was withdrawn
    "CAST": lambda n: {_BY_TYPE["CAST"].get(n.output.type.dtype, 1): True},
    "CONV_2D": lambda n: {
        2: _hybrid(n),
        5: _hybrid(n) and _per_channel(n.input(1)),
        6: _grouped(n),
        7: _dtype(n, 1) == "INT4",
        8: _typed_bias(n),
    },
    "DEPTHWISE_CONV_2D": lambda n: {
        2: _dilated(n),
        4: _hybrid(n),
        6: _hybrid(n) and _per_channel(n.input(1)),
        7: _dtype(n, 1) == "INT4",
    },
    "DEQUANTIZE": lambda n: {
        5: _dtype(n, 0) == "INT8" and _per_channel(n.input(0)),
        10: _blockwise(n.input(0)),
    },
    "DIV": lambda n: {2: _wide_broadcast(n)},
    "DYNAMIC_UPDATE_SLICE": lambda n: {2: _dtype(n, 2) == "INT64"},
    "EMBEDDING_LOOKUP": lambda n: {4: _per_channel(n.input(1))},
    "FAKE_QUANT": lambda n: {2: n.options["narrow_range"]},
    "FULLY_CONNECTED": lambda n: {
        2: n.options["weights_format"] == "SHUFFLED4x16INT8",
        3: _hybrid(n),
        4: _dtype(n, 0) == "INT8",
        5: n.options["keep_num_dims"],
        6: len(n.inputs) == 2,
        7: _dtype(n, 1) == "INT16",
        8: n.input(1).type.sparsity is not None,
        9: _hybrid(n) and _asymmetric(n),
        10: _dtype(n, 1) in _SUB_BYTE,
        11: _typed_bias(n),
        12: _hybrid(n) and (_per_channel(n.input(1)) or _dtype(n, 1) in _SUB_BYTE),
        13: (_dtype(n, 0), _dtype(n, 1)) == ("INT16", "INT4"),
        14: _dtype(n, 1) == "INT2",
        15: bool(n.options["quant_spec"]),
        16: _blockwise(n.input(1)),
    },
    "GATHER": lambda n: {5: n.options["batch_dims"] != 0, 6: _dtype(n, 1) == "INT16"},
    "GATHER_ND": lambda n: {4: _dtype(n, 1) == "INT16"},
    "LSTM": lambda n: {
        2: n.options["kernel_type"] == "BASIC",
        3: _hybrid(n, 2),
        4: _hybrid(n, 2) and _asymmetric(n),
        5: _dtype(n, 0) == "INT16",
    },
    "MAXIMUM MINIMUM": lambda n: {3: _wide_broadcast(n)},
    "MUL": lambda n: {3: _rescales_up(n), 7: _plain_int16(n)},
    "PAD PADV2": lambda n: {4: _rank(n) > 4},
    "QUANTIZE": lambda n: {
        2: n.output.type.dtype == "INT16",
        3: _per_channel(n.output),
        4: _takes_or_gives(n, "INT4"),
        5: _takes_or_gives(n, "UINT4"),
    },
    "RESIZE_BILINEAR": lambda n: {3: n.options["half_pixel_centers"]},
    "RESIZE_NEAREST_NEIGHBOR": lambda n: {
        3: n.options["half_pixel_centers"] or n.options["align_corners"]
    },
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN": _recurrent,
    "BIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_LSTM": _recurrent,
    "SELECT": lambda n: {3: any(value.type.rank > 4 for value in n.operands)},
    "SLICE": lambda n: {5: _rank(n) > 4},
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": lambda n: {3: _rank(n) != 4},
    "STRIDED_SLICE": lambda n: {
        4: _rank(n) > 4,
        6: bool(n.options["ellipsis_mask"] or n.options["new_axis_mask"]),
        8: n.options["offset"],
    },
    "SUB": lambda n: {
        3: _wide_broadcast(n),
        5: _dtype(n, 0) == "INT16" and not n.options["pot_scale_int16"],
    },
    "SVDF": lambda n: {2: _hybrid(n), 4: _hybrid(n) and _asymmetric(n)},
    "TOPK_V2": lambda n: {3: _takes_or_gives(n, "INT16")},
    "TRANSPOSE": lambda n: {4: _rank(n) > 4, 6: _rank(n) > 5, 8: _rank(n) > 6},
    "TRANSPOSE_CONV": lambda n: {
        2: _dtype(n, 1) in ("INT8", *_SUB_BYTE),
        3: _dtype(n, 3) is not None,
        4: n.activation != "NONE",
        5: _typed_bias(n),
    },
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda n: (
        _recurrent(n)
        | {
            4: n.options["diagonal_recurrent_tensors"],
            5: _dtype(n, 0) == "INT16",
        }
    ),
    "WHERE": lambda n: {2: _dtype(n, 0) != "BOOL"},
}
_BY_FEATURE = {op: row for ops, row in _BY_FEATURE_ROWS.items() for op in ops.split()}


def needed_version(node: Node) -> int:
    """The lowest version that has every feature the node uses."""
    version = 1
    if node.op in _BY_TYPE:
        version = _BY_TYPE[node.op].get(data_operand(node).type.dtype, 1)
    if node.op in _BY_FEATURE:
        version = max([version, *(v for v, needed in _BY_FEATURE[node.op](node).items() if needed)])
    return version


def is_explained(node: Node, version: int) -> bool:
    """Whether a rule here says what this version of the node's operator adds."""
    by_feature = _BY_FEATURE[node.op](node) if node.op in _BY_FEATURE else {}
    return version in (*_BY_TYPE.get(node.op, {}).values(), *by_feature)


def lowest_version(node: Node) -> int:
    """The version that the node can be given: its own, if what that adds is unknown."""
    version, needed = version_of(node), needed_version(node)
    return needed if is_explained(node, version) else max(version, needed)


def version_of(node: Node) -> int:
    """The version to write: the one that was read, or for a new node the one that it needs."""
    return needed_version(node) if node.version is None else node.version
