"""A report as a file. The page is made from the same data that the JSON holds."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from circlepass.errors import UsageError
from circlepass.formats.files import atomic_output, check_writable, source_file
from circlepass.report.page import page
from circlepass.report.sketch import Example, Sketch
from circlepass.report.summary import Report, Summary
from circlepass.validate.measure import Difference
from circlepass.validate.verdict import Comparison, Coverage, DeviceRun, Fault
from circlepass.version import __version__

VERSION = 1  # of the layout: it rises only if a field goes or changes its meaning

Data = dict[str, Any]


def check_report_path(path: str) -> None:
    if Path(path).suffix.lower() not in (".json", ".html", ".htm"):
        raise UsageError(f"{path}: the name of a report must end in .json or .html")
    check_writable(path)


@contextmanager
def data_written(data: Data, path: str) -> Iterator[None]:
    """The report is on the disk when the block starts, and takes its name if that ends well."""
    text = _text(data, is_json=Path(path).suffix.lower() == ".json")
    with atomic_output(path, source_file(data["model"])) as file:  # it holds names from the model
        file.write(text.encode("utf-8", "backslashreplace"))
        file.flush()
        yield


def report_text(report: Report, output: str | None, is_json: bool) -> str:
    return _text(report_data(report, output), is_json)


def _text(data: Data, is_json: bool) -> str:
    return json.dumps(data, indent=2, allow_nan=False) + "\n" if is_json else page(data)


def bundle_data(label: str, reports: list[Report], output: str | None) -> Data:
    models = [report_data(report, output) for report in reports]
    return {
        "version": VERSION,
        "circlepass": __version__,
        "model": label,
        "output": output,
        "models": models,
    }


def report_data(report: Report, output: str | None) -> Data:
    return {
        "version": VERSION,
        "circlepass": __version__,
        "model": report.model,
        "output": output,
        "target": report.target,
        "options": report.options,
        "before": _summary(report.before),
        "after": _summary(report.after),
        "memory": report.memory and report.memory.data(),
        "notes": report.notes,
        "passes": [
            {"name": name, "rewrites": count, "example": _example(report.examples.get(name))}
            for name, count in report.applied.items()
        ],
        "idle_passes": [{"name": name, "reason": why} for name, why in report.idle().items()],
        "near_misses": [
            {"pass": miss.pass_name, "operator": miss.operator, "reason": miss.reason}
            for miss in report.near_misses
        ],
        "quantization": report.quantized and report.quantized.data(),
        "top_1": report.top_one and report.top_one._asdict(),
        "warnings": report.warnings,
        "refusals": report.refusals,
        "validation": comparison_data(report.validation),
    }


def _summary(summary: Summary) -> Data:
    return {
        "operators": dict(sorted(summary.operators.items())),
        "bytes": summary.size,
        "min_runtime": summary.min_runtime,
    }


def _example(example: Example | None) -> Data | None:
    def side(sketch: Sketch) -> Data:
        return {"operators": sketch.operators, "boxes": [box._asdict() for box in sketch.boxes]}

    return None if example is None else {k: side(v) for k, v in example._asdict().items()}


def comparison_data(verdict: Comparison) -> Data:
    return {
        "status": verdict.status,
        "summary": str(verdict),
        "by_rewrite": verdict.by_rewrite,
        "samples": verdict.samples,
        "snr": _number(verdict.snr),
        "outputs": [{"name": name} | _error(error) for name, error in verdict.outputs.items()],
        "coverage": verdict.coverage and _coverage(verdict.coverage),
        "fault": verdict.fault and _fault(verdict.fault),
        "runs": [_run(each) for each in verdict.runs],
    }


def _run(run: DeviceRun) -> Data:
    return {
        "runtime": run.runtime,
        "outcome": run.outcome.value,
        "float16": run.is_float16,
        "snr": _number(run.snr),
        "summary": str(run),
    }


def _number(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None


def _error(difference: Difference) -> Data:
    return {
        "error": _number(difference.error),
        "allowed": _number(difference.allowed),
        "unit": difference.unit,
        "within_tolerance": difference.severity <= 1,
        "summary": str(difference),
    }


def _coverage(coverage: Coverage) -> Data:
    return {
        "checked": dict(coverage.checked),
        "unchecked": [
            {"pass": name, "rewrites": count, "reason": reason}
            for (name, reason), count in coverage.unchecked.items()
        ],
        "cases": coverage.cases,
        "worst": coverage.worst and _error(coverage.worst),
    }


def _fault(fault: Fault) -> Data:
    return {
        "pass": fault.pass_name,
        "operator": fault.operator or None,
        "tensor": fault.tensor or None,
        "problem": fault.problem,
    }
