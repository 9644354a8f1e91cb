"""All that reaches the terminal. Names come from models, so control characters never pass."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from circlepass.errors import UsageError


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(*lines: str) -> None:
    _write(sys.stdout, "".join(f"{printable(line)}\n" for line in lines))


def say_json(data: object) -> None:
    _write(sys.stdout, json.dumps(data, indent=2) + "\n")


def complain(message: str) -> None:
    _write(sys.stderr, f"circlepass: {printable(message)}\n")


def _write(stream: TextIO | None, text: str) -> None:
    """A reader that has gone, as under `| head`, changes neither the work nor the exit status."""
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise UsageError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def progress_line(text: str, enabled: bool = True) -> Iterator[Callable[[str], None]]:
    """A line on a terminal that says what is being done. Gives a function that changes its text."""
    if not (enabled and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=printable(text), bar_format="[{elapsed}] {desc}", leave=False) as line:

        def show(text: str) -> None:
            line.set_description_str(printable(text), refresh=printable(text) != line.desc)
            line.update()

        yield show
