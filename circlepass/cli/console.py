"""All that reaches the terminal. Names come from models, so control characters never pass."""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
import time
from typing import TextIO

from circlepass.errors import UsageError

QUIET_SECONDS = 0.7  # work that ends sooner shows no progress
TICK_SECONDS = 0.2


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


class Progress:
    """A line on a terminal that says what is being done. Call it to change the text."""

    def __init__(self, text: str, enabled: bool = True) -> None:
        self._text = text
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)
        self._enabled = enabled and sys.stderr is not None and sys.stderr.isatty()

    def __call__(self, text: str) -> None:
        self._text = text

    def __enter__(self) -> Progress:
        if self._enabled:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._enabled:
            self._thread.join()

    def _show(self) -> None:
        started = time.monotonic()
        if self._done.wait(QUIET_SECONDS):
            return
        while True:
            line = f"[{time.monotonic() - started:.0f} s] {printable(self._text)}"
            self._draw(line[: shutil.get_terminal_size().columns - 1])
            if self._done.wait(TICK_SECONDS):
                return self._draw("")

    @staticmethod
    def _draw(line: str) -> None:
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
