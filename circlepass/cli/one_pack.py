"""The command line of ONE's one-pack: put a model into an nnpackage, which onert loads."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.cli.console import say
from circlepass.cli.one_options import apply_config, one_parser
from circlepass.compat.one.package import pack


def main(arguments: list[str]) -> int:
    return prepared(arguments)()


def prepared(arguments: list[str]) -> Callable[[], int]:
    parser = one_parser("one-pack", __doc__, "a model", "a folder, in which NAME/ is made")
    parser.add_argument("-V", "--verbose", action="store_true", help="as without it")
    args = parser.parse_args(arguments)
    apply_config(args)

    def run() -> int:
        say(f"wrote {pack(args.input_path, args.output_path)}")
        return 0

    return run
