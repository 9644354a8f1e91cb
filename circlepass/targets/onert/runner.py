"""Runs a model in onert, Samsung's runtime. It crashes on some models, so it gets a child."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from circlepass.ir import Shape
from circlepass.validate.file_runner import Arrays, FileRunner
from circlepass.validate.installation import Installation
from circlepass.validate.runner import Runtime
from circlepass.validate.sandbox import RunError

FATAL = "UNIDIRECTIONAL_SEQUENCE_LSTM"  # in every form, unlike those that it refuses


class OnertRunner(FileRunner):
    installation = Installation("onert", ["onert"])
    reads_circle = True

    def compile(self, seconds: float) -> None:
        if any(node.op == FATAL for node in self.model.nodes()):
            raise RunError(f"its kernel for {FATAL} would crash")
        super().compile(seconds)

    def results(self, feeds: list[Arrays], seconds: float, reset_state: bool) -> list[Arrays]:
        return self.in_child(f"{__name__}:run", str(self.path), feeds, reset_state, seconds=seconds)


RUNTIME = Runtime("onert", OnertRunner.installation, OnertRunner, resizes=True)


def run(path: str, feeds: list[Arrays], reset_state: bool) -> Iterator[Arrays]:
    """In the child."""
    session, shapes = None, None
    for arrays in feeds:
        if session is None or reset_state or shapes != [array.shape for array in arrays]:
            shapes = [array.shape for array in arrays]
            session = _prepared(path, shapes)
        held = [np.array(array, order="C") for array in arrays]  # onert keeps only their addresses
        for position, array in enumerate(held):
            session.set_input(position, array)
        session.run()
        yield [np.array(session.get_output(i)) for i in range(session.output_size())]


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
