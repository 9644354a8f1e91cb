"""Runs a model in the TFLite interpreter. Only the sandbox's child calls this."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from circlepass.ir import Array
from circlepass.validate.runner import Call, Outputs


def preload() -> None:
    importlib.import_module("ai_edge_litert.interpreter")


def open_interpreter(source: str | bytes, delegated: bool, **options: Any) -> Any:
    """`delegated`: with XNNPACK, as users get it by default; else only the builtin kernels."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kind = OpResolverType.AUTO if delegated else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    model = {"model_path" if isinstance(source, str) else "model_content": source}
    return Interpreter(experimental_op_resolver_type=kind, **(model | {"num_threads": 1} | options))


def run(
    source: str | bytes,
    calls: Sequence[Call],
    delegated: bool,
    reset_state: bool = False,
    unshared: bool = False,
    dry: bool = False,
) -> Iterator[Outputs | Exception]:
    """Make the calls in a row on one interpreter, and give each one's outputs or its failure.

    `unshared`: no two tensors share memory. `dry`: only allocate, and give no outputs.
    """
    interpreter = None
    for key, inputs in calls:
        if interpreter is None or reset_state:
            interpreter = _for_many_calls(source, delegated, unshared)
        try:
            if dry:
                _allocate(interpreter, key, inputs)
                yield {}
            elif key is None:
                yield run_main(interpreter, inputs)
            else:  # a runner that stays alive would bar calls of the main graph
                yield interpreter.get_signature_runner(key)(**inputs)
        except Exception as error:
            yield error.with_traceback(None)


def _for_many_calls(source: str | bytes, delegated: bool, unshared: bool) -> Any:
    interpreter = open_interpreter(source, delegated, experimental_preserve_all_tensors=unshared)
    # Each signature runner would list all signatures again, which takes quadratic time.
    signatures = interpreter._get_full_signature_list()
    interpreter._get_full_signature_list = lambda: signatures
    return interpreter


def _allocate(interpreter: Any, key: str | None, inputs: dict[Any, Array]) -> None:
    if key is None:
        return set_inputs(interpreter, inputs)
    runner = interpreter.get_signature_runner(key)  # it has no public way to stop before it runs
    native, graph = runner._interpreter_wrapper, runner._subgraph_index
    for name, array in inputs.items():
        native.ResizeInputTensor(
            runner._inputs[name], np.array(array.shape, np.int32), False, graph
        )
    native.AllocateTensors(graph)


def set_inputs(interpreter: Any, inputs: dict[int, Array]) -> None:
    details = interpreter.get_input_details()
    for position, array in inputs.items():
        if tuple(details[position]["shape"]) != array.shape:
            interpreter.resize_tensor_input(
                details[position]["index"], np.array(array.shape, np.int32)
            )
    interpreter.allocate_tensors()
    for position, array in inputs.items():
        interpreter.set_tensor(details[position]["index"], array)


def run_main(interpreter: Any, inputs: dict[int, Array]) -> Outputs:
    set_inputs(interpreter, inputs)
    interpreter.invoke()
    return dict(
        enumerate(_read(interpreter, detail) for detail in interpreter.get_output_details())
    )


def _read(interpreter: Any, detail: dict[str, Any]) -> Array:
    if 0 in detail["shape"]:  # an empty tensor has no memory to read
        return np.zeros(detail["shape"], detail["dtype"])
    return np.asarray(interpreter.get_tensor(detail["index"]))
