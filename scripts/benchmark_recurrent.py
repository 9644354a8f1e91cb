"""Latency and size of recurrent models after the default pipeline, each beside its original.

    python scripts/benchmark_recurrent.py FOLDER [NAME...]

Keras exports the models into FOLDER, unless they are there already. The three benchmark models of
$CIRCLEPASS_CORPUS are timed too. With --corpus, every recurrent model there is timed instead.
"""

from __future__ import annotations

import argparse
import os
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import circlepass
from circlepass.errors import ModelError
from circlepass.formats import read_model
from circlepass.validate.timing import measure_latency


class Case(NamedTuple):
    cell: str
    steps: int
    features: int
    units: int
    batch: int = 1
    both: bool = True
    sequences: bool = True
    weights: str = "float32"

    @property
    def name(self) -> str:
        layer = (
            f"{'bi' * self.both}{self.cell.lower()}_t{self.steps}_i{self.features}_h{self.units}"
        )
        batch, last = f"_b{self.batch}" * (self.batch > 1), "_last" * (not self.sequences)
        return layer + batch + last + f"_{self.weights}" * (self.weights != "float32")


CASES = [
    Case("GRU", 13, 8, 16),
    Case("GRU", 53, 20, 48),
    Case("GRU", 101, 64, 64),
    Case("GRU", 251, 32, 96),
    Case("GRU", 1009, 13, 32),
    Case("GRU", 64, 128, 256),
    Case("GRU", 20, 256, 512),
    Case("GRU", 128, 40, 64, batch=4),
    Case("GRU", 128, 40, 64, sequences=False),
    Case("GRU", 128, 40, 64, weights="float16"),
    Case("GRU", 128, 40, 64, weights="int8"),
    Case("GRU", 128, 40, 64, both=False),
    Case("LSTM", 128, 40, 64),
    Case("LSTM", 128, 40, 64, batch=4),
    Case("LSTM", 50, 128, 256, both=False, sequences=False),
    Case("SimpleRNN", 128, 40, 64),
    Case("SimpleRNN", 128, 40, 64, batch=4, both=False),
]


def exported(case: Case) -> bytes:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    x = keras.Input((case.steps, case.features), case.batch)
    layer = getattr(keras.layers, case.cell)(case.units, return_sequences=case.sequences)
    layer = keras.layers.Bidirectional(layer) if case.both else layer
    converter: Any = tf.lite.TFLiteConverter.from_keras_model(keras.Model(x, layer(x)))
    if case.weights != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if case.weights == "float16":
        converter.target_spec.supported_types = [tf.float16]
    return bytes(converter.convert())


def report(path: Path, seconds: float) -> float | None:
    """Print a row, and return the speed-up. None if the model has no layer that is rewritten."""
    # By default, a layer that TFLite Micro runs is kept lean, and not made fastest.
    target = "tflite" if path.stem.endswith("_last") else None
    result = circlepass.optimize(circlepass.load(path), target=target, validate=False)
    if not any(name.endswith(("gru", "rnn", "lstm")) for name in result.report.applied):
        return None
    data = result.model.to_bytes()
    try:
        before, after = measure_latency([read_model(path), read_model(data)], seconds)
    except ModelError:
        return None
    speedup = before.median / after.median
    print(
        f"| {path.stem} | {before.median * 1e3:.3f} | {after.median * 1e3:.3f} | {speedup:.1f} "
        f"| {path.stat().st_size / 1024:.0f} | {len(data) / 1024:.0f} |",
        flush=True,
    )
    return speedup


def group(title: str, paths: list[Path], seconds: float) -> None:
    print(f"\n| {title} | ms before | ms after | Times faster | KB before | KB after |")
    print("|---" * 6 + "|")
    if speedups := [each for path in paths if (each := report(path, seconds))]:
        mean, least = statistics.geometric_mean(speedups), min(speedups)
        print(f"\n{len(speedups)} models: geometric mean {mean:.2f}, least {least:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only the models whose name holds one of these")
    parser.add_argument("--corpus", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side of each model")
    args = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return not args.names or any(part in name for part in args.names)

    corpus = os.environ.get("CIRCLEPASS_CORPUS")
    pattern = "*.tflite" if args.corpus else "*_bench_bigru_*.tflite"
    found = sorted(Path(corpus).rglob(pattern)) if corpus else []
    group("Corpus", [path for path in found if is_wanted(path.name)], args.seconds)
    if not args.corpus:
        args.folder.mkdir(parents=True, exist_ok=True)
        paths = {args.folder / f"{c.name}.tflite": c for c in CASES if is_wanted(c.name)}
        for path, case in paths.items():
            if not path.exists():
                path.write_bytes(exported(case))
        group("Keras", list(paths), args.seconds)


if __name__ == "__main__":
    main()
