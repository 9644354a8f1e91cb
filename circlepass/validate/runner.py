"""The interface of whatever runs a model: LiteRT, and the runtime of each target that has one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from circlepass.ir import Array, Model
from circlepass.validate.installation import Installation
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


class Device(Runner, Protocol):
    """A model in a target's runtime."""

    def compile(self, seconds: float) -> None:
        """Comes before any call. Raises RunError if the runtime refuses the model."""


class LeftOnCpuError(RunError):
    """An accelerator's compiler takes only a part of the model."""

    def __init__(self, message: str, tensors: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.tensors = tuple(tensors)  # the first result of each operator that it left


class Arithmetic(Enum):
    """How a runtime computes, and so what its results are held to."""

    AS_LITERT = auto()  # the tolerance
    OWN_ROUNDING = auto()  # the tolerance; a quantised model to a signal to noise
    FLOAT16 = auto()  # a signal to noise
    NONE = auto()  # it only compiles, so it has no results


@dataclass(frozen=True)
class Runtime:
    name: str  # as in --runtime
    installation: Installation
    load: Callable[[Model], AbstractContextManager[Device]]
    arithmetic: Arithmetic = Arithmetic.AS_LITERT
    resizes: bool = False  # else it runs only at the sizes that the file states
    max_work: int | None = None  # elements that all calls together may read, if it is slow
    other_modes: Sequence[Runtime] = ()  # the same runtime in another arithmetic

    @property
    def is_installed(self) -> bool:
        return self.installation.python() is not None
