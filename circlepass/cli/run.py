"""What every command that rewrites a model does: read, rewrite, validate, print and write."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from circlepass.cli.console import complain, progress_line, say, say_json
from circlepass.cli.options import (
    TARGET_REFUSES,
    add_comparison_options,
    comparison_settings,
    decibels,
)
from circlepass.errors import ModelError, UsageError

if TYPE_CHECKING:
    from circlepass.ir import Model
    from circlepass.pipeline.settings import Settings
    from circlepass.report.summary import Report
    from circlepass.targets.target import Target

_READ = ("config", "second", "labels", "input_data", "test_data", "quant_config")
File = str | os.PathLike[str]


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The options that `rewrite_file` reads."""
    add = add_comparison_options(parser).add_argument
    add(
        "--min-snr",
        type=decibels,
        default=argparse.SUPPRESS,
        metavar="DB",
        help="the least signal to noise that a pass which approximates may leave; "
        "default: 20; none takes any error",
    )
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
    add("--json", action="store_true", help="print the report as JSON, and nothing else")
    add("--dry-run", action="store_true", help="do everything but write the model")
    add("-q", "--quiet", action="store_true", help="print only problems")
    add("-v", "--verbose", action="store_true", help="also print each operator's count")


def rewrite_file(
    source: str, output: str | None, settings: Settings, args: argparse.Namespace
) -> int:
    """`args` holds what `add_run_options` added. Returns the exit status."""
    from circlepass.formats import check_output, format_for, read_model
    from circlepass.pipeline.run import attempt, objection

    with progress_line(f"reading {source}", not args.quiet) as progress:
        model = read_model(source)
        format = _default_format(model.format, settings.target)
        output = output or default_output(source, format)
        settings = with_options(settings, args)
        settings = replace(settings, format=format_for(output, format), progress=progress)
        kept = check_paths(source, output, settings, args)
        if not args.dry_run:
            check_output(model, output)
        result, report = attempt(model, settings, is_spare=True)
    report.model = source
    if error := objection(source, report, settings):
        _print_json(report, None, args)
        _write(None, output, report, args)
        saved = "" if args.dry_run else _save_fault(report, model, output, [source, output, *kept])
        raise type(error)(f"{error}{saved}")
    is_held_back = bool(report.refusals) and is_among(output, [source])
    is_written = not (args.dry_run or is_held_back)
    print_report(
        report, args
    )  # first, since whatever can fail must do so before the input is replaced
    _print_json(report, output if is_written else None, args)
    _write(result if is_written else None, output, report, args)
    if is_held_back and not args.dry_run:
        complain(f"{source} is left as it was, since the target refuses the result; use another -o")
    elif not (args.quiet or args.json):
        say("dry run: nothing written" if args.dry_run else f"wrote {output}")
    return TARGET_REFUSES if report.refusals else 0


def with_options(settings: Settings, args: argparse.Namespace) -> Settings:
    comparison = comparison_settings(args)
    return replace(
        settings,
        validate=settings.validate and not args.no_validate,
        validate_each=args.validate_each,
        explains=args.explain or args.json or args.report is not None,
        strict=args.strict,
        comparison=replace(comparison, min_snr=getattr(args, "min_snr", comparison.min_snr)),
    )


def _files_to_keep(settings: Settings, args: argparse.Namespace) -> list[File]:
    """All that the run reads beside the model."""
    samples = getattr(settings.comparison.inputs, "files", ())
    others = filter(None, (getattr(args, name, None) for name in _READ))
    return [*samples, *getattr(args, "plugin", ()), *others]


def is_among(path: File, others: Iterable[File]) -> bool:
    """Also under another name, as on a disk that ignores case."""
    from circlepass.formats.files import user_path

    def identity(each: File) -> object:
        real = os.path.realpath(user_path(each))
        return os.stat(real)[1:3] if os.path.exists(real) else real

    return identity(path) in map(identity, others)


def check_paths(
    source: str, output: str, settings: Settings, args: argparse.Namespace
) -> list[File]:
    """Returns the other files that the run reads."""
    from circlepass.report.file import check_report_path

    kept = _files_to_keep(settings, args)
    if args.report is not None:
        check_report_path(args.report)
        if is_among(args.report, [source, output]):
            raise UsageError(f"{args.report}: the report would overwrite the model")
    for path in filter(None, [args.report, None if args.dry_run else output]):
        if is_among(path, kept):
            raise UsageError(f"{path}: this run reads that file, so it will not overwrite it")
    return kept


def _write(result: Model | None, output: str, report: Report, args: argparse.Namespace) -> None:
    """The model and the report: if the disk cannot hold one, neither."""
    from circlepass.formats import write_model
    from circlepass.report.file import data_written, report_data

    with ExitStack() as stack:
        if args.report is not None:
            written = None if result is None else output
            stack.enter_context(data_written(report_data(report, written), args.report))
        if result is not None:
            with progress_line(f"writing {output}", not args.quiet):
                write_model(result, output)


def _save_fault(report: Report, model: Model, output: str, kept: list[File]) -> str:
    """Write the small model that shows a fault, if there is one. Returns a clause that says so."""
    from circlepass.formats import write_model

    fault = report.validation.fault
    if fault is None or fault.example is None:
        return ""
    path = Path(output).with_name(f"{Path(model.label).stem}.fault.{fault.example.format}")
    if is_among(path, kept):
        return ""
    try:
        write_model(replace(fault.example, source=model.source), path)
    except ModelError as error:
        return f". A small model that shows it could not be saved: {error}"
    return f". This small model shows it: {path}"


def print_report(report: Report, args: argparse.Namespace) -> None:
    for warning in report.warnings:
        complain(f"warning: {warning}")
    if args.explain and not args.json:
        say(*report.explanation())
    if not (args.quiet or args.json):
        if args.verbose:
            before, after = report.before.operators, report.after.operators
            say(*(f"  {op}: {before[op]} -> {after[op]}" for op in sorted(before | after)))
        say(*report.lines())
    elif not report.validation.equal:
        complain(str(report.validation))
    for refusal in report.refusals:
        complain(f"still refused: {refusal}")


def _print_json(report: Report, output: str | None, args: argparse.Namespace) -> None:
    from circlepass.report.file import report_data

    if args.json:
        say_json(report_data(report, output))


def _default_format(format: str, target: str | Target | None) -> str:
    """The input's, if the target reads it."""
    from circlepass.targets import find_target

    formats = (format,) if target is None else find_target(target).formats
    return format if format in formats else formats[0]


def default_output(source: str, format: str) -> str:
    path = Path(source)
    ending = path.suffix if path.suffix.lower() not in ("", ".tflite", ".circle") else f".{format}"
    return str(path.with_name(f"{path.stem}.opt{ending}"))
