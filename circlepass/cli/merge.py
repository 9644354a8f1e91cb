"""Join two models, so that the outputs of A feed B, and check that against running them in turn.

An output that feeds nothing stays an output, and an input of B that nothing feeds stays an input.
"""

from __future__ import annotations

from circlepass.cli.options import Parser, pair
from circlepass.cli.run import add_run_options
from circlepass.cli.surgery import run_surgery


def main(arguments: list[str]) -> int:
    parser = Parser("merge", __doc__, usage="circlepass merge A B -o OUT [options]")
    add = parser.add_argument
    add("model", metavar="A", help="a .tflite or .circle file")
    add("second", metavar="B", help="the model that it feeds")
    add("-o", "--output", metavar="OUT", required=True, help=".tflite or .circle picks the format")
    job = "feed this input of B with this output of A; repeatable; default: all, in order"
    add("--connect", action="append", default=[], type=pair, metavar="OUTPUT=INPUT", help=job)
    add_run_options(parser)
    args = parser.parse_args(arguments)
    from circlepass.formats import read_model
    from circlepass.surgery.merge import merge

    second = read_model(args.second)
    return run_surgery("merge", lambda ctx: merge(ctx, second, args.connect), args)
