"""Keeps values within the range of 16-bit floats, and the float32 result as it is.

A power of two scales a float exactly, and most arithmetic commutes with it:

    mean((x * 2**-j) ** 2) * 2**(2 * j) == mean(x ** 2)

So connected tensors that overflow are each stored times a power of two, which is taken out again
at the first result that fits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.walk import reachable
from circlepass.ops.constants import real_values, uniform_value
from circlepass.ops.table import (
    BOUNDS,
    COPIES,
    LINEAR,
    PADS,
    POOLS,
    RESIZES,
    SELECTS,
    SUMS,
    position_of,
)
from circlepass.rewrite import Context, Operand, known, model_pass, op, require
from circlepass.rewrite.inline import reapplied

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).smallest_normal)
# Other inputs go further than the samples, so a peak counts from a quarter of the range.
TOO_LARGE, ROOMY = 2.0**14, 2.0**13
FAINT = 2.0**-7  # with a lower peak, most elements fall below the normal 16-bit floats
MAX_STEP = 14  # a factor of 2**14, or its inverse, is itself a normal 16-bit float
MASKED = -30_000.0

# f(x * s) == f(x) * s**degree, where all float operands are scaled alike.
_LINEAR_IN_ALL = COPIES | PADS | POOLS | RESIZES | SELECTS | SUMS | BOUNDS
_LINEAR_IN_ALL |= {"MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "CUMSUM"}
_LINEAR_IN_ALL |= {"RELU", "LEAKY_RELU", "ABS", "NEG"}
_DEGREES = dict.fromkeys(_LINEAR_IN_ALL, 1.0)
_DEGREES |= {"SQUARE": 2, "SQUARED_DIFFERENCE": 2, "SQRT": 0.5, "RSQRT": -0.5}


@model_pass()
def fit_float16(model: Model, ctx: Context) -> None:
    """Rescale or clamp what would overflow 16-bit floats, and keep the float32 result.

    Tensors that grow too large on the samples, such as the squares in a norm, are computed times
    a power of two. A mask's huge factor becomes several, since 0 times infinity is NaN. Where a
    mask hides a whole row from SOFTMAX, the row is clamped. Without `--inputs`, the samples are
    generated.
    """
    graph = model.main
    floats = [v for node in graph.nodes for v in node.outputs if _is_measurable(v)]
    peaks = ctx.largest(graph.inputs + floats, op.ABS) if floats else {}
    _clamp_hidden_rows(graph, peaks, ctx)
    for nodes in _regions(graph, peaks):
        with ctx.attempt(nodes[0]):
            ctx.replace(nodes[-1], _Region(nodes, peaks).replacements())
    for node in graph.nodes:
        if node.op == "MUL" and node.output.type.dtype == "FLOAT32":
            with ctx.attempt(node):
                _split_factor(node, ctx)


def _is_measurable(value: Value) -> bool:
    return value.type.dtype == "FLOAT32" and 0 not in value.shape and real_values(value) is None


def _regions(graph: Graph, peaks: Mapping[Value, float]) -> Iterator[list[Node]]:
    """The operators around each connected set of tensors that overflow, in order."""
    large = {value for value, peak in peaks.items() if peak > TOO_LARGE}
    order = {node: place for place, node in enumerate(graph.nodes)}

    def neighbours(node: Node) -> list[Node]:
        touched = large.intersection((*node.operands, *node.outputs))
        return [each for v in touched for each in (v.producer, *v.users) if each in order]

    seen: set[Node] = set()
    for node in order:
        if node not in seen and neighbours(node):
            region = sorted(reachable([node], neighbours), key=order.__getitem__)
            seen.update(region)
            yield region


class _Scaled(NamedTuple):
    """A tensor whose true value is `term * 2**exponent`."""

    term: Operand
    exponent: int


class _Region:
    def __init__(self, nodes: list[Node], peaks: Mapping[Value, float]) -> None:
        self.nodes, self.peaks = nodes, peaks
        self.scaled: dict[Value, _Scaled] = {}
        self._terms: dict[tuple[Value, int], Operand] = {}

    def replacements(self) -> dict[Value, Operand]:
        """For the results that others read, at their true size."""
        for node in self.nodes:
            self._rescale(node)
        inside = set(self.nodes)
        leaving = [
            value for value in self.scaled if not inside.issuperset(value.users) or value.is_output
        ]
        require(leaving and max(map(self._peak, leaving)) <= TOO_LARGE, "an output is too large")
        return {value: self._at(value, 0) for value in leaving}

    def _rescale(self, node: Node) -> None:
        require(
            node.activation in ("NONE", "RELU"), f"its {node.activation} clamps at fixed numbers"
        )
        needed = max(map(self._least_exponent, node.outputs))
        exponents, result = self._exponents(node, needed)
        require(result >= needed, "it overflows because its operand is tiny")
        operands = [
            self._at(value, exponents[position]) if value and position in exponents else value
            for position, value in enumerate(node.inputs)
        ]
        for position, value in enumerate(node.inputs):
            require(position in exponents or value not in self.scaled, "its weights are too large")
        term = reapplied(node, *operands).typed(*(value.type for value in node.outputs))
        self.scaled |= {v: _Scaled(part, result) for v, part in zip(node.outputs, term.results())}

    def _exponents(self, node: Node, needed: int) -> tuple[dict[int, int], int]:
        """Of the operands that are scaled, by position, and of the result."""
        has = {i: self._exponent(v) for i, v in enumerate(node.inputs) if v and v.type.is_float}
        if node.op in LINEAR:
            x, bias = (position_of(node.op, name) for name in ("x", "bias"))
            exponent = max(has[x], needed)
            return dict.fromkeys(has.keys() & {x, bias}, exponent), exponent
        if node.op in ("MUL", "BATCH_MATMUL", "DIV") and node.input(0) is not node.input(1):
            total = has[0] - has[1] if node.op == "DIV" else has[0] + has[1]
            sizes = [math.ldexp(self._peak(node.input(i)), -has[i]) for i in (0, 1)]
            has[int(node.op != "DIV" and sizes[1] > sizes[0])] += max(needed - total, 0)
            return has, max(total, needed)
        degree = _degree(node)
        has = {0: has[0]} if node.op == "POW" else has
        exponent = max(*has.values(), math.ceil(needed / degree) if degree > 0 else 0)
        exponent += exponent % 2 if degree % 1 else 0
        return dict.fromkeys(has, exponent), round(exponent * degree)

    def _peak(self, value: Value) -> float:
        array = real_values(value)
        peak = self.peaks.get(value, 0.0) if array is None else float(np.abs(array).max(initial=0))
        require(peak < 2.0**64, "it holds a mask, or infinity")
        return peak

    def _least_exponent(self, value: Value) -> int:
        peak = self._peak(value)
        exponent = math.ceil(math.log2(max(peak, SMALLEST) / ROOMY))
        return exponent if peak > TOO_LARGE else min(exponent, 0)

    def _exponent(self, value: Value) -> int:
        if value in self.scaled:
            return self.scaled[value].exponent
        exponent = max(self._least_exponent(value), 0)
        require(not exponent or real_values(value) is not None, "an input is too large already")
        return exponent

    def _at(self, value: Value, exponent: int) -> Operand:
        """The value times 2**-exponent."""
        if (value, exponent) not in self._terms:
            self._terms[value, exponent] = self._term_at(value, exponent)
        return self._terms[value, exponent]

    def _term_at(self, value: Value, exponent: int) -> Operand:
        term, own = self.scaled.get(value, _Scaled(value, 0))
        if exponent and (array := real_values(value)) is not None:
            return Value.constant(np.ldexp(array, -exponent))
        is_faint = 0 < math.ldexp(self._peak(value), -exponent) < FAINT
        require(exponent <= max(own, 0) or not is_faint, "a small operand would lose its precision")
        return _times(term, own - exponent)


def _degree(node: Node) -> float:
    if node.op in ("MUL", "BATCH_MATMUL"):
        return 2
    if node.op == "POW" and (power := uniform_value(node.input(1))) in (0.5, -0.5, 2, 3):
        return float(power)
    return known(_DEGREES.get(node.op), f"no factor passes through {node.op}")


def _times(term: Operand, exponent: int) -> Operand:
    while exponent:
        step = max(-MAX_STEP, min(exponent, MAX_STEP))
        term, exponent = op.MUL(term, 2.0**step), exponent - step
    return term


def _split_factor(node: Node, ctx: Context) -> None:
    """The product may still overflow, which a mask is meant to, but 0 stays 0."""
    for x, constant in (node.operands, node.operands[::-1]):
        factor = real_values(constant)
        peak = 0.0 if factor is None else float(np.abs(factor).max(initial=0))
        if factor is not None and LARGEST < peak < math.inf and node.activation == "NONE":
            exponent = math.ceil(math.log2(peak / LARGEST))
            rest = np.ldexp(factor, -exponent)
            require((np.abs(rest[factor != 0]) >= SMALLEST).all(), "its factors differ too much")
            ctx.replace(node, {node.output: _times(op.MUL(x, rest), exponent)})
            return


def _clamp_hidden_rows(graph: Graph, peaks: Mapping[Value, float], ctx: Context) -> None:
    """In float32 a huge mask swallows the scores, and a row that it hides whole comes out even. In
    16 bits that row is minus infinity, and comes out as NaN."""
    masked = [n for n in graph.nodes if n.op == "SOFTMAX" and peaks.get(n.input(0), 0) > LARGEST]
    scores = [node.input(0) for node in masked]

    def depth(x: Value) -> Operand:
        return op.NEG(op.REDUCE_MAX(x, [-1]))

    def change(x: Value) -> Operand:
        return op.ABS(op.SOFTMAX(op.MAXIMUM(x, MASKED)) - op.SOFTMAX(x))

    depths = ctx.largest(scores, depth) if scores else {}
    hidden = [x for x in scores if LARGEST < depths.get(x, 0) < math.inf]
    changes = ctx.largest(hidden, change) if hidden else {}
    for node, x in zip(masked, scores):
        if x in changes:
            with ctx.attempt(node):
                require(changes[x] == 0, "a clamp would change the rows that its mask hides")
                ctx.replace(node, {node.output: reapplied(node, op.MAXIMUM(x, MASKED))})
