"""Rewrite a TFLite or Circle model, and check that it still computes the same thing."""

from __future__ import annotations

from pathlib import Path

from circlepass.cli.main import COMMANDS
from circlepass.cli.options import Parser, add_shape_options, add_target_options
from circlepass.cli.run import add_run_options, rewrite_file
from circlepass.errors import UsageError, did_you_mean
from circlepass.version import __version__


def main(arguments: list[str]) -> int:
    _check_command(arguments)
    args = _parser().parse_args(arguments)
    from circlepass.cli.bundle import rewrite_bundle
    from circlepass.formats.bundles import opened_bundle
    from circlepass.pipeline.budget import parse_size
    from circlepass.pipeline.plugins import load_plugins
    from circlepass.pipeline.settings import Settings
    from circlepass.validate.labels import read_labels

    plugins = load_plugins(args.plugin)
    settings = Settings(
        passes=args.passes,
        skip=args.skip,
        plugins=plugins.rules,
        target=plugins.target(args.target),
        max_runtime=args.max_runtime,
        max_ram=parse_size(args.max_ram),
        input_shapes=dict(args.input_shape),
        batch=args.batch,
        quantize=args.quantize,
        labels=read_labels(args.labels),
    )
    with opened_bundle(args.model) as bundle:
        if bundle is not None:
            return rewrite_bundle(bundle, args.output, settings, args)
    return rewrite_file(args.model, args.output, settings, args)


def _check_command(arguments: list[str]) -> None:
    """A first word that is no file and nearly a command is a mistyped command."""
    first = arguments[0] if arguments else ""
    if first.isalpha() and not Path(first).exists() and (hint := did_you_mean(first, COMMANDS)):
        raise UsageError(f"{first}: no such file or command{hint}")


def _parser() -> Parser:
    commands = "\n".join(f"  {name:15}{job}" for name, job in COMMANDS.items())
    parser = Parser(
        "",
        __doc__,
        usage="circlepass MODEL [-o OUT] [--pass NAMES]... [options]",
        epilog=f"other commands:\n{commands}",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .tflite or .circle file, or a .task or .litertlm bundle")
    add(
        "-o",
        "--output",
        metavar="OUT",
        help="default: <stem>.opt.<ext>; .tflite or .circle picks the format",
    )
    add(
        "--pass",
        dest="passes",
        action="append",
        metavar="NAMES",
        help="run only these, in order; NAME:option=value sets an option",
    )
    add(
        "--skip",
        action="append",
        default=[],
        metavar="NAMES",
        help="leave these out of the pipeline",
    )
    add_target_options(parser, "also legalise for")
    job = "fp16; dynamic (int8 weights); int4 (in blocks); int8 or int16, which need --inputs"
    add("--quantize", metavar="MODE", type=str.lower, help=job)
    add("--labels", metavar="SOURCE", help="the samples' classes, for top-1 accuracy")
    add("--max-ram", metavar="SIZE", help="with --target micro or ethos-u: fit in this, as in 64k")
    add_shape_options(parser)
    add(
        "--max-runtime", metavar="VERSION", help="emit nothing that this TFLite release cannot load"
    )
    add("--version", action="version", version=f"circlepass {__version__}")
    add_run_options(parser)
    return parser
