"""Finds the arena that a model needs by loading it in the `tflite-micro` wheel."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from circlepass.errors import ModelError
from circlepass.ir import Model
from circlepass.memory.arena import estimated_arena
from circlepass.memory.lifetimes import ALIGNMENT, aligned
from circlepass.targets.micro.runner import BASE_ARENA_BYTES, MAX_ARENA_BYTES, RUNTIME, MicroRunner
from circlepass.validate.sandbox import RunError

PRECISION = 0.002
ESTIMATE_MARGIN = 0.02
SECONDS = 300.0


class ArenaSize(NamedTuple):
    size: int
    is_measured: bool  # else it is our estimate


def arena_of(model: Model) -> ArenaSize:
    """Measured if the wheel is there and loads the model."""
    estimate = estimated_arena(model)
    if RUNTIME.is_installed and hasattr(os, "fork"):
        try:
            with MicroRunner(model) as runner:
                request = f"{__name__}:search", str(runner.path), estimate
                for size in runner.in_child(*request, seconds=SECONDS):
                    return ArenaSize(size, True)
        except (RunError, ModelError):
            pass
    return ArenaSize(aligned(round(estimate * (1 + ESTIMATE_MARGIN))), False)


def search(path: str, estimate: int) -> Iterator[int]:
    """In the child. It yields nothing if the model does not load at all."""
    from tflite_micro import runtime

    def loads(size: int) -> bool:
        """In a process of its own, since too small an arena can crash the allocator."""
        if pid := os.fork():
            return os.waitpid(pid, 0)[1] == 0
        try:
            runtime.Interpreter.from_file(path, arena_size=size)
            os._exit(0)
        finally:
            os._exit(1)

    ample = min(4 * estimate + BASE_ARENA_BYTES, MAX_ARENA_BYTES)
    if loads(ample):
        yield least_size(loads, min(estimate, ample), ample)


def least_size(loads: Callable[[int], bool], guess: int, ample: int) -> int:
    """Strides away from the guess until it has passed the answer, and then halves the gap."""
    precision = stride = max(ALIGNMENT, aligned(round(guess * PRECISION)))
    low, high, size = 0, ample, guess
    while high - low > precision:
        if loads(size):
            high, size = size, size - stride
        else:
            low, size = size, size + stride
        stride *= 2
        if not low < size < high:
            size = low + (high - low) // (2 * ALIGNMENT) * ALIGNMENT
    return high
