"""The shortest way to say a view with operators, and what that costs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from circlepass.analysis.strides.views import Run, Runs, View
from circlepass.ir import Node, Shape, TensorType
from circlepass.ir.dims import Dims, Open, concrete, declared, is_open, open_dim
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.indexing import inverse_permutation
from circlepass.ops.table import VIEWS
from circlepass.rewrite import Operand, op

USUAL_RANK = 4  # some runtimes refuse more
_TYPICAL_SIZE = 8  # of an open dimension, where costs are compared


def typical_size(shape: Dims) -> int:
    return math.prod(concrete(declared(shape), _TYPICAL_SIZE))


class Step(NamedTuple):
    """One operator of a spelling. Its argument is a shape, a permutation or axes."""

    op: str
    argument: Shape
    source: Dims
    shape: Dims


@lru_cache(4096)
def spelling(view: View) -> tuple[Step, ...] | None:
    """The fewest operators that make the view, at the least rank. None if open sizes forbid it."""
    if view.keeps_order:
        return _reshaping(view.source, view.shape)
    least, order = view._replace(runs=_open_sizes_apart(view)).as_transpose()
    from_source = _permutation(view)
    to_result = _permutation(view.inverse())
    options = [(least, order)]
    if from_source:
        options.append((view.source, from_source))
    if to_result:
        shape = tuple(view.shape[axis] for axis in to_result)
        options.append((shape, inverse_permutation(to_result)))
    found = []
    for shape, order in options:
        moved = tuple(shape[axis] for axis in order)
        before, after = _reshaping(view.source, shape), _reshaping(moved, view.shape)
        if before is not None and after is not None:
            steps = (*before, Step("TRANSPOSE", order, shape, moved), *after)
            found.append(
                (len(shape) > USUAL_RANK and len(steps) > 1, len(steps), len(shape), steps)
            )
    return min(found)[-1] if found else None


def _open_sizes_apart(view: View) -> Runs:
    """TFLite Micro takes each open dimension for 1, so none may be merged with a known one."""
    runs: list[Run] = []
    for count, stride in view.runs:
        if isinstance(count, Open) and count not in view.source + view.shape:
            first = open_dim(count.names[0])
            runs += [(first, stride * (count // first)), (count // first, stride)]
        else:
            runs.append((count, stride))
    return tuple(run for run in runs if run[0] != 1)


def _permutation(view: View) -> Shape | None:
    """The order of the source's own axes that the view reads them in, if it splits none."""
    source, axes = view.source, view.inverse().axes()
    if axes is None or any(len(runs) > 1 for runs in axes):
        return None
    strides = {axis: stride for axis, runs in enumerate(axes) for _, stride in runs}
    order = sorted(strides, key=strides.__getitem__, reverse=True)
    # Axes of size 1 go where the result has one, so that no RESHAPE need follow.
    units = [axis for axis, dim in enumerate(source) if dim == 1]
    places = [place for place, dim in enumerate(view.shape) if dim == 1]
    fits = len(units) == len(places) and len(source) == len(view.shape)
    for axis, place in zip(units, places if fits else units):
        order.insert(place, axis)
    return tuple(order)


def _reshaping(old: Dims, new: Dims) -> tuple[Step, ...] | None:
    if old == new:
        return ()
    # A file cannot hold the empty constant that a RESHAPE to a scalar needs.
    if new and sum(map(is_open, new)) <= 1:
        return (Step("RESHAPE", declared(new), old, new),)
    if (axes := _extra_units(old, new)) is not None:
        return (Step("SQUEEZE", axes, old, new),)
    if (axes := _extra_units(new, old)) is not None and len(axes) == 1:
        return (Step("EXPAND_DIMS", axes, old, new),)
    return None


def _extra_units(long: Dims, short: Dims) -> Shape | None:
    """The axes of size 1 without which `long` is `short`."""
    rest, axes = list(short), []
    for axis, dim in enumerate(long):
        if rest and rest[0] == dim:
            rest.pop(0)
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else tuple(axes)


def spelled(x: Operand, steps: Sequence[Step]) -> Operand:
    for name, argument, _, shape in steps:
        result = x.type.with_shape(declared(shape))
        if name == "SQUEEZE":
            x = op.SQUEEZE(x, squeeze_dims=argument).typed(result)
        else:
            x = op(name)(x, argument[0] if name == "EXPAND_DIMS" else list(argument)).typed(result)
    return x


class Cost(NamedTuple):
    """What views cost. A rewrite must lower one part and raise none, so rewriting must end."""

    operators: int = 0
    traffic: int = 0  # bytes copied, weighted by how slowly
    excess_rank: int = 0

    @staticmethod
    def of(op: str, x: TensorType, result_rank: int) -> Cost:
        """By the input's size, since an output may state less than is known of it."""
        size = typical_size(x.shape)
        weight = 1 if op in VIEWS else 4 if op == "TRANSPOSE" else 2
        width = NUMPY_DTYPES[x.dtype].itemsize
        return Cost(1, size * width * weight, max(0, result_rank - USUAL_RANK))

    @staticmethod
    def of_node(node: Node) -> Cost:
        return Cost.of(node.op, node.input(0).type, node.output.type.rank)

    @staticmethod
    def of_step(step: Step, x: TensorType) -> Cost:
        return Cost.of(step.op, x.with_shape(declared(step.source)), len(step.shape))

    @staticmethod
    def total(costs: Iterable[Cost]) -> Cost:
        return Cost(*map(sum, zip(*costs)))

    def is_within(self, other: Cost) -> bool:
        return all(mine <= theirs for mine, theirs in zip(self, other))
