"""What TFLite Micro's reference kernels cost: bytes beside their tensors, and multiplications."""

from __future__ import annotations

import math
from collections.abc import Iterable

from circlepass.analysis.loops import Loop
from circlepass.formats.tensors import planned_shape
from circlepass.ir import Node, Value
from circlepass.ops.table import CONVOLUTIONS, LINEAR, REDUCTIONS, is_well_formed

# As the `tflite-micro` wheel has them. A 32-bit board needs less.
TENSOR_BYTES = 24
NODE_BYTES = 64
CHANNEL_BYTES = 8  # a multiplier and a shift
INT16_SOFTMAX_BYTES = 2080  # two tables
_OWN_BYTES = {
    16: "RELU6 CAST PACK UNPACK SELECT_V2 L2_NORMALIZATION SPACE_TO_BATCH_ND CALL_ONCE",
    32: "LOGISTIC TANH HARD_SWISH PRELU DIV GATHER GATHER_ND EQUAL NOT_EQUAL LESS LESS_EQUAL "
    "GREATER GREATER_EQUAL DEPTH_TO_SPACE SPACE_TO_DEPTH EMBEDDING_LOOKUP WHILE IF VAR_HANDLE",
    40: "RESHAPE SQUEEZE",
    48: "ABS RSQRT RELU LEAKY_RELU MUL QUANTIZE DEQUANTIZE LOG_SOFTMAX ADD_N CUMSUM MIRROR_PAD",
    64: "SUB PAD PADV2 MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL",
    80: "ADD AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    96: "CONCATENATION SOFTMAX SVDF",
    112: "FULLY_CONNECTED STRIDED_SLICE SQUARED_DIFFERENCE",
    120: "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV",
    176: "BATCH_MATMUL",
    272: "ELU",
    720: "UNIDIRECTIONAL_SEQUENCE_LSTM CUSTOM",
}
_BYTES_OF = {op: size for size, ops in _OWN_BYTES.items() for op in ops.split()}


def elements(value: Value) -> int:
    return math.prod(planned_shape(value))


def persistent_bytes(node: Node) -> int:
    """What the interpreter keeps for an operator as long as it lives."""
    size = NODE_BYTES + _BYTES_OF.get(node.op, 0)
    if not is_well_formed(node):
        return size
    if node.op in LINEAR and (node.op != "FULLY_CONNECTED" or node.input(1).type.has_many_scales):
        size += CHANNEL_BYTES * _channels(node.output)
    elif node.op == "SOFTMAX" and node.input(0).type.dtype == "INT16":
        size += INT16_SOFTMAX_BYTES
    elif node.op == "BATCH_MATMUL":  # it transposes into buffers of its own
        width = {"INT8": 1, "INT16": 2}.get(node.output.type.dtype, 4)
        size += width * elements(node.input(0)) * bool(node.options.get("adj_x"))
        size += width * elements(node.input(1)) * (not node.options.get("adj_y"))
    return size


def scratch_bytes(node: Node) -> list[int]:
    """The buffers that a kernel uses only while it runs."""
    if not (node.outputs and is_well_formed(node)):
        return []
    is_integer = node.output.type.is_quantized
    if node.op in REDUCTIONS:
        return [16, 16, *[4 * elements(node.output)] * (is_integer and node.op in ("MEAN", "SUM"))]
    if node.op == "TRANSPOSE_CONV" and is_integer:
        return [(8 if node.output.type.dtype == "INT16" else 4) * elements(node.output)]
    if node.op in LINEAR and node.input(1).type.dtype == "INT4":
        return [elements(node.input(1))]
    if node.op == "UNIDIRECTIONAL_SEQUENCE_LSTM" and (cell := node.optional_input(19)):
        return [(2 if is_integer else 4) * elements(cell)] * 4
    return []


def multiplications(nodes: Iterable[Node]) -> int:
    """In one call. A loop of unknown length counts once, and an IF as its dearer branch."""
    return sum(_multiplications(node) for node in nodes if node.outputs and is_well_formed(node))


def _multiplications(node: Node) -> int:
    if node.subgraphs:
        return _iterations(node) * max(multiplications(graph.nodes) for graph in node.subgraphs)
    results = elements(node.output)
    if node.op in CONVOLUTIONS or node.op == "FULLY_CONNECTED":
        return results // _channels(node.output) * elements(node.input(1))
    if node.op == "TRANSPOSE_CONV":
        return elements(node.input(2)) // _channels(node.input(2)) * elements(node.input(1))
    if node.op == "BATCH_MATMUL":
        left = (1, 1, *planned_shape(node.input(0)))
        return results * left[-2 if node.options.get("adj_x") else -1]
    if node.op in ("UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"):
        matrices = [v for v in node.operands if v.is_constant and v.type.rank == 2]
        return results // _channels(node.output) * sum(map(elements, matrices))
    is_product = node.op in ("MUL", "SQUARE", "SQUARED_DIFFERENCE")
    return results if is_product else 0


def _iterations(node: Node) -> int:
    limits = Loop(node).limits() if node.op == "WHILE" else None
    return max(0, min((each for each in limits or () if isinstance(each, int)), default=1))


def _channels(value: Value) -> int:
    return max(1, (1, *planned_shape(value))[-1])
