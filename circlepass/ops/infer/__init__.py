"""The types of an operator's results, from its operands and options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from circlepass.ir import Node, TensorType
from circlepass.ops.infer import arithmetic, layout, windows
from circlepass.ops.infer.call import Call, NotInferableError, Operand

RULES = arithmetic.RULES | layout.RULES | windows.RULES


def infer(
    op: str, inputs: Sequence[Operand | None], options: Mapping[str, Any]
) -> list[TensorType] | None:
    """None if the types cannot be told; ValueError if the operands do not fit the operator.

    An operator that computes on quantised numbers has a result with no quantisation here,
    since only its author knows the scale.
    """
    rule = RULES.get(op)
    if rule is None or not all(operand is None or operand.type.ranked for operand in inputs):
        return None
    try:
        result = rule(Call(op, inputs, options))
    except NotInferableError:
        return None
    except (IndexError, ZeroDivisionError, TypeError) as error:
        raise ValueError(f"the operands do not fit {op}: {error}") from None
    return [result] if isinstance(result, TensorType) else result


def infer_node(node: Node) -> list[TensorType] | None:
    """Like `infer`, for a node from a file, which may be wrong in any way."""
    try:
        types = None if node.pinned else infer(node.op, node.inputs, node.options)
    except ValueError:
        return None
    return types if types is not None and len(types) == len(node.outputs) else None
