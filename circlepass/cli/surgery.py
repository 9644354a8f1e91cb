"""What `extract`, `io` and `merge` share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from circlepass.cli.console import say
from circlepass.cli.options import Parser
from circlepass.cli.run import rewrite_file

if TYPE_CHECKING:
    from circlepass.rewrite import Context


def surgery_parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description, usage=f"circlepass {command} MODEL -o OUT [options]")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .tflite or .circle file")
    add("-o", "--output", metavar="OUT", required=True, help=".tflite or .circle picks the format")
    add("--signature", metavar="KEY", help="the signature to work on; default: the main graph")
    return parser


def run_surgery(name: str, edit: Callable[[Context], None], args: argparse.Namespace) -> int:
    """Run `edit` as the only pass, and print the interface that it leaves."""
    from circlepass.pipeline.settings import Settings
    from circlepass.surgery import as_pass
    from circlepass.surgery.names import entry_graph

    lines: list[str] = []

    def edit_and_note(ctx: Context) -> None:
        edit(ctx)
        graph = entry_graph(ctx.model, getattr(args, "signature", None))
        sides = ("input", graph.inputs), ("output", graph.outputs)
        lines[:] = [f"{kind} {v.name or '?'}: {v.type}" for kind, values in sides for v in values]

    settings = Settings(passes=[as_pass(name, edit_and_note)])
    status = rewrite_file(args.model, args.output, settings, args)
    if not (args.quiet or args.json):
        say(*lines)
    return status
