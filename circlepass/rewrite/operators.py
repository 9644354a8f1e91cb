"""`op`, which makes terms. Editors and type checkers read operators.pyi in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from circlepass.errors import did_you_mean
from circlepass.ops.options import is_operator, operator_names
from circlepass.rewrite.terms import Apply


class Operators:
    """`op.ADD(x, y, fused_activation_function="RELU")`; `op(names)(x)` for a name or a family."""

    def __call__(self, names: str | Iterable[str]) -> Callable[..., Apply]:
        ops = (names,) if isinstance(names, str) else tuple(names)
        for name in ops:
            if not is_operator(name):
                raise AttributeError(f"no operator {name}{did_you_mean(name, operator_names())}")
        return partial(Apply, ops)

    def __getattr__(self, name: str) -> Callable[..., Apply]:
        maker = self.__dict__[name] = self(name)
        return maker

    def __dir__(self) -> list[str]:
        return operator_names()


op = Operators()
