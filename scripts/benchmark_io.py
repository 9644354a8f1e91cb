"""Time and peak memory of whole processes on large models, each beside a peer.

    python scripts/benchmark_io.py [operators] [pipeline] [gigabyte] [huge] [growth] [edit]

It needs about 10 GB of free space in the temporary folder.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

CIRCLEPASS = [sys.executable, "-m", "circlepass"]
PEER = [
    sys.executable,
    "-c",
    "import sys; from ai_edge_litert.tools import flatbuffer_utils as f; "
    "f.write_model(f.read_model(sys.argv[1]), sys.argv[2])",
]
# Replaces weights in the middle of the model 100 times, and prints what one such edit takes.
EDIT = """
import sys, time, circlepass
model = circlepass.load(sys.argv[1])
layers = [node for node in model.nodes if node.op == "FULLY_CONNECTED"]
layer, started = layers[len(layers) // 2], time.process_time()
for _ in range(100):
    with model.edit() as edit:
        edit.replace(layer.inputs[1], -layer.inputs[1].array)
        edit.replace(layer.outputs[0], layer.outputs[0] * 2)
print(f"    one edit: {(time.process_time() - started) * 10:.2f} ms", file=sys.stderr)
model.save(sys.argv[2])
"""
BLOCK_OPERATORS = 6
LAYER_WIDTH = 2048  # 16 MB of weights

Command = Sequence[str | Path]


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory of the largest process

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s {self.megabytes:6.0f} MB"


def cost_of(command: Command) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    lines = process.stdout.read().splitlines()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"failed: {command}")
    for line in lines:
        if "validated" in line and "validation is off" not in line:
            print(f"    {line}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss / 1024)


def race(commands: dict[str, Command], output: Path, rounds: int) -> list[Cost]:
    """The best of several interleaved rounds for each command."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            costs[name].append(cost_of(command))
            output.unlink()
    for name, measured in costs.items():
        print(f"  {name:44}{min(measured)}")
    return [min(measured) for measured in costs.values()]


def write_chain(path: Path, blocks: int, width: int) -> None:
    """Blocks of RESHAPE, FULLY_CONNECTED, ADD, TRANSPOSE, TRANSPOSE and RELU."""
    import numpy as np

    from circlepass.formats import write_model
    from circlepass.ir import Model, TensorType, Value
    from circlepass.rewrite import Operand, build_graph, op

    rng = np.random.default_rng(0)
    source = Value(TensorType("FLOAT32", (4, width)), "x")
    x: Operand = source
    for _ in range(blocks):
        weights = (rng.random((width, width), np.float32) - 0.5) * np.float32(4 / width**0.5)
        x = op.FULLY_CONNECTED(op.RESHAPE(x, [4, width]), weights, None) + rng.random(width)
        x = op.RELU(op.TRANSPOSE(op.TRANSPOSE(x, [1, 0]), [1, 0]))
    write_model(Model([build_graph([source], [x], "main")]), path)


def chain(folder: Path, blocks: int, width: int) -> Path:
    """Made in a process of its own: a child's peak memory starts from its parent's."""
    path = folder / f"chain_{blocks}_{width}.tflite"
    if not path.exists():
        subprocess.run(
            [sys.executable, __file__, "--write", path, str(blocks), str(width)], check=True
        )
    return path


def operators(folder: Path) -> None:
    model, out = chain(folder, 12_000 // BLOCK_OPERATORS, 8), folder / "out.tflite"
    print("12,000 operators")
    commands: dict[str, Command] = {
        "circlepass convert": [*CIRCLEPASS, "convert", model, out],
        "flatbuffer_utils": [*PEER, model, out],
    }
    ours, peer = race(commands, out, rounds=5)
    print(f"  {peer.seconds / ours.seconds:.1f} times faster")


def pipeline(folder: Path) -> None:
    small, large = (chain(folder, count // BLOCK_OPERATORS, 8) for count in (12_000, 120_000))
    out = folder / "out.tflite"
    print("the default pipeline with --no-validate")
    commands: dict[str, Command] = {
        "12,000 operators": [*CIRCLEPASS, small, "-o", out, "--no-validate"],
        "flatbuffer_utils, only reading and writing": [*PEER, small, out],
    }
    ours, peer = race(commands, out, rounds=3)
    (larger,) = race(
        {"120,000 operators": [*CIRCLEPASS, large, "-o", out, "--no-validate"]}, out, 1
    )
    print(f"  {ours.seconds / peer.seconds:.2f} of the peer's time")
    print(f"  ten times the size takes {larger.seconds / ours.seconds:.1f} times as long")


def gigabyte(folder: Path) -> None:
    model, out = chain(folder, 64, LAYER_WIDTH), folder / "out.tflite"
    print("1 GB of weights")
    commands: dict[str, Command] = {
        "circlepass convert": [*CIRCLEPASS, "convert", model, out],
        "cp": ["cp", model, out],
    }
    ours, copy = race(commands, out, rounds=5)
    race({"flatbuffer_utils": [*PEER, model, out]}, out, rounds=1)
    print(f"  {ours.seconds / copy.seconds:.2f} times as long as cp")


def huge(folder: Path) -> None:
    model, out = chain(folder, 144, LAYER_WIDTH), folder / "out.tflite"
    print(f"{model.stat().st_size / 2**30:.2f} GB of weights")
    commands: dict[str, Command] = {
        "circlepass convert": [*CIRCLEPASS, "convert", model, out],
        "default pipeline, --no-validate": [*CIRCLEPASS, model, "-o", out, "--no-validate"],
        "default pipeline, --strict": [*CIRCLEPASS, model, "-o", out, "--strict"],
    }
    race(commands, out, rounds=1)


def growth(folder: Path) -> None:
    out = folder / "out.tflite"
    for title, small, large in (
        ("1,200 and 12,000 operators", (200, 8), (2000, 8)),
        ("100 MB and 1 GB of weights", (6, LAYER_WIDTH), (60, LAYER_WIDTH)),
    ):
        print(f"{title}, default pipeline with validation")
        commands: dict[str, Command] = {
            name: [*CIRCLEPASS, chain(folder, *size), "-o", out]
            for name, size in (("small", small), ("large", large))
        }
        a, b = race(commands, out, rounds=1)
        time_ratio, memory_ratio = b.seconds / a.seconds, b.megabytes / a.megabytes
        print(f"  {time_ratio:.1f} times the time, {memory_ratio:.1f} times the memory")


def edit(folder: Path) -> None:
    out = folder / "out.tflite"
    for title, size in (
        ("1,200 operators", (200, 8)),
        ("12,000 operators", (2000, 8)),
        ("1 GB of weights", (64, LAYER_WIDTH)),
    ):
        print(title)
        commands: dict[str, Command] = {
            "load, 100 edits, save": [sys.executable, "-c", EDIT, chain(folder, *size), out],
            "flatbuffer_utils, only reading and writing": [*PEER, chain(folder, *size), out],
        }
        race(commands, out, rounds=1)


BENCHMARKS: dict[str, Callable[[Path], None]] = {
    f.__name__: f for f in (operators, pipeline, gigabyte, huge, growth, edit)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        return write_chain(Path(args.write[0]), int(args.write[1]), int(args.write[2]))
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](Path(folder))


if __name__ == "__main__":
    main()
