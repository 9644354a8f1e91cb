"""The guard that keeps every rewrite from changing a last bit that later operators make much of.

`floor(x / 49 * 49)` is not `floor(x)`, and where `1 - x / 49 * 49` is 0, `1 - x` may be below 0 and
have no root. So if a rewrite trades some float operations for others, its result is followed
through elementwise operators and those that move data, and none of them may magnify the change.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from circlepass.ir import Array, Model, Node, Value
from circlepass.ir.walk import with_callees
from circlepass.ops.constants import real_values
from circlepass.ops.rounding import MAX_ADDEND, PASSING, is_step, readers, roundings
from circlepass.ops.signs import is_near_pole
from circlepass.ops.table import BINARY, LINEAR, PRODUCTS, SMALL_STEPS, SUMS, position_of
from circlepass.rewrite.commit import Rewrite
from circlepass.rewrite.decline import Declined, require
from circlepass.rewrite.match import same_value

# A layer's last bits differ from kernel to kernel, and a batch norm magnifies them in the original
# too. So behind one, only an addend counts that is there to round, as in `x + 2**23 - 2**23`.
_MAX_AFTER_PRODUCTS = 2.0**20
_POLE_MARGIN = 1e-3  # of an addend: its rounding is 1e-4 of a number that small
_SOME = 1e-30  # stands for the size of an addend that is not constant


def require_last_bit_unseen(rewrite: Rewrite, model: Model, is_optional: bool) -> None:
    """`is_optional`: nobody asked for this rewrite, so it may not even move a small step."""
    if _rounds_alike(rewrite, is_optional):
        return
    uses = list(readers(rewrite.old, model))
    for node, _, _ in uses:
        if is_step(node) or (is_optional and node.op in SMALL_STEPS):
            raise Declined(f"its result is rounded next, by {node.op}, where the last bit counts")
    if is_optional or len(rewrite.added) < len(rewrite.removed):  # not what a target needs
        _require_no_cancellation(rewrite, uses)


def _require_no_cancellation(rewrite: Rewrite, uses: list[tuple[Node, int, list[Value]]]) -> None:
    """A sum is off by a rounding of its addends, even where it is 0. Factors magnify that."""
    start = max(_largest_addend(rewrite.added), min(_largest_addend(rewrite.removed), 1))
    offsets = dict.fromkeys(rewrite.old, start)  # the largest addend so far, at each tensor's scale
    sources = _elementwise_sources(rewrite)
    limit = _MAX_AFTER_PRODUCTS if _follows_products(rewrite) else MAX_ADDEND
    for node, position, following in uses:
        before = offsets.get(node.input(position), 0.0)
        if before and is_near_pole(node, position, before * _POLE_MARGIN):
            raise Declined(f"{node.op} follows a sum, where the last bit counts near 0")
        is_phase = node.op in ("SIN", "COS") and limit == MAX_ADDEND
        require(not is_phase, f"{node.op} follows, where the last bit of a large angle counts")
        after = _offset_after(node, position, before, limit)
        cancels = node.op in SUMS and not sources.isdisjoint(node.operands)
        is_small = after <= max(before, limit) and not cancels
        require(is_small, f"the {node.op} after it magnifies its last bit")
        for value in following:
            offsets[value] = max(after, offsets.get(value, 0.0))


def _follows_products(rewrite: Rewrite) -> bool:
    has_products = any(node.op in PRODUCTS for node in rewrite.removed)
    return has_products and rewrite.root.op not in PRODUCTS


def _elementwise_sources(rewrite: Rewrite) -> set[Value]:
    """What the result is an elementwise function of. `f(x) - x` can be all rounding."""
    if any(node.op not in PASSING for node in rewrite.removed):
        return set()
    operands = {value for node in rewrite.removed for value in node.operands}
    return {value for value in operands - {*rewrite.old} if real_values(value) is None}


def _offset_after(node: Node, position: int, offset: float, limit: float) -> float:
    if node.op in SUMS:
        return max(offset, _largest_addend([node]))
    if node.op in ("EXP", "LOGISTIC"):  # from here on the error is a share of the result again
        return 0.0
    if node.op not in ("MUL", "DIV") or (node.op, position) == ("DIV", 1):
        return offset
    factor = real_values(node.input(1 - position))
    if factor is None:  # a gate or a norm's root, of unknown size: only a small offset may meet it
        return min(offset, 1.0) if offset <= limit / 4 else math.inf
    return offset * _size(factor if node.op == "MUL" else 1 / factor[factor != 0].astype(float))


def _largest_addend(nodes: Iterable[Node]) -> float:
    sizes = [0.0]
    for node in nodes:
        if node.op in SUMS:
            arrays = [real_values(value) for value in node.operands]
            # Zeros beside large numbers are a mask: it is not there to be cancelled.
            sizes += [_SOME, *(_size(a) for a in arrays if a is not None and a.all())]
        elif node.op in PRODUCTS:
            bias = node.optional_input(position_of(node.op, "bias")) if node.op in LINEAR else None
            array = real_values(bias)
            sizes += [_SOME, 0.0 if array is None else _size(array)]
    return max(sizes)


def _size(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _rounds_alike(rewrite: Rewrite, is_optional: bool) -> bool:
    root, added = rewrite.root, roundings(rewrite.added)
    if is_optional and root.op == "STABLEHLO_COMPOSITE" and root.stored is None:
        return True  # the fusion that made it has passed this guard
    if root.subgraphs:  # inlined or unrolled
        return added.keys() <= roundings(with_callees([root])).keys()
    replaced = {root, *(value.producer for value in rewrite.old if value.producer)}
    if not added and not roundings(replaced):  # whatever else dies was not read
        return True
    if root.op == "CUSTOM" or _is_twin(rewrite):  # the same operator, by another name or node
        return True
    removed = roundings(rewrite.removed)
    is_same = added == removed if is_optional else _any_order(added) == _any_order(removed)
    return is_same and not _changes_constants(rewrite)


def _changes_constants(rewrite: Rewrite) -> bool:
    """As from `(x + 3) * 2` to `x * 2 + 6`. Moving, repeating or negating one is no change."""
    before, after = (
        sorted(
            (node.op in SUMS, _size(array))
            for node in nodes
            if node.op in BINARY and roundings([node])
            for array in map(real_values, node.operands)
            if array is not None
        )
        for nodes in (rewrite.removed, rewrite.added)
    )
    return len(before) == len(after) and before != after


def _any_order(operations: Counter[str]) -> tuple[bool, dict[str, int]]:
    """Each kernel sums products in an order of its own, so a target may have another kernel."""
    others = {kind: count for kind, count in operations.items() if kind not in PRODUCTS}
    return len(others) < len(operations), others


def _is_twin(rewrite: Rewrite) -> bool:
    root, twin = rewrite.root, rewrite.new[0].producer
    if rewrite.added or twin is None or twin.op != root.op:
        return False
    return all(any(same_value(a, b) for b in twin.operands) for a in root.operands)
