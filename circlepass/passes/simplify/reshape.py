"""Reshapes that change nothing, and chains of them."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.rewrite import Term, op, require, rule


@rule(lambda x: op.RESHAPE(x, ...))
def remove_unnecessary_reshape(x: Value, out: Value) -> Value:
    """Drop a RESHAPE whose result has the type of its input, and shorten chains of RESHAPEs."""
    require(x.type == out.type, "the shape or quantisation changes")
    require(x.type.unknown_dims <= 1, "several unknown dimensions could trade sizes")
    return x


@remove_unnecessary_reshape.also(
    lambda x, inner: op.RESHAPE(inner @ op.RESHAPE(x, ...), ...), shared=True, quantized=True
)
def _skip_inner_reshape(x: Value, inner: Value, node: Node, out: Value) -> Term:
    require(x.type.quant == inner.type.quant == out.type.quant, "the quantisation changes")
    require(not x.is_variable and x.type.sparsity is None, "its input is a variable or sparse")
    return op.RESHAPE(x, *_target(node), new_shape=node.options["new_shape"]).typed(out.type)


def _target(node: Node) -> list[Value | list[int]]:
    """The shape operand. The one-input form gets one, since some consumers need it."""
    operand, option = node.optional_input(1), node.options["new_shape"]
    if operand is None and option and option != (0,):
        return [list(option)]
    require(operand is not None or node.output.shape == (), "it has no shape")
    return [[] if operand is None else operand]
