"""The command line of ONE's circle2circle, on .circle and .tflite files, with validation.

The flags are a set: their order has no effect.
"""

from __future__ import annotations

import argparse
from collections.abc import Collection

from circlepass.cli.console import complain
from circlepass.cli.options import Parser
from circlepass.cli.run import add_run_options, rewrite_file
from circlepass.compat.one.flags import NAMES
from circlepass.compat.one.stages import Request, stages
from circlepass.errors import UsageError, did_you_mean
from circlepass.pipeline.registry import Registry
from circlepass.pipeline.settings import Settings
from circlepass.surgery.sparsify import Layout
from circlepass.version import __version__

FLAGS = dict(zip(NAMES, map(Registry().find, NAMES)))
MODIFIERS = {
    "nchw_to_nhwc_input_shape": "with --convert_nchw_to_nhwc: make the inputs NHWC too",
    "nchw_to_nhwc_output_shape": "with --convert_nchw_to_nhwc: make the outputs NHWC too",
    "exp_disable_sep_transposeconv_actfunc": "leave activations fused in TRANSPOSE_CONV",
    "generate_profile_data": "write the tables that trace each operator to its sources",
    "mute_warnings": "print no warnings",
    "disable_validation": "the same as --no-validate",
}
# With ONE's defaults.
VALUES = {
    "change_outputs": (None, "make these tensors the outputs: names with commas between"),
    "sparsify_tensor": (None, "store the constant of this name sparsely"),
    "sparsify_traversal_order": ("0,1,2,3", "the order of its axes, then of its block axes"),
    "sparsify_format": ("d,s", "for each of its axes, d (dense) or s (sparse)"),
    "sparsify_block_size": (None, "the size of each block axis"),
    "sparsify_block_map": ("0,1", "the axis that each block axis cuts"),
}


def main(arguments: list[str]) -> int:
    parser = Parser("circle2circle", __doc__, usage="circlepass circle2circle [flags] IN OUT")
    parser.add_argument("input", metavar="IN", help="a .circle or .tflite file")
    parser.add_argument("output", metavar="OUT", help=".circle or .tflite picks the format")
    add_flags(parser)
    args = parse(parser, arguments)
    return optimize(args.input, args.output, args)


def add_flags(parser: Parser) -> None:
    parser.add_argument("--version", action="version", version=f"circlepass {__version__}")
    parser.add_argument("-V", dest="verbose", action="store_true", help="the same as --verbose")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="NAMES", help="leave these flags out"
    )
    add = parser.add_argument_group("passes").add_argument
    for name, each in sorted(FLAGS.items()):
        add(f"--{name}", action="store_true", help=each.summary.replace("%", "%%"))
    add = parser.add_argument_group("modifiers").add_argument
    for name, job in MODIFIERS.items():
        add(f"--{name}", action="store_true", help=job)
    for name, (default, job) in VALUES.items():
        add(f"--{name}", metavar="TEXT", help=f"{job}; default: {default}" if default else job)
    add_run_options(parser)


def parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = next((each for each in unknown if each.startswith("-")), unknown[0])
        hint = did_you_mean(name, [f"--{each}" for each in (*FLAGS, *MODIFIERS, *VALUES)])
        raise UsageError(f"unknown argument {name}{hint or f' (see `{parser.prog} --help`)'}")
    return args


def optimize(
    source: str, output: str, args: argparse.Namespace, implied: Collection[str] = ()
) -> int:
    """Run the flags of `args` and the `implied` ones, which need not say why they did nothing."""
    named = [name for name in FLAGS if getattr(args, name)]
    skipped = Registry().parse(args.skip)
    request = Request(
        passes={name: FLAGS[name] for name in (*named, *implied) if FLAGS[name] not in skipped},
        nhwc_inputs=args.nchw_to_nhwc_input_shape,
        nhwc_outputs=args.nchw_to_nhwc_output_shape,
        separate_activations=not args.exp_disable_sep_transposeconv_actfunc,
        profile=args.generate_profile_data,
        outputs=_items(args, "change_outputs"),
        sparse=_sparse(args),
        mute=args.mute_warnings,
    )
    for warning in [] if args.mute_warnings else _idle_options(args):
        complain(f"warning: {warning}")
    settings = Settings(
        passes=[FLAGS[name] for name in named],
        skip=args.skip,
        stages=stages(request),
        validate=not args.disable_validation,
    )
    return rewrite_file(source, output, settings, args)


def _idle_options(args: argparse.Namespace) -> list[str]:
    needs = {"nchw_to_nhwc_": "convert_nchw_to_nhwc", "sparsify_": "sparsify_tensor"}
    return [
        f"--{name} has no effect without --{needed}"
        for prefix, needed in needs.items()
        for name in (*MODIFIERS, *VALUES)
        if name.startswith(prefix) and getattr(args, name) and not getattr(args, needed)
    ]


def _sparse(args: argparse.Namespace) -> tuple[str, Layout] | None:
    if not args.sparsify_tensor:
        return None
    if args.sparsify_block_size is None:
        raise UsageError("--sparsify_tensor needs --sparsify_block_size")
    order, sizes, axes = (
        _integers(args, f"sparsify_{name}")
        for name in ("traversal_order", "block_size", "block_map")
    )
    return args.sparsify_tensor, Layout(order, _items(args, "sparsify_format"), sizes, axes)


def _items(args: argparse.Namespace, name: str) -> tuple[str, ...]:
    given = getattr(args, name)
    text = VALUES[name][0] or "" if given is None else given
    return tuple(filter(None, map(str.strip, text.split(","))))


def _integers(args: argparse.Namespace, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, _items(args, name)))
    except ValueError:
        raise UsageError(f"--{name}: '{getattr(args, name)}' is not of the form 1,2") from None
