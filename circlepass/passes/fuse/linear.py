"""The weights and bias of a convolution or FULLY_CONNECTED, for passes that change them."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import position_of
from circlepass.passes.fuse.precision import as_float32
from circlepass.rewrite import Operand, known, op, require
from circlepass.rewrite.inline import reapplied
from circlepass.rewrite.terms import Apply

LAYERS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"})


class Layer:
    """A linear operator with float32 input and result. Its weights may be stored in any way."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._x_at = position_of(node.op, "x")
        self._bias_at = 3 if node.op == "TRANSPOSE_CONV" else 2
        self.x, self.weights = node.input(self._x_at), node.input(1)
        self.unit_axis = 3 if node.op == "DEPTHWISE_CONV_2D" else 0
        is_float = self.x.type.dtype == node.output.type.dtype == "FLOAT32"
        require(is_float, "without the rounding between them it could move by over one step")
        rank = 2 if node.op == "FULLY_CONNECTED" else 4
        is_usual = node.options.get("weights_format", "DEFAULT") == "DEFAULT"
        require(
            is_usual and self.weights.type.rank == rank and self.weights.type.size > 0,
            f"the weights of {node.op} have an unusual layout",
        )
        self.units = self.weights.shape[self.unit_axis]

    def bias(self) -> Array:
        value = self.node.optional_input(self._bias_at)
        if value is None:
            return np.zeros(self.units, np.float32)
        array = known(real_values(value), f"the bias of {self.node.op} is not constant")
        require(array.size == self.units, f"the bias of {self.node.op} does not fit its weights")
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
        inputs: list[Operand] = list(self.node.inputs)
        inputs[self._x_at] = self.x if x is None else x
        inputs[1] = self.weights if weights is None else weights
        if bias is not None:
            inputs[self._bias_at :] = [as_float32(bias)]
        activation = activation or self.node.activation
        term = reapplied(self.node, *inputs, fused_activation_function=activation)
        return term.typed(self.node.output.type)


def stored_constant(value: Value) -> Value:
    """The constant that the file holds for this one: itself, or the one behind a DEQUANTIZE."""
    node = value.made_by("DEQUANTIZE")
    return value if node is None or node.pinned else node.input(0)


def in_place_of(old: Value, stored: Value) -> Operand:
    """A new stored constant, behind a DEQUANTIZE if the old one was."""
    return op.DEQUANTIZE(stored) if old.producer else stored
