"""What two files hold beside their graphs: metadata and attached files."""

from __future__ import annotations

from circlepass.errors import ModelError, UsageError
from circlepass.formats.archive import archive_of, attached_files
from circlepass.formats.metadata import KNOWN_NAMES, MIN_RUNTIME
from circlepass.ir import Model
from circlepass.rewrite import Context
from circlepass.surgery.description import DESCRIPTION, Place, merged_description
from circlepass.surgery.merge.turns import Wiring
from circlepass.surgery.names import listed

_OF_THE_EXPORT = (MIN_RUNTIME, DESCRIPTION, "CONVERSION_METADATA")  # made anew, or only a record


def require_movable(model: Model) -> None:
    """The second model leaves its file, so nothing in it may refer to a place there."""
    for node in model.nodes():
        if node.pinned or node.op.startswith("#") or any(value.opaque for value in node.operands):
            raise UsageError(f"{model.label}: its {node} refers to other parts of its file")
    if model.stored and any(any(stray.view) for stray in model.stored.strays):
        raise UsageError(f"{model.label}: it holds bytes after its graphs that would be lost")


def merge_contents(ctx: Context, second: Model, wiring: Wiring) -> None:
    model, dropped = ctx.model, []
    model.least_runtime = max(model.least_runtime, second.least_runtime)
    _merge_descriptions(ctx, second, wiring)
    for entry in second.metadata:
        ours = next((each.data for each in model.metadata if each.name == entry.name), None)
        if ours is None and (entry.name not in KNOWN_NAMES or entry.name == MIN_RUNTIME):
            model.metadata.append(entry)
        elif entry.name not in _OF_THE_EXPORT and (ours is None or ours.view != entry.data.view):
            dropped.append(str(entry.name))
    if dropped:
        ctx.warn(f"dropped the metadata {listed(dropped)} of {second.label}")
    _merge_files(model, second)


def _merge_descriptions(ctx: Context, second: Model, wiring: Wiring) -> None:
    """The first's inputs keep their normalisation, and the second's outputs their labels."""
    model = ctx.model
    found = [each.find_metadata(DESCRIPTION) for each in (model, second)]
    if not any(found):
        return
    own = (at for at, source in enumerate(wiring.sources) if source is None)
    inputs = [*((0, at) for at in range(wiring.first_inputs)), *((1, at) for at in own)]
    outputs = [
        *((1, at) for at in range(len(second.main.outputs))),
        *((0, a) for a in wiring.spare),
    ]
    sides = [
        [Place(*place, value.name or "") for place, value in zip(places, values)]
        for places, values in ((inputs, model.main.inputs), (outputs, model.main.outputs))
    ]
    try:
        data = merged_description([bytes(each.view) if each else b"" for each in found], *sides)
    except ModelError as error:
        ctx.warn(f"dropped the {DESCRIPTION} metadata: {error}")
        data = None
    model.set_metadata(DESCRIPTION, data)


def _merge_files(model: Model, second: Model) -> None:
    ours, theirs = attached_files(model), attached_files(second)
    for name in (name for name in theirs if ours.get(name, theirs[name]) != theirs[name]):
        raise UsageError(
            f"{second.label}: both models have a file '{name}' attached, and they differ"
        )
    if theirs.keys() - ours.keys():
        model.stored = model.stored._replace(archive=archive_of(ours | theirs))
