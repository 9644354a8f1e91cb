"""What ONE's commands share: two paths, and a section of a .cfg file. The command line wins."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection
from typing import Any

from circlepass.cli.options import Parser
from circlepass.compat.one.config import read_config
from circlepass.errors import UsageError, did_you_mean

OFF = ("", "false", "0", "n")  # in any case; ONE takes every other value for "on"
ON = re.compile(r"""(["']?)(true|t|yes|y|on|enabled?|[1-9][0-9]*)\1""", re.IGNORECASE)
PATHS = ("input_path", "output_path")


def one_parser(
    command: str, description: str | None, reads: str, writes: str, **options: Any
) -> Parser:
    parser = Parser(command, description, **options)
    add = parser.add_argument
    add("-C", "--config", metavar="FILE", help="a .cfg file")
    add("-S", "--section", default=command, metavar="NAME", help=f"its section; default: {command}")
    add("-i", "--input_path", metavar="IN", help=reads)
    add("-o", "--output_path", metavar="OUT", help=writes)
    return parser


def apply_config(
    args: argparse.Namespace, switches: Collection[str] = (), texts: Collection[str] = ()
) -> set[str]:
    """Fill in `args`, and require both paths. Returns the switches that the file turns off."""
    entries = read_config(args.config, args.section) if args.config is not None else {}
    known, off = (*switches, *texts, *PATHS, "verbose"), set()
    for key in (key for key in entries if key not in known):
        hint = did_you_mean(key.lower(), known)
        raise UsageError(f"{args.config}: [{args.section}] has the unknown key '{key}'{hint}")
    for key, text in entries.items():
        if key in texts or key in PATHS:
            _fill(args, key, re.sub(r"""^(["'])(.*)\1$""", r"\2", text))
        elif ON.fullmatch(text):
            setattr(args, key, True)
        elif text.lower() in OFF:
            off.add(key)
        else:  # either reading would surprise somebody
            raise UsageError(
                f"{args.config}: {key}={text} is refused, because ONE reads it as on; "
                f"write {key}=False or {key}=True"
            )
    for key in (key for key in PATHS if not getattr(args, key)):
        where = f"{args.config}: [{args.section}] has no {key}; set it or " if args.config else ""
        raise UsageError(f"{where}give --{key}")
    return off


def _fill(args: argparse.Namespace, key: str, text: str) -> None:
    given = getattr(args, key, None)
    if isinstance(given, list):
        setattr(args, key, [*given, text])
    elif not given:
        setattr(args, key, text or None)
