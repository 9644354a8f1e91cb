"""Reads the .cfg files of ONE's tools."""

from __future__ import annotations

import configparser
import os
import re
from pathlib import Path

from circlepass.errors import UsageError
from circlepass.formats.files import decoded, user_path

SECTION = "one-optimize"
_PATHS = ("_path", "_data", "_config")
_PART_OF_A_PATH = re.compile(r"\s+[#;]\S*(/|\.\w+$)")  # as in "take #2/model.circle"

Source = bytes | str | os.PathLike[str]


def read_config(source: Source, section: str = SECTION) -> dict[str, str]:
    """The keys and values of one section, from a file's bytes or its path. Raises UsageError."""
    sections = read_sections(source)
    if section not in sections:
        found = ", ".join(f"[{each}]" for each in sections) or "none"
        raise UsageError(f"{_label(source)}: it has no [{section}] section (found: {found})")
    whole = read_sections(source, comments=())[section]
    for key, text in sections[section].items():
        if key.endswith(_PATHS) and _PART_OF_A_PATH.match(whole.get(key, "")[len(text) :]):
            cause = f"ONE takes the end of {key} for a comment; rename the file"
            raise UsageError(f"{_label(source)}: {cause}, or put a space after the # or ;")
    return sections[section]


def included(source: Source) -> list[str]:
    """The sets of flags that [onecc] adds, without their O."""
    names = read_sections(source).get("onecc", {}).get("include", "").strip("\"'").upper().split()
    for name in (name for name in names if not re.fullmatch("O.+", name)):
        raise UsageError(f"{_label(source)}: include={name} names no set of flags, as O1 does")
    return [name[1:] for name in names]


def _label(source: Source) -> str:
    return "<config>" if isinstance(source, bytes) else os.fspath(source)


def read_sections(
    source: Source, comments: tuple[str, ...] = ("#", ";")
) -> dict[str, dict[str, str]]:
    label = _label(source)
    parser = configparser.ConfigParser(inline_comment_prefixes=comments, interpolation=None)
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
    return {name: dict(parser[name]) for name in parser.sections()}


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
