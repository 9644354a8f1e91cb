"""The last operators of detectors and rankers, in forms that TFLite Micro has."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.stated import stated_type
from circlepass.ir import UNKNOWN, Graph, Node, TensorType, Value
from circlepass.ops.constants import real_values
from circlepass.passes.fold.shapes import retype
from circlepass.passes.legalize.pieces import joined
from circlepass.passes.legalize.shaping import constant_ints, require_float, viewed
from circlepass.rewrite import Context, Declined, Operand, graph_pass, op, require, rule
from circlepass.rewrite.build import attributes_of
from circlepass.rewrite.inline import reapplied

DETECTION = "TFLite_Detection_PostProcess"


def is_loose_detection(node: Node) -> bool:
    """Whether it reads quantised numbers, or the file leaves the sizes of its results open."""
    is_float = all(value.type.is_float for value in node.operands)
    is_sized = all(stated_type(value).is_static for value in node.outputs)
    return node.options.get("custom_code") == DETECTION and not (is_float and is_sized)


@graph_pass()
def detect_in_float(graph: Graph, ctx: Context) -> None:
    """Give TFLite_Detection_PostProcess float operands, and state the sizes of its results."""
    for node in graph.nodes:
        if node.options.get("custom_code") == DETECTION:
            with ctx.attempt(node):
                require(is_loose_detection(node), "it is in that form already")
                types = _detections(node)
                term = reapplied(node, *map(_real, node.operands)).typed(*types)
                results = list(node.outputs)
                ctx.replace(node, dict(zip(results, term.results())))
                for value, found in zip(results, types):
                    retype(graph, value, found, ctx)


def _detections(node: Node) -> list[TensorType]:
    """Boxes, classes, scores and their count."""
    given = attributes_of(node) or {}
    most, classes = given.get("max_detections"), given.get("max_classes_per_detection")
    is_usual = len(node.operands) == 3 and len(node.outputs) == 4 and not node.pinned
    if not (is_usual and isinstance(most, int) and isinstance(classes, int) and most * classes > 0):
        raise Declined("its operands or options are unusual")
    rows = 1, most * classes
    return [TensorType("FLOAT32", shape) for shape in ((*rows, 4), rows, rows, (1,))]


def _real(value: Value) -> Operand:
    if value.type.is_float:
        return value
    numbers = real_values(value)
    return op.DEQUANTIZE(value) if numbers is None else numbers


@rule(lambda x, k: op.TOPK_V2(x, k))
def decompose_top_k(x: Value, k: Value, node: Node, *, max_k: int = 128) -> list[Operand]:
    """Write TOPK_V2 as k rounds of ARG_MAX, each of which masks what it has found."""
    require_float(x)
    count = constant_ints(k, "results")[0]
    require(x.shape and x.shape[-1] != UNKNOWN, "its last axis is open")
    require(0 < count <= min(max_k, x.shape[-1]), f"it takes {count} elements, and max_k={max_k}")
    require(node.outputs[1].type.dtype == "INT32", "its indices are not int32")
    last, lowest = x.type.rank - 1, np.finfo(np.float32).min
    places = Value.constant(np.arange(x.shape[-1], dtype=np.int32))
    mask = Value.constant(np.array(-np.inf, np.float32))
    rest: Operand = op.MAXIMUM(x, lowest)  # so that only what is masked is minus infinity
    values, indices = [], []
    for _ in range(count):
        values.append(op.REDUCE_MAX(rest, [last], keep_dims=True))
        indices.append(viewed(op.ARG_MAX(rest, last), (*x.shape[:-1], 1)))
        rest = op.SELECT_V2(op.EQUAL(indices[-1], places), mask, rest)
    return [joined(values, last), joined(indices, last)]
