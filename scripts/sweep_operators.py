"""Put models of one operator through a target's runtime, and compare that with `check`.

    python -m scripts.sweep_operators micro [--seed 1] [--only 'CONV_2D int8'] [--record FILE]

It prints each disagreement and the totals, and exits with 1 if `check` accepts wrong values.
Models that LiteRT does not run are left out. With `--record`, the runtime's answers are kept in
a file, so that a changed table is scored in seconds.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from circlepass.formats import model_bytes
from circlepass.ir import Model
from circlepass.pipeline.run import rewrite
from circlepass.pipeline.settings import Settings
from circlepass.targets import find_target
from circlepass.validate.compare import compare_models
from circlepass.validate.runner import Runtime
from circlepass.validate.runtimes import breakage, run_on
from circlepass.validate.trial import CompareSettings, Probe
from circlepass.validate.verdict import DeviceRun, Outcome
from scripts.operator_models import operator_models

AGREES, WRONG_VALUES = "agree", "accepted with wrong values"
HOW = CompareSettings(fixed_sizes=True, timeout=60)


class Answers:
    """What a runtime made of each model, by the model's content."""

    def __init__(self, runtime: Runtime, record: Path | None) -> None:
        self.runtime, self.record = runtime, record
        lines = record.read_text().splitlines() if record and record.exists() else []
        self.known = {
            key: DeviceRun(runtime.name, Outcome(outcome), detail)
            for key, outcome, detail in map(json.loads, lines)
        }

    def __call__(self, original: Model, model: Model) -> DeviceRun:
        key = hashlib.sha256(model_bytes(model)).hexdigest()[:20]
        if key not in self.known:
            self.known[key] = found = self._ask(original, model)
            if self.record:
                with self.record.open("a") as file:
                    print(json.dumps([key, found.outcome.value, found.detail]), file=file)
        return self.known[key]

    def _ask(self, original: Model, model: Model) -> DeviceRun:
        alone = compare_models(original, original, HOW, Probe(edges=False, xnnpack=False))
        if not alone.outputs:
            return DeviceRun(self.runtime.name, Outcome.UNKNOWN, alone.reason)
        return run_on(self.runtime, original, model, HOW)


def verdict(found: DeviceRun, is_accepted: bool) -> str:
    if found.is_good == is_accepted:
        return AGREES
    if found.is_good:
        return "wrongly refused"
    return WRONG_VALUES if found.outcome is Outcome.DIFFERS else "wrongly accepted"


def sweep(
    name: str, only: str = "", seed: int = 0, record: Path | None = None, legalised: bool = False
) -> Iterator[tuple[str, str]]:
    """The verdict on each model, and a line about it."""
    target = find_target(name)
    assert target.runtime is not None
    ask = Answers(target.runtime, record)
    for label, original in operator_models(seed, only):
        model = original
        if legalised:
            model = rewrite(original, Settings(target=name, explains=False))[0].model
            if target.takes(original) or not target.takes(model):
                continue
        found, refusal = ask(original, model), next(target.refusals(model), None)
        if found.is_good or found.blames_the_model:
            kind = verdict(found, refusal is None)
            yield kind, f"{label}: {kind}: {refusal.reason if refusal else found.detail}"


def disagreements(name: str, only: str) -> list[str]:
    found = list(sweep(name, only))
    return [line for kind, line in found if kind != AGREES] if found else ["no model ran"]


def main() -> int:
    args = _parser().parse_args()
    runtime = find_target(args.target).runtime
    if runtime is None or not runtime.is_installed or breakage(runtime):
        sys.exit(f"{args.target} has no runtime that works here; see `circlepass install`")
    totals = Counter[str]()
    for kind, line in sweep(args.target, args.only, args.seed, args.record, args.legalised):
        totals[kind] += 1
        if kind != AGREES:
            print(line, flush=True)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in totals.most_common())
    print(
        f"{totals.total():,} models: {counts} ({totals[AGREES] / max(totals.total(), 1):.1%} agree)"
    )
    return int(totals[WRONG_VALUES] > 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("target")
    add("--seed", type=int, default=0, help="picks the sizes and the weights")
    add("--only", default="", metavar="REGEX", help="for the models' names")
    add("--record", type=Path, metavar="FILE", help="keeps the runtime's answers")
    add("--legalised", action="store_true", help="try what --target makes of the refused ones")
    return parser


if __name__ == "__main__":
    sys.exit(main())
