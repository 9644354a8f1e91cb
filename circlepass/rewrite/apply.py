"""Tries one rule at one node, with the safety checks that no rule should have to remember."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from circlepass.errors import InternalError
from circlepass.ir import Node, Value
from circlepass.ops.table import MOVES_DATA, has_effects
from circlepass.rewrite.commit import Rewrite
from circlepass.rewrite.context import Context
from circlepass.rewrite.decline import Declined, require_unpinned
from circlepass.rewrite.match import Bindings, Matcher
from circlepass.rewrite.passes import Step
from circlepass.rewrite.terms import Apply, Operand


def try_rule(step: Step, node: Node, ctx: Context) -> Rewrite | None:
    """Make the first match that the rule accepts; else record why the first was declined."""
    matcher, reason = Matcher(), None
    for out in node.outputs:
        for bound in matcher.match(step.pattern, out, {}):
            try:
                _check_match(step, node, bound)
                result = _call(step, bound, _arguments(step, bound, out, node, ctx))
                return ctx.replace(node, _as_mapping(result, out, node))
            except Declined as declined:
                reason = reason or str(declined)
    if reason := reason or matcher.near_miss:
        ctx.decline(node, reason)
    return None


def _call(step: Step, bound: Bindings, arguments: list[Any]) -> Any:
    """A plugin might assign to what it matched, which no graph would notice."""
    if step.is_builtin:
        return step.function(*arguments, **step.options)
    before = _state(bound)
    try:
        return step.function(*arguments, **step.options)
    finally:
        if _state(bound) != before:
            raise InternalError("it edits the graph directly; return new terms instead")


def _state(bound: Bindings) -> list[object]:
    nodes = [node for term, node in bound.items() if type(term) is Apply]
    values = [value for node in nodes for value in (*node.operands, *node.outputs)]
    return [[(n.op, *n.inputs) for n in nodes], [(v.type, v.name, v.data) for v in values]]


def _check_match(step: Step, root: Node, bound: Bindings) -> None:
    matched = {node: term for term, node in bound.items() if type(term) is Apply}
    only_moves_data = all(node.op in MOVES_DATA for node in matched) and len(matched) == 1
    for node, term in matched.items():
        require_unpinned(node)
        if node.activation != "NONE" and "fused_activation_function" not in term.options:
            raise Declined(f"{node.op} has a fused {node.activation}")
        if not step.effects and has_effects(node):
            raise Declined(f"{node.op} has effects or reads a variable")
        for value in (*node.inputs, *node.outputs):
            if value is None:
                continue
            if not value.type.ranked:
                raise Declined(f"a tensor of {node.op} has an unknown rank")
            if value.type.quant is not None and not (step.quantized or only_moves_data):
                raise Declined(f"{node.op} is quantised")
        if node is not root and not step.shared:
            for value in node.outputs:
                if any(user not in matched for user, _ in value.uses):
                    raise Declined(f"the result of {node.op} has another user")


def _arguments(step: Step, bound: Bindings, out: Value, node: Node, ctx: Context) -> list[Any]:
    given = {"out": out, "node": node, "ctx": ctx}
    variables = step.variables
    try:
        return [bound.get(variables[n]) if n in variables else given[n] for n in step.parameters]
    except KeyError as error:
        raise InternalError(f"its parameter {error} is not a variable of its pattern") from None


def _as_mapping(result: Any, out: Value, node: Node) -> Mapping[Value, Operand]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, list | tuple):
        pairs = zip(node.outputs, result, strict=True)
        return {value: term for value, term in pairs if term is not None and value.uses}
    return {out: result}
