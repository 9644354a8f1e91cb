"""How the accelerator sees tensors. Most of what it miscomputes follows from this.

It holds each as [batch, height, width, channels], and the first axis is always the batch: a vector
is [N, 1, 1, 1], a matrix [N, 1, 1, C] and a tensor of rank 3 [N, 1, W, C].
"""

from __future__ import annotations

from circlepass.formats.tensors import planned_shape
from circlepass.ir import Node, Shape, Value
from circlepass.ops.constants import stored_constant

RANK = 4


def held(shape: Shape) -> Shape:
    return (*shape[:1], *(1,) * (RANK - len(shape)), *shape[1:])


def with_rank(shape: Shape, rank: int = RANK) -> Shape:
    """As broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def is_stored(value: Value) -> bool:
    """Whether it is read from the file, as float16 and sparse constants are too."""
    if value.producer is None:
        return value.is_constant
    if value.producer.op == "DENSIFY":
        return True
    source = stored_constant(value)
    return source is not value and source.type.dtype == "FLOAT16" and is_stored(source)


def is_packed(value: Value) -> bool:
    return value.producer is not None and is_stored(value)


def run_time_operands(node: Node) -> int:
    """An empty constant has no data, so it counts as one of them."""
    return sum(not is_stored(value) or 0 in value.shape for value in node.operands)


def is_misaligned(value: Value, rank: int) -> bool:
    """Whether it is held otherwise than it would be at the rank to which it is broadcast."""
    shape = planned_shape(value)
    return held(shape) != held(with_rank(shape, rank))
