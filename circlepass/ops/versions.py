"""The operator version that a node needs, by the rules of LiteRT's converter.

Where the converter stops at the first rule that fits, this takes the highest, so that a version
never names a kernel that lacks one of the node's features.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from circlepass.ir import Node, Value
from circlepass.ops.table import ROWS, position_of

# "operators" has an entry for versions 1, 2, 3... of each: the first release that loads it ("-" if
# it never shipped), and then the types of the data operand that need it. "types" has the first
# release of each type, since many operators take a new one with no new version.
HISTORY = json.loads(Path(__file__).with_suffix(".json").read_bytes())
_BY_TYPE = {
    op: {dtype: version for version, entry in enumerate(row, 1) for dtype in entry.split()[1:]}
    for op, row in HISTORY["operators"].items()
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
    if _BY_TYPE.get(node.op):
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
