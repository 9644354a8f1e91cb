"""Measures tensors inside a model, on the user's samples or else on generated ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from circlepass.errors import CirclepassError
from circlepass.ir import Array, Model, Value
from circlepass.ir.copy import copy_model
from circlepass.rewrite import Operand, op
from circlepass.rewrite.build import add_term
from circlepass.validate import inputs, traits
from circlepass.validate.entries import shared_entries
from circlepass.validate.runnable import ScratchError, runnable
from circlepass.validate.samples import user_samples
from circlepass.validate.sandbox import RunError
from circlepass.validate.trial import BASE_SECONDS, BYTES_PER_SECOND, CompareSettings

MAX_WORK = 1 << 33  # elements that all calls together read


def largest(
    model: Model,
    how: CompareSettings,
    values: Sequence[Value],
    statistic: Callable[[Value], Operand],
) -> dict[Value, float]:
    """The largest element of `statistic(value)` over all samples, for floats of the main graph.

    Empty if LiteRT does not run the model; validation says why.
    """
    values = [value for value in values if value.type.dtype == "FLOAT32"]
    try:
        calls = [(None, feed) for feed in _feeds(model, how)]
        with runnable(_probe(model, values, statistic)) as probe:
            seconds = how.timeout or BASE_SECONDS + probe.size / BYTES_PER_SECOND
            outcomes = probe.run(calls, True, seconds, False)
    except (CirclepassError, ScratchError, inputs.NoInputsError):
        return {}
    rows = [[*each.values()] for each in outcomes if not isinstance(each, RunError)]
    peaks = np.fmax.reduce(np.array(rows), axis=0).tolist() if rows else []  # NaN is no size
    return dict(zip(values, peaks))


def _feeds(model: Model, how: CompareSettings) -> list[dict[int, Array]]:
    """By the position of each input of the main graph."""
    main, entries = model.main, shared_entries(model, model)
    samples = user_samples(how.inputs, entries)
    for entry in entries:
        if entry.graph is main and set(entry.inputs.values()) == set(main.inputs):
            calls = [each.calls[entry.key] for each in samples if entry.key in each.calls]
            calls = calls or inputs.generate(entry, inputs.SIZES[0], how.seed)
            place = {slot: main.inputs.index(value) for slot, value in entry.inputs.items()}
            most = max(1, MAX_WORK // max(traits.work(model), 1))
            return [{place[slot]: array for slot, array in call.items()} for call in calls[:most]]
    return []


def _probe(model: Model, values: Sequence[Value], statistic: Callable[[Value], Operand]) -> Model:
    """A copy whose outputs are one number for each of the values."""
    probe = copy_model(model)
    twins = dict(zip(_tensors(model), _tensors(probe), strict=True))
    terms = (op.REDUCE_MAX(op.RESHAPE(statistic(twins[value]), [-1]), [0]) for value in values)
    probe.main.set_outputs([add_term(probe.main, term) for term in terms])
    probe.signatures = []
    return probe


def _tensors(model: Model) -> list[Value]:
    return [*model.main.inputs, *(value for node in model.main.nodes for value in node.outputs)]
