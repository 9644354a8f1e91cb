"""How many models of the corpus onert runs with the original's values, before and after.

    CIRCLEPASS_CORPUS=models python scripts/benchmark_onert.py [--folder exports] [GLOB]...

"After" is `--target onert --batch 1`. The values to match are the original's in LiteRT.
"""

from __future__ import annotations

import argparse
import os
from collections import Counter
from pathlib import Path

from circlepass.errors import CirclepassError
from circlepass.formats import read_model
from circlepass.ir import UNKNOWN, Model
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from circlepass.targets import find_target
from circlepass.targets.onert.runner import RUNTIME
from circlepass.validate.runtimes import run_on
from circlepass.validate.trial import CompareSettings


def is_left_out(model: Model) -> bool:
    has_flex = any(node.title.startswith("CUSTOM(Flex") for node in model.nodes())
    return has_flex or any(UNKNOWN in value.shape[1:] for value in model.main.inputs)


def fault_in_onert(original: Model, model: Model) -> str:
    """Empty if onert computes what the original does in LiteRT."""
    found = run_on(RUNTIME, original, model, CompareSettings())
    return "" if found.is_good else str(found)


def outcomes(path: Path, format: str | None) -> dict[str, bool]:
    try:
        original = read_model(path)
    except CirclepassError:
        return {}
    if is_left_out(original):
        return {}
    before = run_on(RUNTIME, original, original, CompareSettings())
    if not (before.is_good or before.blames_the_model):
        return {}
    ran_before = before.is_good
    refusals: list[str] = []
    try:
        result, report = run(
            original, Settings(target="onert", batch=1, format=format, validate=False)
        )
        fault, refusals = fault_in_onert(original, result), report.refusals
    except CirclepassError as error:
        fault = str(error)
    default = Settings(format="circle", validate=False)
    harm = ran_before and fault_in_onert(original, run(original, default)[0])
    if harm:
        print(f"{path.name}: it ran, and does not after the default pipeline: {harm}")
    agrees = find_target("onert").takes(original) == ran_before
    if fault or refusals:
        print(f"{path.name}: {fault or 'runs'}; {'; '.join(refusals) or 'nothing refused'}")
    if not agrees:
        print(f"{path.name}: check is wrong, as the original {'runs' if ran_before else 'fails'}")
    return {
        "models": True,
        "run before": ran_before,
        "run after": not fault,
        "harmed by the default pipeline": bool(harm),
        "check agrees": agrees,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*.tflite", "*.circle"], metavar="GLOB")
    parser.add_argument("--folder", default="exports", help="a part of the corpus")
    parser.add_argument("--format", choices=["tflite", "circle"], help="default: the original's")
    args = parser.parse_args()
    root = Path(os.environ["CIRCLEPASS_CORPUS"], args.folder)
    totals: dict[str, Counter[str]] = {}
    for path in sorted({path for glob in args.globs for path in root.rglob(glob)}):
        found = outcomes(path, args.format)
        totals.setdefault(path.suffix, Counter()).update({k: int(v) for k, v in found.items()})
    for suffix, counts in totals.items():
        print(f"{suffix}: " + ", ".join(f"{count} {what}" for what, count in counts.items()))


if __name__ == "__main__":
    main()
