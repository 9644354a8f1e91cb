"""Reads from a compiled model what an NPU's compiler left to the CPU."""

from __future__ import annotations

from collections import Counter

from circlepass.ir import Model
from circlepass.validate.runner import LeftOnCpuError

MAX_KINDS_SHOWN = 4


def require_all_on_npu(compiled: Model, npu_operator: str) -> None:
    """`npu_operator` is the custom operator that stands for each part on the NPU."""
    left = [node for node in compiled.nodes() if node.options.get("custom_code") != npu_operator]
    if left:
        counts = Counter(node.title for node in left).most_common()
        kinds = [f"{count} {title}" for title, count in counts[:MAX_KINDS_SHOWN]]
        listed = ", ".join(kinds) + " and others" * (len(counts) > MAX_KINDS_SHOWN)
        tensors = [node.outputs[0].name or "" for node in left if node.outputs]
        raise LeftOnCpuError(f"it leaves {listed} on the CPU", tensors)
