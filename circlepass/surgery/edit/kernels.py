"""Whether an operator can work on its tensors. LiteRT's own kernel is asked."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import numpy as np

from circlepass.errors import ModelError
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.dims import concrete
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.table import (
    ARITHMETIC,
    BOUNDS,
    CONVOLUTIONS,
    ELEMENTWISE,
    MOVES_DATA,
    POOLS,
    UNARY,
    VIEWS,
)
from circlepass.ops.windows import windows_of
from circlepass.validate.runnable import Runnable, runnable
from circlepass.validate.sandbox import RunError
from circlepass.validate.traits import needs_other_runtime, work
from circlepass.validate.trial import BASE_SECONDS

OPEN_SIZES = (2, 32, 1)  # an operator must take one of them for its open dimensions
MAX_COPIED_BYTES = 1 << 16  # of a larger constant the kernel gets only the type
MAX_RUN_ELEMENTS = 1 << 22
_ON_FLOATS = ARITHMETIC | BOUNDS | (UNARY - {"LOGICAL_NOT"})


def objection(node: Node, was: Node | None) -> str:
    """Why the operator cannot work, unless it could not as it `was` either. Else nothing."""
    if _is_plain(node, was) or (was is not None and _is_alike(node, was)):
        return ""
    problem = _problem(node)
    return "" if problem and was and _problem(was) else problem


def _problem(node: Node) -> str:
    return _torn_rows(node) or _window_too_large(node) or _refusal(node)


def _is_plain(node: Node, was: Node | None) -> bool:
    """Type inference has checked all that there is to check."""
    if node.op in VIEWS:
        return all(value.type.dtype in ("INT32", "INT64") for value in node.operands[1:])
    takes_floats = node.op in _ON_FLOATS or (was is not None and _is_float(was))
    return (node.op in ELEMENTWISE and takes_floats and _is_float(node)) or bool(node.subgraphs)


def _is_float(node: Node) -> bool:
    return all(value.type.dtype == "FLOAT32" for value in (*node.operands, *node.outputs))


def _is_alike(node: Node, was: Node) -> bool:
    def facts(each: Node) -> object:
        values = (*each.operands, *each.outputs)
        indices = [
            v.data for v in values if v.type.dtype in ("INT32", "INT64") and not v.type.quant
        ]
        return [v.type for v in values], indices, each.options | {"fused_activation_function": ""}

    return facts(node) == facts(was)


def _torn_rows(node: Node) -> str:
    """FULLY_CONNECTED cuts any input into rows as long as its weights', and LiteRT lets it."""
    if node.op != "FULLY_CONNECTED":
        return ""
    x, weights = node.input(0).type, node.input(1).type
    rows = {math.prod(x.shape[axis:]) for axis in range(x.rank)}
    fits = not (x.ranked and weights.shape) or weights.shape[-1] in rows or x.shape[-1] < 0
    return "" if fits else f"its weights {weights} do not fit its input {x}"


def _window_too_large(node: Node) -> str:
    """The builtin kernels then give an empty result, and XNNPACK fails."""
    if node.op not in POOLS | CONVOLUTIONS or node.options["padding"] != "VALID":
        return ""
    x = node.input(0).type
    pairs = zip(windows_of(node), x.shape[1:3])
    is_too_large = any(0 < size < window.extent for window, size in pairs)
    return f"its window is larger than its input {x}" if is_too_large else ""


def _refusal(node: Node) -> str:
    is_open = not all(value.type.is_static for value in node.operands)
    problems = []
    for size in OPEN_SIZES if is_open else OPEN_SIZES[:1]:
        problems.append(_prepared(_alone(node, size), not is_open))
        if not problems[-1]:
            return ""
    operands = ", ".join(str(value.type) for value in node.operands)
    return f"LiteRT refuses it on {operands}: {problems[0]}"


def _alone(node: Node, size: int) -> Model:
    copies = {
        value: Value(value.type, data=value.data) for value in (*node.operands, *node.outputs)
    }
    for value, copy in copies.items():
        copy.is_variable = value.is_variable
        copy.type = value.type._replace(shape=concrete(value.shape, size))
        if value.data is not None and len(value.data) > MAX_COPIED_BYTES:
            copy.data = None
    alone = node.clone(
        [value and copies[value] for value in node.inputs], map(copies.__getitem__, node.outputs)
    )
    alone.version = None
    graph = Graph(dict.fromkeys(v for v in alone.operands if not (v.is_constant or v.is_variable)))
    graph.add(alone)
    graph.set_outputs(alone.outputs)
    return Model([graph])


def _prepared(model: Model, is_at_its_size: bool) -> str:
    if needs_other_runtime(model):
        return ""
    try:
        with runnable(model) as found:
            loaded = replace(found, is_mixed=False)  # it is LiteRT's kernel that must take it
            (outcome,) = loaded.run([(None, {})], False, BASE_SECONDS, False, dry=True)
            if isinstance(outcome, RunError):
                return str(outcome)
            is_small = work(model) <= MAX_RUN_ELEMENTS
            return _refused_when_run(model, loaded, is_at_its_size) if is_small else ""
    except ModelError as error:
        return str(error).removeprefix(f"{model.label}: ")


def _refused_when_run(model: Model, loaded: Runnable, is_at_its_size: bool) -> str:
    """Many kernels look at types, indices and divisors only then. Zeros may be wrong as those."""
    types = [value.type for value in model.main.inputs]
    if any(each.dtype not in NUMPY_DTYPES for each in types):
        return ""
    zeros = {at: np.zeros(each.shape, NUMPY_DTYPES[each.dtype]) for at, each in enumerate(types)}
    (outcome,) = loaded.run([(None, zeros)], False, BASE_SECONDS, False)
    if not isinstance(outcome, RunError):
        return ""
    (node,) = model.main.nodes
    are_given = is_at_its_size and all(value.is_constant for value in node.operands[1:])
    takes_zeros = are_given and node.op in MOVES_DATA | ARITHMETIC
    is_refused = takes_zeros or re.search(r"(?i)support|type", str(outcome))
    return str(outcome) if is_refused else ""
