"""Loads the rules and targets of a user's Python files."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from circlepass.errors import UsageError, described, place_of
from circlepass.formats.files import user_path
from circlepass.pipeline.registry import builtin_passes
from circlepass.rewrite import Pass
from circlepass.targets import target_names
from circlepass.targets.target import Target

_MODULE = "circlepass_plugin_"

Plugin = str | os.PathLike[str] | Pass


class Plugins(NamedTuple):
    rules: list[Pass]
    targets: dict[str, Target]

    def target(self, name: str | Target | None) -> str | Target | None:
        """A plugin's name wins, so that a new built-in target never breaks a user's script."""
        if isinstance(name, str) and name not in (*self.targets, *target_names()) and self.targets:
            known = ", ".join([*self.targets, *target_names()])
            raise UsageError(f"no target is named '{name}'; there are {known}")
        return self.targets.get(name, name) if isinstance(name, str) else name


def load_plugins(plugins: Iterable[Plugin]) -> Plugins:
    found = Plugins([], {})
    for plugin in plugins:
        if isinstance(plugin, Pass):
            found.rules.append(plugin)
            continue
        items = _executed(plugin)
        rules = [x for x in items.values() if isinstance(x, Pass) and x not in builtin_passes()]
        targets = {
            (Path(plugin).stem if name == "TARGET" else name).lower().replace("_", "-"): item
            for name, item in items.items()
            if isinstance(item, Target) and not name.startswith("_")
        }
        if not rules and not targets:
            raise UsageError(f"{plugin}: the plugin defines no rule and no target")
        found.rules.extend(dict.fromkeys(rules))
        found.targets.update(targets)
    return found


def _executed(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = f"{_MODULE}{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, user_path(path))
    if spec is None or spec.loader is None:
        raise UsageError(f"{path}: a plugin must be a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        place = place_of(error, [str(spec.origin)])
        cause = described(error) if place else getattr(error, "strerror", described(error))
        raise UsageError(f"{place or path}: cannot load the plugin: {cause}") from error
    return vars(module)


def plugin_files() -> list[str]:
    return [
        str(module.__file__) for name, module in sys.modules.items() if name.startswith(_MODULE)
    ]
