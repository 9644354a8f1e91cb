"""The arena of TFLite Micro, measured in the `tflite-micro` wheel.

    python -m scripts.benchmark_memory growth models/exports
    python -m scripts.benchmark_memory fit vww.tflite=80k detector.tflite=half
    python -m scripts.benchmark_memory scaling 10 20 40 80

`growth` exits with 1 if an arena grows by more than is promised, or a stated one does not hold.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import circlepass
from circlepass import op
from circlepass.formats import read_model
from circlepass.ir import Model
from circlepass.memory.arena import estimated_arena
from circlepass.memory.order import best_order, with_operators
from circlepass.memory.plan import with_plan
from circlepass.memory.search import Search
from circlepass.pipeline.footprint import runs_on_micro
from circlepass.rewrite import Operand
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.results import are_identical, generated_feeds
from circlepass.targets.micro.runner import MicroRunner, run
from circlepass.validate.sandbox import RunError


def holds(model: Model, size: int) -> bool:
    """Whether a call works in an arena of that size."""
    with MicroRunner(model) as runner:
        request = str(runner.path), size, 0, generated_feeds(model, 0, ["normal"]), False
        try:
            return bool(runner.in_child(f"{run.__module__}:run", *request, seconds=60))
        except RunError:
            return False


def growth(folders: Sequence[str]) -> int:
    ratios: dict[str | None, list[float]] = {None: [], "micro": []}
    errors, failures = [], 0
    for path in sorted(path for folder in folders for path in Path(folder).rglob("*.tflite")):
        original = read_model(path)
        if not (runs_on_micro(original) and holds(original, before := arena_of(original).size)):
            continue
        errors.append(estimated_arena(original) / before - 1)
        for target, found in ratios.items():
            made = circlepass.optimize(path, target=target, validate=False)
            result = read_model(made.model.to_bytes())
            after = made.report.memory.after.arena if made.report.memory else arena_of(result).size
            assert after is not None
            found.append(after / before)
            if after > before * 1.05 + 512 or not holds(result, after):
                print(f"{path.name}, target {target}: {before:,} -> {after:,}")
                failures += 1
    for target, found in ratios.items():
        mean, worst = np.exp(np.mean(np.log(found))), max(found)
        print(f"target {target}: {len(found)} models, geometric mean {mean:.2f}, worst {worst:.3f}")
    print(f"the estimate is off by {min(errors):+.1%} to {max(errors):+.1%}; failures: {failures}")
    return int(failures > 0)


def fit(requests: Sequence[str]) -> int:
    print(
        "| Model | Arena | Budget | Reached | More multiplications | Same bits | Least | Seconds |"
    )
    for path, _, budget in (request.rpartition("=") for request in requests):
        plain = read_model(
            circlepass.optimize(path, target="micro", validate=False).model.to_bytes()
        )
        start = read_model(path) if runs_on_micro(read_model(path)) else plain
        before = arena_of(start).size
        size = before // 2 if budget == "half" else budget
        began, least = time.process_time(), _least(path)
        cells = f"{least:,} | {time.process_time() - began:.1f}"
        try:
            made = circlepass.optimize(path, target="micro", max_ram=size, validate=False)
        except circlepass.DoesNotFitError:
            print(f"| {Path(path).stem} | {before:,} | {budget} | missed | | | {cells} |")
            continue
        result, memory = read_model(made.model.to_bytes()), made.report.memory
        assert memory and memory.after.arena and holds(result, memory.after.arena)
        extra = memory.after.multiplications / memory.before.multiplications - 1
        same = "yes" if are_identical(start, result, 1, None) else "no"
        reached = f"{memory.after.arena:,} | {extra:.1%} | {same}"
        print(f"| {Path(path).stem} | {before:,} | {budget} | {reached} | {cells} |", flush=True)
    return 0


def _least(path: str) -> int:
    """A budget that is missed makes the whole search run."""
    try:
        circlepass.optimize(path, target="micro", max_ram=1, validate=False)
    except circlepass.DoesNotFitError as error:
        return int(str(error).partition("reached is ")[2].partition(".")[0].replace(",", ""))
    raise AssertionError("no model fits in a byte")


def scaling(counts: Sequence[str]) -> int:
    """A chain of inverted residual blocks, each of which is at the peak."""
    for count in map(int, counts):
        x: Operand = circlepass.Value.input("x", "FLOAT32", (1, 128, 128, 8))
        for _ in range(count):
            wide = op.CONV_2D(x, *_weights((48, 1, 1, 8), 48))
            wide = op.DEPTHWISE_CONV_2D(wide, *_weights((1, 3, 3, 48), 48))
            x = x + op.CONV_2D(wide, *_weights((8, 1, 1, 48), 8))
        model = read_model(circlepass.Model.from_terms(x).to_bytes())
        began = time.process_time()
        model = with_operators(model, best_order(model.main))
        search = Search(model.main)
        choice = min(search.choices(), key=lambda choice: choice.arena)
        with_plan(with_operators(model, search.operators(choice)))
        print(f"{len(model.main):,} operators: {time.process_time() - began:.1f} s", flush=True)
    return 0


def _weights(shape: tuple[int, ...], channels: int) -> list[Operand]:
    return [np.ones(shape, np.float32), np.ones(channels, np.float32)]


if __name__ == "__main__":
    jobs = {"growth": growth, "fit": fit, "scaling": scaling}
    if len(sys.argv) < 3 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    sys.exit(jobs[sys.argv[1]](sys.argv[2:]))
