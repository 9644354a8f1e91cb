"""A model in a form that the interpreter's process can load, with as few copies as can be."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from circlepass.formats.encoder import join
from circlepass.formats.files import write_pieces
from circlepass.formats.metadata import without_stale_plans
from circlepass.formats.writer import model_pieces
from circlepass.ir import Model
from circlepass.ops.tensorflow.definitions import is_defined
from circlepass.validate.lowering import lowered
from circlepass.validate.runner import Call, Outputs
from circlepass.validate.sandbox import (
    RunCutShortError,
    RunError,
    RunKilledError,
    RunTimeoutError,
    Sandbox,
)

MAX_PIPED_BYTES = 32 << 20  # a larger model goes through a file, which the interpreter maps

interpreter = Sandbox("circlepass.validate.litert:preload")

_RUN, _RUN_MIXED = "circlepass.validate.litert:run", "circlepass.validate.mixed:run"
_PLAINER = {
    r".*?unresolved custom op: (\S+?)\.? .*": r"the interpreter lacks the custom operator \1",
    r"Select TensorFlow op.*": "the interpreter lacks its Flex operators",
}


class ScratchError(Exception):
    """The disk cannot hold the copy that the interpreter is to load."""


@dataclass(frozen=True)
class Runnable:
    source: str | bytes  # a path, or the file's content
    size: int
    is_mixed: bool = field(default=False, kw_only=True)  # NumPy runs its TensorFlow operators

    def run(
        self,
        calls: Sequence[Call],
        delegated: bool,
        seconds: float,
        reset_state: bool,
        unshared: bool = False,
        dry: bool = False,
    ) -> list[Outputs | RunError]:
        """Make the calls in a row, each within `seconds`. Gives each one's outputs or failure.

        A crash or a hang also fails the later calls of that signature, and the others go on.
        """
        outcomes: dict[int, Outputs | RunError] = {}
        while pending := [turn for turn in range(len(calls)) if turn not in outcomes]:
            request = (
                _RUN_MIXED if self.is_mixed else _RUN,
                self.source,
                [calls[t] for t in pending],
                delegated,
                reset_state,
                unshared,
                dry,
            )
            done, error = _attempt(request, seconds)
            if _may_be_the_childs_fault(error):
                done, error = _attempt(request, seconds)
            outcomes.update(zip(pending, done))
            if error is not None:
                rest = pending[len(done) :]
                is_loaded = done and not isinstance(error, RunKilledError)
                lost = [t for t in rest if not is_loaded or calls[t][0] == calls[rest[0]][0]]
                outcomes.update(dict.fromkeys(lost, error))
        return [_in_plainer_words(outcomes[turn]) for turn in range(len(calls))]


def _attempt(
    request: tuple[Any, ...], seconds: float
) -> tuple[list[Outputs | RunError], RunError | None]:
    done: list[Outputs | RunError] = []
    try:
        interpreter.call(*request, seconds=seconds, items=done)
    except RunError as error:
        return done, error
    return done, None


def _may_be_the_childs_fault(error: RunError | None) -> bool:
    """An earlier model may have filled or overwritten its memory. The next child is a fresh one."""
    is_crash = isinstance(error, RunCutShortError) and not isinstance(error, RunTimeoutError)
    return is_crash or isinstance(error, RunKilledError)


def _in_plainer_words(outcome: Outputs | RunError) -> Outputs | RunError:
    if not isinstance(outcome, RunError):
        return outcome
    message = str(outcome)
    for pattern, plainer in _PLAINER.items():
        message = re.sub(pattern, plainer, message)
    return type(outcome)(message)


@contextmanager
def runnable(model: Model, as_written: bool = False) -> Iterator[Runnable]:
    """Raises ModelError if TFLite cannot express the model, or ScratchError.

    `as_written`: put a small model through the writer even if it seems unchanged.
    """
    model = lowered(model)
    with _stored(model, as_written) as found:
        yield replace(found, is_mixed=runs_definitions(model))


def runs_definitions(model: Model) -> bool:
    """Whether it has TensorFlow operators that NumPy can stand in for.

    LiteRT then runs the parts between them alone, and those can share no variable.
    """
    nodes = list(model.nodes())
    return any(map(is_defined, nodes)) and all(node.op != "VAR_HANDLE" for node in nodes)


@contextmanager
def _stored(model: Model, as_written: bool) -> Iterator[Runnable]:
    as_read = _as_read(model)
    if as_read and not (as_written and as_read.size <= MAX_PIPED_BYTES):
        yield as_read
        return
    pieces = model_pieces(without_stale_plans(model), "tflite")
    size = sum(map(len, pieces))
    if size <= MAX_PIPED_BYTES:
        yield Runnable(join(pieces), size)
        return
    with ExitStack() as stack:
        try:
            file, path = _scratch_file(stack)
            write_pieces(file, pieces)
            file.flush()
        except OSError as error:
            with suppress(OSError):  # closing tries the failed write again
                stack.close()
            raise ScratchError(f"cannot write a temporary copy to run: {error.strerror}") from None
        yield Runnable(path, size)


def _as_read(model: Model) -> Runnable | None:
    """The file that an unchanged TFLite model came from."""
    if model.stored is None or model.stored.format != "tflite" or model.edited:
        return None
    whole = model.stored.whole
    if whole.file is None:
        return Runnable(bytes(whole.view), len(whole)) if len(whole) <= MAX_PIPED_BYTES else None
    for path in (_descriptor_path(whole.file), os.path.abspath(model.label)):
        if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(whole.file.fileno())):
            return Runnable(path, len(whole))
    return None


def _scratch_file(stack: ExitStack) -> tuple[BinaryIO, str]:
    """Where the system allows it the file has no name, so not even SIGKILL leaves it behind."""
    if os.path.isdir(f"/proc/{os.getpid()}/fd"):
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return file, _descriptor_path(file)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="circlepass-"))
    path = Path(folder, "model.tflite")
    return stack.enter_context(path.open("wb")), str(path)


def _descriptor_path(file: BinaryIO) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
