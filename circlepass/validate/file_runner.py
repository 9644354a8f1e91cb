"""What the runners of all targets share: a model in a file, whose main graph runs in a child."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from circlepass.formats import write_model
from circlepass.formats.metadata import without_stale_plans
from circlepass.ir import Array, Model, Value
from circlepass.validate.installation import Installation
from circlepass.validate.lowering import lowered
from circlepass.validate.runner import Call, Outputs
from circlepass.validate.sandbox import RunError, RunKilledError, RunTimeoutError

MAX_CAUSE_LENGTH = 300

Arrays = list[Array]  # one call's inputs or outputs, in the order of the main graph's
_Self = TypeVar("_Self", bound="FileRunner")


class FileRunner:
    """A subclass names its `installation` and defines `results`. It is a `Runtime.load`."""

    installation: ClassVar[Installation]
    reads_circle: ClassVar[bool] = False

    def __init__(self, model: Model) -> None:
        self.model = model if self.reads_circle else lowered(model)
        self.printed = ""  # by the runtime, during the last call of the child

    def __enter__(self: _Self) -> _Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="circlepass-")
        self.folder = Path(self._scratch.name)
        format = self.model.format if self.reads_circle else "tflite"
        self.path = self.folder / f"model.{format}"
        try:
            write_model(without_stale_plans(self.model), self.path, format)
        except BaseException:
            self._scratch.cleanup()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def compile(self, seconds: float) -> None:
        """Only for a runtime that does so ahead of time."""

    def results(self, feeds: list[Arrays], seconds: float, reset_state: bool) -> list[Arrays]:
        """Make the calls in a row, each within `seconds`. Raises RunError."""
        raise NotImplementedError

    def cause(self, printed: str) -> str:
        """The part of what the runtime printed that says why it failed."""
        return printed

    def run(
        self, calls: Sequence[Call], delegated: bool, seconds: float, reset_state: bool
    ) -> Sequence[Outputs | RunError]:
        main = self.model.main
        try:
            slots = [self._slots(key) for key, _ in calls]
            feeds = [
                [arrays[inputs[value]] for value in main.inputs]
                for (_, arrays), (inputs, _) in zip(calls, slots)
            ]
            results = self.results(feeds, seconds, reset_state) if calls else []
        except RunError as error:
            return [error] * len(calls)
        return [
            {slot: arrays[main.outputs.index(value)] for slot, value in outputs.items()}
            for arrays, (_, outputs) in zip(results, slots, strict=True)
        ]

    def in_child(self, function: str, *arguments: Any, seconds: float) -> list[Any]:
        """What the generator "module:function" yields there, each item within `seconds`.

        Runtimes print the cause of a failure, and raise only a status or crash. So the RunError
        holds what they printed.
        """
        log, items = self.folder / "printed", list[Any]()
        request = f"{__name__}:logged", str(log), function, *arguments
        try:
            self.installation.child.call(*request, seconds=seconds, items=items)
        except (RunKilledError, RunTimeoutError):
            raise
        except (FileNotFoundError, PermissionError) as error:
            raise RunError(f"{error.filename} does not start: {error.strerror}") from None
        except RunError as error:
            cause = textwrap.shorten(self.cause(_text(log)), MAX_CAUSE_LENGTH, placeholder=" ...")
            raise RunError(cause or str(error)) from None
        self.printed = _text(log)
        return items

    def _slots(self, key: str | None) -> tuple[dict[Value, Any], dict[Any, Value]]:
        """How a call names each input, and which tensor each of its outputs is."""
        main = self.model.main
        if key is None:
            return {value: i for i, value in enumerate(main.inputs)}, dict(enumerate(main.outputs))
        signature = next(each for each in self.model.signatures if each.key == key)
        inputs, outputs = {v: name for name, v in signature.inputs}, dict(signature.outputs)
        if set(inputs) != set(main.inputs) or not set(outputs.values()) <= set(main.outputs):
            raise RunError(f"it runs only the main graph, and not the signature '{key}'")
        return inputs, outputs


def _text(log: Path) -> str:
    return log.read_text(errors="replace") if log.exists() else ""


def logged(log: str, function: str, *arguments: Any) -> Iterator[Any]:
    """In the child: what the function prints goes to a file, which outlives a crash."""
    with open(log, "wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    module, _, name = function.partition(":")
    try:
        yield from getattr(importlib.import_module(module), name)(*arguments)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
