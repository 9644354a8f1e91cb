"""One call of both models, and what its inputs are."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from circlepass.ir import Array


class Role(Enum):
    GIVEN = auto()  # a sample of the user's
    ORDINARY = auto()  # generated, and like what most models are fed
    EDGE = auto()  # generated and extreme
    EXACT = auto()  # an edge that is its exact numbers, such as a breakpoint
    RESIZED = auto()

    @property
    def is_optional(self) -> bool:
        """Whether the original need not run on it, nor give finite numbers."""
        return self not in (Role.GIVEN, Role.ORDINARY)


@dataclass(frozen=True, eq=False)
class Case:
    key: str | None  # of the entry
    arrays: dict[Any, Array]
    role: Role
    label: str  # completes "on ..."
    rows: int = 1  # how many samples lie along an open batch

    @property
    def peers(self) -> object:
        """Equal for cases whose inputs are alike. An edge is like no other."""
        return self if self.role.is_optional else (self.key, self.role)
