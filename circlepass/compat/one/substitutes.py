"""ONE's substitute_*_to_reshape flags."""

from __future__ import annotations

from circlepass.analysis.strides.chains import is_view, view_through
from circlepass.ir import Node, Value
from circlepass.rewrite import Pass, Term, narrow, op, require, rule


def _as_reshape(operator: str) -> Pass:
    @rule(lambda x: op(operator)(x, ...), quantized=True)
    def as_reshape(x: Value, node: Node, out: Value) -> Term:
        require(is_view(node), "it does not give each element of its input once")
        require(out.type.unknown_dims <= 1, "several of its sizes are open")
        view = view_through([node])
        require(view and view.keeps_order, "it changes the order of the elements")
        return op.RESHAPE(x, list(out.shape))

    doc = f"Replace each {operator} that keeps all elements in their order with RESHAPE."
    return narrow(f"substitute_{operator.lower()}_to_reshape", doc, as_reshape)


PASSES = [
    _as_reshape(operator)
    for operator in ("EXPAND_DIMS", "PACK", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")
]
