"""Loads the rules and targets of a user's Python files."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from circlepass.errors import UsageError, described, did_you_mean, place_of
from circlepass.formats.files import user_path
from circlepass.ops.options import operator_names
from circlepass.pipeline.registry import builtin_passes
from circlepass.rewrite import Pass
from circlepass.schema import FORMATS, schema_of
from circlepass.targets import target_names
from circlepass.targets.target import ANY, Limit, Target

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
        if isinstance(name, str):
            return self.targets.get(name, name)
        if name is not None and (mistake := _mistake_in(name)):
            raise UsageError(f"the target cannot be right: {mistake}")
        return name


def load_plugins(plugins: Iterable[Plugin]) -> Plugins:
    found = Plugins([], {})
    for plugin in plugins:
        if isinstance(plugin, Pass):
            found.rules.append(plugin)
            continue
        if not isinstance(plugin, str | os.PathLike):
            raise UsageError(f"a plugin is a file or a rule, not {plugin!r}")
        items = _executed(plugin)
        rules = [x for x in items.values() if isinstance(x, Pass) and x not in builtin_passes()]
        targets = {
            (Path(plugin).stem if name == "TARGET" else name).lower().replace("_", "-"): item
            for name, item in items.items()
            if isinstance(item, Target) and not name.startswith("_")
        }
        if not rules and not targets:
            raise UsageError(f"{plugin}: the plugin defines no rule and no target")
        for name, target in targets.items():
            if mistake := _mistake_in(target):
                raise UsageError(f"{plugin}: the target {name} cannot be right: {mistake}")
        found.rules.extend(dict.fromkeys(rules))
        found.targets.update(targets)
    return found


def _mistake_in(target: object) -> str:
    """Or nothing. A limit on a misspelt operator would let every model pass."""
    if not isinstance(target, Target):
        return f"expected a name or a Target, not {target!r}"
    table, limits = target.operators, target.limits
    if not (isinstance(table, Mapping) and _are_all([*table, *table.values()], str)):
        return 'its operators are a dict of text, as in {"INT8 FLOAT32": "ADD MUL"}'
    if not _are_all(limits, Limit):
        return "its limits are a list of Limit"
    if not all(isinstance(each.operators, str) and callable(each.applies) for each in limits):
        return 'a Limit takes operators, as in "ADD MUL", and then a function of the node'
    if not (_are_all(target.formats, str) and set() < set(target.formats) <= set(FORMATS)):
        return f"its formats are a tuple of {' or '.join(FORMATS)}"
    named = " ".join([*table.values(), *(each.operators for each in limits)]).split()
    operators = [name for name in named if not name.startswith("CUSTOM(")]
    types = {name for format in FORMATS for name in schema_of(format).enums["TensorType"]}
    return _misspelt(operators, operator_names(), "operator") or _misspelt(
        " ".join(table).split(), types, "type"
    )


def _are_all(items: object, kind: type) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)


def _misspelt(names: list[str], known: Collection[str], kind: str) -> str:
    wrong = next((name for name in names if name != ANY and name not in known), None)
    return f"no {kind} is named '{wrong}'{did_you_mean(wrong.upper(), known)}" if wrong else ""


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
