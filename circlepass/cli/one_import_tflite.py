"""The command line of ONE's one-import-tflite: write a TFLite model as Circle."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.cli.console import complain, say
from circlepass.cli.one_options import apply_config, one_parser
from circlepass.errors import UsageError
from circlepass.formats import format_for, read_model, write_model

# Of one-import-tf. Files that began as such keep them, and ONE reads them no more than we do.
IDLE = ("input_arrays", "input_shapes", "output_arrays", "converter_version")


def main(arguments: list[str]) -> int:
    return prepared(arguments)()


def prepared(arguments: list[str]) -> Callable[[], int]:
    parser = one_parser("one-import-tflite", __doc__, "a .tflite file", "the .circle file")
    parser.add_argument("-V", "--verbose", action="store_true", help="as without it")
    args = parser.parse_args(arguments)
    apply_config(args, texts=IDLE)
    if format_for(args.output_path, "circle") != "circle":
        raise UsageError(f"{args.output_path}: it will hold Circle, so it may not end in .tflite")

    def run() -> int:
        if idle := [key for key in IDLE if getattr(args, key, None)]:
            complain(f"warning: as in ONE, these have no effect here: {', '.join(idle)}")
        model = read_model(args.input_path)
        if model.format != "tflite":
            raise UsageError(f"{args.input_path}: it is Circle already")
        write_model(model, args.output_path, "circle")
        say(f"wrote {args.output_path}")
        return 0

    return run
