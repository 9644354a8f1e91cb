"""Which axes of an operand an operator carries over to its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from circlepass.analysis.tracing.sizes import restores_shape
from circlepass.ir import UNKNOWN, Node, Shape, TensorType, Value
from circlepass.ops.constants import ints
from circlepass.ops.indexing import permutation_of, slice_index, takes_all
from circlepass.ops.table import (
    ELEMENTWISE,
    JOINS,
    ON_LAST_AXIS,
    REDUCTIONS,
    SLICES,
    SPLITS,
    position_of,
)

TypeOf = Callable[[Value], TensorType]
_Changed = tuple[Sequence[int], Sequence[int]]  # axes of the operand, and of the result


def carried_axes(
    node: Node, position: int = 0, type_of: TypeOf = attrgetter("type")
) -> dict[int, int]:
    """For axes of an operand, the axis of the results whose entry i needs only their entry i.

    An axis that the operator cuts, joins, reverses or sums over is left out, as is any of an
    operator that is not known here. One of size 1 may be broadcast.
    """
    shape, result = type_of(node.input(position)).shape, type_of(node.output).shape
    if node.op in ELEMENTWISE:
        return {axis: axis + len(result) - len(shape) for axis in range(len(shape))}
    if node.op == "TRANSPOSE" and position == 0:
        order = permutation_of(node) or ()
        return {axis: at for at, axis in enumerate(order)} if len(order) == len(result) else {}
    changed = _changed_axes(node, position, shape, result)
    if changed is None:
        return {}
    own, theirs = _others(shape, changed[0]), _others(result, changed[1])
    return dict(zip(own, theirs)) if len(own) == len(theirs) else {}


def _others(shape: Shape, axes: Iterable[int]) -> list[int]:
    dropped = {axis % len(shape) for axis in axes} if shape else set()
    return [axis for axis in range(len(shape)) if axis not in dropped]


def _changed_axes(node: Node, position: int, shape: Shape, result: Shape) -> _Changed | None:
    """The axes that go, and those that come. The others keep their order."""
    op, options = node.op, node.options
    if op in JOINS:
        axes = [options["axis"]] if op == "PACK" or len(node.inputs) > 1 else []
        return [] if op == "PACK" else axes, axes
    if op in ("GATHER", "EMBEDDING_LOOKUP"):
        return _looked_up(node, position, len(shape), len(result))
    if position != (position_of(op, "x") if op in SPLITS else 0):
        return None
    if op in SLICES:
        return _sliced(node, shape)
    if op == "UNPACK":
        return [options["axis"]], []
    if op == "SQUEEZE" and options["squeeze_dims"]:
        return options["squeeze_dims"], []
    if op in ("RESHAPE", "SQUEEZE"):
        return _unit_axes(node, shape, result)
    if op in ON_LAST_AXIS or (op == "BATCH_MATMUL" and _has_one_matrix(node)):
        return [-1], [-1]
    return _named_axes(node, keeps_rank=len(shape) == len(result))


def _named_axes(node: Node, keeps_rank: bool) -> _Changed | None:
    """Of an operator with an operand that names the axes on which it works."""
    if node.op not in REDUCTIONS | SPLITS | {"ARG_MAX", "ARG_MIN", "REVERSE_V2", "EXPAND_DIMS"}:
        return None
    axes = ints(node.input(position_of(node.op, "axis") if node.op in SPLITS else 1))
    if axes is None:
        return None
    return ([], axes) if node.op == "EXPAND_DIMS" else (axes, axes if keeps_rank else [])


def _looked_up(node: Node, position: int, rank: int, result_rank: int) -> _Changed | None:
    """The axes of the indices take the place of one of the table."""
    is_table = position == position_of(node.op, "x")
    table_rank = rank if is_table else result_rank - rank + 1
    if table_rank < 1 or node.options.get("batch_dims"):
        return None
    axis = node.options.get("axis", 0) % table_rank
    indices = range(axis, axis + result_rank - table_rank + 1)
    return ([axis], indices) if is_table else ([], sorted({*range(result_rank)} - {*indices}))


def _sliced(node: Node, shape: Shape) -> _Changed | None:
    index = slice_index(node)
    if index is None:
        return None
    read = [entry for entry in index if entry is not None]
    cut = [axis for axis, pair in enumerate(zip(read, shape)) if not takes_all(*pair)]
    is_new = [
        entry is None or at - index[:at].count(None) in cut
        for at, entry in enumerate(index)
        if not isinstance(entry, int)
    ]
    return cut, [axis for axis, new in enumerate(is_new) if new]


def _unit_axes(node: Node, *shapes: Shape) -> _Changed | None:
    """If only those come and go."""
    before, after = ([dim for dim in shape if dim != 1] for shape in shapes)
    # Two open sizes could trade places.
    may_trade = node.op == "RESHAPE" and before.count(UNKNOWN) > 1
    if before != after or (may_trade and not restores_shape(node, node.input(0))):
        return None
    own, theirs = ([axis for axis, dim in enumerate(shape) if dim == 1] for shape in shapes)
    return own, theirs


def _has_one_matrix(product: Node) -> bool:
    return product.input(1).type.rank == 2 and not product.options["adj_x"]
