"""List each operator that a target would refuse, why, and the pass that mends it."""

from __future__ import annotations

from circlepass.cli.console import say, say_json
from circlepass.cli.options import TARGET_REFUSES, Parser, add_shape_options, add_target_options


def main(arguments: list[str]) -> int:
    args = _parser().parse_args(arguments)
    from circlepass.api.commands import check
    from circlepass.api.model import Model
    from circlepass.formats.bundles import opened_bundle

    options = {"max_runtime": args.max_runtime, "input_shapes": dict(args.input_shape)}
    options |= {"batch": args.batch, "plugins": args.plugin}
    with opened_bundle(args.model) as bundle:
        models = {k: Model(bundle.read(k)) for k in bundle.models()} if bundle else {"": args.model}
        found = {label: check(model, args.target, **options) for label, model in models.items()}
    is_accepted = all(each.accepted for each in found.values())
    if args.json and bundle:
        each_data = [{"model": label} | each.data() for label, each in found.items()]
        say_json({"accepted": is_accepted, "models": each_data})
    elif args.json:
        say_json(found[""].data())
    for label, each in {}.items() if args.json else found.items():
        say(*[f"{label}:"] * bool(label), *each.lines())
    return 0 if is_accepted else TARGET_REFUSES


def _parser() -> Parser:
    parser = Parser("check", __doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .tflite or .circle file, or a bundle")
    add_target_options(parser, "the consumer to ask")
    add("--max-runtime", metavar="VERSION", help="also list what this TFLite release cannot load")
    add_shape_options(parser)
    add("--json", action="store_true", help="print JSON, with every operator")
    return parser
