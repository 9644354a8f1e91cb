"""Measure the latency of one model, or of two side by side, in LiteRT with its default delegate."""

from __future__ import annotations

from dataclasses import replace

from circlepass.cli.console import progress_line, say, say_json
from circlepass.cli.options import Parser, add_inputs_option, at_least
from circlepass.formats import read_model
from circlepass.ir import Model
from circlepass.surgery.names import entry_graph
from circlepass.validate.timing import Latency, measure_latency


def main(arguments: list[str]) -> int:
    parser = Parser("bench", __doc__)
    add = parser.add_argument
    add("a", metavar="A")
    add("b", metavar="B", nargs="?", help="a model to time in turns with A")
    add("--threads", type=at_least(1, int), default=1, help="of the interpreter (default: 1)")
    add("--seconds", type=at_least(0, float), default=1.0, help="for each model (default: 1)")
    add_inputs_option(parser, "time the first of these samples, and not a generated one")
    add("--signature", metavar="KEY", help="the signature to time; default: the main graph")
    add("--json", action="store_true", help="print JSON")
    args = parser.parse_args(arguments)
    paths = [path for path in (args.a, args.b) if path is not None]
    with progress_line("timing"):
        models = [_entered_at(read_model(path), args.signature) for path in paths]
        results = measure_latency(models, args.seconds, args.threads, args.inputs)
    speedup = results[0].median / results[1].median if len(results) == 2 else None
    if args.json:
        entries = [_entry(path, result) for path, result in zip(paths, results)]
        say_json({"threads": args.threads, "models": entries, "speedup": speedup})
        return 0
    say(*map(_line, paths, results))
    if speedup is not None:
        factor, way = (speedup, "faster") if speedup >= 1 else (1 / speedup, "slower")
        overlap = max(each.low for each in results) <= min(each.high for each in results)
        say(f"{args.b} is {factor:.2f}x {way}{', which is within the noise' if overlap else ''}")
    return 0


def _entered_at(model: Model, signature: str | None) -> Model:
    """The model with that signature's graph as its main one."""
    graph = entry_graph(model, signature)
    if graph is model.main:
        return model
    own = [each for each in model.signatures if each.graph is graph]
    return replace(model, entries=[graph], signatures=own, edits=model.edits + 1)


def _entry(path: str, result: Latency) -> dict[str, object]:
    return {
        "path": path,
        "median_ms": result.median * 1e3,
        "quartiles_ms": [result.low * 1e3, result.high * 1e3],
        "calls": result.calls,
        "input_shapes": result.shapes,
    }


def _line(path: str, result: Latency) -> str:
    median, low, high = (f"{s * 1e3:.4g}" for s in (result.median, result.low, result.high))
    shapes = " ".join(str(list(shape)).replace(" ", "") for shape in result.shapes) or "no input"
    return f"{path}: {median} ms (quartiles {low} to {high}; {result.calls:,} calls on {shapes})"
