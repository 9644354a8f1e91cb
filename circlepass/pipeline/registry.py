"""Finds passes by name: the built-in ones, and those of plugins."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from circlepass import compat, passes, surgery
from circlepass.errors import InternalError, UsageError, did_you_mean
from circlepass.rewrite import Pass

DEFAULT = "default"


def spelling(name: str) -> str:
    """Names ignore case, `-`, `_` and a final `Pass`."""
    return re.sub(r"[-_\s]", "", name).lower().removesuffix("pass")


@cache
def builtin_passes() -> tuple[Pass, ...]:
    found: dict[str, Pass] = {}
    for package in (passes, surgery, compat):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for each in _passes_in(importlib.import_module(module.name)):
                if found.setdefault(each.name, each) is not each:
                    raise InternalError(f"two passes are named {each.name}")
    return tuple(found.values())


def _passes_in(module: ModuleType) -> Iterator[Pass]:
    """Those that it binds to public names, alone or in a list called PASSES."""
    for name, item in vars(module).items():
        for each in item if name == "PASSES" else [item]:
            is_own = isinstance(each, Pass) and each.module in ("", module.__name__)
            if is_own and not name.startswith("_") and name in (each.name, "PASSES"):
                yield each


class Registry:
    def __init__(self, extra: Iterable[Pass] = ()) -> None:
        extra = list(extra)
        for name, count in Counter(spelling(each.name) for each in extra).items():
            if count > 1:
                raise UsageError(f"two rules of the plugins are named {name}")
        # A plugin's name wins, so that a new built-in pass never breaks a user's script.
        self.passes = list({each.name: each for each in (*builtin_passes(), *extra)}.values())
        self._by_spelling = {spelling(a): each for each in self.passes for a in each.aliases}
        self._by_spelling |= {spelling(each.name): each for each in self.passes}

    def find(self, name: str) -> Pass:
        found = self._by_spelling.get(spelling(name))
        if found is None:
            names = [name for each in self.passes for name in (each.name, *each.aliases)]
            hint = (
                did_you_mean(name.lower(), [*names, DEFAULT]) or "; `circlepass passes` lists them"
            )
            raise UsageError(f"no pass is named '{name}'{hint}")
        return found

    def parse(self, items: Iterable[str | Pass]) -> list[Pass | str]:
        """Passes from text such as "a,b:key=1:other=2,default". `DEFAULT` stays a string."""
        specs: list[str | Pass] = []
        for item in items:
            for part in [item] if isinstance(item, Pass) else item.split(","):
                # After "name:key=1", a part such as "other=2" or "3" continues its options.
                is_option = isinstance(part, str) and re.fullmatch(r"[^:]*=.*|-?\d.*", part.strip())
                if is_option and specs and isinstance(specs[-1], str) and ":" in specs[-1]:
                    specs[-1] += (":" if re.match(r"[^:]*=", str(part)) else ",") + str(part)
                elif isinstance(part, Pass) or part.strip():
                    specs.append(part)
        return [spec if isinstance(spec, Pass) else self._configured(spec) for spec in specs]

    def _configured(self, spec: str) -> Pass | str:
        name, *settings = re.split(r":(?=\s*[A-Za-z_])", spec)
        if spelling(name) == DEFAULT and not settings:
            return DEFAULT
        found = self.find(name.strip())
        options = {}
        for setting in settings:
            key, has_value, text = (part.strip() for part in setting.partition("="))
            key = key.replace("-", "_")
            options[key] = _converted(
                text if has_value else "true", found.options.get(key, ""), spec
            )
        return found.configured(**options) if options else found


def _converted(text: str, default: Any, spec: str) -> Any:
    """An option's value, of the type of its default."""
    try:
        if isinstance(default, bool):
            return {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}[
                text.lower()
            ]
        return type(default)(text) if isinstance(default, int | float) else text
    except (KeyError, ValueError):
        raise UsageError(f"{spec}: '{text}' is not a valid {type(default).__name__}") from None
