"""The numbers of an input at which the model changes its behaviour.

A breakpoint is a constant that is compared or clamped on. It is carried back to the input through
the elementwise operators before it, so `abs(x - 65535) < 0.5` gives 65534.5, 65535 and 65535.5.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from circlepass.ir import Graph, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.elementwise import FUNCTIONS
from circlepass.ops.table import BOUNDS, COMPARISONS, CONVERSIONS, COPIES, SELECTS

MAX_POINTS = 16  # of one tensor; those of the nearest operators come first
MAX_CONSTANTS = 4  # distinct numbers taken from one constant

_CORNERS = {op: function.corners for op, function in FUNCTIONS.items() if function.corners}
_AGAINST_A_CONSTANT = COMPARISONS | BOUNDS
# Some of the operand's numbers come out as they are.
_PASS_ON = COPIES | CONVERSIONS | SELECTS | BOUNDS | {"PAD", "PADV2", *_CORNERS} - {"SIGN"}
_INVERSES = {op: function.inverse for op, function in FUNCTIONS.items()}
_INVERSES_OF_SECOND = _INVERSES | {"SUB": lambda y, c: [c - y], "DIV": lambda y, c: [c / y]}


def breakpoints(graph: Graph) -> dict[Value, list[float]]:
    """In real units, for each tensor that has any."""
    points: dict[Value, list[float]] = {}
    with np.errstate(all="ignore"):
        for node in reversed(graph.nodes):
            if node.pinned or not node.outputs:
                continue
            later = [y for value in node.outputs for y in points.get(value, ())]
            later = [*_CORNERS.get(node.activation, ()), *later]
            for position, value in enumerate(node.inputs):
                if value is not None and not value.is_constant:
                    found = [*_before(node, position, later), *points.get(value, ())]
                    if finite := [float(x) for x in found if np.isfinite(np.float32(x))]:
                        points[value] = list(dict.fromkeys(finite))[:MAX_POINTS]
    return points


def _before(node: Node, position: int, later: list[float]) -> list[Any]:
    """The breakpoints of one operand, given those of the result."""
    found: list[Any] = list(_CORNERS.get(node.op, ()))
    if node.op in _AGAINST_A_CONSTANT:
        found += _constants(node, position)
    if later and (inverse := (_INVERSES_OF_SECOND if position else _INVERSES).get(node.op)):
        others = _constants(node, position) if len(node.inputs) == 2 else [None]
        return found + [x for y in later for c in others for x in inverse(np.float64(y), c)]
    is_data = node.input(position).type.is_float or not position
    return found + later if node.op in _PASS_ON and is_data else found


def _constants(node: Node, position: int) -> list[Any]:
    """Numbers of the other operand of two."""
    array = real_values(node.optional_input(1 - position))
    if array is None or array.dtype.kind not in "iuf":
        return []
    return list(dict.fromkeys(array.flat[:256].astype(np.float64)))[:MAX_CONSTANTS]
