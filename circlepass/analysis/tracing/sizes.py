"""Which sizes of which tensors a shape operand holds."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Shape, Value
from circlepass.ir.dims import Dims, open_dim
from circlepass.ops.kernels import moved
from circlepass.ops.table import CONVERSIONS, COPIES, KEEP_SHAPE, UNARY, has_effects

MAX_DEPTH = 8
_ON_SIZES = COPIES | {"MUL", "REDUCE_PROD"}  # these only pick and multiply, which a symbol allows
_SAME_SHAPE = UNARY | CONVERSIONS | KEEP_SHAPE


def computed_sizes(
    value: Value, dims_of: Callable[[Value], Dims], depth: int = MAX_DEPTH
) -> Array | None:
    """The content of a shape operand, given the sizes of the tensors whose SHAPE it reads."""
    node = value.producer
    if node is None or not depth or has_effects(node):
        return value.array
    if node.op == "SHAPE":
        return np.array(dims_of(node.input(0))) if node.input(0).type.ranked else None
    if node.op not in _ON_SIZES or value.type.rank > 1:
        return None
    results = moved(node, [computed_sizes(each, dims_of, depth - 1) for each in node.operands])
    return dict(zip(node.outputs, results or ())).get(value)


def restores_shape(reshape: Node, x: Value, last: Shape = ()) -> bool:
    """Whether a RESHAPE's result has the shape of `x` at every run, but for its `last` sizes."""

    def dims_of(value: Value) -> Dims:
        name = "x" if _origin(value) is _origin(x) else "other"
        sizes = enumerate(value.shape)
        return tuple(open_dim(f"{name}{axis}") if dim == UNKNOWN else dim for axis, dim in sizes)

    operand = reshape.optional_input(1) if reshape.op == "RESHAPE" else None
    if operand is None or operand.type.dtype != "INT32":  # the kernel then reads its option
        return False
    found = computed_sizes(operand, dims_of)
    wanted = [*dims_of(x)[: x.type.rank - len(last)], *last]
    if found is None or found.shape != (len(wanted),) or 0 in wanted:
        return False
    return all(size in (UNKNOWN, other) for size, other in zip(found.tolist(), wanted))


def _origin(value: Value) -> Value:
    for _ in range(MAX_DEPTH):
        if (node := value.made_by(*_SAME_SHAPE)) and not has_effects(node):
            value = node.input(0)
    return value
