"""The errors that circlepass raises. Each carries the exit status that the command gives for it."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable


class CirclepassError(Exception):
    """Base of every error that circlepass raises on purpose."""

    exit_status = 2


class UsageError(CirclepassError):
    """A wrong argument, pass name or option."""


class ModelError(CirclepassError):
    """A file that cannot be read or written whole."""


class EditError(UsageError):
    """An edit that cannot be right. The model is as it was."""


class OutputsDifferError(CirclepassError):
    """The rewritten model does not compute what the original does."""

    exit_status = 1


class DoesNotFitError(CirclepassError):
    """The model needs more RAM than the device has, or operators that it lacks."""

    exit_status = 1


class NotValidatedError(CirclepassError):
    """Validation was demanded and could not be done."""

    exit_status = 3


class InternalError(CirclepassError):
    """A bug in circlepass."""

    exit_status = 70


class PluginError(CirclepassError):
    """A bug in a plugin's rule. The message has the file and the line."""

    exit_status = InternalError.exit_status


class CirclepassWarning(UserWarning):
    """Something was dropped or needs the user's attention."""


def place_of(error: BaseException | None, files: Collection[str]) -> str:
    """ "FILE, line N", of the last step in one of these files that led to the error; or nothing."""
    import traceback

    place = ""
    while error is not None:
        frames = traceback.extract_tb(error.__traceback__)
        place = next(
            (f"{f.filename}, line {f.lineno}" for f in frames[::-1] if f.filename in files), place
        )
        error = error.__cause__
    return place


def described(error: BaseException) -> str:
    return str(error) if isinstance(error, CirclepassError) else f"{type(error).__name__}: {error}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that names the nearest known names, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f"; did you mean {', '.join(nearest)}?" if nearest else ""
