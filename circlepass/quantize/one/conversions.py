"""The jobs of one-quantize that need no ranges. Each gives a changed copy."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from circlepass.analysis.linear import Layer
from circlepass.errors import UsageError
from circlepass.ir import Graph, Model, Quantization, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.quantization import grid_of, requantized, with_scales
from circlepass.ops.table import CONVOLUTIONS
from circlepass.quantize.weights import table_of
from circlepass.surgery.names import find_tensor


def with_quantized_weights(model: Model, dtype: str) -> Model:
    """Symmetric, with a scale for each channel. All else stays in floats."""
    copy, made = copy_model(model), dict[object, Value]()
    for graph in copy.graphs():
        for node in (n for n in graph.nodes if n.op in CONVOLUTIONS | {"FULLY_CONNECTED"}):
            if (table := table_of(node)) is not None and table.array is not None:
                axis = Layer(node).unit_axis
                like = table.type._replace(dtype=dtype, quant=Quantization((1, 1), (0, 0), axis))
                new = made.get((table, axis)) or requantized(table.array, like)
                new.name, made[table, axis] = table.name, new
                graph.set_input(node, 1, new)
    if not made:
        raise UsageError(f"{model.label}: it has no layer with float weights")
    return copy


def in_uint8(model: Model) -> Model:
    """Each int8 tensor and its zero points move up by 128, which is exact."""
    copy = copy_model(model)
    signed = [
        (g, v) for g in copy.graphs() for v in g.values() if v.type.quant and v.type.dtype == "INT8"
    ]
    if not signed:
        raise UsageError(f"{model.label}: it has no int8 tensor")
    for graph, value in signed:
        _shift(graph, value)
    return copy


def _shift(graph: Graph, value: Value) -> None:
    assert value.type.quant is not None
    quant = value.type.quant._replace(
        zero_point=tuple(z + 128 for z in value.type.quant.zero_point)
    )
    if value.array is None:
        graph.retype(value, value.type._replace(dtype="UINT8", quant=quant))
    else:
        graph.redirect(value, Value.constant(value.array.view(np.uint8) ^ 128, value.name, quant))


def with_forced(model: Model, settings: Iterable[tuple[str, float, int]]) -> Model:
    """Each named tensor gets a scale and a zero point. A constant's integers stay as they are."""
    copy = copy_model(model)
    for name, scale, zero_point in settings:
        value = _quantised(copy, name)
        tensor = value.type._replace(quant=with_scales([scale], zero_point))
        grid = grid_of(tensor)
        if grid is None or not grid.least <= zero_point <= grid.most:
            raise UsageError(
                f"'{name}' of {value.type} cannot have the scale {scale:g} at {zero_point}"
            )
        copy.main.retype(value, tensor)
    return copy


def with_copied(model: Model, pairs: Iterable[tuple[str, str]]) -> Model:
    copy = copy_model(model)
    for source, target in ((_quantised(copy, a), _quantised(copy, b)) for a, b in pairs):
        if source.type.dtype != target.type.dtype or source.type.has_many_scales:
            raise UsageError(f"the scales of '{source.name}' do not fit '{target.name}'")
        copy.main.retype(target, target.type._replace(quant=source.type.quant))
    return copy


def _quantised(model: Model, name: str) -> Value:
    value = find_tensor(model, model.main, name)
    if not value.type.is_quantized:
        raise UsageError(f"{model.label}: '{name}' is not quantised")
    return value
