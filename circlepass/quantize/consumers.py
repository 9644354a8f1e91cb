"""What a target allows the quantiser: its precisions, and the operators to write the model in."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from circlepass.errors import UsageError
from circlepass.ir import Model, Node, Value
from circlepass.ops.integers import RULES
from circlepass.ops.options import operator_names
from circlepass.quantize.build import Source
from circlepass.quantize.precisions import DTYPES, FLOAT, MODES
from circlepass.quantize.weights import BLOCK, Store, Techniques
from circlepass.rewrite import build_graph, op
from circlepass.targets.target import ANY, Target


def has_floats(target: Target | None) -> bool:
    return target is None or target.has("ADD", "FLOAT32")


def takes(target: Target | None, precision: str) -> bool:
    """Asked of a FULLY_CONNECTED with a scale for each unit. Conversions around it do not count."""
    x = Value.input("x", "FLOAT32", [1, BLOCK])
    weights = np.arange(BLOCK * BLOCK, dtype=np.float32).reshape(BLOCK, BLOCK)
    model = Model([build_graph([x], [op.FULLY_CONNECTED(x, weights, np.ones(BLOCK))])])
    ranges = dict.fromkeys([x, model.main.outputs[0]], (-1.0, 1.0))
    plan = dict.fromkeys(model.main.nodes, precision)
    built = Source(model, ranges, Store(model, {})).build(plan, Techniques()).main.nodes
    return target is None or not any(target.refusal(node) for node in built if not _converts(node))


def _converts(node: Node) -> bool:
    return node.op in ("QUANTIZE", "DEQUANTIZE") and not node.input(0).is_constant


def _runs(target: Target, mode: str) -> bool:
    return takes(target, mode) or (mode in DTYPES and target.has("CONV_2D", DTYPES[mode]))


def ladder_of(mode: str, target: Target | None) -> list[str]:
    """The precisions to widen through. Raises UsageError if the target lacks the first."""
    if mode not in MODES:
        raise UsageError(f"--quantize must be one of {', '.join(MODES)}, not '{mode}'")
    if target and not _runs(target, mode):
        others = ", ".join(each for each in MODES if _runs(target, each)) or "none"
        raise UsageError(f"{target.title} does not run --quantize {mode}; it runs: {others}")
    # On a CPU, int16 has only slow kernels, and dynamic range is both faster and more accurate.
    is_dynamic = mode in ("int4", "int8") and takes(target, "dynamic")
    has_int16 = mode == "int8" and target is not None and target.has("CONV_2D", "INT16")
    between = ["dynamic"] if is_dynamic else ["int16"] * has_int16
    between += ["fp16"] * (
        mode != "fp16" and (is_dynamic or mode == "dynamic") and takes(target, "fp16")
    )
    return [mode, *between, *[FLOAT] * has_floats(target)]


def as_integers_need(target: Target, dtype: str) -> Target:
    """A target for the float model, which takes only what this one can then run in integers."""
    ready = [name for name in RULES if target.has(name, dtype) or target.has(name, "INT8")]
    others = ("BOOL", "INT8", "UINT8", "INT16", "INT32", "INT64", "RESOURCE")
    operators = {
        t: " ".join(name for name in operator_names() if target.has(name, t)) for t in others
    }
    operators["FLOAT32"] = " ".join([*ready, "QUANTIZE"])
    operators[ANY] = " ".join(name for name in ("VAR_HANDLE", "CALL_ONCE") if target.has(name, ANY))
    # Where there are no floats, some limit refuses each operator for just that.
    limits = target.limits if has_floats(target) else ()
    return replace(target, operators=operators, limits=limits, runtime=None, guard=None)
