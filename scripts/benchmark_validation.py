"""Faults caught, false alarms, and the share of rewritten models that are validated.

CIRCLEPASS_CORPUS=models python -m scripts.benchmark_validation [faults] [pipeline] [each]
python -m scripts.benchmark_validation --cost MODEL...
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from circlepass.formats import read_model
from circlepass.ir import Graph, Model
from circlepass.pipeline.run import attempt
from circlepass.pipeline.settings import Settings
from circlepass.rewrite import Pass
from circlepass.validate.timing import measure_latency
from circlepass.validate.verdict import DIFFERENT
from scripts.faults import FAULTS, Fault, planted, scaled_weight, sites

MAX_OPERATORS = 1000  # of a model that gets faults; the few larger ones take most of the time
BUDGET_SECONDS, BUDGET_INFERENCES = 3, 40  # what a validated run may cost


def arithmetic(model: Model) -> str:
    layers = [node for node in model.nodes() if node.op != "DEQUANTIZE"]
    if any(value.type.quant and not value.type.is_float for n in layers for value in n.outputs):
        return "integer"
    is_hybrid = any(value.type.quant for node in layers for value in node.operands)
    return "dynamic-range" if is_hybrid else "float"


def plantings(model: Model) -> list[tuple[str, Fault, Callable[[Model], list[Graph]]]]:
    def others(model: Model) -> list[Graph]:
        return [graph for graph in model.graphs() if graph is not model.main]

    return [
        (f"scaled_weight, {arithmetic(model)} model", scaled_weight, Model.graphs),
        ("scaled_weight, outside the main graph", scaled_weight, others),
        *((fault.__name__, fault, Model.graphs) for fault in FAULTS if fault is not scaled_weight),
    ]


def measure_faults(paths: list[Path]) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for path in paths:
        model = read_model(path)
        if sum(map(len, model.graphs())) > MAX_OPERATORS:
            continue
        for title, fault, where in plantings(model):
            if sites(fault, where(model)):
                counts[title].update(_outcome(model, planted(fault, where), title))
    columns = "planted", "caught", "blamed", "with each", "missed"
    print(f"{'fault':42}", *(f"{column:>9}" for column in columns))
    for title, row in [*sorted(counts.items()), ("all", sum(counts.values(), Counter()))]:
        print(f"{title:42}", *(f"{row[column]:9}" for column in columns))


def _outcome(model: Model, wrong: Pass, title: str) -> list[str]:
    """The columns that one fault counts in. "with each": caught only under --validate-each."""
    report = attempt(model, Settings([wrong]))[1]
    verdict = report.validation
    if not report.applied:  # no pass touches a compiled model
        return []
    if verdict.status == DIFFERENT:
        is_blamed = verdict.fault is not None and verdict.fault.pass_name == wrong.name
        return ["planted", "caught", *["blamed"] * is_blamed]
    closer = attempt(model, Settings([wrong], validate_each=True))[1].validation
    column = "with each" if closer.status == DIFFERENT else "missed"
    print(f"  {column}: {Path(model.label).name}: {title}: {verdict}", flush=True)
    return ["planted", column]


def measure_pipeline(paths: list[Path], each: bool = False) -> None:
    """The passes are taken to be right, so that any alarm is a false one."""
    statuses: Counter[str] = Counter()
    checked = unchecked = 0
    for path in paths:
        report = attempt(read_model(path), Settings(validate_each=each))[1]
        verdict = report.validation
        how = " rewrite by rewrite" if verdict.by_rewrite else ""
        statuses[verdict.status + how if report.applied else "unchanged"] += 1
        if verdict.coverage is not None:
            checked += verdict.coverage.checked.total()
            unchecked += verdict.coverage.unchecked.total()
        if not verdict.equal:
            print(f"  {path.name}: {verdict}", flush=True)
    print(f"default pipeline{' with --validate-each' * each}: {dict(statuses)}")
    print(f"  false alarms: {statuses[DIFFERENT]} in {len(paths)} models")
    print(f"  checked alone: {checked:,} of {checked + unchecked:,} rewrites that needed it")


def measure_cost(paths: list[Path]) -> None:
    """A whole validated run, beside one inference with XNNPACK on one thread."""
    print(f"{'model':28} {'inference':>10} {'run':>8} {'unvalidated':>12} {'share of budget':>16}")
    for path in paths:
        (latency,) = measure_latency([read_model(path)], seconds=1.0)
        validated, plain = _seconds(path), _seconds(path, "--no-validate")
        share = validated / (BUDGET_SECONDS + BUDGET_INFERENCES * latency.median)
        print(f"{path.name:28} {latency.median:10.3f} {validated:8.2f} {plain:12.2f} {share:16.2f}")


def _seconds(path: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "circlepass", str(path), "-o", f"{folder}/out", *options]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started


def main() -> None:
    parts: dict[str, Callable[[list[Path]], None]] = {
        "faults": measure_faults,
        "pipeline": measure_pipeline,
        "each": partial(measure_pipeline, each=True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="faults, pipeline, each; by default all")
    parser.add_argument("--models", default="*", metavar="GLOB")
    parser.add_argument("--cost", nargs="+", type=Path, metavar="MODEL", help="only time these")
    args = parser.parse_args()
    if args.cost:
        return measure_cost(args.cost)
    found = sorted(Path(os.environ["CIRCLEPASS_CORPUS"]).rglob(args.models))
    for name in args.parts or parts:
        parts[name]([path for path in found if path.suffix in (".tflite", ".circle")])


if __name__ == "__main__":
    main()
