"""Reads the .cfg files of ONE's tools."""

from __future__ import annotations

import configparser
import os
from pathlib import Path

from circlepass.errors import UsageError
from circlepass.formats.files import decoded, user_path

SECTION = "one-optimize"


def read_config(source: bytes | str | os.PathLike[str], section: str = SECTION) -> dict[str, str]:
    """The keys and values of one section, from a file's bytes or its path. Raises UsageError."""
    label = "<config>" if isinstance(source, bytes) else os.fspath(source)
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"), interpolation=None)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        stored = source if isinstance(source, bytes) else Path(user_path(source)).read_bytes()
        text = decoded(stored)
        # Indented keys are keys: no value of ONE's runs over several lines.
        parser.read_file((line.strip() for line in text.splitlines()), label)
    except OSError as error:
        raise UsageError(f"{label}: cannot read it: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{label}: not UTF-8 text; save it as UTF-8") from None
    except configparser.Error as error:
        raise UsageError(f"{label}: {_cause(error)}") from None
    if not parser.has_section(section):
        found = ", ".join(f"[{each}]" for each in parser.sections()) or "none"
        raise UsageError(f"{label}: it has no [{section}] section (found: {found})")
    return dict(parser[section])


def _cause(error: configparser.Error) -> str:
    if isinstance(error, configparser.MissingSectionHeaderError):
        return f"line {error.lineno} comes before any [section]"
    if isinstance(error, configparser.ParsingError):
        return f"line {error.errors[0][0]} is not of the form key=value"
    if isinstance(error, configparser.DuplicateOptionError):
        return f"line {error.lineno} sets {error.option} a second time"
    if isinstance(error, configparser.DuplicateSectionError):
        return f"line {error.lineno} opens [{error.section}] a second time"
    return error.message.splitlines()[0]
