"""The options of an operator, which nothing can change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn


class Options(dict[str, Any]):
    """A read-only dict of read-only values. `options | changes` is a plain dict."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("options are read-only; make a new operator from `options | changes`")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (dict(self),)


def frozen_options(options: Mapping[str, Any]) -> Options:
    if type(options) is Options:
        return options
    return Options({key: _frozen(held) for key, held in options.items()})


def _frozen(held: Any) -> Any:
    if isinstance(held, bytearray | memoryview):
        return bytes(held)
    if hasattr(held, "tolist"):  # from NumPy
        held = held.tolist()
    return tuple(map(_frozen, held)) if isinstance(held, list | tuple) else held
