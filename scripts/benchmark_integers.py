"""How many float models run wholly in integers on a target, within the default budget.

    python -m scripts.benchmark_integers micro models/exports [--mode int16]

Each gets `--batch 1` and seeded normal samples. Models with Flex operators, text inputs, an open
length or quantised tensors are left out.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter
from pathlib import Path

from circlepass.errors import CirclepassError
from circlepass.ir import Model, Node
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from circlepass.validate import inputs
from circlepass.validate.entries import shared_entries
from circlepass.validate.sources import read_samples
from circlepass.validate.trial import CompareSettings
from scripts.benchmark_targets import subjects

SAMPLES = 64


def outcome(model: Model, target: str, mode: str) -> tuple[str, str]:
    entry = shared_entries(model, model)[0]
    samples = list(inputs.generate(entry, inputs.Sizes(1, 1), 7, ["normal"] * SAMPLES))
    how = CompareSettings(inputs=read_samples(samples))
    try:
        result, report = run(model, Settings(target=target, batch=1, quantize=mode, comparison=how))
    except CirclepassError as error:
        return "failed", str(error)
    assert report.quantized is not None
    if report.refusals:
        return "refused", report.refusals[0]
    inner = (node for node in result.nodes() if not _is_at_an_end(node, result))
    if floats := {n.title for n in inner for v in (*n.operands, *n.outputs) if v.type.is_float}:
        return "partly in floats", ", ".join(sorted(floats))
    precisions = {layer.precision for layer in report.quantized.layers}
    return "in integers", f"{report.validation.snr or math.inf:.1f} dB, {sorted(precisions)}"


def _is_at_an_end(node: Node, model: Model) -> bool:
    ends = {*model.main.inputs, *model.main.outputs}
    return node.op in ("QUANTIZE", "DEQUANTIZE") and not ends.isdisjoint(
        [node.input(0), node.output]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--mode", default="int8")
    args, counts = parser.parse_args(), Counter[str]()
    for model, _ in subjects(args.paths, math.inf):
        if not any(value.type.is_quantized for node in model.nodes() for value in node.operands):
            kind, detail = outcome(model, args.target, args.mode)
            counts[kind] += 1
            print(f"{Path(model.label).name}: {kind}: {detail}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
