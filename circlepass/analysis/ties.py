"""Which sizes an operator ties together, and which it lets have only one value.

Two sizes are tied if each is a strictly increasing function of the other. So once either can have
only one value, so can the other. These are the checks of LiteRT's kernels, which allow much: a
convolution takes a multiple of its depth for groups, and FULLY_CONNECTED flattens whatever it gets
unless it keeps the rank.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from circlepass.analysis.loops import list_operation
from circlepass.analysis.tracing.axes import TypeOf, carried_axes
from circlepass.ir import UNKNOWN, Node, Shape, Value
from circlepass.ir.walk import reachable
from circlepass.ops.constants import ints
from circlepass.ops.table import (
    BROADCASTING,
    CONVERSIONS,
    CONVOLUTIONS,
    ELEMENTWISE,
    JOINS,
    KEEP_SHAPE,
    PADS,
    POOLS,
    REDUCTIONS,
    RESIZES,
    SLICES,
    UNARY,
)

Size = tuple[Value, int] | None  # an axis of a tensor
FIXED: Size = None  # the class of all sizes that can have only one value
MAX_FOLLOWED = 8  # tensors, from a RESHAPE to where it is broadcast


class Ties:
    """Classes of tied sizes. `possible` gives a type at any input size, `usual` at the file's."""

    def __init__(self, possible: TypeOf, usual: TypeOf) -> None:
        self.possible, self.usual = possible, usual
        self._parent: dict[Size, Size] = {}
        self._complete: set[Node] = set()

    def add(self, node: Node, in_loop: bool) -> None:
        """What an operator adds depends on what is fixed by then, so it may be added again."""
        rule = _RULES.get(node.op)
        if rule is None or node in self._complete:
            return
        if rule in (_axis_by_axis, _carried, _window):  # these do not ask what is fixed
            self._complete.add(node)
        types = [self.possible(value) for value in (*node.operands, *node.outputs)]
        is_ranked = all(t.ranked or t.dtype == "VARIANT" for t in types)
        if is_ranked and not all(t.is_static for t in types):
            rule(self, node)
            if in_loop and node.op == "FULLY_CONNECTED":
                _step_keeps_rows(self, node)

    def sizes(self, value: Value) -> list[Size]:
        shape = self.possible(value).shape
        return [(value, axis) if dim == UNKNOWN else FIXED for axis, dim in enumerate(shape)]

    def find(self, size: Size) -> Size:
        path = []
        while size in self._parent:
            path.append(size)
            size = self._parent[size]
        self._parent.update(dict.fromkeys(path, size))
        return size

    def tie(self, first: Size, second: Size) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parent.update({second: first} if second is not FIXED else {first: FIXED})

    def tie_each(self, first: Iterable[Size], second: Iterable[Size]) -> None:
        for pair in zip(first, second):
            self.tie(*pair)

    def tie_total(self, parts: Iterable[Size], total: Iterable[Size]) -> None:
        """For a sum or product: they are tied if no other size can make up for a change."""
        left, right = ({self.find(size) for size in side} - {FIXED} for side in (parts, total))
        if len(left) <= 1 and len(right) <= 1:
            self.tie(next(iter(left), FIXED), next(iter(right), FIXED))

    def fixed_shapes(self) -> dict[Value, Shape]:
        """The shapes that have gained a known size."""
        found: dict[Value, list[int]] = {}
        for size in list(self._parent):
            if size is not None and self.find(size) is FIXED:
                value, axis = size
                possible, usual = self.possible(value), self.usual(value)
                if usual.rank == possible.rank and usual.shape[axis] != UNKNOWN:
                    found.setdefault(value, list(possible.shape))[axis] = usual.shape[axis]
        return {value: tuple(shape) for value, shape in found.items()}


def _axis_by_axis(ties: Ties, node: Node) -> None:
    ties.tie_each(ties.sizes(node.input(0)), ties.sizes(node.output))


