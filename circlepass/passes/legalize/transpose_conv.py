"""TRANSPOSE_CONV as a plain convolution."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.ir import Array, Node, Quantization, Value
from circlepass.ops.constants import ints, real_values
from circlepass.rewrite import Operand, known, op, optional, require, rule


class _Axis(NamedTuple):
    """One spatial axis. Output `q * stride + phase` is a convolution's result at `q`."""

    stride: int
    taps: Array  # [phase, tap]: the index in the old kernel, or -1 where there is none
    before: int
    after: int


def _axis(size: int, kernel: int, stride: int, result: int, padding: str) -> _Axis:
    forward = -(-result // stride) if padding == "SAME" else (result - kernel) // stride + 1
    cropped = max((forward - 1) * stride + kernel - result, 0) // 2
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
    strides = node.options["stride_h"], node.options["stride_w"]
    require(min(strides) > 0, "it has no stride")
    rows, columns = (
        _axis(x.shape[i], weights.shape[i], strides[i - 1], dims[i], node.options["padding"])
        for i in (1, 2)
    )
    amounts = [[0, 0], [rows.before, rows.after], [columns.before, columns.after], [0, 0]]
    padded = _keeping_scale(op.PAD(x, amounts), x) if np.any(amounts) else x
    phases = rows.stride * columns.stride
    convolved = op.CONV_2D(
        padded,
        _phase_kernels(weights, rows, columns, out.is_float),
        _phase_biases(bias, node, phases),
        padding="VALID",
        fused_activation_function=activation,
    )
    result = _interleaved(_keeping_scale(convolved, node.output), *strides)
    return result if result.type.shape[1:] == dims[1:] else op.SLICE(result, [0] * 4, list(dims))


def _keeping_scale(term: Operand, like: Operand) -> Operand:
    return term.typed(term.type._replace(quant=like.type.quant))


def _repeated(quant: Quantization | None, times: int) -> Quantization | None:
    if quant is None or quant.per_tensor:
        return quant
    return quant._replace(scale=quant.scale * times, zero_point=quant.zero_point * times)


def _phase_kernels(weights: Value, rows: _Axis, columns: _Axis, is_float: bool) -> Value:
    quant = None if is_float else weights.type.quant
    array = known(
        real_values(weights) if is_float else weights.array, "its weights are not constant"
    )
    zero = quant.zero_point[0] if quant else 0
    with_zeros = np.pad(array, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=zero)  # at -1
    kernels = [with_zeros[:, r][:, :, c] for r in rows.taps for c in columns.taps]
    return Value.constant(np.concatenate(kernels), quant=_repeated(quant, len(kernels)))


def _phase_biases(bias: Value | None, node: Node, phases: int) -> Value:
    weights, x = node.input(1).type, node.input(2).type
    if node.output.type.is_float:
        array = np.zeros(weights.shape[0], np.float32) if bias is None else real_values(bias)
        quant = None
    else:
        array = np.zeros(weights.shape[0], np.int32) if bias is None else bias.array
        step = known(x.quant, "its input has no scale").scale[0]
        scales = np.multiply(known(weights.quant, "its weights have no scale").scale, step)
        quant = Quantization(tuple(scales.astype(np.float32).tolist()), (0,) * len(scales))
    flat = known(array, "its bias is not constant").ravel()
    return Value.constant(np.tile(flat, phases), quant=_repeated(quant, phases))


def _interleaved(phases: Operand, down: int, across: int) -> Operand:
    if down == across:
        return phases if down == 1 else op.DEPTH_TO_SPACE(phases, block_size=down)
    batch, height, width, depth = phases.type.shape
    if down > 1:
        phases = op.TRANSPOSE(op.RESHAPE(phases, [-1, width, down, depth // down]), [0, 2, 1, 3])
    return op.RESHAPE(phases, [batch, height * down, width * across, depth // (down * across)])
