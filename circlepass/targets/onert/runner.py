"""Runs a model in onert, Samsung's runtime. It crashes on some models, so it gets a child."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from circlepass.formats import write_model
from circlepass.ir import Array, Model, Shape, Value
from circlepass.validate.runner import Call, Outputs
from circlepass.validate.sandbox import RunError, Sandbox

_child = Sandbox()


@contextmanager
def loaded(model: Model) -> Iterator[OnertModel]:
    with tempfile.TemporaryDirectory(prefix="circlepass-") as folder:
        yield OnertModel(model, Path(folder))


class OnertModel:
    """A model, written to `folder` in its own format, that takes the calls that LiteRT takes."""

    def __init__(self, model: Model, folder: Path) -> None:
        self.model = model
        self.path = folder / f"onert.{model.format}"  # onert goes by the ending
        write_model(model, self.path)

    def run(
        self, calls: Sequence[Call], delegated: bool, seconds: float, reset_state: bool
    ) -> Sequence[Outputs | RunError]:
        try:
            return self.outputs(calls, seconds, reset_state) if calls else []
        except RunError as error:
            return [error] * len(calls)

    def outputs(
        self, calls: Sequence[Call], seconds: float, reset_state: bool = False
    ) -> list[Outputs]:
        """Make the calls in a row. Raises RunError if onert refuses, crashes or hangs."""
        main = self.model.main
        slots = [self._slots(key) for key, _ in calls]
        feeds = [
            [arrays[inputs[value]] for value in main.inputs]
            for (_, arrays), (inputs, _) in zip(calls, slots)
        ]
        results = _child.call(
            f"{__name__}:run_in_child", str(self.path), feeds, reset_state, seconds=seconds
        )
        return [
            {slot: arrays[main.outputs.index(value)] for slot, value in outputs.items()}
            for arrays, (_, outputs) in zip(results, slots)
        ]

    def _slots(self, key: str | None) -> tuple[dict[Value, Any], dict[Any, Value]]:
        """How a call names each input, and which tensor each of its outputs is."""
        main = self.model.main
        if key is None:
            return {value: i for i, value in enumerate(main.inputs)}, dict(enumerate(main.outputs))
        signature = next(each for each in self.model.signatures if each.key == key)
        inputs, outputs = {v: name for name, v in signature.inputs}, dict(signature.outputs)
        if set(inputs) != set(main.inputs) or not set(outputs.values()) <= set(main.outputs):
            raise RunError(f"onert runs only the main graph, and not the signature '{key}'")
        return inputs, outputs


def run_in_child(path: str, feeds: list[list[Array]], reset_state: bool) -> list[list[Array]]:
    """onert's errors hold only a status. It prints the cause, which goes nowhere in the child."""
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        os.dup2(printed.fileno(), 2)
        try:
            return _results(path, feeds, reset_state)
        except Exception as error:
            printed.seek(0)
            raise RuntimeError(" ".join(printed.read().split()) or str(error)) from None


def _results(path: str, feeds: list[list[Array]], reset_state: bool) -> list[list[Array]]:
    session, shapes, results = None, None, []
    for arrays in feeds:
        if session is None or reset_state or shapes != [array.shape for array in arrays]:
            shapes = [array.shape for array in arrays]
            session = _prepared(path, shapes)
        held = [np.array(array, order="C") for array in arrays]  # onert keeps only their addresses
        for position, array in enumerate(held):
            session.set_input(position, array)
        session.run()
        results.append([np.array(session.get_output(i)) for i in range(session.output_size())])
    return results


def _prepared(path: str, shapes: list[Shape]) -> Any:
    """A native session. The wheel's wrapper of it fails on uint8 inputs and on scalars."""
    from onert.native import libnnfw_api_pybind as native

    session = native.infer.nnfw_session(path, "cpu")
    for position, shape in enumerate(shapes):
        info = session.input_tensorinfo(position)
        if tuple(info.dims[: info.rank]) != shape:
            info.dims = list(shape)
            session.set_input_tensorinfo(position, info)
    session.set_prepare_config(native.prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    session.prepare()
    return session
