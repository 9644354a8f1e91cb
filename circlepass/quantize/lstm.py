"""The builtin sequence LSTM with int8 weights: on floats, or in the kernels' 8x8->16 form."""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import Node, TensorType, Value
from circlepass.ops.quantization import grid_of, quantized, with_scales

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
WEIGHTS, BIASES, STATE, CELL = range(1, 9), range(12, 16), 18, 19  # the input's weights come first
MAX_CELL = 32.0  # if it is not clipped. Its TANH is flat long before
MAX_BIAS = 2.0**30  # steps
GATE = TensorType("FLOAT32", (0,))  # only a layer that normalises gives its gates a scale


def is_plain_lstm(node: Node) -> bool:
    """As Keras writes it: no coupled gates, peepholes, projection or normalisation."""
    given = {at for at, value in enumerate(node.inputs) if value is not None}
    if node.op != LSTM or node.pinned or given != {0, *WEIGHTS, *BIASES, STATE, CELL}:
        return False
    arrays = [node.input(at).array for at in (*WEIGHTS, *BIASES)]
    states = node.input(STATE), node.input(CELL)
    return (
        node.activation == "TANH"
        and not node.options["diagonal_recurrent_tensors"]
        and all(value.type.dtype == "FLOAT32" for value in node.operands)
        and all(array is not None and np.isfinite(array).all() for array in arrays)
        and all(v.is_variable and len(v.uses) == 1 and v.data is None for v in states)
    )


def with_int8_weights(node: Node, inputs: list[Value | None], result: Value) -> Node:
    """`inputs` are its operands in the new graph."""
    inputs = [_narrow(node.input(at)) if at in WEIGHTS else v for at, v in enumerate(inputs)]
    return Node(LSTM, inputs, [result], node.options | {"asymmetric_quantize_inputs": True})


def in_int8(node: Node, x: Value, result: Value) -> Node:
    """The state is the result fed back, so it has that scale. The cell's is a power of two."""
    grid = grid_of(x.type)
    assert grid is not None
    inputs: list[Value | None] = [x, *[None] * (len(node.inputs) - 1)]
    for at in WEIGHTS[len(BIASES) :]:
        inputs[at] = _narrow(node.input(at))
    for at, bias_at in zip(WEIGHTS, BIASES):
        bias = node.input(bias_at).array
        assert bias is not None
        inputs[at] = weights = _narrow(node.input(at), np.abs(bias).max() / grid.step / MAX_BIAS)
        assert weights.type.quant is not None
        scale = with_scales([grid.step * weights.type.quant.scale[0]])
        inputs[bias_at] = quantized(bias, "INT32", scale)
    clip = node.options["cell_clip"]
    bits = max(math.ceil(math.log2(min(clip, MAX_CELL) if clip > 0 else MAX_CELL)), 0)
    inputs[STATE] = _variable(node.input(STATE), result.type)
    cell = TensorType("INT16", (), with_scales([2.0 ** (bits - 15)]))
    inputs[CELL] = _variable(node.input(CELL), cell)
    new = Node(LSTM, inputs, [result], node.options | {"asymmetric_quantize_inputs": False})
    new.intermediates = [*(Value(GATE) for _ in BIASES), Value(result.type.with_shape(GATE.shape))]
    return new


def _narrow(weights: Value, least_step: float = 0.0) -> Value:
    """The kernels take one scale for a matrix."""
    assert weights.array is not None
    step = max(np.abs(weights.array).max() / 127, least_step) or 1.0
    found = quantized(weights.array, "INT8", with_scales([step]))
    found.name = weights.name
    return found


def _variable(old: Value, like: TensorType) -> Value:
    new = old.clone()
    new.type = old.type._replace(dtype=like.dtype, quant=like.quant)
    return new
