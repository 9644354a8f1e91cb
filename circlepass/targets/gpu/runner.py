"""Runs a model wholly on LiteRT's GPU accelerator, which the `ai-edge-litert` wheel holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np

from circlepass.ir import Array, Signature
from circlepass.validate.file_runner import FileRunner
from circlepass.validate.installation import Installation
from circlepass.validate.runner import Arithmetic, Call, Outputs, Runtime
from circlepass.validate.sandbox import RunError, RunTimeoutError

MAX_WORK = 1 << 28  # a software driver is far slower than the CPU's kernels
SECONDS_PER_SHADER = 2.0  # the first call compiles about one for each operator
# The cause of a failure is the first of these that it prints.
_CAUSES = (
    r"not supported by GPU delegate:\n(?:DEQUANTIZE: *\n)?(.*)",  # of its fp16 weights
    r"Failed to initialize WebGPU environment: \w+: (.*)",
    r"(only supports static-sized tensors)",
    r"Validation error: (.*)",
    r"^(?:ERROR: |[EF]\d{4} [^\]]*\] )(?:\[[^\]]*\] )?(\w.*)",
)


class GpuRunner(FileRunner):
    installation = Installation(
        "gpu",
        ["ai-edge-litert>=2.4.1"],
        also_needs="the Vulkan loader, and a driver such as conda-forge's mesa-lavapipe",
    )
    in_float16: ClassVar[bool] = False

    def run(
        self, calls: Sequence[Call], delegated: bool, seconds: float, reset_state: bool
    ) -> Sequence[Outputs | RunError]:
        """Unlike other runtimes it runs every signature, and a main graph only through one."""
        seconds += SECONDS_PER_SHADER * sum(map(len, self.model.graphs()))
        try:
            named = list(map(self._by_signature, calls))
            request = str(self.path), self.in_float16, named, reset_state
            done = self.in_child(f"{__name__}:run", *request, seconds=seconds) if calls else []
        except RunTimeoutError:
            raise  # it has no loops, so the driver is slow, and the model is not to blame
        except RunError as error:
            return [error] * len(calls)
        return [self._as_called(key, outputs) for (key, _), outputs in zip(calls, done)]

    def cause(self, printed: str) -> str:
        found = (re.search(pattern, printed, re.MULTILINE) for pattern in _CAUSES)
        return next((match[1] for match in found if match), "")

    def _by_signature(self, call: Call) -> Call:
        key, arrays = call
        if key is not None or not self.model.signatures:
            return call
        inputs, signature = self.model.main.inputs, self._main_signature()
        return signature.key or "", {name: arrays[inputs.index(v)] for name, v in signature.inputs}

    def _as_called(self, key: str | None, outputs: Outputs) -> Outputs:
        if key is not None or not self.model.signatures:
            return outputs
        names = {value: name for name, value in self._main_signature().outputs}
        return {i: outputs[names[value]] for i, value in enumerate(self.model.main.outputs)}

    def _main_signature(self) -> Signature:
        main = self.model.main
        for each in self.model.signatures:
            if {value for _, value in each.inputs + each.outputs} == {*main.inputs, *main.outputs}:
                return each
        raise RunError("it is called through signatures, and none covers the main graph")


class Float16Runner(GpuRunner):
    """As phones compute, unless the application asks for float32."""

    in_float16 = True


_IN_FLOAT16 = Runtime(
    "gpu", GpuRunner.installation, Float16Runner, Arithmetic.FLOAT16, max_work=MAX_WORK
)
RUNTIME = Runtime(
    "gpu",
    GpuRunner.installation,
    GpuRunner,
    Arithmetic.OWN_ROUNDING,
    max_work=MAX_WORK,
    other_modes=[_IN_FLOAT16],
)


def run(path: str, in_float16: bool, calls: Sequence[Call], reset_state: bool) -> Iterator[Outputs]:
    """In the child."""
    compiled = None
    for key, arrays in calls:
        if compiled is None or reset_state:
            compiled = _compiled(path, in_float16)
        yield _call(compiled, key, arrays)


@cache
def _environment() -> Any:
    """One for all models, since opening the device takes longer than a small model does."""
    from ai_edge_litert.environment import Environment

    return Environment.create()


def _compiled(path: str, in_float16: bool) -> Any:
    from ai_edge_litert import compiled_model as litert

    # With the CPU allowed too, it would take whatever the GPU refuses, and say nothing.
    precision = litert.GpuOptions(enforce_f32=not in_float16)
    options = litert.Options(litert.HardwareAccelerator.GPU, gpu_options=precision)
    return litert.CompiledModel.from_file(path, environment=_environment(), options=options)


def _call(compiled: Any, key: str | None, arrays: dict[Any, Array]) -> Outputs:
    index = 0 if key is None else compiled.get_signature_index(key)
    names = compiled.get_signature_by_index(index)
    inputs, outputs = compiled.create_input_buffers(index), compiled.create_output_buffers(index)
    for position, buffer in enumerate(inputs):
        _write(buffer, arrays[position if key is None else names["inputs"][position]])
    compiled.run_by_index(index, inputs, outputs)
    return dict(zip(range(len(outputs)) if key is None else names["outputs"], map(_read, outputs)))


def _write(buffer: Any, array: Array) -> None:
    """As bytes, here and in `_read`, since the Python wrapper lacks some types."""
    shape = buffer.get_tensor_details()["shape"]
    if math.prod(shape) != array.size:
        raise ValueError(f"it is compiled for an input of {list(shape)}, not {list(array.shape)}")
    buffer.write(np.frombuffer(array.tobytes(), np.uint8))


def _read(buffer: Any) -> Array:
    details = buffer.get_tensor_details()
    dtype, shape = np.dtype(details["dtype"]), details["shape"]
    stored = buffer.read(math.prod(shape) * dtype.itemsize, np.uint8)
    return np.asarray(stored.view(dtype).reshape(shape))
