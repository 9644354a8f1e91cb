"""List each operator that a target would refuse, why, and the pass that mends it."""

from __future__ import annotations

from circlepass.cli.console import say, say_json
from circlepass.cli.options import TARGET_REFUSES, Parser, add_shape_options, add_target_options


def main(arguments: list[str]) -> int:
    args = _parser().parse_args(arguments)
    from circlepass.api.commands import check

    found = check(
        args.model,
        args.target,
        max_runtime=args.max_runtime,
        input_shapes=dict(args.input_shape),
        batch=args.batch,
        plugins=args.plugin,
    )
    if args.json:
        say_json(found.data())
    else:
        say(*found.lines())
    return 0 if found.accepted else TARGET_REFUSES


def _parser() -> Parser:
    parser = Parser("check", __doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .tflite or .circle file")
    add_target_options(parser, "the consumer to ask")
    add("--max-runtime", metavar="VERSION", help="also list what this TFLite release cannot load")
    add_shape_options(parser)
    add("--json", action="store_true", help="print JSON, with every operator")
    return parser
