"""Indices in int32, where exporters write int64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from operator import add, mul, sub

import numpy as np

from circlepass.ir import UNKNOWN, Graph, Node, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.walk import upstream
from circlepass.ops.table import COMPARISONS, COPIES, JOINS, PADS, REDUCTIONS, ROWS, SELECTS
from circlepass.passes.legalize.regions import regions
from circlepass.rewrite import Context, Operand, graph_pass, op, require
from circlepass.rewrite.inline import reapplied

Span = tuple[float, float]
INT32: Span = (-(2**31), 2**31 - 1)
UNBOUNDED: Span = (-math.inf, math.inf)

# Operands that say where or how many. A number beyond int32 there is an error in any case.
_PLACES = frozenset({
    "indices", "axis", "axes", "shape", "permutation", "begin", "end", "size", "sizes", "strides",
    "paddings", "multiples", "start", "lengths", "depth",
})  # fmt: skip
_COUNTING = {"ARG_MAX": "output_type", "ARG_MIN": "output_type", "SHAPE": "out_type"}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {"ADD": add, "SUB": sub, "MUL": mul}
_PICKING = COPIES | PADS | SELECTS | {"FILL", "DYNAMIC_UPDATE_SLICE"}
# The low 32 bits of their results follow from those of their operands.
_WRAPPING = _PICKING | _ARITHMETIC.keys() | {"NEG", "SUM", "CUMSUM", "REDUCE_PROD"}
_WITHIN = {"MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "RANGE"}  # the span of their operands
_KNOWN = _WRAPPING | _WITHIN | REDUCTIONS | COMPARISONS | _COUNTING.keys() | {
    "CAST", "ABS", "FLOOR_DIV", "FLOOR_MOD", "DIV", "ONE_HOT", "REVERSE_SEQUENCE",
    "EMBEDDING_LOOKUP", "SCATTER_ND",
}  # fmt: skip


def _is_wide(value: Value) -> bool:
    return value.type.dtype == "INT64" and value.type.quant is None


@graph_pass()
def narrow_indices(graph: Graph, ctx: Context) -> None:
    """Compute in int32 what a model computes in int64. Its inputs and outputs keep their type.

    Each number must be known to fit, or be used only as an index. If that rests on an int64 input
    or a float holding no number beyond int32, it warns.
    """
    for nodes in regions(graph, _is_wide):
        own = [node for node in nodes if node.op in _KNOWN and not node.pinned]
        root = next((node for node in own if node.op != "CAST"), nodes[0])
        with ctx.attempt(root):
            require(any(map(_has_work, own)), "only its interface, or a kernel, needs int64")
            has_premise = not _fits(own, {})
            given = {v: INT32 for v in graph.inputs if graph in ctx.model.entries}
            require(not has_premise or _fits(own, given), "a number may not fit in int32")
            cuts_a_float = _cuts_a_float(own)
            ctx.replace(root, _narrowed(own))
            if cuts_a_float:
                ctx.warn("narrow_indices: a float that is cast to int64 must now fit in int32")
            if has_premise:
                ctx.warn("narrow_indices: the numbers in an int64 input must now fit in int32")


def _has_work(node: Node) -> bool:
    """A CAST at the border of what stays int64 is as narrow as it gets."""
    if node.op != "CAST":
        return True
    x, out = node.input(0), node.output
    return _is_wide(x) and (x.is_constant or bool(x.made_by("CAST")) or _is_wide(out))


def _is_cut(node: Node) -> bool:
    """Whether it is a CAST that keeps only the low bits."""
    return node.op == "CAST" and node.output.type.dtype in ("INT32", "INT16", "INT8")


def _cuts_a_float(nodes: Sequence[Node]) -> bool:
    """A float beyond int32 does not keep its low bits when it is cast to int32."""
    cut = upstream((v for node in nodes if _is_cut(node) for v in _data(node)), _is_wide)
    casts = (value.made_by("CAST") for value in cut if _is_wide(value))
    return any(cast and cast in nodes and cast.input(0).type.is_float for cast in casts)


def _data(node: Node) -> list[Value]:
    """The int64 operands that are not places."""
    roles = [] if node.op in JOINS | {"RANGE"} else ROWS[node.op].operands
    places = {at for at, role in enumerate(roles) if role.rstrip("?") in _PLACES}
    return [v for at, v in enumerate(node.inputs) if v and _is_wide(v) and at not in places]


def _fits(nodes: Sequence[Node], given: dict[Value, Span]) -> bool:
    """Whether each number is within int32 wherever more than its low bits count."""
    spans, inside = dict(given), set(nodes)

    def span(value: Value) -> Span:
        if value.array is not None:
            return (int(value.array.min()), int(value.array.max())) if value.array.size else (0, 0)
        return (0, INT32[1]) if value.made_by("WHERE") else spans.get(value, UNBOUNDED)

    for node in nodes:
        spans |= dict.fromkeys(node.outputs, _span(node, list(map(span, _data(node)))))
    exact = {v for node in nodes for v in node.outputs if _is_wide(v) and set(v.users) - inside}
    exact |= {v for node in nodes for v in node.operands if _is_wide(v) and v.is_constant}
    for node in reversed(nodes):
        keeps_bits = _is_cut(node) or (node.op == "CAST" and _is_wide(node.output))
        wraps = keeps_bits or (node.op in _WRAPPING and node.activation == "NONE")
        if not wraps or exact.intersection(node.outputs):
            exact.update(_data(node))
    return all(INT32[0] <= low and high <= INT32[1] for low, high in map(span, exact))


def _span(node: Node, data: list[Span]) -> Span:
    ends, x = [end for each in data for end in each], node.input(0).type
    if node.op in _COUNTING:
        return 0, max(x.shape, default=0) if x.is_static else INT32[1]
    if node.op == "CAST" and not data:
        dtype = NUMPY_DTYPES.get(x.dtype, np.dtype(float))
        if dtype.kind in "iu":
            return np.iinfo(dtype).min, np.iinfo(dtype).max
        return (0, 1) if dtype.kind == "b" else UNBOUNDED
    if node.op == "FLOOR_MOD":
        return min(data[1][0], 0), max(data[1][1], 0)
    if not ends or not all(map(math.isfinite, ends)):
        return UNBOUNDED
    if node.op in _ARITHMETIC:
        ends = [_ARITHMETIC[node.op](*pair) for pair in product(*data)]
    elif node.op in ("SUM", "CUMSUM") and x.size != UNKNOWN:
        ends = [end * x.size for end in ends]
    elif node.op in ("NEG", "ABS", "DIV", "FLOOR_DIV"):
        ends = [*data[0], *(-end for end in data[0])]
    elif node.op not in _PICKING | _WITHIN | {"CAST"}:
        return UNBOUNDED
    return min(0, *ends), max(0, *ends)


def _narrowed(nodes: Sequence[Node]) -> dict[Value, Operand]:
    """The new results of the nodes, for what else reads them."""
    terms: dict[Value, Operand] = {}
    inside = set(nodes)

    def narrow(value: Value) -> Operand:
        if value not in terms and _is_wide(value):
            array = value.array
            terms[value] = (
                _cast(value, "INT32") if array is None else Value.constant(array.astype(np.int32))
            )
        return terms.get(value, value)

    for node in nodes:
        types = [v.type._replace(dtype="INT32") if _is_wide(v) else v.type for v in node.outputs]
        operands = [value and narrow(value) for value in node.inputs]
        if node.op == "CAST":
            terms[node.output] = _cast(operands[0], types[0].dtype)
        else:
            counted = {_COUNTING[node.op]: "INT32"} if node.op in _COUNTING else {}
            terms.update(
                zip(node.outputs, reapplied(node, *operands, **counted).typed(*types).results())
            )
    results = (value for node in nodes for value in node.outputs if set(value.users) - inside)
    return {v: _cast(terms[v], "INT64") if _is_wide(v) else terms[v] for v in results}


def _cast(x: Operand, dtype: str) -> Operand:
    return x if x.type.dtype == dtype else op.CAST(x, out_data_type=dtype)
