"""How a rule says no."""

from __future__ import annotations

from typing import TypeVar

from circlepass.ir import Node

T = TypeVar("T")


class Declined(Exception):
    """A rule matched and will not rewrite. The message is the reason that `--explain` shows."""


def require(condition: object, reason: str) -> None:
    """Decline, with the reason, unless the condition holds."""
    if not condition:
        raise Declined(reason)


def require_unpinned(node: Node) -> None:
    if node.pinned:
        raise Declined(f"the file says more about {node.op} than circlepass understands")


def known(item: T | None, reason: str) -> T:
    """The item; or decline, with the reason, if it is None."""
    if item is None:
        raise Declined(reason)
    return item
