"""`x * 0.5`, for values and terms alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from circlepass.rewrite.terms import Apply


class Arithmetic:
    __slots__ = ()
    __array_ufunc__ = None  # so that `array * x` builds a term
    build: ClassVar[Callable[..., Apply]]  # set by the rule engine, which lies above the graph

    def __add__(self, other: Any) -> Apply:
        return Arithmetic.build(("ADD",), self, other)

    def __radd__(self, other: Any) -> Apply:
        return Arithmetic.build(("ADD",), other, self)

    def __sub__(self, other: Any) -> Apply:
        return Arithmetic.build(("SUB",), self, other)

    def __rsub__(self, other: Any) -> Apply:
        return Arithmetic.build(("SUB",), other, self)

    def __mul__(self, other: Any) -> Apply:
        return Arithmetic.build(("MUL",), self, other)

    def __rmul__(self, other: Any) -> Apply:
        return Arithmetic.build(("MUL",), other, self)

    def __truediv__(self, other: Any) -> Apply:
        return Arithmetic.build(("DIV",), self, other)

    def __rtruediv__(self, other: Any) -> Apply:
        return Arithmetic.build(("DIV",), other, self)

    def __neg__(self) -> Apply:
        return Arithmetic.build(("NEG",), self)
