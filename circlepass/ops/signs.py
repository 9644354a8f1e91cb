"""Which floats cannot be negative, 0 or NaN, whatever numbers the inputs hold."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Node, Value
from circlepass.ops.constants import real_values, uniform_value
from circlepass.ops.elementwise import FUNCTIONS
from circlepass.ops.quantization import grid_of
from circlepass.ops.rounding import is_square
from circlepass.ops.table import LAYOUT, PRODUCTS, RANGES

MAX_DEPTH = 8
MAX_VISITED = 32
MAX_WHOLE_POWER = 16
_NOT_NEGATIVE = frozenset(op for op, (low, _) in RANGES.items() if low >= 0)
_KEEP_FLOOR = LAYOUT | {"BROADCAST_TO"}
_KEEP_SIGN = frozenset({"MEAN", "SUM", "REDUCE_MAX", "AVERAGE_POOL_2D", "MAX_POOL_2D"})


def floor_of(value: Value, depth: int = MAX_DEPTH) -> float:
    """A number that no element is below. Minus infinity if none is known."""
    if (array := real_values(value)) is not None:
        return float(np.nan_to_num(array, nan=-np.inf).min()) if array.size else -np.inf
    node, grid = value.producer, grid_of(value.type)
    computed = _floor_after(node, depth) if node and depth and not node.pinned else -np.inf
    # Rounding to a grid keeps only the sign.
    return computed if grid is None else max(grid.low, 0.0 if computed >= 0 else -np.inf)


def _floor_after(node: Node, depth: int) -> float:
    floors = (floor_of(operand, depth - 1) for operand in node.operands)
    if node.op in _KEEP_FLOOR:
        return next(floors)
    if node.op in ("ADD", "MAXIMUM") and node.activation == "NONE":
        return max(floors) if node.op == "MAXIMUM" else sum(floors)
    if node.op in _NOT_NEGATIVE or node.activation in _NOT_NEGATIVE or is_square(node.output):
        return 0.0
    if node.op in ("MUL", "DIV"):
        is_one = node.inputs[0] is node.inputs[1]
        return 0.0 if is_one or all(floor >= 0 for floor in floors) else -np.inf
    return 0.0 if node.op in _KEEP_SIGN and next(floors) >= 0 else -np.inf


def is_near_pole(node: Node, position: int, margin: float = 0.0) -> bool:
    """Whether this operand of a logarithm, a root or a division can be `margin` or less."""
    if node.op not in FUNCTIONS or FUNCTIONS[node.op].pole != position:
        return False
    is_whole = node.op == "POW" and uniform_value(node.input(1)) in range(MAX_WHOLE_POWER)
    return not is_whole and not floor_of(node.input(position)) > margin


def may_become_nan(value: Value) -> bool:
    """Whether the operators shortly before it can make NaN of numbers, or of a mask's infinity."""
    reached = [value]
    for each in reached:
        if (node := each.producer) is not None:
            if any(is_near_pole(node, position) for position in range(len(node.inputs))):
                return True
            if node.op not in PRODUCTS and any(map(_holds_infinity, node.operands)):
                return True
            if len(reached) < MAX_VISITED:
                reached += [operand for operand in node.operands if operand.producer]
    return False


def _holds_infinity(value: Value) -> bool:
    array = real_values(value) if value.type.is_float else None
    return array is not None and not np.isfinite(array).all()
