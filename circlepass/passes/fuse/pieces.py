"""Functions of one number, as a formula for each interval between their own breakpoints.

Every clamp, comparison, ABS and SIGN adds the place where its operands cross. No interval is
tested at points inside it, so nothing can hide there, however narrow or far out it is.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from circlepass.ir import Array
from circlepass.ops.table import CLAMPS, SELECTS
from circlepass.passes.fuse.formulas import TOLERANCE, Formula, X
from circlepass.passes.fuse.precision import require_small
from circlepass.rewrite import require

MAX_POWER = 8
_ONE, _ZERO = Formula.of(1), Formula()


class Pieces(NamedTuple):
    """It says nothing of the breakpoints themselves. A condition is 1 where it holds, else 0."""

    breaks: tuple[float, ...]
    formulas: tuple[Formula, ...]  # one more than breakpoints

    @staticmethod
    def of(number: Array | float) -> Pieces:
        return Pieces((), (Formula.of(number),))

    def right_of(self, x: float) -> Formula:
        return self.formulas[bisect_right(self.breaks, x)]

    def times(self, factor: float) -> Pieces:
        return Pieces(self.breaks, tuple(formula.times(factor) for formula in self.formulas))

    def matches(self, other: Pieces) -> bool:
        return all(
            mine.matches(theirs) or _is_sliver(low, high, mine - theirs)
            for low, high, (mine, theirs) in _intervals([self, other])
        )


IDENTITY = Pieces((), (X,))


def _intervals(
    functions: Sequence[Pieces], more: Sequence[float] = ()
) -> Iterator[tuple[float, float, list[Formula]]]:
    breaks = sorted({*more, *(x for function in functions for x in function.breaks)})
    for low, high in pairwise([-math.inf, *breaks, math.inf]):
        yield low, high, [function.right_of(low) for function in functions]


def _is_sliver(low: float, high: float, gap: Formula) -> bool:
    """With a rounded 1/6 the corner of hard swish lies just beside 3, and no further off."""
    reach = TOLERANCE * min(abs(low), abs(high))
    return high - low <= reach and all((np.abs(gap.at(x)) <= reach).all() for x in (low, high))


def _joined(parts: list[tuple[float, Formula]]) -> Pieces:
    starts, formulas = zip(*parts)
    for formula in formulas:
        if formula.terms.keys() - {()}:  # large numbers round x away, or overflow
            for factor in formula.terms.values():
                require_small(factor)
    return Pieces(starts[1:], formulas)


def smooth(combine: Callable[..., Formula]) -> Callable[..., Pieces]:
    return lambda *functions: _joined(
        [(low, combine(*formulas)) for low, _, formulas in _intervals(functions)]
    )


def by_sign(choose: Callable[..., Formula]) -> Callable[..., Pieces]:
    """For `choose(sign, a, b)`, where the sign is that of a - b, and b is 0 if there is none."""

    def function(first: Pieces, second: Pieces | None = None) -> Pieces:
        pair = [first, second or Pieces.of(0)]
        roots = [x for low, high, (a, b) in _intervals(pair) for x in _roots(a - b, low, high)]
        return _joined(
            [
                (low, choose(_sign(a - b, low, high), a, b))
                for low, high, (a, b) in _intervals(pair, roots)
            ]
        )

    return function


def _crossings(line: Formula) -> Array:
    require(line.is_line, "it compares or clamps a curve")
    return np.asarray(-line.offset / line.slope)


def _roots(line: Formula, low: float, high: float) -> list[float]:
    crossings = _crossings(line)
    inside = np.unique(crossings[(low < crossings) & (crossings < high)])
    require(inside.size <= 1, "its corners differ by channel")
    return [float(x) + 0.0 for x in inside]


def _sign(line: Formula, low: float, high: float) -> Array:
    """On an interval in which the line does not cross 0."""
    side = np.where(_crossings(line) <= low, 1, -1)
    return np.where(line.slope == 0, np.sign(line.offset), np.sign(line.slope) * side)


def _either(condition: Array, a: Formula, b: Formula) -> Formula:
    return a.times(condition != 0) + b.times(condition == 0)


def _power(base: Formula, exponent: Formula) -> Formula:
    number = exponent.offset
    is_whole = exponent.terms.keys() == {()} and number.size == 1 and number.item() % 1 == 0
    require(is_whole and 0 < number.item() <= MAX_POWER, "its power is no small whole number")
    return reduce(Formula.__mul__, [base] * int(number.item()))


def _comparison(holds: Callable[[Array, int], Array]) -> Callable[..., Pieces]:
    return by_sign(lambda sign, a, b: Formula.of(holds(sign, 0)))


def clamped(function: Pieces, low: float, high: float) -> Pieces:
    for name, limit in (("MAXIMUM", low), ("MINIMUM", high)):
        if math.isfinite(limit):
            function = OPERATORS[name](function, Pieces.of(limit))
    return function


OPERATORS: dict[str, Callable[..., Pieces]] = {
    "ADD": smooth(Formula.__add__),
    "SUB": smooth(Formula.__sub__),
    "MUL": smooth(Formula.__mul__),
    "DIV": smooth(lambda a, b: a * b.applied("inverse")),
    "POW": smooth(_power),
    "NEG": smooth(lambda a: a.times(-1)),
    "SQUARE": smooth(lambda a: a * a),
    "EXP": smooth(lambda a: a.applied("exp")),
    "TANH": smooth(lambda a: a.applied("tanh")),
    "LOGISTIC": smooth(Formula.logistic),
    **dict.fromkeys(["Erf", "FlexErf"], smooth(lambda a: a.applied("erf"))),
    "FlexErfc": smooth(lambda a: _ONE - a.applied("erf")),
    "CAST": smooth(lambda a: a),
    "ZEROS_LIKE": smooth(lambda a: _ZERO),
    **dict.fromkeys(SELECTS, smooth(lambda c, a, b: _either(c.offset, a, b))),
    "ABS": by_sign(lambda sign, a, b: a.times(sign)),
    "SIGN": by_sign(lambda sign, a, b: Formula.of(sign)),
    "MAXIMUM": by_sign(lambda sign, a, b: _either(sign > 0, a, b)),
    "MINIMUM": by_sign(lambda sign, a, b: _either(sign < 0, a, b)),
    "GREATER": _comparison(np.greater),
    "GREATER_EQUAL": _comparison(np.greater_equal),
    "LESS": _comparison(np.less),
    "LESS_EQUAL": _comparison(np.less_equal),
    **{op: partial(clamped, low=low, high=high) for op, (low, high) in CLAMPS.items()},
}