def _carried(ties: Ties, node: Node) -> None:
    data = node.operands if node.op in JOINS or node.op == "GATHER" else node.operands[:1]
    for position, value in enumerate(data):
        sizes, carried = ties.sizes(value), carried_axes(node, position, ties.possible)
        for out in map(ties.sizes, node.outputs):
            ties.tie_each((sizes[axis] for axis in carried), (out[at] for at in carried.values()))


def _by_constant_amounts(ties: Ties, node: Node) -> None:
    amounts = ints(node.input(1))
    if amounts is not None and (node.op != "TILE" or all(amounts)):
        _axis_by_axis(ties, node)


def _broadcast(ties: Ties, operands: Sequence[Value], result: Value, matrix_rank: int = 0) -> None:
    """An operand may be 1 where the result is not, so only a lone class decides the result."""
    for back, size in list(enumerate(reversed(ties.sizes(result)), 1))[matrix_rank:]:
        present = [value for value in operands if ties.possible(value).rank >= back]
        classes = {
            ties.find(ties.sizes(value)[-back])
            for value in present
            if not _is_one(ties, value, -back)
        }
        if len(classes) == 1:
            ties.tie(classes.pop(), size)
        elif _is_one(ties, result, -back):
            for each in classes:
                ties.tie(each, FIXED)


def _step_keeps_rows(ties: Ties, node: Node) -> None:
    """An assumption, without which no loop would be a recurrent layer: nobody resizes a step's
    features so that FULLY_CONNECTED makes more rows of them."""
    x, weights = node.operands[:2]
    if ties.usual(x).shape[-1] == ties.usual(weights).shape[-1] != UNKNOWN:
        ties.tie(ties.sizes(x)[-1], FIXED)


def _is_one(ties: Ties, value: Value, axis: int) -> bool:
    possible, usual = ties.possible(value), ties.usual(value)
    if possible.shape[axis] != UNKNOWN or usual.rank != possible.rank:
        return possible.shape[axis] == 1
    return usual.shape[axis] == 1 and ties.find(ties.sizes(value)[axis]) is FIXED


def _window(ties: Ties, node: Node) -> None:
    """Several sizes give the same number of strided windows."""
    strides = (1, node.options["stride_h"], node.options["stride_w"], int(node.op in POOLS))
    has_own_kernel = node.op in POOLS or ties.possible(node.input(1)).is_static
    for x, out, stride in zip(ties.sizes(node.input(0)), ties.sizes(node.output), strides):
        if stride == 1 and has_own_kernel:
            ties.tie(x, out)


def _resize(ties: Ties, node: Node) -> None:
    ties.tie_each(ties.sizes(node.input(0))[::3], ties.sizes(node.output)[::3])


def _transpose_conv(ties: Ties, node: Node) -> None:
    x, weights = ties.sizes(node.input(2)), ties.sizes(node.input(1))
    ties.tie_each(x[3:], weights[3:])


def _concatenation(ties: Ties, node: Node) -> None:
    _carried(ties, node)
    *parts, total = (ties.sizes(v)[node.options["axis"]] for v in (*node.operands, node.output))
    ties.tie_total(parts, [total])


def _drop_axes(ties: Ties, node: Node) -> None:
    """SQUEEZE and UNPACK check the size of each axis that they drop."""
    x = ties.sizes(node.input(0))
    axes = [node.options["axis"]] if node.op == "UNPACK" else node.options["squeeze_dims"]
    for axis in axes or ():
        ties.tie(x[axis], FIXED)
    if axes:
        _carried(ties, node)


def _split(ties: Ties, node: Node) -> None:
    for value in node.outputs if node.input(0).is_constant else ():
        ties.tie_each(ties.sizes(node.input(1)), ties.sizes(value))


def _split_v(ties: Ties, node: Node) -> None:
    _carried(ties, node)
    if axes := ints(node.input(2)):
        total, *parts = (ties.sizes(value)[axes[0]] for value in (node.input(0), *node.outputs))
        ties.tie_total(parts, [total])


