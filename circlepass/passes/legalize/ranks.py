"""Operators moved to a rank that the consumer has, between RESHAPEs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby

import numpy as np

from circlepass.ir import UNKNOWN, Node, Shape, Value
from circlepass.ops.indexing import merged_size
from circlepass.ops.table import (
    ELEMENTWISE,
    ON_LAST_AXIS,
    PADS,
    REDUCTIONS,
    SELECTS,
    SLICES,
    SPLITS,
    VIEWS,
    position_of,
)
from circlepass.passes.legalize.arithmetic import aligned_condition
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.passes.legalize.indexing import gather_axis, strided_ranges, strided_slice
from circlepass.passes.legalize.shaping import (
    axes_of,
    before_views,
    constant_ints,
    scaled_like,
    viewed,
    with_rank,
)
from circlepass.rewrite import Operand, op, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied

MAX_RANK = 4
Groups = list[list[int]]  # runs of neighbouring axes, each of which becomes one


def _require_high_rank(node: Node) -> None:
    rank = max(value.type.rank for value in (*node.operands, *node.outputs))
    require(rank > MAX_RANK, f"its rank is at most {MAX_RANK}")


def _runs(roles: dict[int, Hashable], limit: int = MAX_RANK) -> Groups:
    """Neighbours with the same role merge. Axes of length 1 need no role."""
    groups = [list(run) for _, run in groupby(roles, roles.__getitem__)]
    require(len(groups) <= limit, "too few of its axes can be merged")
    return groups or [[]]


def _around(shape: Shape, touched: Sequence[int]) -> Groups:
    """Each touched axis alone, and those between them merged."""
    axes = [axis for axis, dim in enumerate(shape) if dim != 1 or axis in touched]
    return _runs({axis: axis if axis in touched else None for axis in axes})


def _merged(shape: Shape, groups: Groups) -> list[int]:
    return [merged_size([shape[axis] for axis in group]) for group in groups]


def _restored(term: Operand, node: Node) -> list[Operand]:
    parts = scaled_like(term, node.output).results()
    return [viewed(part, v.shape) if v.uses else None for part, v in zip(parts, node.outputs)]


def _broadcast_groups(shapes: Sequence[Shape], limit: int = MAX_RANK) -> Groups:
    columns = [tuple(dim == 1 for dim in dims) for dims in zip(*shapes)]
    return _runs({axis: ones for axis, ones in enumerate(columns) if not all(ones)}, limit)


def _aligned(node: Node) -> list[Shape]:
    return [(1,) * (node.output.type.rank - v.type.rank) + v.shape for v in node.operands]


@rule(
    lambda activation: any_activation(ELEMENTWISE | {"ADD_N"}, activation),
    quantized=True,
)
def reduce_rank(node: Node) -> Operand:
    """Compute an operator of rank above 4 at a lower rank, by merging neighbouring axes.

    A TRANSPOSE whose axes do not merge becomes several.
    """
    _require_high_rank(node)
    shapes = _aligned(node)
    groups = _broadcast_groups(shapes)
    views = {v: viewed(v, _merged(shape, groups)) for v, shape in zip(node.operands, shapes)}
    operands = [views[value] for value in node.operands]  # x * x reads one view
    result = node.output.type.with_shape(_merged(node.output.shape, groups))
    return viewed(reapplied(node, *operands).typed(result), node.output.shape)


@reduce_rank.also(lambda x: op(VIEWS)(x, ...))
def _view(x: Value, out: Value) -> Operand:
    source = before_views(x)
    require(x.type.rank > MAX_RANK and source is not x, "no RESHAPE comes before it")
    require(out.type.unknown_dims <= 1 and 0 not in out.shape, "its shape is open")
    return reshaped(source, out.shape)


@reduce_rank.also(lambda x: op(ON_LAST_AXIS)(x), quantized=True)
def _on_last_axis(x: Value, node: Node) -> Operand:
    _require_high_rank(node)
    return _restored(reapplied(node, viewed(x, (merged_size(x.shape[:-1]), x.shape[-1]))), node)


@reduce_rank.also(lambda x, permutation: op.TRANSPOSE(x, permutation))
def _transpose(x: Value, permutation: Value, node: Node, out: Value) -> Operand:
    _require_high_rank(node)
    order = [axis % x.type.rank for axis in constant_ints(permutation, "axes")]
    kept = [axis for axis, dim in enumerate(x.shape) if dim != 1]
    order = [axis for axis in order if axis in kept]
    wanted = _runs({a: kept.index(a) - place for place, a in enumerate(order)}, len(order))
    current = sorted(wanted)
    if len(wanted) <= MAX_RANK:
        moved = op.TRANSPOSE(viewed(x, _merged(x.shape, current)), [*map(current.index, wanted)])
        return viewed(moved if len(wanted) > 1 else x, out.shape)
    result: Operand = x
    for place, group in enumerate(wanted):  # bring one group after another to its place
        if (found := current.index(group)) != place:
            parts = current[:place], current[place:found], [group], current[found + 1 :]
            shape = [merged_size(_merged(x.shape, part)) for part in parts]
            result = op.TRANSPOSE(viewed(result, shape), [0, 2, 1, 3])
            current.insert(place, current.pop(found))
    return viewed(result, out.shape)


@reduce_rank.also(lambda x, axes: op(REDUCTIONS)(x, axes), quantized=True)
def _reduction(x: Value, axes: Value, node: Node) -> Operand:
    _require_high_rank(node)
    reduced = axes_of(axes, x.type.rank)
    groups = _runs({a: a in reduced for a, dim in enumerate(x.shape) if dim != 1 or a in reduced})
    new_axes = [place for place, group in enumerate(groups) if set(group) & set(reduced)]
    return _restored(reapplied(node, viewed(x, _merged(x.shape, groups)), new_axes), node)


@reduce_rank.also(lambda: op.CONCATENATION(...), quantized=True)
def _concatenation(node: Node, out: Value) -> Operand:
    _require_high_rank(node)
    axis = node.options["axis"] % out.type.rank
    groups = _around(out.shape, [axis])
    parts = [viewed(value, _merged(value.shape, groups)) for value in node.operands]
    return _restored(reapplied(node, *parts, axis=groups.index([axis])), node)


@reduce_rank.also(lambda: op(SPLITS | {"REVERSE_V2"})(...))
def _along_axes(node: Node) -> Operand:
    _require_high_rank(node)
    at_x = position_of(node.op, "x")
    at_axes = position_of(node.op, "axes" if node.op == "REVERSE_V2" else "axis")
    x = node.input(at_x)
    axes = axes_of(node.input(at_axes), x.type.rank)
    groups = _around(x.shape, axes)
    places = [groups.index([axis]) for axis in axes]
    operands: list[Operand] = list(node.inputs)
    operands[at_x] = viewed(x, _merged(x.shape, groups))
    operands[at_axes] = places if node.op == "REVERSE_V2" else places[0]
    return _restored(reapplied(node, *operands), node)


@reduce_rank.also(lambda x: op(["SLICE", "TILE", *PADS])(x, ...), quantized=True)
def _per_axis(x: Value, node: Node, out: Value) -> Operand:
    _require_high_rank(node)
    require(x.type.is_static and out.type.is_static, "its shapes are open")
    groups = _around(x.shape, [a for a, dim in enumerate(x.shape) if dim != out.shape[a]])
    firsts = [group[0] if group else 0 for group in groups]
    rows = np.reshape(constant_ints(node.input(1), "parameters"), (x.type.rank, -1))[firsts]
    table = rows if node.op in PADS else rows.ravel()
    rest = [_merged(out.shape, groups)] if node.op == "SLICE" else node.inputs[2:]
    return _restored(reapplied(node, viewed(x, _merged(x.shape, groups)), table, *rest), node)


@reduce_rank.also(lambda x: op.STRIDED_SLICE(x, ...))
def _strided(x: Value, node: Node, out: Value) -> Operand:
    _require_high_rank(node)
    ranges = strided_ranges(node)
    cut = [axis for axis, taken in enumerate(ranges) if taken not in (None, range(x.shape[axis]))]
    groups = _around(x.shape, cut)
    shape = _merged(x.shape, groups)
    wholes = [None if dim == UNKNOWN else range(dim) for dim in shape]
    taken = [ranges[g[0]] if len(g) == 1 else whole for g, whole in zip(groups, wholes)]
    return viewed(strided_slice(viewed(x, shape), taken), out.shape)


@reduce_rank.also(lambda x, indices: op.GATHER(x, indices))
def _gather(x: Value, indices: Value, node: Node) -> Operand:
    _require_high_rank(node)
    axis = gather_axis(node)
    groups = _around(x.shape, [axis])
    operands = viewed(x, _merged(x.shape, groups)), viewed(indices, [indices.type.size])
    return _restored(op.GATHER(*operands, axis=groups.index([axis])), node)


@reduce_rank.also(lambda x, y: op.BATCH_MATMUL(x, y), quantized=True)
def _batch_matmul(node: Node) -> Operand:
    _require_high_rank(node)
    shapes = _aligned(node)
    groups = _broadcast_groups([shape[:-2] for shape in shapes], MAX_RANK - 2)
    operands = [viewed(v, (*_merged(s, groups), *s[-2:])) for v, s in zip(node.operands, shapes)]
    return _restored(reapplied(node, *operands), node)


def _new_axes(node: Node) -> int:
    rank = max(value.type.rank for value in (node.input(position_of(node.op, "x")), node.output))
    require(rank < MAX_RANK, f"its rank is not below {MAX_RANK}")
    return MAX_RANK - rank


@rule(lambda x: op(SLICES | PADS)(x, ...), quantized=True)
def raise_rank(x: Value, node: Node) -> Operand:
    """Compute a slice, a PAD, CUMSUM, ARG_MAX, SOFTMAX or an elementwise operator at rank 4.

    The new axes come first, so no consumer can take the operands of a broadcast for other axes.
    """
    count, data = _new_axes(node), with_rank(x, MAX_RANK)
    if node.op in PADS:
        paddings = np.reshape(constant_ints(node.input(1), "paddings"), (-1, 2)).tolist()
        return _restored(reapplied(node, data, [[0, 0]] * count + paddings, *node.inputs[2:]), node)
    if node.op == "SLICE":
        begin, size = (list(constant_ints(value, "bounds")) for value in node.operands[1:])
        return _restored(op.SLICE(data, [0] * count + begin, [1] * count + size), node)
    ranges = [range(1)] * (MAX_RANK - x.type.rank) + strided_ranges(node)
    return _restored(strided_slice(data, ranges), node)


@raise_rank.also(lambda x, axis: op.CUMSUM(x, axis))
def _running_sum(x: Value, axis: Value, node: Node) -> Operand:
    along, data = axes_of(axis, x.type.rank)[0] + _new_axes(node), with_rank(x, MAX_RANK)
    return _restored(reapplied(node, data, along).typed(data.type), node)


@raise_rank.also(lambda x, axis: op(["ARG_MAX", "ARG_MIN"])(x, axis), quantized=True)
def _search(x: Value, axis: Value, node: Node, out: Value) -> Operand:
    """Along the width, so that it does not run over the channels."""
    along = axes_of(axis, x.type.rank)[0]
    shape = 1, merged_size(x.shape[:along]), x.shape[along], merged_size(x.shape[along + 1 :])
    require((x.shape, along) != (shape, 2), "it is in that form already")
    return viewed(reapplied(node, viewed(x, shape), 2), out.shape)


@raise_rank.also(
    lambda activation: any_activation(ELEMENTWISE | SELECTS | ON_LAST_AXIS, activation),
    quantized=True,
)
def _elementwise(node: Node, out: Value) -> Operand:
    operands = (
        [aligned_condition(node), *node.operands[1:]] if node.op in SELECTS else node.operands
    )
    lifted = {
        v: v if v.array is not None and not v.shape else with_rank(v, MAX_RANK) for v in operands
    }
    require(not all(value.is_constant for value in node.operands), "its operands are constant")
    require(out.type.rank <= MAX_RANK, f"its rank is above {MAX_RANK}")
    require(any(v is not new for v, new in lifted.items()), f"its rank is not below {MAX_RANK}")
    views = [lifted[value] for value in operands]
    term = op.SELECT_V2(*views) if node.op in SELECTS else reapplied(node, *views)
    shape = (1,) * (MAX_RANK - out.type.rank) + out.shape
    return viewed(term.typed(out.type.with_shape(shape)), out.shape)
