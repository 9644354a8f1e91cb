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
    count, batch = len(data or ()), _batch(model)
    if labels is not None and len(labels) not in (count, count * batch):
        samples = f"{count:,} samples" + f" of {batch} rows" * (batch > 1)
        raise UsageError(f"--labels: {len(labels):,} classes for {samples}")
    return data


def _batch(model: Model) -> int:
    return max([1, *(value.shape[0] for value in model.main.inputs[:1] if value.type.rank > 1)])


def compare_classes(a: Model, b: Model, data: Dataset, labels: Array | None) -> TopOne | None:
    """On the samples that are held for the verdict."""
    outputs = ((found for _, found in run(each, data.calls(data.held), True)) for each in (a, b))
    held = None if labels is None else labels.reshape(len(data), -1)[data.held].ravel()
    with needing_it_to_run(a):
        return top_one(zip(*outputs), held)


def add_accuracy(candidate: Candidate, settings: Settings) -> None:
    original, result, _ = candidate.comparable()
    if data := labelled(original, settings):
        candidate.report.top_one = compare_classes(original, result, data, settings.labels)
