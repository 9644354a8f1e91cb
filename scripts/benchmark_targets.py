"""How many models each real consumer takes: as they are, optimised, and legalised for it.

    CIRCLEPASS_CORPUS=... python -m scripts.benchmark_targets --gpu-python TF215/bin/python \\
        --runtime-python RUNTIME214/bin/python

It exits with 1 if the default pipeline made a consumer refuse a model that it took.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from circlepass.errors import CirclepassError
from circlepass.formats import read_model
from circlepass.ir import Model
from circlepass.pipeline.legalize import chosen_target
from circlepass.pipeline.plan import is_compiled
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from scripts.judges import Calls, Judge, disagreement, has_open_length, sample_calls

RUNNING = ("micro", "runtime")  # their values are compared with those of LiteRT
PROTECTED = ("micro", "ethos-u")  # the default pipeline must not harm them
BYTES_PER_SECOND = 100_000  # time limits grow with the file
COLUMNS = ("models", "original", "default", "legalised", "harmed", "verdicts", "check agrees")


class Subject(NamedTuple):
    name: str
    model: Model
    calls: Calls
    expected: Calls
    seconds: int


def subjects(folder: Path, args: argparse.Namespace, reference: Judge) -> Iterator[Subject]:
    """The models that LiteRT runs at batch 1, but for those with Flex or an open length."""
    for path in sorted(folder.rglob(f"{args.models}.tflite")):
        if path.stat().st_size > args.max_kb * 1000:
            continue
        model = read_model(path)
        is_flex = any(node.title.startswith("CUSTOM(Flex") for node in model.nodes())
        has_text = any(value.type.dtype == "STRING" for value in model.main.inputs)
        if not (is_flex or has_text or has_open_length(model) or is_compiled(model)):
            calls, seconds = sample_calls(model), 1 + path.stat().st_size // BYTES_PER_SECOND
            refusal, expected = reference(model, calls, seconds)
            if not refusal:
                yield Subject(path.stem, model, calls, expected, seconds)


def is_integer(model: Model) -> bool:
    return all(value.type.quant for value in model.main.inputs + model.main.outputs)


def score(subject: Subject, judge: Judge, args: argparse.Namespace) -> Counter[str]:
    kind, original = judge.kind, subject.model
    asked: dict[str, Any] = {"max_runtime": args.release} if kind == "runtime" else {"target": kind}
    target = chosen_target(asked.get("target"), asked.get("max_runtime"))
    assert target is not None
    forms = {
        "original": None,
        "default": Settings(validate=False),
        # Where the judge only reads the model, validation is what shows that it is still right.
        "legalised": Settings(batch=1, validate=kind not in RUNNING, **asked),
    }
    counts = Counter(models=1)
    for form in args.forms:
        if form == "default" and kind not in PROTECTED:
            continue
        try:
            model = original if (how := forms[form]) is None else run(original, how)[0]
        except CirclepassError as error:
            print(f"{kind} {subject.name} {form}: {error}", file=sys.stderr)
            continue
        if kind in RUNNING:
            seconds = subject.seconds + sum(map(len, model.graphs())) // 1000
            verdict = judge(model, subject.calls, seconds)
            refusal = disagreement(original, subject.expected, verdict)
        else:
            refusal = judge(model, seconds=120).refusal
        predicted = next(target.refusals(model), None)
        counts.update({form: not refusal, "verdicts": 1})
        counts["check agrees"] += bool(predicted) == bool(refusal)
        is_harm = form == "default" and bool(refusal) and counts["original"] > 0
        counts.update({"harmed": is_harm} if form == "default" else {})
        if bool(predicted) != bool(refusal) or is_harm or (refusal and form == "legalised"):
            print(
                f"{kind} {subject.name} {form}: judge: {refusal[:150] or 'takes it'}; "
                f"check: {predicted.kind if predicted else 'takes it'}",
                file=sys.stderr,
            )
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sets", nargs="+", default=["exports", "public"], help="folders of the corpus")
    add("--models", default="*", help="a pattern for the file names, without the ending")
    add("--max-kb", type=float, default=float("inf"), help="leave out larger files")
    add("--judges", nargs="*", default=["micro", "ethos-u"], help="those in this environment")
    add("--forms", nargs="+", default=list(COLUMNS[1:4]), choices=COLUMNS[1:4])
    add("--gpu-python", help="of an environment with TensorFlow 2.15")
    add("--runtime-python", help="of an environment with an old tflite-runtime")
    add("--release", default="2.14", help="of that runtime")
    args = parser.parse_args()
    pythons = dict.fromkeys(args.judges, sys.executable)
    pythons |= {"gpu": args.gpu_python, "runtime": args.runtime_python}
    totals: dict[tuple[str, str], Counter[str]] = {}
    with ExitStack() as stack:
        reference = stack.enter_context(Judge("litert"))
        judges = [stack.enter_context(Judge(*pair)) for pair in pythons.items() if pair[1]]
        for name in args.sets:
            folder = Path(os.environ["CIRCLEPASS_CORPUS"], name)
            for subject in subjects(folder, args, reference):
                for judge in judges:
                    if judge.kind != "ethos-u" or is_integer(subject.model):
                        total = totals.setdefault((name, judge.kind), Counter())
                        total.update(score(subject, judge, args))
    print(f"| set | judge | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for key, total in totals.items():
        cells = [str(int(total[column])) if column in total else "" for column in COLUMNS]
        print(f"| {' | '.join([*key, *cells])} |")
    return int(any(total["harmed"] for total in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
