"""TRANSPOSE_CONV as a plain convolution, or without its cropping."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.analysis.linear import Layer
from circlepass.ir import Array, Node, Quantization, TensorType, Value
from circlepass.ops.constants import ints, real_values
from circlepass.ops.quantization import scales_at
from circlepass.ops.windows import Window, windows_of
from circlepass.passes.legalize.shaping import scaled_like
from circlepass.rewrite import Operand, known, op, optional, require, rule
from circlepass.rewrite.inline import reapplied


class _Axis(NamedTuple):
    """One spatial axis. Output `q * stride + phase` is a convolution's result at `q`."""

    stride: int
    taps: Array  # [phase, tap]: the index in the old kernel, or -1 where there is none
    before: int
    after: int


def _axis(window: Window, size: int, result: int, padding: str) -> _Axis:
    kernel, stride = window.size, window.stride
    require(stride > 0, "it has no stride")
    cropped, _ = window.padding(result, window.places(result, padding))
    # Output q * stride + phase takes input q + d with kernel element phase + cropped - d * stride.
    first, last = min(0, -((kernel - 1 - cropped) // stride)), (stride - 1 + cropped) // stride
    taps = np.arange(stride)[:, None] + cropped - np.arange(first, last + 1) * stride
    after = max(0, -(-result // stride) + last - size)
    return _Axis(stride, np.where((taps >= 0) & (taps < kernel), taps, -1), -first, after)


@rule(
    lambda shape, weights, x, bias, activation: op.TRANSPOSE_CONV(
        shape, weights, x, optional(bias), fused_activation_function=activation
    ),
    quantized=True,
)
def decompose_transpose_conv(
    shape: Value, weights: Value, x: Value, bias: Value | None, activation: str, node: Node
) -> Operand:
    """Replace a TRANSPOSE_CONV with one CONV_2D that computes every phase of its stride.

    A DEPTH_TO_SPACE then interleaves the phases, so no zeros are inserted into the input.
    """
    out = node.output.type
    dims = known(ints(shape), "the shape of its result is computed at run time")
    require(len(dims) == x.type.rank == weights.type.rank == 4, "its rank is not 4")
    require(min(*dims, *x.shape[1:]) > 0, "the size of its input is open")
    require(out.dtype in ("FLOAT32", "INT8", "UINT8"), f"it computes in {out.dtype.lower()}")
    axes = zip(windows_of(node), x.shape[1:3], dims[1:3])
    rows, columns = (_axis(*axis, node.options["padding"]) for axis in axes)
    amounts = [[0, 0], [rows.before, rows.after], [columns.before, columns.after], [0, 0]]
    padded = scaled_like(op.PAD(x, amounts), x) if np.any(amounts) else x
    zeros = known(Layer(node).zero_bias(), "its input or its weights have no scale")
    units = np.tile(np.arange(weights.shape[0]), rows.stride * columns.stride)
    quant = None if out.is_float else weights.type.quant
    kernels = _phase_kernels(_numbers(weights, out), quant, rows, columns)
    biases = _numbers(bias or zeros, out).ravel()[units]
    convolved = op.CONV_2D(
        padded,
        Value.constant(kernels, quant=scales_at(quant, units)),
        Value.constant(biases, quant=scales_at(zeros.type.quant, units)),
        padding="VALID",
        fused_activation_function=activation,
    )
    result = _interleaved(scaled_like(convolved, node.output), rows.stride, columns.stride)
    return result if result.type.shape[1:] == dims[1:] else op.SLICE(result, [0] * 4, list(dims))


@rule(
    lambda shape, activation: op.TRANSPOSE_CONV(shape, ..., fused_activation_function=activation),
    quantized=True,
)
def decompose_cropping(shape: Value, node: Node, out: Value) -> Operand:
    """Replace the SAME padding of a TRANSPOSE_CONV with VALID padding and a SLICE."""
    require(node.options["padding"] == "SAME", "its padding is VALID")
    dims, x = known(ints(shape), "the shape of its result is computed at run time"), node.input(2)
    require(len(dims) == x.type.rank == 4 and min(x.shape[1:3]) > 0, "its input's size is open")
    starts, whole = [0] * 4, list(dims)
    for axis, window in enumerate(windows_of(node), 1):
        cropped = window.padding(dims[axis], x.shape[axis])
        starts[axis], whole[axis] = cropped[0], dims[axis] + sum(cropped)
    uncropped = reapplied(node, whole, *node.inputs[1:], padding="VALID")
    return op.SLICE(uncropped.typed(out.type.with_shape(whole)), starts, list(dims))


def _numbers(value: Value, result: TensorType) -> Array:
    array = real_values(value) if result.is_float else value.array
    return known(array, "its weights are not constant, or its bias is not")


def _phase_kernels(array: Array, quant: Quantization | None, rows: _Axis, columns: _Axis) -> Array:
    zero = quant.zero_point[0] if quant else 0
    with_zeros = np.pad(array, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=zero)  # at -1
    return np.concatenate([with_zeros[:, r][:, :, c] for r in rows.taps for c in columns.taps])


def _interleaved(phases: Operand, down: int, across: int) -> Operand:
    if down == across:
        return phases if down == 1 else op.DEPTH_TO_SPACE(phases, block_size=down)
    batch, height, width, depth = phases.type.shape
    if down > 1:
        phases = op.TRANSPOSE(op.RESHAPE(phases, [-1, width, down, depth // down]), [0, 2, 1, 3])
    return op.RESHAPE(phases, [batch, height * down, width * across, depth // (down * across)])
