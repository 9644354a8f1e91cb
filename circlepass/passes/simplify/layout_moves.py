"""How each operator is said in another layout."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby, zip_longest
from typing import NamedTuple

import numpy as np

from circlepass.analysis.strides.chains import is_rearrangeable, with_units_of
from circlepass.analysis.strides.layouts import Layout, Place
from circlepass.analysis.strides.views import View
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ir.dims import Dims, product, symbolic
from circlepass.ops.constants import ints
from circlepass.ops.indexing import (
    margins_of,
    reduced_axes,
    slice_index,
    taken_by,
    takes_all,
)
from circlepass.ops.table import (
    ELEMENTWISE,
    ON_LAST_AXIS,
    PADS,
    REDUCTIONS,
    SLICES,
    SPLITS,
    has_effects,
    position_of,
)
from circlepass.passes.simplify.slices import sliced
from circlepass.passes.simplify.spelling import typical_size
from circlepass.rewrite import Declined, known, op, require
from circlepass.rewrite.inline import reapplied
from circlepass.rewrite.terms import Apply

_SHORT_COPY = 4  # elements
# Kernels work row by row, so a short last axis is slow. This is a row's price as Cost.traffic.
_ROW = 80
_UNFIT = "it does not fit the layout"


class Move(NamedTuple):
    """An operator in the new layout."""

    data: list[Value]  # the operands that must come in that layout
    build: Callable[..., Apply]  # takes them
    results: list[View]  # from each old result to the new one
    slowdown: int = 0  # in the units of Cost.traffic; negative if it gets faster


def moved(node: Node, layout: Layout) -> Move | None:
    mover = MOVERS.get(node.op)
    if mover is None or has_effects(node) or not all(v.type.ranked for v in node.operands):
        return None
    try:
        move = mover(node, layout)
    except Declined:
        return None
    return move if all(is_rearrangeable(v.type) for v in (*move.data, *node.outputs)) else None


def _frame(value: Value, layout: Layout) -> Dims:
    require(value.type.rank == layout.old_rank and is_rearrangeable(value.type), _UNFIT)
    return symbolic(value.shape)


def _move(node: Node, layout: Layout, data: list[Value], build: Callable[..., Apply]) -> Move:
    views = [known(layout.view(_frame(value, layout)), _UNFIT) for value in node.outputs]
    return Move(data, build, views)


def _place(layout: Layout, axis: int, *values: Value) -> Place:
    places = {layout.place(axis % layout.old_rank, _frame(value, layout)) for value in values}
    require(len(places) == 1, _UNFIT)
    return known(places.pop(), _UNFIT)


def _place_of_parts(layout: Layout, axis: int, whole: Value, parts: list[Value]) -> Place:
    place = _place(layout, axis, whole, *parts)
    # Parts that interleave are copied number by number, which is slower than a TRANSPOSE.
    view = known(layout.view(_frame(parts[0], layout)), _UNFIT)
    require(place.over == 1 or product(view.shape[place.axis :]) >= _SHORT_COPY, _UNFIT)
    return place


def _whole_axis(layout: Layout, axis: int, *values: Value) -> int:
    place = _place(layout, axis, *values)
    require(place.is_whole, _UNFIT)
    return place.axis


def _stays_last(layout: Layout, count: int, *values: Value) -> None:
    for axis in range(-count, 0):
        require(_whole_axis(layout, axis, *values) == len(layout.axes) + axis, _UNFIT)


def _numbers(value: Value) -> tuple[int, ...]:
    return known(ints(value), "an operand is not constant")


def _elementwise(node: Node, layout: Layout) -> Move:
    result = _frame(node.output, layout)
    for value in node.operands:
        require(is_rearrangeable(value.type), _UNFIT)
        require(layout.broadcasts(symbolic(value.shape), result), _UNFIT)
    move = _move(node, layout, node.operands, lambda *data: reapplied(node, *data))
    rows = _more_rows(layout, [result, *(symbolic(value.shape) for value in node.operands)])
    # Arithmetic with a constant often merges into a neighbour, once no view is in the way.
    price = _ROW // 2 if any(value.is_constant for value in node.operands) else _ROW
    return move._replace(slowdown=rows * price)


def _select(node: Node, layout: Layout) -> Move:
    require(node.input(0).type.rank == node.output.type.rank, "its condition picks whole rows")
    return _elementwise(node, layout)


def _more_rows(layout: Layout, shapes: list[Dims]) -> int:
    return _rows([known(layout.view(shape), _UNFIT).shape for shape in shapes]) - _rows(shapes)


def _rows(shapes: list[Dims]) -> int:
    """How many stretches the first shape has along which each other one is whole or one number."""
    axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    sized = (dims for dims in axes if dims[0] != 1)
    stretches = [list(group) for _, group in groupby(sized, lambda dims: [d == 1 for d in dims])]
    return typical_size(tuple(dims[0] for group in stretches[1:] for dims in group))


def _along_last_axis(node: Node, layout: Layout) -> Move:
    _stays_last(layout, 1, node.input(0), node.output)
    return _move(node, layout, node.operands, lambda x: reapplied(node, x))


def _fully_connected(node: Node, layout: Layout) -> Move:
    x, rest = node.input(0), node.inputs[1:]
    require(len(node.outputs) == 1 and len(layout.axes) >= 2, _UNFIT)
    require(x.shape[:-1] == node.output.shape[:-1], "it flattens its input")
    require(x.shape[-1:] == node.input(1).shape[-1:] != (UNKNOWN,), "it flattens its input")
    _stays_last(layout, 1, x, node.output)
    keep = len(layout.axes) > 2
    return _move(node, layout, [x], lambda new: reapplied(node, new, *rest, keep_num_dims=keep))


def _batch_matmul(node: Node, layout: Layout) -> Move:
    x, y = node.operands
    data = [x] if y.type.rank == 2 else [x, y]
    _stays_last(layout, 2, *data, node.output)
    batch = _frame(node.output, layout)[:-2]
    for value in data:
        shape = _frame(value, layout)
        require(layout.broadcasts(shape, batch + shape[-2:]), _UNFIT)
    return _move(node, layout, data, lambda *new: reapplied(node, *new, *[y][len(new) - 1 :]))


def _reduction(node: Node, layout: Layout) -> Move:
    x, out = node.input(0), node.output
    # Quantised sums take other kernels on other axes, and those round differently.
    require(x.type.quant is None or node.op in ("REDUCE_MAX", "REDUCE_MIN"), "it is quantised")
    shape = _frame(x, layout)
    old_axes = known(reduced_axes(node), "its axes are not constant")
    axes = known(layout.axes_holding(old_axes, shape) or None, _UNFIT)
    frame = tuple(1 if axis in old_axes else dim for axis, dim in enumerate(shape))
    view = _dropping_units(layout, frame, out)
    keep = node.options["keep_dims"]
    if not keep:
        view = view.reshaped(tuple(d for axis, d in enumerate(view.shape) if axis not in axes))
    slowdown = _more_rows(layout, [shape, frame]) * _ROW
    return Move([x], lambda new: reapplied(node, new, axes, keep_dims=keep), [view], slowdown)


def _arg_extreme(node: Node, layout: Layout) -> Move:
    x, shape = node.input(0), _frame(node.input(0), layout)
    old_axis = _numbers(node.input(1))[0] % len(shape)
    axis = _whole_axis(layout, old_axis, x)
    view = _dropping_units(layout, (*shape[:old_axis], 1, *shape[old_axis + 1 :]), node.output)
    # Only along the last axis is the kernel vectorised.
    is_slower = product(shape[old_axis + 1 :]) == 1 < product(view.shape[axis:])
    view = view.reshaped((*view.shape[:axis], *view.shape[axis + 1 :]))
    slowdown = is_slower * typical_size(x.shape) * _ROW
    return Move([x], lambda new: reapplied(node, new, axis), [view], slowdown)


def _dropping_units(layout: Layout, frame: Dims, result: Value) -> View:
    """The view of a result that is `frame` without some of its axes of size 1."""
    require(is_rearrangeable(result.type), _UNFIT)
    source = symbolic(result.shape)
    frame = known(with_units_of(source, frame), _UNFIT)
    return known(layout.view(frame), _UNFIT)._replace(source=source)


def _concatenation(node: Node, layout: Layout) -> Move:
    axis = _place_of_parts(layout, node.options["axis"], node.output, node.operands).axis
    return _move(node, layout, node.operands, lambda *data: reapplied(node, *data, axis=axis))


def _split(node: Node, layout: Layout) -> Move:
    x = node.input(position_of(node.op, "x"))
    old_axis = _numbers(node.input(position_of(node.op, "axis")))[0]
    place = _place_of_parts(layout, old_axis, x, node.outputs)
    if node.op == "SPLIT":
        return _move(node, layout, [x], lambda new: reapplied(node, place.axis, new))
    sizes = [n if n == UNKNOWN else place.scaled(n) for n in _numbers(node.input(1))]
    return _move(node, layout, [x], lambda new: reapplied(node, new, sizes, place.axis))


def _pad(node: Node, layout: Layout) -> Move:
    x, amounts = node.input(0), np.zeros((len(layout.axes), 2), np.int32)
    for axis, pair in enumerate(known(margins_of(node), "its amounts are not constant")):
        if any(pair):
            place = _place(layout, axis, x, node.output)
            require(place.is_whole or node.op != "MIRROR_PAD", _UNFIT)
            amounts[place.axis] = [known(place.scaled(amount), _UNFIT) for amount in pair]
    return _move(node, layout, [x], lambda new: reapplied(node, new, amounts, *node.inputs[2:]))


def _slice(node: Node, layout: Layout) -> Move:
    x, index = node.input(0), known(slice_index(node), "its bounds are not constant")
    require(None not in index, "it adds axes")
    shape = _frame(x, layout)
    entries = [slice(None)] * len(layout.axes)
    frame = list(shape)
    for axis, (entry, dim) in enumerate(zip(index, x.shape)):
        if not takes_all(entry, dim):
            place = _place(layout, axis, x)
            require(entries[place.axis] == slice(None), _UNFIT)
            if dim != UNKNOWN:
                taken = known(taken_by(entry, dim) or None, "it is empty")
                entries[place.axis], frame[axis] = _scaled_range(taken, place), len(taken)
            elif isinstance(entry, slice) and (entry.step or 1) > 0 and place.is_whole:
                require(node.output.type.rank == len(shape), _UNFIT)
                entries[place.axis] = entry
                frame[axis] = 1 if node.output.shape[axis] == 1 else shape[axis]
            else:
                raise Declined(_UNFIT)
    # Two cut axes that share a new one, or a cut axis inside another, give no one range.
    for axis in range(len(shape)):
        if frame[axis] != shape[axis]:
            require(layout.place(axis, tuple(frame)) == layout.place(axis, shape), _UNFIT)
    view = _dropping_units(layout, tuple(frame), node.output)
    return Move([x], lambda new: sliced(new, entries, strided=node.op != "SLICE"), [view])


def _scaled_range(taken: range, place: Place) -> slice:
    if place.is_whole:
        return slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
    require(taken.step == 1, _UNFIT)
    return slice(known(place.scaled(taken.start), _UNFIT), known(place.scaled(taken.stop), _UNFIT))


def _gather(node: Node, layout: Layout) -> Move:
    x, indices = node.operands
    require(indices.type.rank == 1 and not node.options["batch_dims"], _UNFIT)
    require(indices.is_constant, "its indices are not constant")
    axis = _whole_axis(layout, node.options["axis"], x, node.output)
    move = _move(node, layout, [x], lambda new: reapplied(node, new, indices, axis=axis))
    before = typical_size(node.output.shape[: node.options["axis"] % layout.old_rank + 1])
    after = typical_size(move.results[0].shape[: axis + 1])
    return move._replace(slowdown=(after - before) * 2 * _ROW)


def _reverse(node: Node, layout: Layout) -> Move:
    x, old_axes = node.input(0), _numbers(node.input(1))
    require(len(old_axes) == 1, "kernels reverse only neighbouring axes together")
    axis = _whole_axis(layout, old_axes[0], x)
    return _move(node, layout, [x], lambda new: op.REVERSE_V2(new, [axis]))


def _tile(node: Node, layout: Layout) -> Move:
    x, multiples = node.input(0), [1] * len(layout.axes)
    for axis, count in enumerate(_numbers(node.input(1))):
        if count != 1:
            multiples[_place(layout, axis, x, node.output).axis] = count
    return _move(node, layout, [x], lambda new: op.TILE(new, multiples))


MOVERS: dict[str, Callable[[Node, Layout], Move]] = {
    **dict.fromkeys(ELEMENTWISE | {"ADD_N", "ZEROS_LIKE"}, _elementwise),
    "SELECT": _select,
    **dict.fromkeys(["ARG_MAX", "ARG_MIN"], _arg_extreme),
    **dict.fromkeys(ON_LAST_AXIS, _along_last_axis),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(SPLITS, _split),
    **dict.fromkeys(PADS, _pad),
    **dict.fromkeys(SLICES, _slice),
    "CONCATENATION": _concatenation,
    "GATHER": _gather,
    "REVERSE_V2": _reverse,
    "TILE": _tile,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
}
