"""Runs a model in TFLite Micro's reference kernels, which the `tflite-micro` wheel holds."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from circlepass.formats.tensors import planned_shape
from circlepass.ir import Model
from circlepass.validate.file_runner import Arrays, FileRunner
from circlepass.validate.installation import Installation
from circlepass.validate.runner import Arithmetic, Runtime

BASE_ARENA_BYTES = 4 << 20
MAX_ARENA_BYTES = (1 << 31) - 1024  # the memory planner counts in int
BYTES_PER_TENSOR = 1024  # for its records and its operator's
BYTES_PER_ELEMENT = 16  # the widest type, and as much for a kernel's scratch


class MicroRunner(FileRunner):
    installation = Installation("micro", ["tflite-micro"])

    def results(self, feeds: list[Arrays], seconds: float, reset_state: bool) -> list[Arrays]:
        sizes = _ample_arena(self.model), len(self.model.main.outputs)
        request = str(self.path), *sizes, feeds, reset_state
        return self.in_child(f"{__name__}:run", *request, seconds=seconds)


RUNTIME = Runtime("micro", MicroRunner.installation, MicroRunner, Arithmetic.OWN_ROUNDING)


def _ample_arena(model: Model) -> int:
    """Enough even if no two tensors shared memory. Pages that are never touched cost nothing."""
    values = {v for node in model.nodes() for v in (*node.operands, *node.outputs)}
    elements = sum(math.prod(planned_shape(v)) for v in values if not v.is_constant)
    needed = BASE_ARENA_BYTES + BYTES_PER_TENSOR * len(values) + BYTES_PER_ELEMENT * elements
    return min(needed, MAX_ARENA_BYTES)


def run(
    path: str, arena_bytes: int, output_count: int, feeds: list[Arrays], reset_state: bool
) -> Iterator[Arrays]:
    """In the child."""
    from tflite_micro import runtime

    interpreter = None
    for arrays in feeds:
        if interpreter is None or reset_state:
            interpreter = runtime.Interpreter.from_file(path, arena_size=arena_bytes)
        for position, array in enumerate(arrays):
            interpreter.set_input(array, position)
        interpreter.invoke()
        yield [np.array(interpreter.get_output(i)) for i in range(output_count)]
