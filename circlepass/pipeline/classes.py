"""How often the result names the class that the original does, or that the user's labels do."""

from __future__ import annotations

from circlepass.errors import UsageError
from circlepass.ir import Array, Model
from circlepass.pipeline.device import Candidate
from circlepass.pipeline.settings import Settings
from circlepass.quantize.dataset import Dataset
from circlepass.quantize.running import run
from circlepass.quantize.stage import needing_it_to_run
from circlepass.validate.labels import TopOne, top_one


def labelled(model: Model, settings: Settings) -> Dataset | None:
    """The user's samples, if there are any. Raises UsageError unless each has its label."""
    given, labels = settings.comparison.inputs, settings.labels
    data = Dataset(model, given, settings.progress) if given else None
    if labels is not None and len(labels) != len(data or ()):
        raise UsageError(f"--labels: {len(labels):,} classes for {len(data or ()):,} samples")
    return data


def compare_classes(a: Model, b: Model, data: Dataset, labels: Array | None) -> TopOne | None:
    """On the samples that are held for the verdict."""
    outputs = ((found for _, found in run(each, data.calls(data.held), True)) for each in (a, b))
    with needing_it_to_run(a):
        return top_one(zip(*outputs), None if labels is None else labels[data.held])


def add_accuracy(candidate: Candidate, settings: Settings) -> None:
    original, result, _ = candidate.comparable()
    if data := labelled(original, settings):
        candidate.report.top_one = compare_classes(original, result, data, settings.labels)
