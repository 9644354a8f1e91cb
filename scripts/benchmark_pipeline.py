"""Operators and latency before and after the default pipeline, beside `tico-circle`.

    python scripts/benchmark_pipeline.py [--tico PYTHON] [--cache FOLDER] [--match REGEX] [--each]

It runs on the models under $CIRCLEPASS_CORPUS and prints a Markdown table. `--tico` is the Python
of an environment with `tico`, which gets the models that are not recurrent, as Circle files.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from circlepass.errors import CirclepassError
from circlepass.formats import model_bytes, read_model, write_model
from circlepass.ir import Model
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from circlepass.validate.timing import measure_latency

SLOWER = 1.05  # beyond the noise


class Row(NamedTuple):
    name: str
    group: str
    before: int
    after: int
    tico: int | None
    latency: float | None  # after over before
    status: str


def operators(model: Model) -> int:
    return sum(map(len, model.graphs()))


def is_recurrent(path: Path, model: Model) -> bool:
    """Unrolled layers are told by the file's name."""
    has_loop = any(node.op == "WHILE" for node in model.nodes())
    return has_loop or bool(re.search("gru|lstm|rnn", path.name))


def tico_counts(paths: list[Path], python: str, folder: Path) -> dict[str, int]:
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        if not is_recurrent(path, model := read_model(path)):
            try:
                write_model(model, folder / f"{path.stem}.circle")
            except CirclepassError:
                continue  # Circle cannot hold it
    script = Path(__file__).with_name("run_tico.py")
    subprocess.run([python, script, folder], check=True, capture_output=True)
    counts = {}
    for result in (folder / "o1").iterdir():
        try:
            counts[result.stem] = operators(read_model(result))
        except CirclepassError:
            continue  # tico-circle failed, ran out of time or wrote a damaged file
    return counts


def latency_ratio(original: Model, result: Model, seconds: float) -> float | None:
    """A slowdown is measured again, for longer, before it is believed."""
    try:
        for length in (seconds, 8 * seconds):
            before, after = measure_latency([original, result], length)
            if after.median <= SLOWER * before.median:
                break
    except CirclepassError:
        return None
    return after.median / before.median


def measure(path: Path, tico: dict[str, int], seconds: float) -> Row:
    original = read_model(path)
    result, report = run(original, Settings())
    is_timed = bool(report.applied) and report.validation.equal and seconds > 0
    latency = (
        latency_ratio(original, read_model(model_bytes(result)), seconds) if is_timed else None
    )
    group = group_of(path, original)
    counts = (
        operators(original),
        operators(result),
        None if group == "recurrent" else tico.get(path.stem),
    )
    return Row(path.stem, group, *counts, latency, report.validation.status)


def group_of(path: Path, model: Model) -> str:
    if is_recurrent(path, model):
        return "recurrent"
    exporter = re.sub(r"\d+$|raw$", "", path.name.split("_")[0])
    return exporter if path.parent.name == "exports" else "public"


def line(title: str, rows: list[Row]) -> str:
    shared = [row for row in rows if row.tico is not None]
    ratios = [row.latency for row in rows if row.latency is not None]
    counts = [len(rows), sum(row.before for row in rows), sum(row.after for row in rows)]
    beside = [len(shared), sum(row.tico or 0 for row in shared), sum(row.after for row in shared)]
    timing = [statistics.geometric_mean(ratios), max(ratios)] if ratios else []
    cells = [f"{count:,}" for count in counts + beside] + [f"{ratio:.2f}" for ratio in timing]
    return f"| {' | '.join([title, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tico", metavar="PYTHON")
    parser.add_argument("--cache", metavar="FOLDER", help="keeps tico-circle's results")
    parser.add_argument("--match", default="", metavar="REGEX")
    parser.add_argument("--seconds", type=float, default=0.2, help="of timing for each model")
    parser.add_argument("--each", action="store_true", help="also print a line for each model")
    args = parser.parse_args()
    found = sorted(Path(os.environ["CIRCLEPASS_CORPUS"]).rglob("*"))
    paths = [
        p for p in found if p.suffix in (".tflite", ".circle") and re.search(args.match, str(p))
    ]
    with tempfile.TemporaryDirectory() as folder:
        tico = tico_counts(paths, args.tico, Path(args.cache or folder)) if args.tico else {}
    print("| Models | Count | Before | After | With tico | tico | Ours | Latency | Worst |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    groups: dict[str, list[Row]] = defaultdict(list)
    for path in paths:
        row = measure(path, tico, args.seconds)
        groups[row.group].append(row)
        if args.each:
            print(line(row.name, [row]), flush=True)
    rows = [row for group in groups.values() for row in group]
    for title, group in [*sorted(groups.items()), ("all", rows)]:
        print(line(title, group))
    print("\nValidation:", dict(Counter(row.status for row in rows)))
    print("More than tico:", [r.name for r in rows if r.tico is not None and r.after > r.tico])
    print("Slower:", [f"{r.name} {r.latency:.2f}" for r in rows if (r.latency or 0) > SLOWER])


if __name__ == "__main__":
    main()
