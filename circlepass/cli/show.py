"""Show a model's inputs, outputs, signatures, operators and metadata."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from circlepass.cli.console import say, say_json
from circlepass.cli.options import Parser
from circlepass.formats import read_model
from circlepass.formats.bundles import opened_bundle
from circlepass.ir import Model, Value
from circlepass.ir.printer import format_lines
from circlepass.ops.options import default_options
from circlepass.ops.releases import min_runtime
from circlepass.ops.versions import version_of


def main(arguments: list[str]) -> int:
    parser = Parser("show", __doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--ops", action="store_true", help="also print the graph")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(arguments)
    with opened_bundle(args.model) as bundle:
        models = (
            {k: bundle.read(k) for k in bundle.models()} if bundle else {"": read_model(args.model)}
        )
        found = {label: _facts(model) for label, model in models.items()}
        for label, model in models.items() if args.ops else ():
            found[label]["graph"] = format_lines(model, default_options, names=True)
    if args.json:
        say_json({"models": [{"model": k} | v for k, v in found.items()]} if bundle else found[""])
    for label, facts in {}.items() if args.json else found.items():
        say(*[f"{label}:"] * bool(label), *_lines(facts), *[""] * args.ops, *facts.get("graph", ()))
    return 0


def _facts(model: Model) -> dict[str, Any]:
    counts = Counter((node.title, version_of(node)) for node in model.nodes())
    attached = model.stored.archive.members if model.stored.archive else []
    return {
        "format": model.format,
        "bytes": len(model.stored.whole),
        "subgraphs": len(model.graphs()),
        "min_runtime_version": min_runtime(model) or None,
        "inputs": [_tensor(value.name, value) for value in model.main.inputs],
        "outputs": [_tensor(value.name, value) for value in model.main.outputs],
        "signatures": [
            {
                "key": signature.key,
                "inputs": [_tensor(*named) for named in signature.inputs],
                "outputs": [_tensor(*named) for named in signature.outputs],
            }
            for signature in model.signatures
        ],
        "operators": [
            {"name": name, "version": version, "count": count}
            for (name, version), count in counts.most_common()
        ],
        "metadata": [{"name": name, "bytes": len(data)} for name, data in model.metadata],
        "files": [{"name": name, "bytes": size} for name, size in attached],
    }


def _tensor(name: str | None, value: Value) -> dict[str, Any]:
    quant = value.type.quant
    return {
        "name": name,
        "type": str(value.type),
        "dtype": value.type.dtype.lower(),
        "shape": list(value.shape) if value.type.ranked else None,
        "quantization": quant and {"scale": quant.scale, "zero_point": quant.zero_point},
    }


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield f"format: {facts['format']}, {facts['bytes']:,} bytes, {facts['subgraphs']} subgraph(s)"
    yield f"minimum runtime version: {facts['min_runtime_version'] or 'unknown'}"
    yield from _interface(facts, "")
    for signature in facts["signatures"]:
        yield f"signature {signature['key']}:"
        yield from _interface(signature, "  ")
    yield f"operators: {sum(row['count'] for row in facts['operators']):,}"
    for row in facts["operators"]:
        yield f"  {row['count']:6,}  {row['name']} v{row['version']}"
    for kind, title in (("metadata", "metadata"), ("files", "attached file")):
        for row in facts[kind]:
            yield f"{title}: {row['name']} ({row['bytes']:,} bytes)"


def _interface(holder: dict[str, Any], indent: str) -> Iterator[str]:
    for side in ("input", "output"):
        for tensor in holder[f"{side}s"]:
            yield f"{indent}{side} {tensor['name'] or '(unnamed)'}: {tensor['type']}"
