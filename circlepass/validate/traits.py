"""What about a model, or about its outputs, limits what a run of the whole model can show."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from circlepass.ir import Array, Model, Node, Value
from circlepass.ir.node import RETURN
from circlepass.ops.options import is_circle_only
from circlepass.ops.table import (
    COMPARISONS,
    CONVERSIONS,
    MOVES_DATA,
    STEPS,
    UNARY,
    has_effects,
    source_of,
)

# Operators whose result jumps, so that a last bit of their input may change it, or a fault not.
JUMPS = COMPARISONS | (STEPS & UNARY) | {"ARG_MAX", "ARG_MIN", "TOPK_V2"}
SQUASHES = frozenset({"SOFTMAX", "LOGISTIC"})
_SELDOM_REACHED = frozenset({"RELU6", "MINIMUM", "MAXIMUM"})  # clamps, by inputs of ordinary size
FAINT = 1e-3  # of the output's scale
MIN_LIVELY_SHARE = 0.25
SIZE_IF_OPEN = 8


def rounds_inside(model: Model) -> bool:
    """Whether numbers that depend on the inputs are rounded to 16 bits or fewer."""
    return any(map(_rounds, model.nodes()))


def rounded_values(model: Model) -> set[Value]:
    """The tensors that follow from such rounding. What has effects may pass it on to any."""
    found: set[Value] = set()
    if not rounds_inside(model):
        return found
    for node in model.nodes():  # callees first
        inner = (value for graph in node.subgraphs for value in graph.outputs)
        if _rounds(node) or has_effects(node) or not found.isdisjoint((*node.operands, *inner)):
            found.update(node.outputs)
    return found


def _rounds(node: Node) -> bool:
    if node.op == "DEQUANTIZE" or node.op == "DENSIFY" or node.op in MOVES_DATA:
        return False
    if node.op == "FAKE_QUANT" or any(v.type.dtype == "FLOAT16" for v in node.outputs):
        return True
    if node.subgraphs or node.op == "EMBEDDING_LOOKUP":
        return False
    # A float operator with quantised weights quantises its input too.
    return any(v.type.is_quantized for v in (*node.operands, *node.outputs))


def jumps_inside(model: Model) -> bool:
    return any(
        node.op in JUMPS and any(v.type.is_float for v in node.operands) for node in model.nodes()
    )


def normalises(model: Model) -> bool:
    """Whether it may divide by a spread, which is all rounding error where its input is blank."""
    ops = {node.op for node in model.nodes()}
    has_root = ops & {"RSQRT", "SQRT", "POW"} and ops & {"MEAN", "SUM", "AVERAGE_POOL_2D"}
    return bool(has_root or "INSTANCE_NORM" in ops)


def needs_other_runtime(model: Model) -> bool:
    """Whether it may be sound although it cannot run here."""
    return any(
        (node.op == "CUSTOM" and node.reference is None)
        or node.op.startswith("#")
        or is_circle_only(node.op)
        or any(value.opaque for value in node.operands)
        for node in model.nodes()
    )


def work(model: Model) -> int:
    """The elements that a call reads. It stands for time, so that verdicts repeat."""
    shapes = (value.shape for node in model.nodes() for value in node.operands)
    return sum(math.prod(SIZE_IF_OPEN if dim < 0 else dim for dim in shape) for shape in shapes)


def blind_spot(model: Model) -> str:
    """Why the model's outputs could hide a fault, as far as its graphs tell. Else nothing."""
    for node in model.nodes():
        if node.op == "IF":
            return "a branch of its IF may not be taken"
        if node.op == "CUSTOM":
            return f"it holds {node.title}"
        if _has_threshold(node):
            return f"ordinary inputs may stay on one side of its {node.op}"
    for graph in model.entries:
        for output in graph.outputs:
            source = source_of(output, MOVES_DATA | CONVERSIONS)
            if source is not None and source.op in JUMPS | SQUASHES:
                return f"its {source.op} can hide an error"
    return "its rounding can hide an error" if rounds_inside(model) else ""


def _has_threshold(node: Node) -> bool:
    if node.op in COMPARISONS:  # other than of a loop's counter
        is_counter = all(user.op in (RETURN, "LOGICAL_AND") for user in node.output.users)
        return not is_counter or any(value.type.is_float for value in node.operands)
    if node.op in ("LOG", "DIV") and (guard := node.operands[-1].made_by("ADD")):  # an epsilon
        return any(value.is_constant for value in guard.operands)
    return not _SELDOM_REACHED.isdisjoint((node.op, node.activation))


def says_little(results: Sequence[Array]) -> str:
    """Why one output, over several calls, could hide a fault. Else nothing."""
    if results[0].dtype.kind not in "fc":
        return "holds whole numbers"
    if all(np.array_equal(results[0], other) for other in results[1:]):
        return "is constant"
    numbers = np.abs(np.concatenate([array[np.isfinite(array)] for array in results]))
    top = numbers.max(initial=0)
    lively = np.count_nonzero((numbers > FAINT * top) & (numbers < (1 - FAINT) * top))
    is_saturated = lively < MIN_LIVELY_SHARE * sum(array.size for array in results)
    return "is mostly saturated or faint" if is_saturated else ""


def weight_bytes(model: Model) -> int:
    buffers = {value.data for graph in model.graphs() for value in graph.values()}
    return sum(len(buffer) for buffer in buffers if buffer is not None)


def memory_bytes() -> float:
    """What the machine, or the container, has."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
