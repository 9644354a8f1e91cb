"""Calls functions in a child process with a time limit, so that a crash or a hang is a report.

One child serves many calls. It ends when its input closes, so it never outlives its parent.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import importlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

START_UP_SECONDS = 120.0
MAX_SECONDS = 1e6  # timers overflow on far more
GRACE_SECONDS = 5.0
_RUN_ON = re.compile(r"(?<=\.)(?=[A-Z][a-z]|[a-z]+_)|(?=Node number)")
_OUT_OF_MEMORY = re.compile(r"bad_alloc|out of memory|(unable|failed) to allocate (mem|\d)", re.I)
_SAME_PACKAGES = "import sys; sys.path[:] = sys.argv[2:];"
# circlepass alone, since the folder that holds it may hold other versions of the child's packages.
_OWN_PACKAGES = (
    "import sys, importlib.util as u; spec = u.spec_from_file_location('circlepass', sys.argv[2]);"
    "sys.modules['circlepass'] = m = u.module_from_spec(spec); spec.loader.exec_module(m);"
)
_SERVE = "from circlepass.validate.sandbox import serve; serve(sys.argv[1])"
_ITEM, _LAST = "item", "last"  # the two kinds of reply


class RunError(Exception):
    """The function raised, or ended as one of the subclasses says."""


class RunCutShortError(RunError):
    """A crash, or a failure with no message, as when LiteRT cannot allocate its arena."""


class RunTimeoutError(RunCutShortError):
    pass


class RunKilledError(RunError):
    """The child ran out of memory or was ended from outside, which says nothing of the model."""


class Sandbox:
    def __init__(
        self,
        preload: str = "",
        python: Callable[[], str] = lambda: sys.executable,
        variables: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`python` may be of another environment. `variables` are added to the child's."""
        self._python, self._variables = python, variables
        self._preload = preload  # a function to call at start-up, outside any time limit
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0
        self._replies: queue.Queue[Any] = queue.Queue()
        self._is_starting = False
        atexit.register(self.stop)

    def start(self) -> None:
        """Start the child now, so that it is ready when it is needed."""
        with self._lock:
            if self._process and self._owner == os.getpid() and self._process.poll() is None:
                return
            self._process = process = subprocess.Popen(
                _command(self._python(), self._preload),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **self._variables()},
            )
            self._owner, self._replies = os.getpid(), queue.Queue()
            threading.Thread(
                target=_pump, args=(process.stdout, self._replies), daemon=True
            ).start()
            self._is_starting = True
            self._send("os:getpid", (), START_UP_SECONDS)

    def call(
        self, function: str, *arguments: Any, seconds: float, items: list[Any] | None = None
    ) -> Any:
        """Call "module:function" in the child.

        What a generator yields is added to `items` as it comes, an exception as a RunError, and
        the time limit holds for each item.
        """
        seconds = min(seconds, MAX_SECONDS)
        with self._lock:
            self.start()
            try:
                if self._is_starting:
                    self._receive(START_UP_SECONDS)
                    self._is_starting = False
                self._send(function, arguments, seconds)
                kind, result = self._receive(seconds)
                while kind == _ITEM and items is not None:
                    items.append(result)
                    kind, result = self._receive(seconds)
            except BaseException:
                self.stop()
                raise
        if isinstance(result, RunError):
            raise result
        return result

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None and self._owner == os.getpid():
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()

    def _send(self, function: str, arguments: tuple[Any, ...], seconds: float) -> None:
        assert self._process is not None and self._process.stdin is not None
        with contextlib.suppress(OSError):  # a dead child shows when its reply is read
            request = function, arguments, seconds
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def _receive(self, seconds: float) -> Any:
        assert self._process is not None
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            raise RunTimeoutError(f"it did not finish in {seconds:.3g} s") from None
        if reply is None:
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            if status < 0 and -status in (signal.SIGKILL, signal.SIGTERM):
                raise RunKilledError(f"the interpreter was stopped from outside ({cause})")
            if status == 0:  # it ends by itself only if it cannot hold a request
                raise MemoryError
            raise RunCutShortError(f"the interpreter crashed ({cause})")
        if isinstance(reply, MemoryError):
            raise reply
        return reply


def _command(python: str, preload: str) -> list[str]:
    if python == sys.executable:
        return [python, "-c", _SAME_PACKAGES + _SERVE, preload, *sys.path]
    package = Path(__file__).parents[1] / "__init__.py"
    return [python, "-I", "-c", _OWN_PACKAGES + _SERVE, preload, str(package)]


def _pump(stream: IO[bytes], messages: queue.Queue[Any]) -> None:
    with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        try:
            while True:
                messages.put(pickle.load(stream))
        except MemoryError as error:
            messages.put(error)
    messages.put(None)


def _as_run_error(error: Exception) -> RunError:
    """LiteRT runs its complaints together with no space, and makes one for each tensor."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return RunKilledError("the interpreter ran out of memory")
    gist = textwrap.shorten(" ".join(_RUN_ON.split(str(error))[:2]), 300, placeholder=" ...")
    return RunError(gist) if gist else RunCutShortError("it stopped, perhaps for lack of memory")


def _replies(function: str, arguments: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    module, _, name = function.partition(":")
    try:
        result = getattr(importlib.import_module(module), name)(*arguments)
        if isinstance(result, Iterator):
            for item in result:
                yield _ITEM, _as_run_error(item) if isinstance(item, Exception) else item
            result = None
    except Exception as error:
        result = _as_run_error(error)
    yield _LAST, result


def _answer(replies: IO[bytes], function: str, arguments: tuple[Any, ...], seconds: float) -> None:
    # The timer is for a call that hangs with the GIL held, after the parent was killed.
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True)
    wound = time.monotonic()
    for reply in _replies(function, arguments):
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        if time.monotonic() - wound > GRACE_SECONDS / 2:  # winding it starts a thread
            faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True)
            wound = time.monotonic()
    faulthandler.cancel_dump_traceback_later()


def serve(preload: str) -> None:
    """The child's main loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print, which must not reach the replies
    # On Windows, loading a library hangs while another thread waits on standard input.
    importlib.import_module("numpy")
    if preload:
        list(_replies(preload, ()))  # a failure shows again at the first call
    requests: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        _pump(os.fdopen(os.dup(0), "rb"), requests)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while request := requests.get():
        _answer(replies, *request)
        del request  # an idle child holds no model
