"""Run two models on the same inputs and compare their outputs."""

from __future__ import annotations

from dataclasses import replace

from circlepass.cli.console import complain, progress_line, say, say_json
from circlepass.cli.options import Parser, add_comparison_options, comparison_settings
from circlepass.errors import NotValidatedError, OutputsDifferError
from circlepass.formats import read_model
from circlepass.report.file import comparison_data
from circlepass.validate.runtimes import compare_in_full
from circlepass.validate.verdict import DIFFERENT


def main(arguments: list[str]) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("a", metavar="A", help="the reference")
    parser.add_argument("b", metavar="B")
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="print nothing if they are equal"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="print each output's error")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    add_comparison_options(parser).add_argument(
        "--fixed-sizes", action="store_true", help="do not resize inputs that the files call fixed"
    )
    args = parser.parse_args(arguments)
    with progress_line("reading", not args.quiet) as progress:
        settings = replace(
            comparison_settings(args), fixed_sizes=args.fixed_sizes, progress=progress
        )
        comparison = compare_in_full(read_model(args.a), read_model(args.b), settings)
    if args.verbose and not args.json:
        say(*(f"  {name}: {difference}" for name, difference in comparison.outputs.items()))
    if args.json:
        say_json(comparison_data(comparison))
    elif not args.quiet:
        say(str(comparison))
    elif not comparison.equal:
        complain(str(comparison))
    if comparison.status == DIFFERENT:
        return OutputsDifferError.exit_status
    return 0 if comparison.equal else NotValidatedError.exit_status
