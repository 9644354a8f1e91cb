"""How many models a target's runtime gets right: as they are, optimised, and legalised for it.

    python -m scripts.benchmark_targets gpu models/exports more/model.tflite
    python -m scripts.benchmark_targets 2.14 models/public --python RUNTIME214/bin/python

It prints what fails and the totals. It exits with 1 if a run harmed a model: the runtime got it
right and no longer does, or now miscomputes it. Models with Flex operators, text inputs or an
open length are left out, and so are those that LiteRT does not run.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from circlepass.errors import CirclepassError
from circlepass.formats import model_bytes, read_model
from circlepass.formats.metadata import is_compiled
from circlepass.ir import UNKNOWN, Model
from circlepass.pipeline.legalize import chosen_target
from circlepass.pipeline.run import attempt
from circlepass.pipeline.settings import Settings
from circlepass.targets.target import Target
from circlepass.validate.compare import compare_models
from circlepass.validate.runnable import runs_definitions
from circlepass.validate.runner import Arithmetic, Runtime
from circlepass.validate.runtimes import breakage, run_on
from circlepass.validate.sources import read_samples
from circlepass.validate.trial import CompareSettings, Probe
from circlepass.validate.verdict import DeviceRun, Outcome
from scripts.old_runtime import old_runtime

FORMS = ("original", "default", "legalised")
MAX_GROWTH = 1.1


def subjects(paths: Sequence[Path], max_bytes: float) -> Iterator[tuple[Model, CompareSettings]]:
    """Each with its samples, if a .npz of its name lies beside it."""
    files = (f for path in paths for f in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    for file in files:
        if file.suffix in (".tflite", ".circle") and file.stat().st_size <= max_bytes:
            model, samples = read_model(file), file.with_suffix(".npz")
            inputs = read_samples([str(samples)]) if samples.exists() else ()
            if _is_eligible(model):
                yield model, CompareSettings(inputs=inputs)


def _is_eligible(model: Model) -> bool:
    is_flex = any(node.title.startswith("CUSTOM(Flex") for node in model.nodes())
    is_odd = any(v.type.dtype == "STRING" or UNKNOWN in v.shape[1:] for v in model.main.inputs)
    if is_flex or is_odd or is_compiled(model) or runs_definitions(model):
        return False
    how, probe = CompareSettings(fixed_sizes=True), Probe(kinds=["normal"], edges=False)
    return bool(compare_models(model, model, how, probe).outputs)


class Benchmark:
    def __init__(
        self, target: Target, runtime: Runtime, legalising: Settings, forms: Sequence[str]
    ) -> None:
        self.target, self.runtime = target, runtime
        self.legalising, self.forms = legalising, forms
        self.counts = Counter[str]()
        self.ratios: list[float] = []  # of the legalised models, with 16-bit floats

    def add(self, original: Model, how: CompareSettings) -> None:
        self.counts["models"] += 1
        before = None
        for form in self.forms:
            try:
                model, found = self._run(form, original, how)
            except CirclepassError as error:
                print(f"{form}: {error}", flush=True)
                continue
            before = found if form == "original" else before
            self.counts[form] += found.is_good
            if "only the main graph" in found.detail:
                mains = (replace(each, signatures=[]) for each in (original, model))
                is_good = run_on(self.runtime, next(mains), next(mains), how).is_good
                self.counts[f"{form}, main graph only"] += is_good
            self.counts["verdicts"] += 1
            notes = self._notes(form, original, model, found, before)
            self.counts.update(notes)
            if notes or (form == "legalised" and not found.is_good):
                print(f"{Path(original.label).name}, {form}: {notes}: {found}", flush=True)

    def _run(self, form: str, original: Model, how: CompareSettings) -> tuple[Model, DeviceRun]:
        model = original
        if form == "default":
            format = None if original.format in self.target.formats else self.target.formats[0]
            model = attempt(original, Settings(format=format, validate=False, explains=False))[0]
        elif form == "legalised":
            model, report = attempt(original, replace(self.legalising, comparison=how))
            runs = report.validation.runs
            self.ratios += [run.snr for run in runs if run.is_float16 and run.snr is not None]
            self.counts["repaired"] += any("around" in each for each in report.warnings)
            if runs:
                return model, runs[0]
        return model, run_on(self.runtime, original, model, how)

    def _notes(
        self, form: str, original: Model, model: Model, found: DeviceRun, before: DeviceRun | None
    ) -> list[str]:
        is_accepted = self.target.takes(model)
        was_good, was_wrong = (
            before and before.is_good,
            before and before.outcome is Outcome.DIFFERS,
        )
        is_newly_wrong = before and found.outcome is Outcome.DIFFERS and not was_wrong
        has_grown = len(model_bytes(model)) > MAX_GROWTH * len(model_bytes(original))
        is_native = original.format in self.target.formats
        holds = {
            "harmed": is_newly_wrong or (was_good and not found.is_good),
            "grown needlessly": form == "legalised" and was_good and has_grown and is_native,
            "check accepts wrongly": is_accepted and not found.is_good,
            "check refuses wrongly": found.is_good and not is_accepted and is_native,
        }
        return [note for note, does in holds.items() if does]

    def __str__(self) -> str:
        lines = [f"{name}: {count}" for name, count in self.counts.items()]
        if self.ratios:
            least, median = min(self.ratios), statistics.median(self.ratios)
            lines.append(f"with 16-bit floats: median {median:.1f} dB, least {least:.1f} dB")
        return "\n".join(lines)


def main() -> int:
    args = _parser().parse_args()
    asked = Settings(batch=1, explains=False)
    asked = replace(asked, **{"max_runtime" if args.python else "target": args.target})
    target = chosen_target(asked.target, asked.max_runtime)
    runtime = old_runtime(args.python) if args.python else target and target.runtime
    if not target or not runtime or not runtime.is_installed or breakage(runtime):
        sys.exit(f"{args.target} has no runtime that works here; see `circlepass install`")
    benchmark = Benchmark(target, runtime, asked, args.forms)
    for model, how in subjects(args.paths, args.max_kb * 1000):
        is_integer = all(value.type.quant for value in model.main.inputs + model.main.outputs)
        if is_integer or runtime.arithmetic is not Arithmetic.NONE:
            benchmark.add(model, how)
    print(benchmark)
    return int(benchmark.counts["harmed"] > 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("target", help="or with --python a TFLite release")
    add("paths", nargs="+", type=Path, help="models, or folders of them")
    add("--max-kb", type=float, default=float("inf"), help="leave out larger files")
    add("--forms", nargs="+", default=FORMS, choices=FORMS)
    add("--python", help="of an environment with that release of tflite-runtime")
    return parser


if __name__ == "__main__":
    sys.exit(main())
