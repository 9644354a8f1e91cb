"""The interface of whatever runs a model: LiteRT, and the runtime of each target that has one."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from circlepass.ir import Array, Model
from circlepass.validate.sandbox import RunError

# One call: a signature's key with inputs by name, or None with the main graph's inputs by position.
Call = tuple[str | None, dict[Any, Array]]
Outputs = dict[Any, Array]


class Runner(Protocol):
    """One model, ready to run in a child process."""

    def run(
        self, calls: Sequence[Call], delegated: bool, seconds: float, reset_state: bool
    ) -> Sequence[Outputs | RunError]:
        """Make the calls in a row, and give each one's outputs or its failure.

        `delegated`: with the runtime's fast kernels, if it has two sets.
        """


class Runtime(NamedTuple):
    name: str  # as in --runtime
    package: str  # what pip installs and Python imports
    load: Callable[[Model], AbstractContextManager[Runner]]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None
