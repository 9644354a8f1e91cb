"""Measures what a model costs on a microcontroller, for `check` and the report."""

from __future__ import annotations

from circlepass.formats.tensors import planned_shape
from circlepass.formats.writer import model_pieces
from circlepass.ir import Model
from circlepass.memory.kernels import multiplications
from circlepass.memory.lifetimes import Timeline, byte_size
from circlepass.memory.plan import stored_plan, used_bytes
from circlepass.report.memory import Footprint, LiveTensor
from circlepass.targets import find_target
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.target import Target

MAX_PEAK_TENSORS = 8


def is_target(target: str | Target | None, name: str) -> bool:
    return target is not None and find_target(target).title == find_target(name).title


def runs_on_micro(model: Model) -> bool:
    return model.format == "tflite" and find_target("micro").takes(model)


def micro_footprint(model: Model) -> Footprint:
    size, is_measured = arena_of(model)
    if is_measured or runs_on_micro(model):
        return footprint(model, size, "measured" if is_measured else "estimate")
    return footprint(model, None, None)


def footprint(model: Model, arena: int | None, source: str | None) -> Footprint:
    timeline, plan = Timeline.of(model), stored_plan(model)
    in_use = used_bytes(timeline, plan or {})
    steps = [now for now, node in enumerate(timeline.steps) if node]
    peak = max(steps, key=in_use.__getitem__, default=0)
    tensors = [
        LiveTensor(v.name, str(v.type._replace(shape=planned_shape(v), quant=None)), byte_size(v))
        for v, span in timeline.spans.items()
        if span.first <= peak <= span.last
    ]
    is_as_read = model.stored is not None and not model.edited
    pieces = [model.stored.whole] if is_as_read else model_pieces(model, model.format)
    return Footprint(
        arena,
        source,
        sum(map(len, pieces)),
        multiplications(model.main.nodes),
        [in_use[now] for now in steps],
        str(timeline.steps[peak]) if steps else None,
        sorted(tensors, key=lambda each: -each.bytes)[:MAX_PEAK_TENSORS],
    )
