"""Picks the command, and turns errors into one line and an exit status."""

from __future__ import annotations

import atexit
import contextlib
import errno
import gc
import importlib
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence

from circlepass.cli.console import complain, say
from circlepass.errors import (
    CirclepassError,
    CirclepassWarning,
    InternalError,
    PluginError,
    described,
    place_of,
)
from circlepass.version import __version__

# Each is the module of that name in this package, with a `main(arguments) -> exit status`.
COMMANDS = {
    "passes": "list the passes, or describe one",
    "show": "inputs, outputs, signatures, operators and metadata of a model",
    "compare": "run two models and compare their outputs",
    "convert": "read and write with no pass; TFLite to Circle and back",
    "check": "list what a target would refuse, and the pass that mends each",
    "firmware": "write a model as C++ for TFLite Micro",
    "extract": "cut out the part of a model between tensors",
    "io": "rename, reorder, add or drop inputs and outputs",
    "merge": "join two models, so that the first feeds the second",
    "bench": "inference latency in LiteRT, side by side",
    "install": "list the devices' runtimes, or set one up",
    "circle2circle": "the command line of ONE's circle2circle",
    "one-optimize": "the command line of ONE's one-optimize",
    "one-quantize": "of its one-quantize",
    "one-import-tflite": "of its one-import-tflite",
    "one-pack": "of its one-pack",
    "onecc": "run the stages of one of ONE's .cfg files",
}
INTERRUPTED = 130
_NO_MEMORY = ("can't start new thread", "failed to map segment", "Cannot allocate memory")
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EAGAIN)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        _prepare_process()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", CirclepassWarning)
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            status = _dispatch(arguments)
            say()  # what argparse printed is still in the buffer
            return status
    except KeyboardInterrupt:
        complain("interrupted")
        return INTERRUPTED
    except Exception as error:
        if isinstance(error, CirclepassError) and error.exit_status != InternalError.exit_status:
            complain(str(error))
            return error.exit_status
        if shortage := _shortage(error):
            complain(shortage)
            return CirclepassError.exit_status
        return _report_bug(error, arguments)


def _prepare_process() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its thread pool only slows start-up
    gc.disable()  # a run is short, and what it builds lives to its end
    atexit.register(gc.freeze)  # nor is it worth taking apart at exit
    with contextlib.suppress(ValueError):  # so that temporary files go, as on Ctrl-C
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        say(f"circlepass {__version__}")
        return 0
    command = arguments[0] if arguments and arguments[0] in COMMANDS else None
    module = importlib.import_module(f"circlepass.cli.{(command or 'rewrite').replace('-', '_')}")
    try:
        return int(module.main(arguments[1:] if command else arguments))
    except SystemExit as stop:  # --help
        return int(stop.code or 0)


def _shortage(error: BaseException | None) -> str:
    """What the machine ran out of, if that is behind the error. It is nobody's bug."""
    while error is not None:
        if isinstance(error, MemoryError) or any(text in str(error) for text in _NO_MEMORY):
            return "there is too little memory for this model"
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return f"cannot go on: {error.strerror}"
        error = error.__cause__
    return ""


def _report_bug(error: Exception, arguments: list[str]) -> int:
    if os.environ.get("CIRCLEPASS_TRACEBACK") or {"-v", "--verbose"} & set(arguments):
        traceback.print_exception(error)
    if isinstance(error, PluginError):
        complain(str(error))
    elif place := _place_in_a_plugin(error):  # as in a limit of its target
        complain(f"{place}: {described(error.__cause__ or error)}")
    else:
        complain(
            f"internal error: {described(error)}. Please report it with the command, the version "
            f"({__version__}), what it prints with CIRCLEPASS_TRACEBACK=1, and the model if you "
            "can share it"
        )
    return InternalError.exit_status


def _place_in_a_plugin(error: Exception) -> str:
    from circlepass.pipeline.plugins import plugin_files

    return place_of(error, plugin_files())
