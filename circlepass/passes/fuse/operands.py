"""Reading the constant operands of float operators. Each helper declines what does not fit."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.linear import Layer
from circlepass.ir import Array, Node, Value
from circlepass.ops.constants import real_values
from circlepass.passes.fuse.precision import as_float32
from circlepass.rewrite import Operand, known, op, require
from circlepass.rewrite.inline import altered
from circlepass.rewrite.terms import Apply


def floats(value: Value | None, role: str) -> Array:
    array = known(None if value is None else value.array, f"its {role} is not a plain constant")
    require(array.dtype == np.float32, f"its {role} is not float32")
    return array


def per_channel(value: Value, x: Value, role: str) -> Array:
    """A constant that varies only along the last axis of `x`, as one number for each channel."""
    array = floats(value, role)
    fits = x.type.rank >= max(array.ndim, 1) and x.shape[-1] > 0 and array.size in (1, x.shape[-1])
    require(fits and array.size == (array.shape or (1,))[-1], f"its {role} is not per channel")
    return np.broadcast_to(array.ravel(), x.shape[-1])


class FloatLayer(Layer):
    """A layer with float32 input and result, for rules that change its weights or its bias."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        is_float = self.x.type.dtype == node.output.type.dtype == "FLOAT32"
        require(is_float, "without the rounding between them it could move by over one step")
        is_usual = self.has_usual_layout and self.weights.type.size > 0
        require(is_usual, f"the weights of {node.op} have an unusual layout")

    def plain_bias(self) -> Array:
        role = f"the bias of {self.node.op}"
        array = known(real_values(self.bias or self.zero_bias()), f"{role} is not constant")
        require(array.size == self.units, f"{role} does not fit its weights")
        return array.ravel()

    def plain_weights(self) -> Array:
        array = self.weights.array if self.weights.type.dtype == "FLOAT32" else None
        return known(array, f"the weights of {self.node.op} are no plain float32 constant")

    def rebuilt(
        self,
        x: Operand = None,
        weights: Operand = None,
        bias: Array | None = None,
        activation: str | None = None,
    ) -> Apply:
        """The same operator with the given parts exchanged."""
        parts = {"x": x, "weights": weights, "bias": None if bias is None else as_float32(bias)}
        given = {name: part for name, part in parts.items() if part is not None}
        activation = activation or self.node.activation
        return altered(self.node, **given, fused_activation_function=activation)


def in_place_of(old: Value, stored: Value) -> Operand:
    """A new stored constant, behind a DEQUANTIZE if the old one was."""
    return op.DEQUANTIZE(stored) if old.producer else stored
