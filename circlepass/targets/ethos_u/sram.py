"""Asks Vela how much SRAM a model takes."""

from __future__ import annotations

import csv
import math
from collections.abc import Sequence

from circlepass.ir import Model
from circlepass.targets.ethos_u.runner import VelaRunner, compile_file

SECONDS = 900.0


def sram_of(model: Model, options: Sequence[str] = ()) -> int:
    """In bytes, when it is compiled with these options. Raises RunError."""
    with VelaRunner(model) as runner:
        function, folder = f"{compile_file.__module__}:compile_file", runner.folder
        runner.in_child(function, str(runner.path), str(folder), *options, seconds=SECONDS)
        with next(folder.glob("*_summary_*.csv")).open(newline="") as summary:
            return math.ceil(1024 * float(next(csv.DictReader(summary))["sram_memory_used"]))
