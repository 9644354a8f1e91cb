"""What a fusion must show before the default pipeline makes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

from circlepass.ir import Buffer, Node, Value
from circlepass.ir.node import RETURN
from circlepass.ops.constants import is_computed_from_constants, stored_constant
from circlepass.rewrite import Context, Operand, Rewrite, require

_holders: WeakKeyDictionary[Context, dict[Buffer, set[Value]]] = WeakKeyDictionary()


def replace_if_leaner(
    ctx: Context, root: Node, replacements: Mapping[Value, Operand], erase: Iterable[Node] = ()
) -> None:
    """Like `ctx.replace`, but only if fewer operators are left to run."""
    ctx.guards.insert(0, _is_leaner)
    try:
        ctx.replace(root, replacements, erase)
    finally:
        ctx.guards.remove(_is_leaner)


def _is_leaner(rewrite: Rewrite) -> None:
    added, removed = (
        sum(not is_computed_from_constants(node.output, 1) for node in nodes)
        for nodes in (rewrite.added, rewrite.removed)
    )
    require(added < removed, "that would leave no fewer operators")


def require_unshared(weights: Value, ctx: Context) -> None:
    """Changed weights are a new constant, so the file grows unless the old one dies."""
    if ctx.policy.needs_gain:
        stored = stored_constant(weights)
        is_shared = len(weights.uses) > 1 or len(stored.uses) > 1 or _has_twin(stored, ctx)
        require(not is_shared, "its weights are shared, and would be stored twice")


def _has_twin(constant: Value, ctx: Context) -> bool:
    """Whether another tensor in use lies on the same buffer, as under a second signature."""
    if constant.data is None:
        return False
    holders = _holders.get(ctx)
    if holders is None or constant not in holders.get(constant.data, (constant,)):
        holders = _holders[ctx] = defaultdict(set)
        for node in ctx.model.nodes():
            for value in node.operands:
                if value.data is not None:
                    holders[value.data].add(value)
    return any(other is not constant and other.uses for other in holders.get(constant.data, ()))


def require_harmless_step(result: Value, ctx: Context) -> None:
    """For a quantised fusion that may move its result by a step, which later layers amplify."""
    if ctx.policy.keeps_rounding:
        require(_is_final(result, ctx), "a change of one step here could grow in later layers")


def _is_final(value: Value, ctx: Context) -> bool:
    return all(
        user.op == RETURN
        or (user.op == "DEQUANTIZE" and all(u.op == RETURN for u in user.output.users))
        for user in value.users
    ) and (value.producer is not None and value.producer.graph in ctx.model.entries)
