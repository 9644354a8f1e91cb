"""Smooth functions of one number, as polynomials in it and in tanh, erf, exp and 1/ of others.

Forms that differ by the order of sums and products, or by sigmoid for tanh, are one formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from circlepass.ir import Array
from circlepass.passes.fuse.precision import require_small
from circlepass.rewrite import require

# A function's name and the sorted terms of its argument, whose coefficients are plain numbers.
Atom: TypeAlias = tuple[str, tuple[Any, ...]]
Monomial: TypeAlias = tuple[Atom, ...]

TOLERANCE = 2e-6  # of a coefficient: room for a few constants rounded to float32
INNER_TOLERANCE = 1e-5  # of one inside tanh or erf, which pass on a fifth of the error at most
MAX_TERMS = 32

erf = np.vectorize(math.erf, otypes=[float])
_X: Atom = ("x", ())
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh, "erf": erf, "exp": np.exp, "inverse": np.reciprocal,
}  # fmt: skip


class Formula:
    """A coefficient is one number, or an array where a constant differs from channel to channel."""

    def __init__(self, terms: Iterable[tuple[Monomial, Any]] = ()) -> None:
        sums: dict[Monomial, Array] = {}
        for monomial, factor in terms:
            if monomial in sums:  # in float32 large terms that cancel leave their rounding behind
                require_small(np.minimum(np.abs(factor), np.abs(sums[monomial])))
            sums[monomial] = np.asarray(sums.get(monomial, 0.0) + factor)
        self.terms = {monomial: factor for monomial, factor in sums.items() if factor.any()}
        require(len(self.terms) <= MAX_TERMS, "it is too long for an activation")

    @staticmethod
    def of(number: Array | float) -> Formula:
        return Formula([((), np.asarray(number, float))])

    def __add__(self, other: Formula) -> Formula:
        return Formula([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: Formula) -> Formula:
        return self + other.times(-1)

    def __mul__(self, other: Formula) -> Formula:
        return Formula(
            (tuple(sorted(first + second)), a * b)
            for first, a in self.terms.items()
            for second, b in other.terms.items()
        )

    def times(self, factor: Array | float) -> Formula:
        return Formula((monomial, own * factor) for monomial, own in self.terms.items())

    @property
    def offset(self) -> Array:
        return self.terms.get((), np.zeros(()))

    @property
    def slope(self) -> Array:
        return self.terms.get((_X,), np.zeros(()))

    @property
    def is_line(self) -> bool:
        return self.terms.keys() <= {(), (_X,)}

    def at(self, x: float) -> Array:
        return np.asarray(_value(self.terms.items(), x))

    def matches(self, other: Formula) -> bool:
        """The same terms, up to the rounding of constants."""
        mine, theirs = (sorted(each.terms.items(), key=lambda t: t[0]) for each in (self, other))
        return _alike(mine, theirs, TOLERANCE)

    def applied(self, name: str) -> Formula:
        """tanh, erf, exp or inverse of the formula."""
        if self.terms.keys() <= {()}:
            return Formula.of(_FUNCTIONS[name](self.offset))
        require(all(f.size == 1 for f in self.terms.values()), "its curve differs by channel")
        terms = sorted((monomial, f.item()) for monomial, f in self.terms.items())
        if name == "inverse" and (exponent := _exponent_plus_one(terms)):
            return exponent.times(-1).logistic().times(1 / terms[0][1])
        # What can stand outside does, so that the argument has one form: tanh and erf are odd.
        lead = terms[0][1]
        divisor = {"exp": 1.0, "inverse": lead}.get(name, math.copysign(1, lead))
        atom = name, tuple((monomial, factor / divisor) for monomial, factor in terms)
        return Formula([((atom,), 1 / divisor)])

    def logistic(self) -> Formula:
        return self.times(0.5).applied("tanh").times(0.5) + Formula.of(0.5)


X = Formula([((_X,), 1.0)])


def _exponent_plus_one(terms: list[tuple[Monomial, float]]) -> Formula | None:
    """The u of c + c * exp(u)."""
    if len(terms) != 2 or terms[0][0] or terms[0][1] != terms[1][1] or len(terms[1][0]) != 1:
        return None
    name, argument = terms[1][0][0]
    return Formula(argument) if name == "exp" else None


def _value(terms: Iterable[tuple[Monomial, Any]], x: float) -> Any:
    return sum(
        factor
        * math.prod(_FUNCTIONS[name](_value(inner, x)) if inner else x for name, inner in monomial)
        for monomial, factor in terms
    )


def _alike(mine: Any, theirs: Any, tolerance: float) -> bool:
    return len(mine) == len(theirs) and all(
        len(first) == len(second)
        and (np.abs(a - b) <= tolerance * np.abs(b)).all()
        and all(p[0] == q[0] and _alike(p[1], q[1], INNER_TOLERANCE) for p, q in zip(first, second))
        for (first, a), (second, b) in zip(mine, theirs)
    )
