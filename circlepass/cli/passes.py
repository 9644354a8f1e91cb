"""List the passes, or describe one. A * marks those of the default pipeline."""

from __future__ import annotations

from typing import Any

from circlepass.cli.console import say, say_json
from circlepass.cli.options import Parser
from circlepass.pipeline.default import is_default
from circlepass.pipeline.plugins import load_plugins
from circlepass.pipeline.registry import Registry
from circlepass.rewrite import Pass


def main(arguments: list[str]) -> int:
    parser = Parser("passes", __doc__)
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="also list its rules"
    )
    args = parser.parse_args(arguments)
    registry = Registry(load_plugins(args.plugin).rules)
    passes = sorted(registry.passes, key=lambda each: each.name)
    if args.json:
        facts = _facts(registry.find(args.name)) if args.name else [_facts(each) for each in passes]
        say_json(facts)
    elif args.name:
        say(*_description(registry.find(args.name)))
    else:
        width = max(len(each.name) for each in passes)
        say(
            *(
                f"{each.name:{width}} {'*' if is_default(each.name) else ' '} {each.summary}"
                for each in passes
            )
        )
        say("", "* in the default pipeline")
    return 0


def _facts(each: Pass) -> dict[str, Any]:
    return {
        "name": each.name,
        "aliases": list(each.aliases),
        "summary": each.summary,
        "description": each.doc,
        "default": is_default(each.name),
        "approximate": each.approximate,
        "options": each.options,
    }


def _description(each: Pass) -> list[str]:
    lines = [each.name, "", *each.doc.splitlines(), ""]
    lines.append("Runs in the default pipeline." if is_default(each.name) else "Runs on request.")
    if each.approximate:
        lines.append("Changes results on purpose; the run reports by how much.")
    if each.aliases:
        lines.append(f"Also named: {', '.join(each.aliases)}")
    lines += [f"Option: {each.name}:{key}={value}" for key, value in each.options.items()]
    return lines
