"""Operators that return their input."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from circlepass.analysis.tracing.axes import carried_axes
from circlepass.analysis.tracing.sizes import restores_shape
from circlepass.ir import Graph, Node, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.constants import ints, uniform_value
from circlepass.ops.elementwise import UNBOUNDED
from circlepass.ops.indexing import broadcast_shapes, inverse_permutation, permutation_of
from circlepass.ops.rounding import MAX_FOLLOWED
from circlepass.ops.table import (
    CLAMPS,
    COMMUTATIVE,
    COPIES,
    FUSED_CLAMPS,
    HOSTS,
    NEUTRAL,
    PADS,
    POOLS,
    RANGES,
    REDUCTIONS,
    RESIZES,
    SELECTS,
    SLICES,
    SPLITS,
    VIEWS,
    has_effects,
    position_of,
)
from circlepass.rewrite import Context, Operand, graph_pass, op, require

_TELL_ZEROS_APART = {("ATAN2", 0), ("ATAN2", 1), ("DIV", 1)}


@graph_pass()
def remove_identities(graph: Graph, ctx: Context) -> None:
    """Drop operators that return their input.

    Those are: a RESHAPE, TRANSPOSE, CAST, slice, PAD, TILE, GATHER, resize, pool or reduction that
    changes nothing; `+ 0` and `* 1`; a CONCATENATION or SPLIT of one part; a SELECT whose condition
    is constant; an activation that its input satisfies already; and pairs such as NEG of NEG.
    """
    for node in graph.nodes:
        finder = _FINDERS.get(node.op)
        if finder is None or node.graph is None or node.pinned or len(node.outputs) != 1:
            continue
        x = finder(node) if node.output.type.ranked else None
        if x is not None and x.type.ranked and x.type.admits_shape(node.output.type):
            with ctx.attempt(node):
                ctx.replace(node, {node.output: _without(node, x)})


def _without(node: Node, x: Value) -> Operand:
    out = node.output.type
    require(not has_effects(node) and not x.is_variable, "it reads a variable")
    require(x.type.sparsity is None, "its input is sparse")
    require((x.type.dtype, x.type.quant) == (out.dtype, out.quant), "the quantisation changes")
    if node.op == "ADD" and out.is_float:  # -0.0 + 0.0 is 0.0
        uses = {(user.op, position) for user, position in _uses_of_copies(node.output)}
        require(uses.isdisjoint(_TELL_ZEROS_APART), "what follows depends on the sign of a zero")
    if node.activation == "NONE":
        return x
    is_plain = node.activation in CLAMPS and out.dtype == "FLOAT32"
    require(is_plain and node.op != "CONCATENATION", f"it has a fused {node.activation}")
    return op(node.activation)(x)


def _uses_of_copies(value: Value) -> list[tuple[Node, int]]:
    uses = list(value.uses)
    for user, _ in uses:
        if user.op in COPIES and len(uses) < MAX_FOLLOWED:
            uses += [use for result in user.outputs for use in result.uses]
    return uses


def _same_shape(node: Node) -> Value | None:
    """For operators that can only change their input by changing its shape."""
    x, out = node.input(0), node.output
    may_be_open = 1 if node.op in VIEWS else 0  # two open dimensions could trade sizes
    if x.shape == out.shape and x.type.unknown_dims <= may_be_open:
        return x
    return x if x.type.unknown_dims and restores_shape(node, x) else None


def _keeps_axes(node: Node) -> Value | None:
    """For operators that can only change their input along axes that their constants name."""
    x, result = node.input(0), node.output.shape
    if x.type.rank != len(result) or not all(v.is_constant for v in node.operands[1:]):
        return None
    carried = carried_axes(node)
    is_kept = (carried.get(at) == at or dim == result[at] == 1 for at, dim in enumerate(x.shape))
    return x if all(is_kept) else None


def _transpose(node: Node) -> Value | None:
    inner, order = node.input(0).made_by("TRANSPOSE"), permutation_of(node)
    if order is None:
        return None
    if inner and not has_effects(inner) and permutation_of(inner) == inverse_permutation(order):
        return inner.input(0)
    return _keeps_axes(node)


def _all_equal(number: int) -> Callable[[Node], Value | None]:
    return lambda node: node.input(0) if uniform_value(node.input(1)) == number else None


def _one_part(node: Node) -> Value | None:
    if node.op in SPLITS:
        return node.input(position_of(node.op, "x"))
    parts = [part for part in node.operands if 0 not in part.shape]
    return parts[0] if len(parts) == 1 else None


def _gather(node: Node) -> Value | None:
    x, indices = node.input(0), node.input(1)
    if not x.shape or indices.shape != (x.shape[node.options["axis"] % x.type.rank],):
        return None
    is_whole = indices.is_constant and ints(indices) == tuple(range(indices.shape[0]))
    return x if is_whole and not node.options["batch_dims"] else None


def _pool(node: Node) -> Value | None:
    sizes = (node.options[key] for key in ("filter_width", "filter_height", "stride_w", "stride_h"))
    return node.input(0) if set(sizes) == {1} else None


def _resize(node: Node) -> Value | None:
    x = node.input(0)
    is_shifted = node.options["align_corners"] and node.options["half_pixel_centers"]
    return x if ints(node.input(1)) == x.shape[1:3] and not is_shifted else None


def _neutral_operand(node: Node) -> Value | None:
    x, y = node.operands
    for kept, other in [(x, y), (y, x)] if node.op in COMMUTATIVE else [(x, y)]:
        if uniform_value(other) == NEUTRAL[node.op] and _covers(kept, other):
            return kept
    return None


def _covers(x: Value, other: Value) -> bool:
    """Whether broadcasting with `other` leaves the shape of `x` as it is."""
    if not other.type.is_static:
        return False
    try:
        return broadcast_shapes(x.shape, other.shape) == x.shape
    except ValueError:
        return False


def _select(node: Node) -> Value | None:
    condition = uniform_value(node.input(0))
    if condition is None:
        return None
    chosen, other = node.inputs[1:] if condition else node.inputs[:0:-1]
    assert chosen is not None and other is not None
    fits = node.op == "SELECT" or (_covers(chosen, other) and _covers(chosen, node.input(0)))
    return chosen if fits else None


def _cast(node: Node) -> Value | None:
    """A cast to the same type, or back from a type that holds every number."""
    x, dtype = node.input(0), node.output.type.dtype
    if x.type.dtype == dtype:
        return x
    inner = x.made_by("CAST")
    if inner is None or inner.pinned or inner.input(0).type.dtype != dtype:
        return None
    narrow, wide = NUMPY_DTYPES.get(dtype), NUMPY_DTYPES.get(x.type.dtype)
    if narrow is None or wide is None or wide.itemsize <= narrow.itemsize:
        return None
    return inner.input(0) if np.can_cast(narrow, wide) else None


def _twice(node: Node) -> Value | None:
    inner = node.input(0).made_by(node.op)
    is_exact = inner is not None and not has_effects(inner) and inner.output.type.quant is None
    return inner.input(0) if inner and is_exact else None


def _within_range(node: Node) -> Value | None:
    x, inner = node.input(0), node.input(0).producer
    if inner is None or inner.pinned or inner.op == "SQRT":  # a clamp may drop the NaN of a root
        return None
    fused = FUSED_CLAMPS.get(inner.activation) if inner.op in HOSTS else None
    low, high = fused or RANGES.get(inner.op, UNBOUNDED)
    least, most = RANGES[node.op]
    return x if least <= low and high <= most and x.type.dtype == "FLOAT32" else None


# For each operator: which value, if any, it passes on. The caller compares the types.
_FINDERS: dict[str, Callable[[Node], Value | None]] = {
    **dict.fromkeys([*VIEWS, "BROADCAST_TO"], _same_shape),
    "TRANSPOSE": _transpose,
    **dict.fromkeys(PADS, _all_equal(0)),
    "TILE": _all_equal(1),
    **dict.fromkeys(["CONCATENATION", "ADD_N", *SPLITS], _one_part),
    **dict.fromkeys([*SLICES, *REDUCTIONS, "REVERSE_V2"], _keeps_axes),
    "GATHER": _gather,
    **dict.fromkeys(POOLS - {"L2_POOL_2D"}, _pool),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(NEUTRAL, _neutral_operand),
    **dict.fromkeys(SELECTS, _select),
    "CAST": _cast,
    **dict.fromkeys(["NEG", "LOGICAL_NOT"], _twice),
    **dict.fromkeys([*CLAMPS, "ABS"], _within_range),
}
