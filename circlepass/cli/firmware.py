"""Write a model as C++ for TFLite Micro: an array, its resolver, its arena size and a self-test."""

from __future__ import annotations

from circlepass.cli.console import say
from circlepass.cli.options import Parser, add_inputs_option


def main(arguments: list[str]) -> int:
    parser = Parser("firmware", __doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .tflite file that TFLite Micro takes")
    add("-o", "--output", metavar="FILE.cc", required=True, help="the header goes beside it")
    add("--name", help="the start of every identifier; default: the file's name")
    add("--strip", action="store_true", help="leave out names and metadata that it never reads")
    add_inputs_option(parser, "the self-test takes the first of these samples")
    args = parser.parse_args(arguments)
    from circlepass.api.commands import firmware

    made = firmware(args.model, args.output, name=args.name, strip=args.strip, inputs=args.inputs)
    say(*str(made).splitlines())
    return 0
