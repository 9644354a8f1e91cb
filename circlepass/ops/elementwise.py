"""Elementwise operators: all that is known of each, in one entry.

Its row in `table.py`, its result type, its kernel and the numbers at which validation probes it
all follow from the entry. `table.py` explains the traits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib import import_module
from math import inf, isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

from circlepass.ir import Array


class _LazyNumPy:
    """The reader needs the operands of every operator, and `convert` starts without NumPy."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("numpy"), name)


if TYPE_CHECKING:
    import numpy as np
else:
    np = _LazyNumPy()

Range = tuple[float, float]
UNBOUNDED: Range = (-inf, inf)


class Function(NamedTuple):
    traits: str
    compute: Callable[..., Any] | None = None  # on arrays; without it, the operator is not folded
    range: Range = UNBOUNDED  # of its result
    corners: tuple[float, ...] = ()  # inputs at which it bends or jumps
    neutral: float | None = None  # as the second operand, it leaves the first as it is
    pole: int | None = None  # the operand in which, near 0, it makes much of the least change
    # The first operands that give the result `y`, where the second, if there is one, is `c`.
    inverse: Callable[[Any, Any], Iterable[Any]] | None = None


def _clamp(low: float, high: float, traits: str = "") -> Function:
    corners = tuple(filter(isfinite, (low, high)))
    return Function(
        f"unary clamp picks {traits}", lambda x: _clip(x, low, high), (low, high), corners
    )


def _clip(x: Array, low: float, high: float) -> Any:
    return np.clip(x, low, high if isfinite(high) else None)  # infinity makes floats of integers


def divide(x: Array, y: Array) -> Any:
    """Of integers, the kernel drops the remainder."""
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _floor_div(x: Array, y: Array) -> Any:
    """The kernel divides in double precision, so 1 // 0.1 is 9: float32's 0.1 is above a tenth."""
    return np.floor(x.astype(np.float64) / y) if x.dtype.kind == "f" else x // y


def _floor_mod(x: Array, y: Array) -> Any:
    if x.dtype.kind == "i" and ((x == np.iinfo(x.dtype).min) & (y == -1)).any():
        raise OverflowError("the kernel's division traps")
    return x % y


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "i" and (np.abs(np.power(x, y, dtype=float)) > np.iinfo(x.dtype).max).any():
        raise OverflowError("the kernel does not wrap around as it does for MUL")
    return np.power(x, y)


def _roots(y: Any, centre: Any = 0) -> list[Any]:
    return [centre + np.sqrt(y), centre - np.sqrt(y)]


_ARITHMETIC = "binary arithmetic host"
_BOUND = "binary commutative bound picks"
_COMPARISON = "binary comparison step"

FUNCTIONS: dict[str, Function] = {
    "RELU": _clamp(0, inf, "fusable"),
    "RELU6": _clamp(0, 6, "fusable"),
    "RELU_N1_TO_1": _clamp(-1, 1, "fusable"),
    "RELU_0_TO_1": _clamp(0, 1),
    "ELU": Function("unary", corners=(0,)),
    "GELU": Function("unary"),
    "HARD_SWISH": Function("unary", corners=(-3, 3)),
    "LEAKY_RELU": Function("unary", corners=(0,)),
    "PRELU": Function("binary", corners=(0,)),
    "TANH": Function("unary", lambda x: np.tanh(x), (-1, 1), inverse=lambda y, _: [np.arctanh(y)]),
    "LOGISTIC": Function(
        "unary", lambda x: 1 / (1 + np.exp(-x)), (0, 1), inverse=lambda y, _: [np.log(y / (1 - y))]
    ),
    "ABS": Function("unary picks", abs, (0, inf), corners=(0,), inverse=lambda y, _: [y, -y]),
    "NEG": Function("unary picks", lambda x: -x, inverse=lambda y, _: [-y]),
    "SQUARE": Function("unary", lambda x: x * x, (0, inf), inverse=lambda y, _: _roots(y)),
    "SQRT": Function("unary", lambda x: np.sqrt(x), (0, inf), pole=0, inverse=lambda y, _: [y * y]),
    "RSQRT": Function("unary", lambda x: 1 / np.sqrt(x), pole=0),
    "EXP": Function("unary", lambda x: np.exp(x), (0, inf), inverse=lambda y, _: [np.log(y)]),
    "LOG": Function("unary", lambda x: np.log(x), pole=0, inverse=lambda y, _: [np.exp(y)]),
    "SIN": Function("unary", lambda x: np.sin(x)),
    "COS": Function("unary", lambda x: np.cos(x)),
    "FLOOR": Function("unary step", lambda x: np.floor(x), corners=(1,)),
    "CEIL": Function("unary step", lambda x: np.ceil(x), corners=(1,)),
    "ROUND": Function("unary step", lambda x: np.rint(x), corners=(0.5,)),
    "SIGN": Function("unary step", lambda x: np.sign(x), corners=(0,)),
    "ADD": Function(
        f"{_ARITHMETIC} rescales commutative sum",
        lambda x, y: x + y,
        neutral=0,
        inverse=lambda y, c: [y - c],
    ),
    "SUB": Function(
        f"{_ARITHMETIC} rescales sum", lambda x, y: x - y, neutral=0, inverse=lambda y, c: [y + c]
    ),
    "MUL": Function(
        f"{_ARITHMETIC} rescales commutative",
        lambda x, y: x * y,
        neutral=1,
        inverse=lambda y, c: [y / c],
    ),
    "DIV": Function(_ARITHMETIC, divide, neutral=1, pole=1, inverse=lambda y, c: [y * c]),
    "SQUARED_DIFFERENCE": Function(
        "binary commutative sum", lambda x, y: np.square(x - y), (0, inf), inverse=_roots
    ),
    "POW": Function("binary", _power, neutral=1, pole=0),
    "MAXIMUM": Function(_BOUND, lambda x, y: np.maximum(x, y), neutral=-inf),
    "MINIMUM": Function(_BOUND, lambda x, y: np.minimum(x, y), neutral=inf),
    "FLOOR_DIV": Function("binary step", _floor_div),
    "FLOOR_MOD": Function("binary step", _floor_mod),
    "ATAN2": Function("binary small_step"),
    "EQUAL": Function(f"{_COMPARISON} commutative", lambda x, y: x == y),
    "NOT_EQUAL": Function(f"{_COMPARISON} commutative", lambda x, y: x != y),
    "LESS": Function(_COMPARISON, lambda x, y: x < y),
    "LESS_EQUAL": Function(_COMPARISON, lambda x, y: x <= y),
    "GREATER": Function(_COMPARISON, lambda x, y: x > y),
    "GREATER_EQUAL": Function(_COMPARISON, lambda x, y: x >= y),
    "LOGICAL_NOT": Function("unary", lambda x: np.logical_not(x)),
    "LOGICAL_AND": Function("binary commutative", lambda x, y: np.logical_and(x, y), neutral=1),
    "LOGICAL_OR": Function("binary commutative", lambda x, y: np.logical_or(x, y), neutral=0),
    "BITWISE_XOR": Function("binary commutative"),
    "RIGHT_SHIFT": Function("binary"),
}