def _reshape(ties: Ties, node: Node) -> None:
    """Only the number of elements is checked, so they may come in any arrangement."""
    sizes, result = ties.sizes(node.input(0)), ties.sizes(node.output)
    ties.tie_total(sizes, result)
    free = {ties.find(size) for size in sizes} - {FIXED}
    is_constant = all(ties.find(size) is FIXED for size in result)
    if is_constant and any(free <= met for met in _sizes_met(ties, node.output)):
        ties.tie_each(free, [FIXED] * len(free))


def _sizes_met(ties: Ties, value: Value) -> Iterator[set[Size]]:
    """For each tensor that the value is soon broadcast against, the sizes that it lines up with.

    A norm's mean meets its source so. In another arrangement the two do not fit, or make an outer
    product, which pairs each row with the means of all others. Such a run means nothing.
    """
    shape = ties.usual(value).shape

    def following(each: Value) -> Iterator[Value]:
        results = (user.output for user in each.users if user.op in ELEMENTWISE)
        return (result for result in results if ties.usual(result).shape == shape)

    for each in islice(reachable([value], following), MAX_FOLLOWED):
        for other in (v for user in each.users if user.op in BROADCASTING for v in user.operands):
            axes = zip(shape[::-1], ties.usual(other).shape[::-1], ties.sizes(other)[::-1])
            yield {ties.find(size) for ours, theirs, size in axes if ours == theirs}


def _fully_connected(ties: Ties, node: Node) -> None:
    x, weights, out = (ties.sizes(value) for value in (*node.operands[:2], node.output))
    if node.options["keep_num_dims"]:
        ties.tie_each(x, [*out[:-1], weights[1]])
    elif len(out) == len(weights) == 2:
        ties.tie_total(x, [out[0], weights[1]])


def _batch_matmul(ties: Ties, node: Node) -> None:
    x, y, out = (ties.sizes(value)[-2:] for value in (*node.operands, node.output))
    rows, depth = x[::-1] if node.options["adj_x"] else x
    other_depth, columns = y[::-1] if node.options["adj_y"] else y
    ties.tie_each([rows, columns, depth], [*out, other_depth])
    _broadcast(ties, node.operands, node.output, matrix_rank=2)


def _sequence(ties: Ties, node: Node) -> None:
    """The state has a row for each sequence, and the weights a column for each feature."""
    x, batch = ties.sizes(node.input(0)), int(node.options["time_major"])
    ties.tie_each(x[:2], ties.sizes(node.output))
    ties.tie_each([x[batch], x[2]], [FIXED, FIXED])


def _fill(ties: Ties, node: Node) -> None:
    """As exporters write `ones_like`."""
    shape = node.input(0).made_by("SHAPE")
    if shape and ties.possible(shape.input(0)).ranked:
        ties.tie_each(ties.sizes(shape.input(0)), ties.sizes(node.output))


def _list_of(ties: Ties, node: Node) -> None:
    """A TensorList checks its items against the shape that it is made with."""
    if list_operation(node) == "FromTensor":
        for size, dim in zip(ties.sizes(node.input(0))[1:], ints(node.input(1)) or ()):
            ties.tie(size, size if dim == UNKNOWN else FIXED)


_RULES: dict[str, Callable[[Ties, Node], None]] = {
    **dict.fromkeys([*UNARY, *CONVERSIONS, *KEEP_SHAPE], _axis_by_axis),
    **dict.fromkeys(["REVERSE_V2", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"], _axis_by_axis),
    **dict.fromkeys([*PADS, "TILE"], _by_constant_amounts),
    **dict.fromkeys(BROADCASTING, lambda t, n: _broadcast(t, n.operands, n.output)),
    **dict.fromkeys(POOLS | CONVOLUTIONS, _window),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys([*REDUCTIONS, "ARG_MAX", "ARG_MIN"], _carried),
    **dict.fromkeys([*SLICES, "TRANSPOSE", "GATHER", "PACK", "EXPAND_DIMS"], _carried),
    **dict.fromkeys(["SQUEEZE", "UNPACK"], _drop_axes),
    **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"], _sequence),
    "TRANSPOSE_CONV": _transpose_conv,
    "CONCATENATION": _concatenation,
    "CUSTOM": _list_of,
    "FILL": _fill,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "RESHAPE": _reshape,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
}
