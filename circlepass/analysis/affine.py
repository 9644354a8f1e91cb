"""Reduces arithmetic to one form, however it is spelt.

A form is a polynomial with constant coefficients. Its atoms are matrix products with constant
weights, activations of other forms, and leaves. So `z*h + (1-z)*n` and `(h-n)*z + n` are one form,
and so are a bias inside FULLY_CONNECTED and one that is added after a SPLIT.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from circlepass.analysis.linear import Matrices, Matrix
from circlepass.analysis.tracing.elements import (
    MAX_TRACED_SIZE,
    Elements,
    Tracer,
    filled_with,
    is_plain,
)
from circlepass.ir import Array, Node, Value
from circlepass.ops.rounding import MAX_ADDEND
from circlepass.ops.table import CLAMPS

MAX_DEPTH = 64
MAX_TERMS = 32
ROUNDING = 2e-7  # of float32: 6 times its nearest number to 1/6 counts as 1
HALF_ROUNDING = 1e-3  # of float16, in which that product is 0.9998

CURVES = frozenset({"TANH", "LOGISTIC", "ELU", "GELU", "HARD_SWISH"})
ACTIVATIONS = CURVES | CLAMPS.keys() | {"MINIMUM", "MAXIMUM"}
ARITHMETIC = frozenset({"ADD", "SUB", "MUL", "DIV", "NEG", "ADD_N"})
PRODUCTS = frozenset({"FULLY_CONNECTED", "BATCH_MATMUL"})
EXPANDED = ACTIVATIONS | ARITHMETIC | PRODUCTS


@dataclass(frozen=True, eq=False)
class Product:
    """`input @ matrix[rows].T`"""

    matrix: Matrix
    rows: Array
    input: Elements


@dataclass(frozen=True, eq=False)
class Activated:
    name: str  # one of CURVES, or CLIP; with two bounds a CLIP is scaled to 0 and about 1
    argument: Form
    source: Elements | None = None  # the tensor that holds what was activated, if one does
    bounds: tuple[float, float] = (-math.inf, math.inf)
    serial: int = field(default_factory=count().__next__)  # an order that is the same in every run


Atom = Elements | Product | Activated
Monomial = tuple[Atom, ...]


class Form:
    """A coefficient is a scalar, a row or a matrix: the smallest that holds it."""

    def __init__(self, terms: Iterable[tuple[Monomial, Array]] = ()) -> None:
        sums: dict[Monomial, Array] = {}
        for monomial, factor in terms:
            sums[monomial] = sums[monomial] + factor if monomial in sums else factor
        self.terms = {key: _smallest(factor) for key, factor in sums.items() if factor.any()}

    @staticmethod
    def of(item: Atom | Array | float) -> Form:
        if isinstance(item, Atom):
            return Form([((item,), np.array(1.0))])
        return Form([((), np.asarray(item, np.float64))])

    def __add__(self, other: Form) -> Form:
        return Form([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: Form) -> Form:
        return self + other * Form.of(-1.0)

    def __mul__(self, other: Form) -> Form:
        return Form(
            (tuple(sorted(first + second, key=hash)), a * b)
            for first, a in self.terms.items()
            for second, b in other.terms.items()
        )

    def equals(self, other: Form) -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            np.array_equal(factor, other.terms[key]) for key, factor in self.terms.items()
        )

    @property
    def offset(self) -> Array:
        return self.terms.get((), np.array(0.0))

    @property
    def constant(self) -> Array | None:
        return None if self.terms.keys() - {()} else self.offset

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @property
    def leaf(self) -> Elements | None:
        """The elements, if the form is nothing else."""
        atom = next(iter(self.atoms), None)
        return atom if isinstance(atom, Elements) and self.equals(Form.of(atom)) else None

    def split(self, atom: Atom) -> tuple[Form, Form]:
        """(a, b) such that the form is a + atom * b."""
        rest, factors = [], []
        for monomial, factor in self.terms.items():
            if atom in monomial:
                at = monomial.index(atom)
                factors.append((monomial[:at] + monomial[at + 1 :], factor))
            else:
                rest.append((monomial, factor))
        return Form(rest), Form(factors)


def _smallest(factor: Array) -> Array:
    while factor.ndim and (factor == factor[0]).all():
        factor = factor[0]
    if factor.ndim == 0 and abs(abs(factor) - 1) < ROUNDING:
        factor = np.sign(factor)
    return np.asarray(factor)


def clipped(form: Form, low: float, high: float, source: Elements | None = None) -> Form | None:
    inner = next(iter(form.atoms), None)
    if isinstance(inner, Activated) and inner.name == "CLIP" and form.equals(Form.of(inner)):
        form, source = inner.argument, inner.source
        low, high = max(low, inner.bounds[0]), min(high, inner.bounds[1])
    if not low < high:
        return None
    if math.isinf(high - low):
        return Form.of(Activated("CLIP", form, source, (low, high)))
    unit = Activated("CLIP", (form - Form.of(low)) * Form.of(1 / (high - low)), source, (0.0, 1.0))
    return Form.of(unit) * Form.of(high - low) + Form.of(low)


def _with_top_inside(form: Form) -> Form:
    """A unit clip times nearly 1 as one atom, so that it still has the place of a gate."""
    atom = next(iter(form.atoms), None)
    if not isinstance(atom, Activated) or atom.bounds != (0, 1) or list(form.terms) != [(atom,)]:
        return form
    top = form.terms[atom,]
    if top.ndim or not 0 < abs(top - 1) < HALF_ROUNDING:
        return form
    return Form.of(Activated("CLIP", atom.argument * Form.of(top), atom.source, (0.0, float(top))))


class Forms:
    """The forms of one graph's values.

    `outer` maps inputs of a loop's body to the values that they always hold. Expansion stops at
    `cuts`, and at `factor_cuts` where they are multiplied: unrolled steps would go on for ever.
    """

    def __init__(
        self,
        tracer: Tracer,
        outer: Mapping[Value, Value] | None = None,
        cuts: Container[Value] = (),
        factor_cuts: Container[Value] = (),
    ) -> None:
        self.tracer = tracer
        self._outer, self._cuts, self._factor_cuts = outer or {}, cuts, factor_cuts
        self._matrices = Matrices(tracer, self._outer)
        self._known: dict[Elements, Form] = {}
        self._depth = 0

    def of(self, elements: Elements) -> Form:
        """The form, which is a leaf at a cut."""
        origin = self.tracer.origin(elements)
        return Form.of(origin) if origin.value in self._cuts else self.expanded(origin)

    def expanded(self, elements: Elements) -> Form:
        """The form of what computes the elements, also at a cut."""
        origin = self.tracer.origin(elements)
        if origin not in self._known:
            self._depth += 1
            with np.errstate(all="ignore"):
                form = self._expand(origin) if self._depth < MAX_DEPTH else None
            self._depth -= 1
            self._known[origin] = form if form and len(form.terms) < MAX_TERMS else Form.of(origin)
        return self._known[origin]

    def _expand(self, elements: Elements) -> Form | None:
        value, node = elements.value, elements.value.producer
        outer = self._outer.get(value, value)
        if value.type.dtype != "FLOAT32" or self.tracer.size(outer) != self.tracer.size(value):
            return None
        numbers = self.tracer.numbers(Elements(outer, elements.index))
        if numbers is not None:
            return Form.of(numbers) if np.isfinite(numbers).all() else None
        if node is None or not is_plain(node) or node.options.get("approximate"):
            return None
        if node.op in PRODUCTS:
            form = self._product(node, elements)
        elif node.op in ARITHMETIC or node.op in ACTIVATIONS:
            form = self._elementwise(node, elements)
        else:
            return None
        if form is None or node.activation == "NONE":
            return form and _with_top_inside(form)
        # The kernels of these operators ignore a fused TANH or SIGN_BIT, or refuse it.
        return clipped(form, *CLAMPS[node.activation]) if node.activation in CLAMPS else None

    def _elementwise(self, node: Node, elements: Elements) -> Form | None:
        parts = [self._operand(elements, operand) for operand in node.operands]
        origins = [self.tracer.origin(part) for part in parts if part is not None]
        if len(origins) != len(parts):
            return None
        first, *others = (
            Form.of(each) if node.op == "MUL" and each.value in self._factor_cuts else self.of(each)
            for each in origins
        )
        if node.op in CURVES:
            return Form.of(Activated(node.op, first, origins[0]))
        if node.op in CLAMPS:
            return clipped(first, *CLAMPS[node.op], origins[0])
        if node.op in ("MINIMUM", "MAXIMUM"):
            return _bounded(node.op, [first, *others], origins)
        is_sum = node.op in ("ADD", "SUB", "ADD_N")
        if is_sum and any(np.abs(form.offset).max() > MAX_ADDEND for form in (first, *others)):
            return None  # it rounds its operand, which no form says
        return _arithmetic(node.op, first, others)

    def _operand(self, elements: Elements, operand: Value) -> Elements | None:
        if operand.type.unknown_dims and filled_with(operand) is not None:  # of any shape that fits
            return Elements(operand, np.zeros_like(elements.index))
        return self.tracer.broadcast(elements, operand)

    def _product(self, node: Node, elements: Elements) -> Form | None:
        matrix, x = self._matrices.of(node), node.input(0)
        if matrix is None or x.type.dtype != "FLOAT32" or self.tracer.size(x) > MAX_TRACED_SIZE:
            return None
        units, depth = matrix.shape
        samples, rows = np.divmod(elements.index, units)
        is_grid = (samples == samples[:, :1]).all() and (rows == rows[:1]).all()
        if not is_grid or self.tracer.size(x) * units != self.tracer.size(node.output) * depth:
            return None
        read = Elements(x, samples[:, :1] * depth + np.arange(depth))
        form, bias = Form.of(Product(matrix, rows[0], read)), node.optional_input(2)
        if bias is None:
            return form
        return form + self.of(Elements(bias, rows)) if bias.type.size == units else None


def _bounded(op: str, forms: list[Form], origins: list[Elements]) -> Form | None:
    for form, other, origin in zip(forms, forms[::-1], origins):
        if other.constant is not None and other.constant.ndim == 0:
            bound = float(other.constant)
            low, high = (bound, math.inf) if op == "MAXIMUM" else (-math.inf, bound)
            return clipped(form, low, high, origin)
    return None


def _arithmetic(op: str, first: Form, others: list[Form]) -> Form | None:
    if op == "NEG":
        return Form() - first
    if op == "SUB":
        return first - others[0]
    if op == "MUL":
        return first * others[0]
    if op == "DIV":
        divisor = others[0].constant
        return first * Form.of(1 / divisor) if divisor is not None and divisor.all() else None
    return sum(others, first)
