"""Read a model and write it with no pass: a lossless round trip, or TFLite to Circle and back."""

from __future__ import annotations

from circlepass.cli.console import progress_line, say
from circlepass.cli.options import Parser
from circlepass.formats import format_for, read_model, write_model
from circlepass.schema import FORMAT_TITLES


def main(arguments: list[str]) -> int:
    parser = Parser("convert", __doc__)
    parser.add_argument("source", metavar="IN")
    parser.add_argument("output", metavar="OUT", help=".tflite or .circle picks the format")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    args = parser.parse_args(arguments)
    with progress_line(f"reading {args.source}", not args.quiet) as progress:
        model = read_model(args.source)
        progress(f"writing {args.output}")
        write_model(model, args.output)
    if not args.quiet:
        say(f"wrote {args.output} ({FORMAT_TITLES[format_for(args.output, model.format)]})")
    return 0
