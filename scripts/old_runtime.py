"""An old tflite-runtime. It needs an old NumPy, so its process imports nothing of circlepass."""

from __future__ import annotations

import subprocess

import numpy as np

from circlepass.validate.file_runner import Arrays, FileRunner
from circlepass.validate.installation import Installation
from circlepass.validate.runner import Arithmetic, Runtime
from circlepass.validate.sandbox import RunError

_PROGRAM = """
import sys, numpy
from tflite_runtime.interpreter import Interpreter, OpResolverType

plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
interpreter = Interpreter(sys.argv[1], experimental_op_resolver_type=plain)
interpreter.allocate_tensors()
for path in sys.argv[2:]:
    for detail, array in zip(interpreter.get_input_details(), numpy.load(path).values()):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    outputs = interpreter.get_output_details()
    numpy.savez(path, *(interpreter.get_tensor(detail["index"]) for detail in outputs))
"""


def old_runtime(python: str) -> Runtime:
    class Runner(FileRunner):
        installation = Installation("tflite-runtime", [])

        def results(self, feeds: list[Arrays], seconds: float, reset_state: bool) -> list[Arrays]:
            files = [self.folder / f"call{number}.npz" for number in range(len(feeds))]
            for file, arrays in zip(files, feeds):
                np.savez(file, *arrays)
            command = [python, "-I", "-c", _PROGRAM, str(self.path), *map(str, files)]
            try:
                subprocess.run(command, capture_output=True, timeout=seconds, check=True)
            except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                printed = (error.stderr or b"").decode(errors="replace").splitlines()
                raise RunError(printed[-1] if printed else "it crashed or hung") from None
            return [list(np.load(file).values()) for file in files]

    return Runtime("tflite-runtime", Runner.installation, Runner, Arithmetic.OWN_ROUNDING)
