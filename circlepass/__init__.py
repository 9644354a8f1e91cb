"""Rewrite TFLite and Circle models, and check that they still compute the same thing.

What `__all__` names is public; the rest is not.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from circlepass.errors import (
    CirclepassError,
    CirclepassWarning,
    DoesNotFitError,
    EditError,
    ModelError,
    NotValidatedError,
    OutputsDifferError,
    PluginError,
    UsageError,
)
from circlepass.version import __version__

if TYPE_CHECKING:
    from circlepass.api.commands import Result, check, compare, firmware, optimize
    from circlepass.api.model import Model, Signature, load, real_values
    from circlepass.api.surgery import extract, io, merge
    from circlepass.ir import Graph, Node, Quantization, TensorType, Value
    from circlepass.report.check import Check
    from circlepass.report.summary import Report
    from circlepass.rewrite import Term, const, op, optional, require, rule
    from circlepass.surgery.edit import Edit
    from circlepass.targets.target import Limit, Target
    from circlepass.validate.verdict import Comparison

__all__ = [
    "Check",
    "CirclepassError",
    "CirclepassWarning",
    "Comparison",
    "DoesNotFitError",
    "Edit",
    "EditError",
    "Graph",
    "Limit",
    "Model",
    "ModelError",
    "Node",
    "NotValidatedError",
    "OutputsDifferError",
    "PluginError",
    "Quantization",
    "Report",
    "Result",
    "Signature",
    "Target",
    "TensorType",
    "Term",
    "UsageError",
    "Value",
    "__version__",
    "check",
    "compare",
    "const",
    "extract",
    "firmware",
    "io",
    "load",
    "merge",
    "op",
    "optimize",
    "optional",
    "real_values",
    "require",
    "rule",
]

# Imported on first use, so that the command starts without NumPy where it can.
_HOMES = {
    "api.commands": ("Result", "check", "compare", "firmware", "optimize"),
    "api.model": ("Model", "Signature", "load", "real_values"),
    "api.surgery": ("extract", "io", "merge"),
    "ir": ("Graph", "Node", "Quantization", "TensorType", "Value"),
    "report.check": ("Check",),
    "report.summary": ("Report",),
    "rewrite": ("Term", "const", "op", "optional", "require", "rule"),
    "surgery.edit": ("Edit",),
    "targets.target": ("Limit", "Target"),
    "validate.verdict": ("Comparison",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"circlepass.{module}"), name)
    raise AttributeError(f"module 'circlepass' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
