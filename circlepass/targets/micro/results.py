"""Calls a model in the `tflite-micro` wheel, for results that must match to the bit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from circlepass.ir import Model
from circlepass.memory.kernels import multiplications
from circlepass.targets.micro.runner import RUNTIME, MicroRunner
from circlepass.validate import inputs
from circlepass.validate.entries import shared_entries
from circlepass.validate.file_runner import Arrays
from circlepass.validate.runtimes import at_stated_sizes
from circlepass.validate.sandbox import RunError
from circlepass.validate.trial import BASE_SECONDS

MULTIPLICATIONS_PER_SECOND = 2e6  # far fewer than even a busy machine manages
HEAVY = 100_000_000  # multiplications, above which one call must do


def generated_feeds(model: Model, seed: int, kinds: Sequence[str]) -> list[Arrays]:
    """A call of each kind, at the sizes that the file states. Raises NoInputsError."""
    bare = replace(model, signatures=[])
    (entry,) = shared_entries(bare, bare)
    calls = inputs.generate(at_stated_sizes(entry, bare), inputs.SIZES[0], seed, kinds)
    return [list(call.values()) for call in calls]


def results_of(model: Model, feeds: list[Arrays], timeout: float | None = None) -> list[Arrays]:
    """Of calls in a row, so that state counts. Raises RunError."""
    if not RUNTIME.is_installed:
        raise RunError(f"tflite-micro is not installed: {RUNTIME.installation.command}")
    seconds = BASE_SECONDS + multiplications(model.main.nodes) / MULTIPLICATIONS_PER_SECOND
    with MicroRunner(model) as runner:
        return runner.results(feeds, timeout or seconds, reset_state=False)


def are_identical(a: Model, b: Model, seed: int, timeout: float | None) -> bool | None:
    """None if the wheel cannot tell, since it does not run `a`."""
    kinds = inputs.KINDS[: 1 if multiplications(a.main.nodes) > HEAVY else None]
    try:
        feeds = generated_feeds(a, seed, kinds)
        expected = results_of(a, feeds, timeout)
    except (RunError, inputs.NoInputsError):
        return None
    try:
        found = results_of(b, feeds, timeout)
    except RunError:
        return False
    return _bits(found) == _bits(expected)


def _bits(calls: list[Arrays]) -> list[tuple[object, bytes]]:
    return [(array.shape, array.tobytes()) for arrays in calls for array in arrays]
