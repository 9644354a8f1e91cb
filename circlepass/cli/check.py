"""List each operator that a target would refuse, why, and the pass that mends it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from circlepass.cli.console import say, say_json
from circlepass.cli.options import TARGET_REFUSES, Parser, add_shape_options
from circlepass.errors import UsageError

if TYPE_CHECKING:
    from circlepass.pipeline.check import Finding

NAMED_PER_KIND = 5  # an unrolled loop has thousands of one kind; --json has them all
MAX_NAME = 100  # converters join the names of all that they fused
ROUTES = {
    "default": "the default pipeline",
    "--batch": "optimising with --batch",
    "--input-shape": "optimising with --input-shape",
}


def main(arguments: list[str]) -> int:
    args = _parser().parse_args(arguments)
    from circlepass.formats import read_model
    from circlepass.pipeline.check import findings, kernels, with_routes
    from circlepass.pipeline.legalize import chosen_target, format_refusal
    from circlepass.pipeline.run import rewrite
    from circlepass.pipeline.settings import Settings

    target = chosen_target(args.target, args.max_runtime)
    if target is None:
        raise UsageError("check needs --target or --max-runtime (see `circlepass check --help`)")
    model = read_model(args.model)
    if args.batch or args.input_shape:
        pinning = Settings(passes=[], batch=args.batch, input_shapes=dict(args.input_shape))
        model = rewrite(model, pinning)[0].model
    found, of_file = findings(model, target), format_refusal(target, model.format)
    found = with_routes(found, model, Settings(target=args.target, max_runtime=args.max_runtime))
    to_register = kernels(model) if target.lists_kernels else None
    if args.json:
        report = {
            "accepted": not found and not of_file,
            "file": of_file,
            "refusals": [each._asdict() for each in found],
            "register": to_register,
        }
        say_json(report)
    else:
        total = sum(map(len, model.graphs()))
        say(*of_file, *_lines(found))
        if to_register is not None:
            say(f"operators to register ({len(to_register)}): {', '.join(to_register)}")
        verdict = f"refuses {len(found):,} of" if found else "takes all"
        say(f"{target.title} {verdict} {total:,} operators")
    return TARGET_REFUSES if found or of_file else 0


def _lines(found: list[Finding]) -> list[str]:
    from circlepass.targets.replacers import ON_REQUEST, how_to_request

    kinds: dict[Finding, list[str]] = {}
    for each in found:
        kinds.setdefault(each._replace(tensor=None), []).append(each.tensor or "(unnamed)")
    lines = []
    for kind, tensors in kinds.items():
        mend = f"mended by {kind.mend}" if kind.mend else "no pass mends it"
        if kind.mend and kind.mend in ON_REQUEST:
            mend = how_to_request(kind.mend)
        elif kind.mend in ROUTES:
            mend = f"mended by {ROUTES[kind.mend]}"
        lines.append(f"{kind.operator} ({len(tensors)}x): {kind.reason}; {mend}")
        lines += [f"    {_shortened(name)}" for name in tensors[:NAMED_PER_KIND]]
        if len(tensors) > NAMED_PER_KIND:
            lines.append(f"    and {len(tensors) - NAMED_PER_KIND:,} more")
    return lines


def _shortened(name: str) -> str:
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 3]}..."


def _parser() -> Parser:
    parser = Parser("check", __doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .tflite or .circle file")
    add("--target", metavar="T", help="tflite, circle, onert, micro, ethos-u or gpu")
    add("--max-runtime", metavar="VERSION", help="also list what this TFLite release cannot load")
    add_shape_options(parser)
    add("--json", action="store_true", help="print JSON, with every operator")
    return parser
