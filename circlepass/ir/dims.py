"""Shape arithmetic with open dimensions. What works out here holds at every size.

A `Dim` is an int or an `Open`, and the two mix: `math.prod(symbolic((-1, 4, 3))) // 6` is `2*d0`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, total_ordering

from circlepass.ir.types import UNKNOWN, Shape


@total_ordering
class Open:
    """A whole number times named sizes that are known only at run time. Made by `open_dim`.

    Each product exists once, so that comparing and hashing are as quick as they are for an int.
    """

    __slots__ = ("factor", "names")
    factor: int
    names: tuple[str, ...]  # sorted; a name that stands twice is squared

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a dimension cannot be changed")

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Open):
            return _product(self.factor * other.factor, tuple(sorted(self.names + other.names)))
        return self if other == 1 else _product(self.factor * int(other), self.names)

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        """Raises ArithmeticError unless the quotient is whole at every size."""
        return _exact(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _exact(other, self)

    def __mod__(self, other: Dim) -> Dim:
        """0 if `other` divides this at every size. Else nothing is taken away."""
        return self if _quotient(self, other) is None else 0

    def __rmod__(self, other: int) -> int:
        return other

    def __lt__(self, other: Dim) -> bool:
        """An order in which a multiple follows its divisor. It says nothing else of real sizes."""
        if not isinstance(other, Open):
            return False
        mine, theirs = ((len(dim.names), dim.names, dim.factor) for dim in (self, other))
        return mine < theirs

    def __reduce__(self) -> tuple[object, ...]:
        return _product, (self.factor, self.names)

    def __repr__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1) + list(self.names))


Dim = int | Open
Dims = tuple[Dim, ...]


def open_dim(name: str) -> Dim:
    return _product(1, (name,))


def symbolic(shape: Shape, prefix: str = "d") -> Dims:
    """The open axes become d0, d1... Tensors whose sizes are unrelated need different prefixes."""
    opened = (open_dim(f"{prefix}{count}") for count in range(len(shape)))
    return tuple(next(opened) if dim == UNKNOWN else dim for dim in shape)


def declared(dims: Iterable[Dim]) -> Shape:
    """As a tensor's type says it, with UNKNOWN for whatever is open."""
    return tuple(UNKNOWN if isinstance(dim, Open) else dim for dim in dims)


def concrete(dims: Iterable[Dim], size: int) -> Shape:
    """With one size standing in for every open one, UNKNOWN included: an example, not a proof."""
    return tuple(
        dim.factor * size ** len(dim.names) if isinstance(dim, Open) else dim
        for dim in (size if each == UNKNOWN else each for each in dims)
    )


def is_open(dim: Dim) -> bool:
    return isinstance(dim, Open)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


@cache
def _product(factor: int, names: tuple[str, ...]) -> Dim:
    if not factor or not names:
        return factor
    dim = Open()
    object.__setattr__(dim, "factor", factor)
    object.__setattr__(dim, "names", names)
    return dim


def _factors(dim: Dim) -> tuple[int, tuple[str, ...]]:
    return (dim.factor, dim.names) if isinstance(dim, Open) else (int(dim), ())


@cache
def _quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    (factor, names), (by_factor, by_names) = _factors(dividend), _factors(divisor)
    left = list(names)
    for name in by_names:
        if name not in left:
            return None if factor else 0
        left.remove(name)
    return None if factor % by_factor else _product(factor // by_factor, tuple(left))


def _exact(dividend: Dim, divisor: Dim) -> Dim:
    quotient = _quotient(dividend, divisor)
    if quotient is None:
        raise ArithmeticError(f"{divisor} does not divide {dividend} at every size")
    return quotient
