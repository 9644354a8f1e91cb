"""The first TFLite release that loads each version of each operator, and each tensor type."""

from __future__ import annotations

from circlepass.ir import Model, Node
from circlepass.ops.versions import HISTORY, version_of

Release = tuple[int, ...]

_RELEASES = {op: [entry.split()[0] for entry in row] for op, row in HISTORY["operators"].items()}


def parse_release(text: str) -> Release:
    """ "2.8" is (2, 8, 0). Raises ValueError for anything that is not a release number."""
    parts = tuple(int(part) for part in text.split("."))
    if len(parts) > 3 or min(parts) < 0:
        raise ValueError(text)
    return parts + (0,) * (3 - len(parts))


_TYPE_RELEASES = {dtype: parse_release(release) for dtype, release in HISTORY["types"].items()}
_NEWEST = (2, 23, 0)


def format_release(release: Release) -> str:
    return ".".join(map(str, release))


def first_release(op: str, version: int) -> Release | None:
    """None for a custom operator, or a version that is newer than this table."""
    releases = _RELEASES.get(op, [])
    known = 1 <= version <= len(releases) and releases[version - 1] != "-"
    return parse_release(releases[version - 1]) if known else None


def type_release(dtype: str) -> Release | None:
    """None for one of Circle's own types, or a type that is newer than this table."""
    return _TYPE_RELEASES.get(dtype)


def is_in(release: Release, first: Release | None) -> bool:
    """What this table lacks is newer than all that it has."""
    return release > _NEWEST if first is None else release >= first


def loads(release: Release, op: str, version: int) -> bool:
    """Custom operators have no release."""
    return op == "CUSTOM" or is_in(release, first_release(op, version))


def missing_type(release: Release, node: Node) -> str | None:
    """A type of the node's tensors that the release lacks."""
    dtypes = (value.type.dtype for value in (*node.operands, *node.outputs, *node.intermediates))
    return next((dtype for dtype in dtypes if not is_in(release, type_release(dtype))), None)


def _versions(model: Model) -> set[tuple[str, int]]:
    return {(node.op, version_of(node)) for node in model.nodes() if node.op != "CUSTOM"}


def min_runtime(model: Model) -> str:
    """The newest release that any operator needs, as the converter would record it.

    A version beyond the table needs at least what the operator's last known version does.
    """
    releases = [
        first_release(op, min(version, len(_RELEASES.get(op, ())))) or ()
        for op, version in _versions(model)
    ]
    return format_release(max([model.least_runtime, *releases]))


def explains(model: Model, release: Release) -> bool:
    """Whether the table knows all that the model uses, and some of it needs this release."""
    releases = [first_release(op, version) for op, version in _versions(model)]
    return all(releases) and any(each and each >= release for each in releases)
