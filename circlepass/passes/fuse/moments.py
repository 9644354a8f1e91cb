"""Reads values as polynomials in the statistics of one source, so that spellings do not matter.

With the mean m over the reduced axes, the source is d + m. Every value of a norm is then a
polynomial in d, m, the variance v and one inverse root r, with constants for coefficients:
mean(x * x) - m * m comes out as v, and x * r - m * r as d * r.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from circlepass.analysis.strides.chains import extended
from circlepass.analysis.strides.constants import carried, compact
from circlepass.analysis.strides.views import (
    Axes,
    Runs,
    View,
    broadcast,
    covered,
    length,
    repeating,
    stretched_axes,
)
from circlepass.analysis.tracing.sizes import computed_sizes
from circlepass.ir import Array, Node, Value
from circlepass.ir.dims import Dims, Open, symbolic
from circlepass.ops.constants import real_values
from circlepass.ops.indexing import reduced_axes
from circlepass.ops.rounding import MAX_ADDEND
from circlepass.ops.table import CONVERSIONS, FUSED_CLAMPS, LAYOUT, has_effects
from circlepass.passes.fuse.precision import TINY, added, multiplied, require_small
from circlepass.rewrite import Declined, known, require

T = TypeVar("T")
Powers = tuple[int, int, int, int]  # of d, m, v and r
Polynomial = dict[Powers, Array]

ONE, D, M, V, R = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)
DR, MR, _MM, _ROOT = (1, 0, 0, 1), (0, 1, 0, 1), (0, 2, 0, 0), (0, 0, 0, -1)
ROUNDING = 1e-6  # of constants such as 1 / n, stored as float32
MAX_DEPTH = 32
MAX_TERMS = 8
_UNIT = np.ones(())
_STRETCHED = "a constant inside it could stretch an open axis"


class Spread(NamedTuple):
    """r = 1 / sqrt(max(mean square, floor) + epsilon), of d if `centred`, else of the source."""

    centred: bool
    epsilon: float
    floor: float


class Form(NamedTuple):
    terms: Polynomial
    axes: Axes
    reduced: Runs | None = None  # the part of the source that m and v are taken over
    spread: Spread | None = None
    floor: float = 0.0  # a mean square that is held above this; only a root may read it
    activation: str = "NONE"  # applied last; nothing may read such a form
    stretched: frozenset[int] = frozenset()  # open axes that a constant makes longer if they are 1

    def number(self, powers: Powers) -> float:
        array = self.terms.get(powers)
        require(array is None or array.size == 1, "a statistic is weighted unevenly")
        return 0.0 if array is None else float(array.item())

    def mean_square(self) -> tuple[float, bool] | None:
        """The factor k, and True for k * v or False for k * (v + m * m), plus any epsilon."""
        if V not in self.terms or not self.terms.keys() <= {V, _MM, ONE}:
            return None
        factor, centred = self.number(V), _MM not in self.terms
        is_even = centred or math.isclose(factor, self.number(_MM), rel_tol=ROUNDING)
        return (factor, centred) if is_even and factor > 0 and self.number(ONE) >= 0 else None


class Moments:
    """The forms of the values that follow from a source. `form` declines for any other value."""

    def __init__(self, source: Value) -> None:
        require(0 not in source.shape, "its input has no size")
        self.source, self.view = source, View.of(symbolic(source.shape))
        self.forms = {source: Form({D: _UNIT, M: _UNIT}, self.view.axes() or ())}
        self._depth = 0

    def form(self, value: Value) -> Form:
        if value not in self.forms:
            require(self._depth < MAX_DEPTH, "it is too long for a norm")
            self._depth += 1
            try:
                self.forms[value] = self._read(value)
            finally:
                self._depth -= 1
        return self.forms[value]

    def is_whole(self, form: Form) -> bool:
        """Whether it has an element for each of the source's."""
        return covered(*form.axes) == self.view.runs

    def _read(self, value: Value) -> Form:
        require(value.type.ranked, "a tensor has an unknown rank")
        require(
            value.type.dtype == "FLOAT32" or value.type.quant or value.is_constant,
            "it is not float32",
        )
        if (array := real_values(value)) is not None:
            require(array.size and np.isfinite(array).all(), "a constant is not finite")
            terms = {ONE: compact(array).astype(float)} if array.any() else {}
            return Form(terms, repeating(array.shape))
        node = known(value.producer, "it reads a second input")
        require(not has_effects(node), f"{node.op} has effects or reads a variable")
        form = self._apply(node)
        return form if node.activation == "NONE" else _activated(form, node.activation)

    def _operand(self, node: Node, position: int = 0, floored: bool = False) -> Form:
        return self._plain(node.input(position), floored)

    def _plain(self, value: Value, floored: bool = False) -> Form:
        form = self.form(value)
        require(form.activation == "NONE", f"there is a {form.activation} inside it")
        require(floored or not form.floor, "its variance is clamped")
        return form

    def _apply(self, node: Node) -> Form:
        if squared := squared_operand(node):
            return _power(self._plain(squared), 2)
        if node.op in _BINARY:
            return _BINARY[node.op](self._operand(node), self._operand(node, 1))
        if node.op in ("MEAN", "SUM"):
            return self._reduced(node)
        if node.op in LAYOUT:
            return self._moved(node)
        if (exponent := exponent_of(node)) is not None:
            return _power(self._operand(node, floored=abs(exponent) == 0.5), exponent)
        if node.op in CONVERSIONS:
            return self._operand(node)
        if node.op == "NEG":
            return _scaled(self._operand(node), -1)
        if node.op == "RELU":
            return _activated(self._operand(node), "RELU")
        require(node.op in ("FILL", "BROADCAST_TO"), f"{node.op} is no part of a norm")
        form = self._operand(node, 1 if node.op == "FILL" else 0)
        sizes = self._target(node, 0 if node.op == "FILL" else 1)
        return _joined(form, Form({}, repeating(sizes)), form.terms)

    def _reduced(self, node: Node) -> Form:
        form, axes = self._operand(node), known(reduced_axes(node), "its axes are not constant")
        require(not form.stretched, _STRETCHED)
        part = covered(*(form.axes[axis] for axis in axes))
        require(part and self.is_whole(form), "it reduces only a statistic")
        require(form.reduced in (None, part), "its means reduce different axes")
        count = 1 if node.op == "MEAN" else length(part)
        if isinstance(count, Open):
            raise Declined("it sums over an open dimension")
        terms: Polynomial = {}
        for d, m, v, r in form.terms:
            require(d <= 2, "it takes a higher moment")
            weight = form.number((d, m, v, r))
            if d != 1:  # the mean of d is 0, as long as all of it has one weight
                _accumulate(terms, (0, m, v + d // 2, r), _UNIT * count * weight)
        kept = [() if i in axes else axis for i, axis in enumerate(form.axes)]
        if not node.options["keep_dims"]:
            kept = [axis for i, axis in enumerate(kept) if i not in axes]
        return form._replace(terms=terms, axes=tuple(kept), reduced=part)

    def _moved(self, node: Node) -> Form:
        form = self._operand(node, floored=True)
        require(not form.stretched, _STRETCHED)
        is_unclear = node.op == "RESHAPE" and node.output.type.unknown_dims > 1
        shape = self._target(node, 1) if is_unclear else None
        view = extended(View.along(self.view.source, form.axes), node, shape)
        axes = known(view, f"{node.op} has an unclear size or order").axes()
        terms = {
            powers: known(carried(array, [node]), "a constant does not follow the layout")
            for powers, array in form.terms.items()
        }
        return form._replace(terms=terms, axes=known(axes, "a RESHAPE mixes the axes"))

    def _target(self, node: Node, position: int) -> Dims:
        if node.output.type.is_static:
            return node.output.shape
        operand = known(node.optional_input(position), "a shape is missing")
        sizes = known(computed_sizes(operand, self._dims), "a shape comes from elsewhere")
        return tuple(sizes.ravel().tolist())

    def _dims(self, value: Value) -> Dims:
        form = self.form(value)
        require(not form.stretched, _STRETCHED)
        return tuple(map(length, form.axes))


def exponent_of(node: Node) -> float | None:
    if node.op == "POW":
        array = real_values(node.input(1))
        is_number = array is not None and array.size == 1 and array.ndim <= node.input(0).type.rank
        return float(array.item()) if array is not None and is_number else None
    return {"SQUARE": 2.0, "SQRT": 0.5, "RSQRT": -0.5}.get(node.op)


def squared_operand(node: Node) -> Value | None:
    """The x of x * x or x ** 2, also from behind an ABS, as p-norms are written."""
    if exponent_of(node) == 2:
        return _without_abs(node.input(0))
    if node.op != "MUL":
        return None
    first, second = map(_without_abs, node.operands)
    is_alike = (first is node.input(0)) == (second is node.input(1))  # not x * abs(x)
    return first if first is second and is_alike else None


def _without_abs(value: Value) -> Value:
    node = value.made_by("ABS")
    return value if node is None or has_effects(node) or value.type.quant else node.input(0)


def _accumulate(terms: Polynomial, powers: Powers, array: Array) -> None:
    if powers not in terms:
        terms[powers] = array
    elif powers == ONE:  # an epsilon or a beta, of which no part is only rounding
        require_small(terms[ONE], MAX_ADDEND)
        terms[ONE] = added(terms[ONE], array)
        if not terms[ONE].any():
            del terms[ONE]
    elif (np.abs(total := terms[powers] + array) <= ROUNDING * np.abs(array)).all():
        del terms[powers]
    else:
        terms[powers] = np.asarray(total)


def _either(a: T | None, b: T | None, reason: str) -> T | None:
    require(a is None or b is None or a == b, reason)
    return b if a is None else a


def _joined(a: Form, b: Form, terms: Polynomial) -> Form:
    require(len(terms) <= MAX_TERMS, "it is too long for a norm")
    reduced = _either(a.reduced, b.reduced, "its means reduce different axes")
    spread = _either(a.spread, b.spread, "it takes two different roots")
    axes = known(broadcast(a.axes, b.axes), "a statistic is broadcast along another axis")
    stretched = a.stretched | b.stretched | stretched_axes(a.axes, b.axes)
    return Form(terms, axes, reduced, spread, stretched=stretched)


def _scaled(form: Form, factor: float) -> Form:
    return form._replace(terms={p: np.asarray(a * factor) for p, a in form.terms.items()})


def _sum(a: Form, b: Form) -> Form:
    a, b = (b, a) if a.terms.keys() <= {ONE} else (a, b)  # a bare constant is the later addend
    joined = _joined(a, b, dict(a.terms))
    for powers, array in b.terms.items():
        _accumulate(joined.terms, powers, array)
    return joined


def _product(a: Form, b: Form) -> Form:
    joined = _joined(a, b, {})
    require(len(a.terms) * len(b.terms) <= MAX_TERMS, "it is too long for a norm")
    for p, first in a.terms.items():
        for q, second in b.terms.items():
            powers = p[0] + q[0], p[1] + q[1], p[2] + q[2], p[3] + q[3]
            _accumulate(joined.terms, powers, multiplied(first, second))
    if ONE in joined.terms and len(joined.terms) > 1:  # an addend has moved past a factor
        require_small(joined.terms[ONE])
    return joined


def _power(form: Form, exponent: float) -> Form:
    if exponent == 2:
        return _product(form, form)
    if exponent == -1:
        is_single = len(form.terms) == 1 and form.terms.keys() <= {ONE, R, _ROOT}
        require(is_single, "it divides by other than a root, as where epsilon is outside the root")
        ((powers, array),) = form.terms.items()
        require(array.all(), "it divides by 0")
        return form._replace(terms={(0, 0, 0, -powers[3]): np.asarray(1 / array)})
    require(abs(exponent) == 0.5, "POW is no part of a norm")
    factor, centred = known(form.mean_square(), "its root is not of a mean square plus epsilon")
    spread = Spread(centred, form.number(ONE) / factor, form.floor)
    require(not 0 < spread.epsilon < TINY, "its epsilon would underflow")
    terms = {R if exponent < 0 else _ROOT: _UNIT * factor**exponent}
    return form._replace(terms=terms, spread=spread, floor=0.0)


def _maximum(a: Form, b: Form) -> Form:
    form, limit = (b, a) if a.terms.keys() <= {ONE} else (a, b)
    require(limit.terms.keys() <= {ONE} and limit.number(ONE) >= 0, "MAXIMUM is no part of a norm")
    joined, number = _joined(a, b, form.terms), limit.number(ONE)
    if form.terms.keys() == {_ROOT} and form.spread and form.spread.epsilon == 0:
        require(form.number(_ROOT) > 0, "MAXIMUM is no part of a norm")
        floor = max(form.spread.floor, (number / form.number(_ROOT)) ** 2)
        return joined._replace(spread=form.spread._replace(floor=floor))
    factor, _ = known(form.mean_square(), "MAXIMUM is no part of a norm")
    return joined._replace(floor=max(0.0, number - form.number(ONE)) / factor)


def _activated(form: Form, activation: str) -> Form:
    require(activation in FUSED_CLAMPS, f"there is a {activation} inside it")
    is_idle = activation == "RELU" and V in form.terms and form.mean_square()
    return form if is_idle else form._replace(activation=activation)


_BINARY: dict[str, Callable[[Form, Form], Form]] = {
    "ADD": _sum,
    "SUB": lambda a, b: _sum(a, _scaled(b, -1)),
    "MUL": _product,
    "DIV": lambda a, b: _product(a, _power(b, -1)),
    "SQUARED_DIFFERENCE": lambda a, b: _power(_sum(a, _scaled(b, -1)), 2),
    "MAXIMUM": _maximum,
}
