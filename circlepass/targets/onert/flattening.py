"""onert ignores `keep_num_dims`: there a FULLY_CONNECTED always gives a matrix.

That does no harm where a RESHAPE, another FULLY_CONNECTED or broadcasting restores the shape
before anything depends on it. So a RESHAPE that looks idle can be what makes a model work.
"""

from __future__ import annotations

from functools import cache

from circlepass.ir import Node, Value
from circlepass.ops.table import BINARY, CONVERSIONS, UNARY
from circlepass.rewrite import Rewrite, require

MAX_DEPTH = 24  # of elementwise operators that are followed; a longer chain counts as harm
REASON = "onert ignores keep_num_dims, and what reads the result needs its shape"
_ELEMENTWISE = UNARY | BINARY | CONVERSIONS | {"SOFTMAX"}


def _flattens(node: Node) -> bool:
    keeps = node.op == "FULLY_CONNECTED" and node.options.get("keep_num_dims")
    return bool(keeps) and node.output.type.rank != 2


class _Analysis:
    """Answers are remembered, so make a new one after an edit."""

    def __init__(self) -> None:
        self.is_flat = cache(self._is_flat)
        self.minds = cache(self._minds)

    def _is_flat(self, value: Value, depth: int = MAX_DEPTH) -> bool:
        """Whether onert may hold the value as a matrix, although its rank is another."""
        node = value.producer
        if node is None or node.op not in _ELEMENTWISE or depth == 0:
            return node is not None and _flattens(node)
        full = [each for each in node.operands if each.type.rank == value.type.rank]
        return value.type.rank != 2 and all(self.is_flat(each, depth - 1) for each in full)

    def _minds(self, user: Node, value: Value, depth: int = MAX_DEPTH) -> bool:
        """Whether the model goes wrong if `user` gets the value as a matrix."""
        if user.op in ("RESHAPE", "FULLY_CONNECTED"):
            return value in user.inputs[1:]
        if user.op not in _ELEMENTWISE or depth == 0 or value.type.rank < 2:
            return True
        others = [each for each in user.operands if each is not value]
        only_drops_ones = all(dim == 1 for dim in value.shape[:-2])
        if not only_drops_ones and any(each.type.rank > 1 for each in others):
            return True
        is_restored = any(v.type.rank >= value.type.rank and not self.is_flat(v) for v in others)
        return not is_restored and self.shows(user.output, depth - 1)

    def shows(self, value: Value, depth: int = MAX_DEPTH) -> bool:
        return any(self.minds(user, value, depth) for user in value.users)

    def is_harmed(self, node: Node) -> bool:
        return any(self.is_flat(value) and self.minds(node, value) for value in node.operands)


def flattening_shows(node: Node) -> bool:
    return _flattens(node) and _Analysis().shows(node.output)


def no_new_flattening(rewrite: Rewrite) -> None:
    """A guard: the harm lies between a FULLY_CONNECTED and its readers, in neither alone."""
    analysis = _Analysis()
    exposes = any(
        analysis.is_flat(new) and not analysis.is_flat(old) and analysis.shows(old)
        for old, new in zip(rewrite.old, rewrite.new)
    )
    if exposes or any(map(analysis.is_harmed, rewrite.added)):
        require(any(map(analysis.is_harmed, rewrite.removed)), REASON)
