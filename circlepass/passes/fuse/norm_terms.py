"""Builds the operators and the composite that stand for a norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlepass.analysis.strides.constants import trimmed
from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import LAYOUT
from circlepass.passes.fuse.precision import as_float32
from circlepass.passes.fuse.standardize import Norm
from circlepass.rewrite import Operand, Term, build_graph, composite, op, require
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import reapplied
from circlepass.rewrite.match import Matcher
from circlepass.rewrite.terms import Apply, Var


def input_of(norm: Norm) -> Operand:
    return reshaped(norm.x, norm.result.shape) if norm.needs_reshape else norm.x


def epsilon_of(norm: Norm) -> float:
    return float(np.float32(norm.spread.epsilon))


def over_axes(array: Array, norm: Norm) -> Array:
    """Gamma or beta with a number for each place along the normalised axes."""
    shape = norm.result.shape
    sizes = [size if i in norm.axes and size != UNKNOWN else 1 for i, size in enumerate(shape)]
    return as_float32(np.atleast_1d(trimmed(array * np.ones(sizes))))


def shortest_form(norm: Norm) -> Term:
    """The norm as plain operators, on the graph's own constants where those serve."""
    gamma, beta = (_as_stored(array, norm) for array in (norm.gamma, norm.beta))
    last = _spelled_out(norm, input_of(norm), gamma, beta)
    return op(last.op)(*last.operands, fused_activation_function=norm.activation)


def _shortest_pattern(x: Term, d: Term, axes: Term) -> Term:
    mean = op.MEAN(x, axes, keep_dims=True)

    def scaled(numerator: Term, squares: Term) -> Term:
        spread = op.MEAN(squares, axes, keep_dims=True) + Var("epsilon")
        return numerator * op.RSQRT(spread) | numerator / op.SQRT(spread)

    return scaled(d @ (x - mean), op.SQUARED_DIFFERENCE(x, mean)) | scaled(d, d * d | op.SQUARE(d))


def is_shortest(root: Node) -> bool:
    """A quick look that spares the default pipeline the reading of norms it cannot shorten."""
    users = root.output.users
    if len(users) != 1 or not users[0].outputs:
        return False
    bound = next(Matcher().match(_SHORTEST, users[0].output, {}), None)
    if bound is None:
        return False
    # What is squared is the source, or its difference from one MEAN; neither lies behind a view.
    value = bound[_NUMERATOR]
    if difference := value.made_by("SUB"):
        value, centre = difference.operands
        return bool(centre.made_by("MEAN")) and not value.made_by(*LAYOUT)
    return not value.made_by(*LAYOUT)


_NUMERATOR = Var("d")
_SHORTEST = _shortest_pattern(Var("x"), _NUMERATOR, Var("axes"))


def _as_stored(array: Array, norm: Norm) -> Operand:
    """Keeps float16 constants small, and shared ones shared."""
    for value in (value for node in norm.nodes for value in node.operands):
        fits = value.type.dtype == "FLOAT32" and value.type.rank <= norm.rank
        own = real_values(value) if fits else None
        if own is not None and own.size == array.size and np.array_equal(trimmed(own), array):
            return value
    return as_float32(array)


def _spelled_out(norm: Norm, x: Operand, gamma: Operand, beta: Operand) -> Apply:
    """A gamma of ones and a beta of zeros cost no operator."""
    axes = list(norm.axes)
    if norm.spread.centred:
        x = op.SUB(x, op.MEAN(x, axes, keep_dims=True))
    square = op.MEAN(op.MUL(x, x), axes, keep_dims=True)
    result = op.MUL(x, op.RSQRT(square + epsilon_of(norm) if norm.spread.epsilon else square))
    result = result * gamma if (norm.gamma != 1).any() else result
    return result + beta if norm.beta.any() else result


def as_composite(
    name: str, norm: Norm, constants: Sequence[Array], attributes: dict[str, Any], version: int = 0
) -> Term:
    """The composite on x, gamma and, if it is given, beta."""
    x = input_of(norm)
    inner = Value(x.type, "x")
    parameters = [Value(Value.constant(a).type, n) for a, n in zip(constants, ("gamma", "beta"))]
    if norm.is_quantised:
        body = _copied(norm, inner)
    else:
        # An instance norm gets flat constants, also where its channels come first.
        later = norm.rank - 1 - attributes.get("channel_axis", norm.rank - 1)
        shaped = [reshaped(each, each.shape + (1,) * later) for each in parameters]
        body = _spelled_out(norm, inner, shaped[0], shaped[-1])
    decomposition = build_graph([inner, *parameters], [body], name)
    attributes = attributes | {"epsilon": epsilon_of(norm)}
    return composite(name, [x, *constants], decomposition, attributes, version)


def _copied(norm: Norm, inner: Value) -> Operand:
    """A quantised norm's own operators: each of their roundings is part of its result."""
    terms: dict[Value | None, Operand] = {
        norm.x: reshaped(inner, norm.x.shape) if norm.needs_reshape else inner
    }
    for node in norm.nodes:
        is_closed = all(value in terms or value.is_constant for value in node.operands)
        require(is_closed, "it reads its input in two types")
        operands = [terms.get(value, value) for value in node.inputs]
        terms[node.output] = reapplied(node, *operands).typed(node.output.type)
    return terms[norm.result]
