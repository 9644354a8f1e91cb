"""A folder for each consumer of models: what it accepts, what it prefers, and its runner.

The folder is named after the target, and its `__init__.py` defines `TARGET`.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from circlepass.errors import UsageError, did_you_mean
from circlepass.targets.target import Target
from circlepass.validate.runner import Runtime


@cache
def target_names() -> tuple[str, ...]:
    folders = (module for module in pkgutil.iter_modules(__path__) if module.ispkg)
    return tuple(module.name.replace("_", "-") for module in folders)


def find_target(name: str | Target) -> Target:
    if isinstance(name, Target):  # a plugin's
        return name
    names = target_names()
    if name not in names:
        hint = did_you_mean(name.lower(), names) or f"; there are {', '.join(names)}"
        raise UsageError(f"no target is named '{name}'{hint}")
    target: Target = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").TARGET
    return target


def runtimes() -> dict[str, Runtime]:
    return {each.name: each for name in target_names() if (each := find_target(name).runtime)}


def find_runtime(name: str) -> Runtime | None:
    """The one that runs the result beside LiteRT, which always does."""
    if name == "litert":
        return None
    known = runtimes()
    if name not in known:
        raise UsageError(f"the runtime must be one of litert, {', '.join(known)}, not '{name}'")
    if not known[name].is_installed:
        raise UsageError(f"the runtime {name} is not installed: {known[name].installation.command}")
    return known[name]
