"""Whether an operator can work on its tensors. LiteRT's own kernel is asked."""

from __future__ import annotations

import math
import re

import numpy as np

from circlepass.errors import ModelError
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.dims import concrete
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.table import ELEMENTWISE, VIEWS
from circlepass.validate.runnable import Runnable, runnable
from circlepass.validate.sandbox import RunError
from circlepass.validate.traits import needs_other_runtime, work
from circlepass.validate.trial import BASE_SECONDS

OPEN_SIZES = (2, 32, 1)  # an operator must take one of them for its open dimensions
MAX_COPIED_BYTES = 1 << 16  # of a larger constant the kernel gets only the type
MAX_RUN_ELEMENTS = 1 << 22


def objection(node: Node, was: Node | None) -> str:
    """Why the operator cannot work, unless it could not as it `was` either. Else nothing."""
    if _is_plain(node) or (was is not None and _is_alike(node, was)):
        return ""
    problem = _torn_rows(node) or _refusal(node)
    return "" if problem and was and (_torn_rows(was) or _refusal(was)) else problem


def _is_plain(node: Node) -> bool:
    """Type inference has checked all that there is to check."""
    is_float = all(value.type.dtype == "FLOAT32" for value in (*node.operands, *node.outputs))
    return node.op in VIEWS or (node.op in ELEMENTWISE and is_float) or bool(node.subgraphs)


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


def _refusal(node: Node) -> str:
    is_open = not all(value.type.is_static for value in node.operands)
    problems = []
    for size in OPEN_SIZES if is_open else OPEN_SIZES[:1]:
        problems.append(_prepared(_alone(node, size)))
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


def _prepared(model: Model) -> str:
    if needs_other_runtime(model):
        return ""
    try:
        with runnable(model) as loaded:
            (outcome,) = loaded.run([(None, {})], False, BASE_SECONDS, False, dry=True)
            if isinstance(outcome, RunError):
                return str(outcome)
            return _type_refused(model, loaded) if work(model) <= MAX_RUN_ELEMENTS else ""
    except ModelError as error:
        return str(error).removeprefix(f"{model.label}: ")


def _type_refused(model: Model, loaded: Runnable) -> str:
    """Many kernels look at the type only when they run. Zeros may be wrong in other ways."""
    types = [value.type for value in model.main.inputs]
    if any(each.dtype not in NUMPY_DTYPES for each in types):
        return ""
    zeros = {at: np.zeros(each.shape, NUMPY_DTYPES[each.dtype]) for at, each in enumerate(types)}
    (outcome,) = loaded.run([(None, zeros)], False, BASE_SECONDS, False)
    is_refused = isinstance(outcome, RunError) and re.search(r"(?i)support|type", str(outcome))
    return str(outcome) if is_refused else ""
