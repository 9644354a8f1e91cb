"""Stores a user's numbers as the tensor that they replace is stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from circlepass.ir import Array, Graph, Node, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.constants import real_values, stored_constant
from circlepass.ops.quantization import quantized, requantized, stored_as, with_scales
from circlepass.ops.table import ARITHMETIC, LINEAR, PRODUCTS, position_of
from circlepass.passes.fold.constants import folded
from circlepass.rewrite import Declined, Operand, known, op, require
from circlepass.rewrite.build import Builder
from circlepass.rewrite.terms import leaves


def constant_for(old: Value, numbers: Any) -> Operand:
    """Floats are real numbers, and integers are stored ones. One number fills the tensor."""
    array = np.asarray(numbers)
    is_numbers = array.dtype.kind in "biufc" or array.dtype.name.upper() == old.type.dtype
    require(is_numbers, f"a {type(numbers).__name__} is no array of numbers, value or term")
    is_real = array.dtype.kind != "c" or "COMPLEX" in old.type.dtype
    require(is_real, f"complex numbers do not fit {old.type.dtype.lower()}")
    if array.ndim == 0 and old.type.is_static:
        array = np.full(old.shape, array)
    stored = stored_constant(old)
    if stored is not old and not stored.type.sparsity:
        return op.DEQUANTIZE(_stored(stored, array.astype(np.float32)))
    return _stored(old, array)


def numbers_of(term: Operand) -> Array | None:
    """The real numbers of a term that reads only constants, if they can be worked out."""
    if not all(value.is_constant for value in leaves([term])):
        return None
    builder, results = Builder(), dict[Value | None, Value]()
    (result,) = builder.values([term])
    try:
        for node in builder.nodes:
            node.inputs = [results.get(value, value) for value in node.inputs]
            results.update(zip(node.outputs, folded(node)))
    except Declined:
        return None
    return real_values(results.get(result, result))


def _stored(old: Value, array: Array) -> Value:
    quant = old.type.quant
    if quant is None or not old.type.is_quantized:
        return stored_as(array, old.type.dtype, None)
    if array.dtype.kind != "f":
        fits = quant.per_tensor or array.shape == old.shape
        require(fits, f"the scales of {old.type} do not fit stored numbers of another shape")
        return stored_as(array, old.type.dtype, quant)
    require(np.isfinite(array).all(), "NaN and infinity cannot be quantised")
    if old.uses and all(_is_bias(*use) for use in old.uses):
        return Value.constant(array.astype(np.float32))  # see `rescale_bias`
    if old.is_constant and all(map(_takes_any_scale, old.users)):
        return requantized(array, old.type)
    return quantized(array, old.type.dtype, quant)


def _is_bias(node: Node, position: int) -> bool:
    return node.op in LINEAR and position == position_of(node.op, "bias")


def _takes_any_scale(node: Node) -> bool:
    gives_floats = bool(node.outputs) and node.output.type.is_float
    return gives_floats or node.op in PRODUCTS | ARITHMETIC | {"PRELU", "SQUARED_DIFFERENCE"}


def rescale_bias(graph: Graph, layer: Node, was: Node) -> None:
    """Integer kernels take a bias to have the scale of the input times that of the weights."""
    at = position_of(layer.op, "bias")
    x, weights, old_x, old_weights = (
        node.input(position_of(node.op, name)).type.quant
        for node in (layer, was)
        for name in ("x", "weights")
    )
    bias, data = layer.optional_input(at), layer.input(position_of(layer.op, "x")).type
    if bias is None or x is None or weights is None or not data.is_quantized:
        return
    old_scales = old_x and old_x.scale, old_weights and old_weights.scale
    if (x.scale, weights.scale) == old_scales and not bias.type.is_float:
        return
    real = known(real_values(bias), f"the bias of {layer} is computed, so it cannot be rescaled")
    old = was.optional_input(at)
    dtype = old.type.dtype if old and old.type.dtype in NUMPY_DTYPES else ""
    dtype = dtype if "INT" in dtype else "INT64" if data.dtype == "INT16" else "INT32"
    try:
        new = quantized(real, dtype, with_scales(x.scale[0] * np.array(weights.scale)))
    except ValueError as error:
        raise ValueError(f"the bias of {layer}: {error}") from None
    new.name = bias.name if len(bias.uses) == 1 else None
    graph.set_input(layer, at, new)
