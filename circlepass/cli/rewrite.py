"""Rewrite a TFLite or Circle model, and check that it still computes the same thing."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from circlepass.cli.console import Progress, complain, say
from circlepass.cli.main import COMMANDS
from circlepass.cli.options import (
    TARGET_REFUSES,
    Parser,
    add_comparison_options,
    add_shape_options,
    comparison_settings,
)
from circlepass.errors import ModelError, UsageError, did_you_mean
from circlepass.version import __version__

if TYPE_CHECKING:
    from circlepass.pipeline.report import Report
    from circlepass.pipeline.settings import Settings


def main(arguments: list[str]) -> int:
    _check_command(arguments)
    args = _parser().parse_args(arguments)
    from circlepass.pipeline.registry import load_plugin
    from circlepass.pipeline.settings import Settings

    settings = Settings(
        passes=args.passes,
        skip=args.skip,
        plugins=[each for path in args.plugin for each in load_plugin(path)],
        target=args.target,
        max_runtime=args.max_runtime,
        input_shapes=dict(args.input_shape),
        batch=args.batch,
    )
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
    add("model", metavar="MODEL", help="a .tflite or .circle file")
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
    add(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="load rules from a Python file",
    )
    add(
        "--target",
        metavar="T",
        help="also legalise for tflite, circle, onert, micro, ethos-u or gpu",
    )
    add_shape_options(parser)
    add(
        "--max-runtime", metavar="VERSION", help="emit nothing that this TFLite release cannot load"
    )
    add("--version", action="version", version=f"circlepass {__version__}")
    add_run_options(parser)
    return parser


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The options of every command that rewrites a model. `rewrite_file` reads them."""
    add = add_comparison_options(parser).add_argument
    add("--no-validate", action="store_true", help="skip validation")
    add("--validate-each", action="store_true", help="also validate each rewrite alone")
    add(
        "--strict",
        action="store_true",
        help="write nothing, and exit 3, unless the result was validated",
    )
    add = parser.add_argument_group("reporting").add_argument
    add("--explain", action="store_true", help="say why each pass declined what it nearly matched")
    add("--report", metavar="FILE", help="write a .json or .html report")
    add("--dry-run", action="store_true", help="do everything but write the model")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    add("-v", "--verbose", action="store_true", help="also print each operator's count")


def rewrite_file(
    source: str, output: str | None, settings: Settings, args: argparse.Namespace
) -> int:
    """Read, rewrite, validate, write and print. `args` holds what `add_run_options` added."""
    from circlepass.formats import check_output, format_for, read_model, write_model
    from circlepass.pipeline.report_file import check_report_path, write_report
    from circlepass.pipeline.run import attempt, objection

    if args.report is not None:
        check_report_path(args.report, taken=[source, output])
    with Progress(f"reading {source}", not args.quiet) as progress:
        model = read_model(source)
        format = _default_format(model.format, settings.target)
        output = output or _default_output(source, format)
        if not args.dry_run:
            check_output(model, output)
        settings = replace(
            settings,
            format=format_for(output, format),
            validate=settings.validate and not args.no_validate,
            validate_each=args.validate_each,
            strict=args.strict,
            comparison=comparison_settings(args),
            progress=progress,
        )
        result, report = attempt(model, settings, is_spare=True)
        error = objection(source, report, settings)
        is_written = error is None and not args.dry_run
        if is_written:
            progress(f"writing {output}")
            write_model(result, output)
        if args.report is not None:
            write_report(report, args.report, source, output if is_written else None)
    if error is not None:
        saved = "" if args.dry_run else _save_fault(report, source, output)
        raise type(error)(f"{error}{saved}")
    _print(report, args, f"wrote {output}" if is_written else "dry run: nothing written")
    return TARGET_REFUSES if report.refusals else 0


def _save_fault(report: Report, source: str, output: str) -> str:
    """Write the small model that shows a fault, if there is one. Returns a clause that says so."""
    from circlepass.formats import write_model
    from circlepass.formats.files import source_file

    fault = report.validation.fault
    if fault is None or fault.example is None:
        return ""
    path = Path(output).with_name(f"{Path(source).stem}.fault.{fault.example.format}")
    try:
        write_model(replace(fault.example, source=source_file(source)), path)
    except ModelError as error:
        return f". A small model that shows it could not be saved: {error}"
    return f". This small model shows it: {path}"


def _print(report: Report, args: argparse.Namespace, outcome: str) -> None:
    for warning in report.warnings:
        complain(f"warning: {warning}")
    if args.explain:
        say(*report.explanation())
    if not args.quiet:
        if args.verbose:
            before, after = report.before.operators, report.after.operators
            say(*(f"  {op}: {before[op]} -> {after[op]}" for op in sorted(before | after)))
        say(*report.lines(), outcome)
    for refusal in report.refusals:
        complain(f"still refused: {refusal}")


def _default_format(format: str, target: str | None) -> str:
    """The input's, if the target reads it."""
    from circlepass.pipeline.targets import find_target

    formats = (format,) if target is None else find_target(target).formats
    return format if format in formats else formats[0]


def _default_output(source: str, format: str) -> str:
    path = Path(source)
    ending = path.suffix if path.suffix.lower() not in ("", ".tflite", ".circle") else f".{format}"
    return str(path.with_name(f"{path.stem}.opt{ending}"))
