"""Accuracy, size and speed of `--quantize` beside litert-quantizer's stock recipes, in one run.

    python -m scripts.benchmark_quantization MODEL... --peer PEER/bin/python [--modes dynamic int8]

Each model has a .npz of its name beside it. Both tools get its first half, and are judged on the
second. The peer has no budget, so `dynamic` and `int4` run with `--min-snr none`.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from circlepass.formats import read_model
from circlepass.ir import Array
from circlepass.quantize.dataset import Dataset
from circlepass.quantize.running import Meter, decibels
from circlepass.validate.sources import read_samples
from circlepass.validate.timing import measure_latency

MAX_JUDGED = 16
PEER = Path(__file__).with_name("run_peer_quantizer.py")


def run(command: list[object], errors: int | None = None) -> str:
    """What it cost. The peak is that of the largest process."""
    start = time.monotonic()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors)
    _, status, usage = os.wait4(child.pid, 0)
    failure = f", exit {os.waitstatus_to_exitcode(status)}" * bool(status)
    return f"{time.monotonic() - start:.0f} s, {usage.ru_maxrss / 2**20:.1f} GB{failure}"


def benchmark(model: Path, modes: list[str], peer: str | None, folder: Path) -> None:
    arrays: dict[str, Array] = dict(np.load(model.with_suffix(".npz")))
    half, samples = len(next(iter(arrays.values()))) // 2, folder / f"{model.stem}.npz"
    np.savez(samples, allow_pickle=False, **{name: a[:half] for name, a in arrays.items()})
    unseen = {name: array[half:][:MAX_JUDGED] for name, array in arrays.items()}
    original = read_model(model)
    data = Dataset(original, read_samples(unseen), lambda _: None)
    meter = Meter(original, list(data.calls(range(len(data)))), True)
    for mode in modes:
        ours, theirs = (folder / f"{model.stem}.{mode}.{who}.tflite" for who in ("ours", "peer"))
        options = ["--quantize", mode, "--inputs", samples, "-o", ours]
        options += ["--min-snr", "none"] * (mode in ("dynamic", "int4"))
        costs = {ours: run([sys.executable, "-m", "circlepass", model, *options])}
        if peer:
            costs[theirs] = run([peer, PEER, model, mode, samples, theirs], subprocess.DEVNULL)
        results = {path: read_model(path) for path in costs if path.exists()}
        base, *times = measure_latency([original, *results.values()], 1.0, samples=unseen)
        for (path, result), latency in zip(results.items(), times):
            snr, size = decibels(meter.noise(result)), path.stat().st_size / model.stat().st_size
            speed = base.median / latency.median
            print(f"{path.stem}: {snr:.1f} dB, {size:.3f}, {speed:.2f}x; {costs[path]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", help="the Python of an environment that has litert-quantizer")
    parser.add_argument("--modes", nargs="+", default=["dynamic", "int4", "int8"])
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for model in args.models:
            benchmark(model, args.modes, args.peer, args.keep or Path(folder))


if __name__ == "__main__":
    main()
