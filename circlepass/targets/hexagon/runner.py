"""Compiles a model for a Snapdragon's NPU as LiteRT does, and runs it in Qualcomm's emulator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from flatbuffers import flexbuffers

from circlepass.errors import ModelError
from circlepass.formats import read_model
from circlepass.formats.tensors import planned_shape
from circlepass.ir import Array, Graph, Model, Value
from circlepass.ir.copy import copy_model
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.targets.hexagon import toolchain
from circlepass.targets.placement import require_all_on_npu
from circlepass.validate import traits
from circlepass.validate.file_runner import FileRunner
from circlepass.validate.installation import Installation
from circlepass.validate.runner import Arithmetic, Call, Outputs, Runtime
from circlepass.validate.sandbox import RunError

PARTITION = "DISPATCH_OP"
# LiteRT 2.4 wants a newer Qualcomm library than any wheel holds.
REQUIREMENTS = ["ai-edge-litert==2.3.0", "onnxruntime-qnn==2.7.0", "onnx"]
_ROUTINE = re.compile("GraphHtpSettings option|validateOpConfig failed")
MAX_WORK = 1 << 26
SLOWEST_ELEMENTS_PER_SECOND = 20_000


class HexagonRunner(FileRunner):
    installation = Installation("hexagon", REQUIREMENTS, also_needs="Linux on x86-64")

    def __init__(self, model: Model) -> None:
        super().__init__(_with_named_ports(model))

    def compile(self, seconds: float) -> None:
        if not any(self.model.nodes()):  # the compiler fails where it has nothing to do
            self._compiled = self.model
            return
        self._compiled_path = self.folder / "compiled.tflite"
        request = str(self.path), str(self._compiled_path)
        self.in_child(f"{toolchain.__name__}:compile_file", *request, seconds=seconds)
        try:
            self._compiled = read_model(self._compiled_path.read_bytes())
        except ModelError:
            raise RunError("the compiler writes a damaged model") from None
        require_all_on_npu(self._compiled, PARTITION)
        if (count := max(map(len, self._compiled.entries))) > 1:
            raise RunError(f"it splits the model into {count} partitions")

    def run(
        self, calls: Sequence[Call], delegated: bool, seconds: float, reset_state: bool
    ) -> Sequence[Outputs | RunError]:
        """Each signature has a partition of its own, and the NPU keeps no state."""
        outcomes: list[Outputs | RunError] = []
        for key, group in groupby(calls, lambda call: call[0]):
            graph, inputs, outputs = self._entry(key)
            known = [{inputs[slot]: array for slot, array in feed.items()} for _, feed in group]
            try:
                self._compute(graph, known, seconds)
                outcomes += [{s: _array(v, each) for s, v in outputs.items()} for each in known]
            except RunError as error:
                outcomes += [error] * len(known)
        return outcomes

    def _entry(self, key: str | None) -> tuple[Graph, dict[Any, Value], dict[Any, Value]]:
        """The compiled graph, with its inputs and outputs as a call names them."""
        if key is None:
            main = self._compiled.main
            return main, dict(enumerate(main.inputs)), dict(enumerate(main.outputs))
        signature = next(each for each in self._compiled.signatures if each.key == key)
        return signature.graph, dict(signature.inputs), dict(signature.outputs)

    def _compute(self, graph: Graph, calls: list[dict[Value, Array]], seconds: float) -> None:
        """Add the partition's results to the inputs of each call."""
        seconds += traits.work(self.model) / SLOWEST_ELEMENTS_PER_SECOND
        for node in graph.nodes:
            where = flexbuffers.Loads(bytes(node.options["custom_options"]))
            span = where["bytecode_offset"], where["bytecode_size"]
            code = toolchain.Code(str(self._compiled_path), where["name"], *span)
            ports = [list(map(_port, side)) for side in (node.operands, node.outputs)]
            feeds = [[_array(value, known) for value in node.operands] for known in calls]
            found = self.in_child(
                f"{toolchain.__name__}:emulate", code, *ports, feeds, seconds=seconds
            )
            for known, arrays in zip(calls, found):
                known.update(zip(node.outputs, arrays))

    def cause(self, printed: str) -> str:
        """The first complaints that hold more than a line of the source."""
        errors = re.findall(r"(?m)(?:<E>|^ERROR: \[[^]]+\]) *(\S.*)", printed)
        telling = [line for line in dict.fromkeys(errors) if not _ROUTINE.search(line)]
        return "; ".join(telling[:2])


RUNTIME = Runtime(
    "hexagon", HexagonRunner.installation, HexagonRunner, Arithmetic.FLOAT16, max_work=MAX_WORK
)


def _with_named_ports(model: Model) -> Model:
    """A phone binds inputs and outputs by position, and the emulator by name."""

    def ports(model: Model) -> list[Value]:
        return [value for graph in model.entries for value in (*graph.inputs, *graph.outputs)]

    if all(value.name for value in ports(model)):
        return model
    model = copy_model(model)
    for position, value in enumerate(ports(model)):
        value.name = value.name or f"unnamed_port_{position}"
    return model


def _port(value: Value) -> toolchain.Port:
    name = re.sub(r"\W", "_", value.name or "", flags=re.ASCII)  # as the compiler spells it
    return toolchain.Port(name, NUMPY_DTYPES[value.type.dtype], planned_shape(value))


def _array(value: Value, known: dict[Value, Array]) -> Array:
    array = known.get(value, value.array)
    if array is None:
        raise RunError(f"nothing computes '{value.name}'")
    return array
