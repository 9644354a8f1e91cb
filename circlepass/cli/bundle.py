"""The main command on a bundle: each model is rewritten and validated, or nothing is written."""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from circlepass.cli.console import complain, progress_line, say, say_json
from circlepass.cli.options import TARGET_REFUSES
from circlepass.cli.run import check_paths, default_output, is_among, print_report, with_options
from circlepass.errors import UsageError
from circlepass.formats import write_model
from circlepass.formats.bundles import Bundle
from circlepass.formats.files import check_writable
from circlepass.pipeline.run import attempt, objection
from circlepass.pipeline.settings import Settings
from circlepass.report.file import bundle_data, data_written
from circlepass.report.summary import Report
from circlepass.targets import find_target


def rewrite_bundle(
    bundle: Bundle, output: str | None, settings: Settings, args: argparse.Namespace
) -> int:
    output, settings = output or default_output(bundle.label, "task"), with_options(settings, args)
    _check(bundle, output, settings, args)
    reports: list[Report] = []
    changed: dict[str, Path] = {}
    for at, label in enumerate(bundle.models()):
        with progress_line(f"reading {label}", not args.quiet) as progress:
            own = replace(settings, format="tflite", progress=progress)
            result, report = attempt(bundle.read(label), own, is_spare=True)
        reports.append(report)
        if error := objection(label, report, settings):
            _finish(bundle, None, changed, reports, args)
            raise error
        say(*[f"{label}:"] * (not args.quiet and not args.json))
        print_report(report, args)
        if result.edited or report.applied or report.quantized or report.notes:
            write_model(result, changed.setdefault(label, bundle.folder / f"{at}.tflite"))
    is_refused = any(report.refusals for report in reports)
    is_held_back = is_refused and is_among(output, [bundle.label])
    _finish(bundle, None if args.dry_run or is_held_back else output, changed, reports, args)
    if is_held_back and not args.dry_run:
        complain(f"{bundle.label} is left as it was, since the target refuses it; use another -o")
    elif not (args.quiet or args.json):
        say("dry run: nothing written" if args.dry_run else f"wrote {output}")
    return TARGET_REFUSES if is_refused else 0


def _check(bundle: Bundle, output: str, settings: Settings, args: argparse.Namespace) -> None:
    if Path(output).suffix.lower() in (".tflite", ".circle"):
        raise UsageError(f"{output}: the result of a bundle is a bundle, so give it that ending")
    if settings.target and "tflite" not in find_target(settings.target).formats:
        raise UsageError(f"{bundle.label}: a bundle holds only TFLite models")
    if len(bundle.models()) > 1 and (settings.comparison.inputs or settings.input_shapes):
        raise UsageError(
            f"{bundle.label}: --inputs and --input-shape are for one model, and it has several"
        )
    check_paths(bundle.label, output, settings, args)
    if not args.dry_run:
        check_writable(output)


def _finish(
    bundle: Bundle,
    output: str | None,
    changed: dict[str, Path],
    reports: list[Report],
    args: argparse.Namespace,
) -> None:
    data = bundle_data(bundle.label, reports, output)
    if args.json:
        say_json(data)
    with ExitStack() as stack:
        if args.report is not None:
            stack.enter_context(data_written(data, args.report))
        if output is not None:
            bundle.write(output, changed)
