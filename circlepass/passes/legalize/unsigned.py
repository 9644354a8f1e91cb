"""Operators of the old uint8 scheme, in the int8 one that newer kernels take."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.ir import Node, TensorType, Value
from circlepass.ops.constants import real_values
from circlepass.ops.integers import RULES
from circlepass.ops.quantization import balanced, grid_of, quantized, with_scales
from circlepass.ops.table import JOINS, VIEWS
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied

_KERNELS = RULES.keys() - {"WHILE", "IF", "READ_VARIABLE", "ASSIGN_VARIABLE"}


@rule(lambda act: any_activation(frozenset(_KERNELS), act), quantized=True, approximate=True)
def uint8_to_int8(node: Node) -> Operand:
    """Compute a quantised uint8 operator in int8. The model's inputs and outputs keep their type.

    Zero points move by 128, which is exact. A layer's weights must be symmetric in int8, so a
    channel that reaches beyond 127 steps from zero is rounded to a coarser scale of its own.
    """
    unsigned = [v for v in (*node.operands, *node.outputs) if v.type.dtype == "UINT8"]
    require(any(not value.is_constant for value in unsigned), "it does not compute in uint8")
    require(all(grid_of(value.type) for value in unsigned), "a tensor has not exactly one scale")
    types = [_signed(value.type) for value in node.outputs]
    if fixed := RULES[node.op].result(types[0].dtype):  # only the uint8 kernel takes another scale
        types[0] = types[0]._replace(quant=fixed)
    operands = {value: _shifted(value) for value in node.operands if value in unsigned}
    if node.op in LAYERS:
        operands |= _symmetric(Layer(node))
    if node.op in JOINS:  # only the uint8 kernel rescales
        operands = {value: _at_scale_of(each, types[0]) for value, each in operands.items()}
    term = reapplied(node, *(value and operands.get(value, value) for value in node.inputs))
    return [
        op.QUANTIZE(result).typed(value.type) if value in unsigned else result
        for value, result in zip(node.outputs, term.typed(*types).results())
    ]


def _signed(tensor: TensorType) -> TensorType:
    if tensor.dtype != "UINT8" or tensor.quant is None:
        return tensor
    quant = with_scales(tensor.quant.scale, tensor.quant.zero_point[0] - 128)
    return tensor._replace(dtype="INT8", quant=quant)


def _shifted(value: Value) -> Operand:
    tensor, conversion = _signed(value.type), value.made_by("QUANTIZE")
    if value.array is not None:
        return Value.constant((value.array ^ 128).view(np.int8), value.name, tensor.quant)
    if conversion is not None and conversion.input(0).type == tensor:
        return conversion.input(0)
    if (view := value.made_by(*VIEWS)) and view.input(0).made_by("QUANTIZE"):
        return reapplied(view, _shifted(view.input(0)), *view.inputs[1:]).typed(tensor)
    return op.QUANTIZE(value).typed(tensor)


def _at_scale_of(x: Operand, like: TensorType) -> Operand:
    is_alike = x.type.quant == like.quant
    return x if is_alike else op.QUANTIZE(x).typed(x.type._replace(quant=like.quant))


def _symmetric(layer: Layer) -> dict[Value, Operand]:
    """Its weights and its bias. A channel that fits keeps the old scale, and so its numbers."""
    require(layer.has_usual_layout, "its weights are shuffled")
    weights = known(real_values(layer.weights), "its weights are not constant")
    x, old = (known(grid_of(v.type), "it is not quantised") for v in (layer.x, layer.weights))
    by_unit = np.moveaxis(weights, layer.unit_axis, 0)
    rows = by_unit.reshape(layer.units, -1)
    scales = np.maximum(np.abs(rows).max(1) / 127, old.step)
    steps = np.moveaxis(balanced(rows / scales[:, None]).reshape(by_unit.shape), 0, layer.unit_axis)
    quant = with_scales(scales)._replace(axis=layer.unit_axis * (layer.units > 1))
    found: dict[Value, Operand] = {layer.weights: Value.constant(steps, layer.weights.name, quant)}
    if layer.bias is not None:  # the kernel takes its scale for the product of the other two
        real = known(layer.bias.array, "its bias is not constant").ravel() * (x.step * old.step)
        found[layer.bias] = quantized(real, "INT32", with_scales(x.step * scales))
    return found
