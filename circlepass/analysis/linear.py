"""The weights, bias and channel axis of linear layers, as stored or behind a DEQUANTIZE."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from circlepass.analysis.tracing.elements import Elements, Tracer
from circlepass.ir import UNKNOWN, Array, Node, Quantization, Shape, Value
from circlepass.ops.constants import stored_constant
from circlepass.ops.quantization import with_scales
from circlepass.ops.table import CONVOLUTIONS, position_of

LAYERS = CONVOLUTIONS | {"TRANSPOSE_CONV", "FULLY_CONNECTED"}


class Layer:
    """One of LAYERS. A unit is a channel of its result."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.x, self.weights = node.input(position_of(node.op, "x")), node.input(1)
        self.stored = stored_constant(self.weights)
        self.bias = node.optional_input(position_of(node.op, "bias"))
        self.unit_axis = 3 if node.op == "DEPTHWISE_CONV_2D" else 0  # of the weights

    @property
    def has_usual_layout(self) -> bool:
        is_shuffled = self.node.options.get("weights_format", "DEFAULT") != "DEFAULT"
        rank = 2 if self.node.op == "FULLY_CONNECTED" else 4
        return self.weights.type.rank == rank and not is_shuffled

    @property
    def units(self) -> int:
        return self.weights.shape[self.unit_axis] if self.weights.shape else UNKNOWN

    @property
    def pads(self) -> bool:
        """Whether it may take in zeros that are not its input's."""
        if self.node.op not in CONVOLUTIONS:
            return self.node.op == "TRANSPOSE_CONV"
        return self.node.options["padding"] != "VALID" and self.weights.shape[1:3] != (1, 1)

    def zero_bias(self) -> Value | None:
        """In the type that its kernel takes. None where that, or the size, is not settled."""
        x, weights = self.x.type, self.weights.type
        if self.units == UNKNOWN:
            return None
        if x.dtype == "FLOAT32":
            return Value.constant(np.zeros(self.units, np.float32))
        if x.dtype == "INT16" or not (x.quant and x.quant.per_tensor and weights.quant):
            return None
        quant = with_scales(x.quant.scale[0] * scale for scale in weights.quant.scale)
        return Value.constant(np.zeros(self.units, np.int32), quant=quant)


@dataclass(frozen=True, eq=False)
class Matrix:
    """The constant weights of FULLY_CONNECTED or BATCH_MATMUL as stored, but [outputs, inputs].

    `Matrices` gives equal weights as one object.
    """

    array: Array  # float32, float16 or int8
    quant: Quantization | None  # for the whole matrix, or for each row
    hybrid: bool  # the operator reads int8 itself, and quantises its input
    asymmetric: bool

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)


class Matrices:
    def __init__(self, tracer: Tracer, outer: Mapping[Value, Value]) -> None:
        self._tracer, self._outer = tracer, outer
        self._by_use: dict[Hashable, Matrix | None] = {}
        self._by_content: dict[Hashable, Matrix] = {}

    def of(self, node: Node) -> Matrix | None:
        """None unless the node multiplies the rows of its first operand by one constant matrix."""
        options = node.options
        if options.get("adj_x") or options.get("weights_format", "DEFAULT") != "DEFAULT":
            return None
        transposed = node.op == "BATCH_MATMUL" and not options["adj_y"]
        use = (node.input(1), transposed, bool(options.get("asymmetric_quantize_inputs")))
        if use not in self._by_use:
            self._by_use[use] = self._read(*use)
        return self._by_use[use]

    def _read(self, weights: Value, transposed: bool, asymmetric: bool) -> Matrix | None:
        shape = weights.shape
        if not weights.type.is_static or len(shape) < 2 or math.prod(shape[:-2]) != 1 or 0 in shape:
            return None
        found = self._stored(weights)
        if found is None:
            return None
        array, quant = found
        array = array.T if transposed else array
        if quant is not None:
            by_row = quant.axis == len(shape) - (1 if transposed else 2)
            scales = 1 if quant.per_tensor or not by_row else len(array)
            if quant.details or not len(quant.scale) == len(quant.zero_point) == scales:
                return None
            quant = quant._replace(axis=0)
        if array.dtype not in ((np.float32, np.float16) if quant is None else (np.int8,)):
            return None
        hybrid = weights.type.quant is not None
        matrix = Matrix(np.ascontiguousarray(array), quant, hybrid, hybrid and asymmetric)
        digest = hashlib.sha256(matrix.array.data).digest()
        content = (digest, array.shape, quant, hybrid, matrix.asymmetric)
        return self._by_content.setdefault(content, matrix)

    def _stored(self, weights: Value) -> tuple[Array, Quantization | None] | None:
        """The numbers behind any views, loop variable and DEQUANTIZE."""
        value, index = self._outer.get(weights, weights), None
        if value.shape != weights.shape:
            return None
        if value.producer is not None and not value.made_by("DEQUANTIZE"):
            origin = self._tracer.origin(self._tracer.whole(value))
            outer = self._outer.get(origin.value, origin.value)
            if outer.shape != origin.value.shape:
                return None
            origin = self._tracer.origin(Elements(outer, origin.index))
            value, index = origin.value, origin.index
        value = stored_constant(value)
        array = value.array
        if array is None:
            return None
        quant = None if value.type.is_float else value.type.quant
        if index is None:
            return array.reshape(weights.shape[-2:]), quant
        return (array.ravel()[index], quant) if quant is None or quant.per_tensor else None
