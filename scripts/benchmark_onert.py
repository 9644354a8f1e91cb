"""How many models of the corpus onert runs with the original's values, before and after.

    CIRCLEPASS_CORPUS=models python scripts/benchmark_onert.py [--folder exports] [GLOB]...

"After" is `--target onert --batch 1`. The values to match are the original's in LiteRT.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path

from circlepass.errors import CirclepassError
from circlepass.formats import read_model
from circlepass.ir import UNKNOWN, Model
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from circlepass.targets import find_target
from circlepass.targets.onert.runner import OnertModel
from circlepass.validate import inputs
from circlepass.validate.compare import default_tolerance
from circlepass.validate.entries import shared_entries
from circlepass.validate.measure import measure
from circlepass.validate.runnable import runnable
from circlepass.validate.runner import Call, Outputs
from circlepass.validate.sandbox import RunError

SECONDS = 60


def is_left_out(model: Model) -> bool:
    has_flex = any(node.title.startswith("CUSTOM(Flex") for node in model.nodes())
    return has_flex or any(UNKNOWN in value.shape[1:] for value in model.main.inputs)


class Judge:
    """Holds what the original computes. Raises RunError if LiteRT does not run it."""

    def __init__(self, original: Model, folder: Path) -> None:
        self.folder, self.tolerance = folder, default_tolerance(original)
        self.entry = shared_entries(original, original)[0]
        samples = inputs.generate(self.entry, inputs.SIZES[0], 0)
        self.calls: list[Call] = [(self.entry.key, arrays) for arrays in samples]
        with runnable(original) as reference:
            outcomes = reference.run(self.calls, False, SECONDS, False)
        self.expected: list[Outputs] = []
        for outcome in outcomes:
            if isinstance(outcome, RunError):
                raise outcome
            self.expected.append(outcome)

    def fault(self, model: Model) -> str:
        """Empty if onert computes the same."""
        try:
            actual = OnertModel(model, self.folder).outputs(self.calls, SECONDS)
        except RunError as error:
            return str(error)
        differences = [
            measure(expected[slot], got[slot], value, self.tolerance)
            for expected, got in zip(self.expected, actual)
            for slot, value in self.entry.outputs.items()
        ]
        return next((f"wrong: {each}" for each in differences if each.severity > 1), "")


def outcomes(path: Path, folder: Path, format: str | None) -> dict[str, bool]:
    try:
        original = read_model(path)
        if is_left_out(original):
            return {}
        judge = Judge(original, folder)
    except (CirclepassError, RunError, inputs.NoInputsError):
        return {}
    ran_before = not judge.fault(original)
    refusals: list[str] = []
    try:
        result, report = run(
            original, Settings(target="onert", batch=1, format=format, validate=False)
        )
        fault, refusals = judge.fault(result), report.refusals
    except CirclepassError as error:
        fault = str(error)
    harm = ran_before and judge.fault(run(original, Settings(format="circle", validate=False))[0])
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
    with tempfile.TemporaryDirectory() as folder:
        for path in sorted({path for glob in args.globs for path in root.rglob(glob)}):
            found = outcomes(path, Path(folder), args.format)
            totals.setdefault(path.suffix, Counter()).update({k: int(v) for k, v in found.items()})
    for suffix, counts in totals.items():
        print(f"{suffix}: " + ", ".join(f"{count} {what}" for what, count in counts.items()))


if __name__ == "__main__":
    main()
