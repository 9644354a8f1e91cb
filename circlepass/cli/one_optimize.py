"""The command line of ONE's one-optimize: circle2circle with its flags in a .cfg file.

What the command line gives wins over the file.
"""

from __future__ import annotations

import argparse
import re

from circlepass.cli.circle2circle import MODIFIERS, VALUES, add_flags, optimize, parse
from circlepass.cli.options import Parser
from circlepass.compat.one.config import SECTION, read_config
from circlepass.compat.one.flags import NAMES, O1
from circlepass.errors import UsageError, did_you_mean

OFF = ("", "false", "0", "n")  # in any case; ONE takes every other value for "on"
ON = re.compile(r"""(["']?)(true|t|yes|y|on|enabled?|[1-9][0-9]*)\1""", re.IGNORECASE)
SWITCHES = (*NAMES, *MODIFIERS, "O1", "verbose")
TEXTS = ("input_path", "output_path", *VALUES)


def main(arguments: list[str]) -> int:
    args = parse(_parser(), arguments)
    if args.config is not None:
        _apply_config(args)
    for key in ("input_path", "output_path"):
        if not getattr(args, key):
            where = (
                f"{args.config}: [{args.section}] has no {key}; set it or " if args.config else ""
            )
            raise UsageError(f"{where}give --{key}")
    implied = _option_set(args.level or "1") if args.level or args.O1 else ()
    return optimize(args.input_path, args.output_path, args, implied)


def _parser() -> Parser:
    usage = "circlepass one-optimize [-C FILE] [-i IN] [-o OUT] [-O1] [flags]"
    parser = Parser("one-optimize", __doc__, usage=usage)
    add = parser.add_argument
    add("-C", "--config", metavar="FILE", help="a .cfg file")
    add("-S", "--section", default=SECTION, metavar="NAME", help=f"its section; default: {SECTION}")
    add("-i", "--input_path", metavar="IN", help="a .circle or .tflite file")
    add("-o", "--output_path", metavar="OUT", help=".circle or .tflite picks the format")
    add("-O", dest="level", metavar="1", help="-O1: ONE's set of passes that keep results")
    add("--O1", action="store_true", help=argparse.SUPPRESS)  # its spelling in older releases
    add("-p", dest="generate_profile_data", action="store_true", help="--generate_profile_data")
    add_flags(parser)
    return parser


def _apply_config(args: argparse.Namespace) -> None:
    entries = read_config(args.config, args.section)
    known = (*SWITCHES, *TEXTS)
    for key in entries:
        if key not in known:
            hint = did_you_mean(key.lower(), known)
            raise UsageError(f"{args.config}: [{args.section}] has the unknown key '{key}'{hint}")
    for key, text in entries.items():
        if key in TEXTS:
            setattr(args, key, getattr(args, key) or text or None)
        elif ON.fullmatch(text):
            setattr(args, key, True)
        elif text.lower() not in OFF:  # either reading would surprise somebody
            raise UsageError(
                f"{args.config}: {key}={text} is refused, because ONE reads it as on; "
                f"write {key}=False or {key}=True"
            )


def _option_set(level: str) -> tuple[str, ...]:
    if level != "1":
        raise UsageError(f"-O{level}: the only set is -O1; pass the file of another with -C")
    return O1
