"""The method of `MicroMutableOpResolver` that registers each operator."""

from __future__ import annotations

from circlepass.ir import Model, Node

# Those that are not the operator's name in camel case.
_IRREGULAR = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "TFLM_DECODE": "Decode",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "ethos-u": "EthosU",
}


def registrations(model: Model) -> list[str]:
    """Of a model that TFLite Micro takes."""
    return sorted({f"Add{_method(node)}" for node in model.nodes()})


def _method(node: Node) -> str:
    name: str = node.options["custom_code"] if node.op == "CUSTOM" else node.op
    if name.startswith("Signal"):
        return name.removeprefix("Signal")
    return _IRREGULAR.get(name) or name.title().replace("_", "")


def resource_variables(model: Model) -> int:
    handles = (node.options for node in model.nodes() if node.op == "VAR_HANDLE")
    return len({(each.get("container") or "", each.get("shared_name")) for each in handles})
