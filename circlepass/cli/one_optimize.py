"""The command line of ONE's one-optimize: circle2circle with its flags in a .cfg file.

What the command line gives wins over the file, and the file over -O1.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

from circlepass.cli.circle2circle import MODIFIERS, VALUES, add_flags, optimize, parse
from circlepass.cli.one_options import apply_config, one_parser
from circlepass.cli.options import Parser
from circlepass.compat.one.config import included
from circlepass.compat.one.flags import NAMES, O1
from circlepass.errors import UsageError


def main(arguments: list[str]) -> int:
    return prepared(arguments)()


def prepared(arguments: list[str]) -> Callable[[], int]:
    args = parse(_parser(), arguments)
    off = apply_config(args, (*NAMES, *MODIFIERS, "O1"), VALUES)
    levels = [*filter(None, [args.level]), *(included(args.config) if args.config else ())]
    for level in (level for level in levels if level != "1"):
        raise UsageError(f"-O{level}: the only set is -O1; pass the file of another with -C")
    implied = [name for name in O1 if name not in off] if levels or args.O1 else []
    return partial(optimize, args.input_path, args.output_path, args, implied)


def _parser() -> Parser:
    usage = "circlepass one-optimize [-C FILE] [-i IN] [-o OUT] [-O1] [flags]"
    paths = "a .circle or .tflite file", ".circle or .tflite picks the format"
    parser = one_parser("one-optimize", __doc__, *paths, usage=usage)
    add = parser.add_argument
    add("-O", dest="level", metavar="1", help="-O1: ONE's set of passes that keep results")
    add("--O1", action="store_true", help=argparse.SUPPRESS)  # its spelling in older releases
    add("-p", dest="generate_profile_data", action="store_true", help="--generate_profile_data")
    add_flags(parser)
    return parser
