"""Drives Qualcomm's libraries. Only the child process, which has their wheels, calls this.

LiteRT's wheel holds the compiler's plug-in. The `onnxruntime-qnn` wheel holds the compiler itself,
and an emulator of the NPU that ONNX Runtime can hand compiled code to.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import signal
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlepass.ir import Array, Shape

SOC = "SM8650"  # Snapdragon 8 Gen 3
EMULATED_SOC = {"soc_model": "57", "htp_arch": "75"}  # the same, in Qualcomm's numbers
PR_SET_PDEATHSIG = 1


class Code(NamedTuple):
    """Where a compiled file holds one partition."""

    path: str
    graph: str
    offset: int
    size: int


class Port(NamedTuple):
    name: str
    dtype: Any
    shape: Shape


def compile_file(source: str, result: str) -> Iterator[None]:
    litert, qnn = _folder("ai_edge_litert"), _folder("onnxruntime_qnn")
    # The plug-in does not load without the library of a back end that it never calls here.
    stand_in = Path(result).with_name("libQnnLpai.so")
    stand_in.symlink_to(qnn / "libQnnSaver.so")
    flags = {
        "cmd": "apply",
        "model": source,
        "o": result,
        "err": "--",
        "libs": litert / "vendors" / "qualcomm" / "compiler",
        "soc_manufacturer": "Qualcomm",
        "soc_model": SOC,
        "qualcomm_log_level": "error",
    }
    status = subprocess.run(
        [litert / "tools" / "apply_plugin_main", *(f"--{k}={v}" for k, v in flags.items())],
        stdin=subprocess.DEVNULL,
        cwd=stand_in.parent,
        env=os.environ | {"LD_LIBRARY_PATH": f"{qnn}:{stand_in.parent}:{litert}"},
        preexec_fn=_end_with_parent,
    ).returncode
    if status == -signal.SIGKILL:
        raise MemoryError
    if status:
        how = (
            f"crashed ({signal.strsignal(-status)})"
            if status < 0
            else "takes no operator of it, or failed"
        )
        raise RuntimeError(f"the compiler {how}")
    yield


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is missing")
    return Path(spec.origin).parent


def _end_with_parent() -> None:
    """A time limit kills this process's parent, and knows nothing of the compiler."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def emulate(
    code: Code, inputs: list[Port], outputs: list[Port], feeds: list[list[Array]]
) -> Iterator[list[Array]]:
    import onnxruntime

    session = onnxruntime.InferenceSession(_wrapped(code, inputs, outputs), _on_emulator())
    for arrays in feeds:
        given = {p.name: np.ascontiguousarray(a).reshape(_dims(p)) for p, a in zip(inputs, arrays)}
        yield [array.reshape(p.shape) for p, array in zip(outputs, session.run(None, given))]


def _dims(port: Port) -> Shape:
    return port.shape or (1,)  # the NPU has no scalars


def _wrapped(code: Code, inputs: list[Port], outputs: list[Port]) -> bytes:
    """An ONNX model whose one node holds the compiled code."""
    from onnx import helper

    with open(code.path, "rb") as file:
        file.seek(code.offset)
        content = file.read(code.size)
    names = [[port.name for port in side] for side in (inputs, outputs)]
    settings = {"source": "Qnn", "embed_mode": 1, "main_context": 1, "ep_cache_context": content}
    node = helper.make_node("EPContext", *names, code.graph, domain="com.microsoft", **settings)

    def declared(port: Port) -> Any:
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
        return helper.make_tensor_value_info(port.name, dtype, _dims(port))

    graph = helper.make_graph([node], "main", [*map(declared, inputs)], [*map(declared, outputs)])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(node.domain, 1)]
    return bytes(helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString())


@cache
def _on_emulator() -> Any:
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == qnn.get_ep_name()]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors
    options.add_provider_for_devices(
        devices, {"backend_path": qnn.get_qnn_htp_path(), **EMULATED_SOC}
    )
    return options
