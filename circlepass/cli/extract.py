"""Cut out the part of a model between tensors, and check it against the original.

A tensor goes by its name, its name in a signature, or its index in the file, as in '#12'.
"""

from __future__ import annotations

from circlepass.cli.run import add_run_options
from circlepass.cli.surgery import run_surgery, surgery_parser


def main(arguments: list[str]) -> int:
    parser = surgery_parser("extract", __doc__)
    for flag, dest, job in (
        ("--from", "starts", "an input of the part; default: the model's inputs"),
        ("--to", "ends", "an output of the part; default: the model's outputs"),
    ):
        parser.add_argument(flag, dest=dest, action="append", default=[], metavar="T", help=job)
    add_run_options(parser)
    args = parser.parse_args(arguments)
    if not (args.starts or args.ends or args.signature):
        parser.error("give --from, --to or --signature")
    from circlepass.surgery.extract import extract

    return run_surgery(
        "extract", lambda ctx: extract(ctx, args.starts, args.ends, args.signature), args
    )
