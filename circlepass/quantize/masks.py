"""Attention masks, whose minus infinity would leave the scores beside it no step at all."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from circlepass.ir import Model, Node, Value
from circlepass.ir.walk import reachable, upstream
from circlepass.ops.integers import Range
from circlepass.ops.table import MOVES_DATA

MASKED = 1e3  # no score is that far from 0
MARGIN = 12.0  # below the least score, which leaves a masked one a share of 6e-6


def is_mask(value: Value) -> bool:
    """Whether it is only added to what a SOFTMAX reads, which makes minus infinity harmless."""

    def later(each: Value) -> list[Value]:
        return [result for user in each.users if user.op != "SOFTMAX" for result in user.outputs]

    readers = {user.op for each in reachable([value], later) for user in each.users}
    return "SOFTMAX" in readers and readers <= {"SOFTMAX", "ADD", *MOVES_DATA}


def clamp_masks(model: Model, ranges: Mapping[Value, Range]) -> bool:
    """Raise each mask to just below the scores that it meets. Returns whether there was one."""
    limits: dict[Value, float] = {}
    for node in (node for node in model.nodes() if node.op == "SOFTMAX" and not node.pinned):
        for constant, limit in _masks(node, ranges):
            limits[constant] = max(limit, limits.get(constant, 0.0))
    for constant, limit in limits.items():
        assert constant.array is not None
        clamped = Value.constant(np.clip(constant.array, -limit, limit), constant.name)
        for reader, position in list(constant.uses):
            assert reader.graph is not None
            reader.graph.set_input(reader, position, clamped)
    return bool(limits)


def _masks(softmax: Node, ranges: Mapping[Value, Range]) -> list[tuple[Value, float]]:
    def is_masked(value: Value) -> bool:
        low, high = ranges.get(value, (0.0, 0.0))
        return max(-low, high) > MASKED

    scores = softmax.input(0)
    if ranges.get(scores, (0.0, 0.0))[0] > -MASKED:
        return []
    behind = list(upstream([scores], is_masked))
    plain = [ranges[value] for value in behind if value in ranges and not is_masked(value)]
    # A mask is added to the scores, or selected in their place.
    reach = max((max(high - low, -low) for low, high in plain), default=0.0)
    limit = reach + MARGIN / softmax.options["beta"]
    return [
        (value, limit)
        for value in behind
        if value.array is not None and value.type.dtype == "FLOAT32" and value.array.size
        if np.abs(value.array).max() > MASKED
    ]
