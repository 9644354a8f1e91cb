"""Weights in other files. LiteRT looks for each by its name, from the model's folder."""

from __future__ import annotations

import filecmp
import os

from circlepass.errors import ModelError
from circlepass.ir import Model


def check_weights_reachable(model: Model, path: str) -> None:
    """Refuse to write the model where it would miss its weights, or over them."""
    for name in _weight_files(model):
        wanted = os.path.join(os.path.dirname(path), name)
        source = wanted if model.source is None else os.path.join(model.source.folder, name)
        if os.path.realpath(path) == os.path.realpath(source):
            raise ModelError(f"{path}: cannot write it: it holds the weights of {model.label}")
        if not _can_stand_in(wanted, source):
            raise ModelError(
                f"{path}: cannot write it: the weights in {source} would be out of its reach; "
                f"write it beside {model.label}, or first copy or link them to {wanted}"
            )


def _weight_files(model: Model) -> list[str]:
    root = model.stored.table if model.stored else {}
    groups = root.get("external_buffer_groups")
    if not groups:
        return []
    values = [value for graph in model.graphs() for value in graph.values() if value.stored]
    ids = {value.stored.table.get("external_buffer") for value in values}
    buffers = [each for each in root.get("external_buffers", ()) if each.get("id", 0) in ids]
    used = {each.get("group", 0) for each in buffers}
    names = [group.get("name", "") for index, group in enumerate(groups) if index in used]
    return [name.partition("\0")[0] for name in names if name]  # as C reads them


def _can_stand_in(wanted: str, source: str) -> bool:
    if os.path.realpath(wanted) == os.path.realpath(source):
        return True
    try:
        return os.path.samefile(wanted, source) or filecmp.cmp(wanted, source, shallow=False)
    except OSError:
        return os.path.isfile(wanted) and not os.path.exists(source)  # it moves to its weights
