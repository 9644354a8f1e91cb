"""Dynamic-range layers in the forms that the first releases with such kernels have."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.linear import Layer
from circlepass.ir import Node, Quantization, Value
from circlepass.ops.quantization import with_scales
from circlepass.ops.table import CONVOLUTIONS, ROWS
from circlepass.passes.legalize.broadcasts import any_activation
from circlepass.rewrite import Operand, known, op, require, rule
from circlepass.rewrite.inline import altered

_LAYERS = CONVOLUTIONS | {"FULLY_CONNECTED", "BATCH_MATMUL"}


@rule(lambda activation: any_activation(_LAYERS, activation), quantized=True, approximate=True)
def lower_hybrids(node: Node, activation: str) -> Operand:
    """Give a dynamic-range layer a form that older runtimes have, with its weights still in int8.

    Scales per channel move into a MUL after it. A layer with one scale rounds its input
    symmetrically, which can double that rounding error. A depthwise layer gets a DEQUANTIZE.
    """
    weights, quant = _weights(node)
    is_depthwise = node.op == "DEPTHWISE_CONV_2D"  # its old kernels are not dynamic-range
    if quant.per_tensor and not is_depthwise:
        require(node.options.get("asymmetric_quantize_inputs"), "it has the oldest form")
        return altered(node, asymmetric_quantize_inputs=False)
    require(node.op != "BATCH_MATMUL", "it has a scale per channel")
    layer, largest = Layer(node), max(quant.scale)
    require(quant.per_tensor or quant.axis == layer.unit_axis, "its scales lie along another axis")
    plain = Value(weights.type._replace(quant=with_scales([largest])), data=weights.data)
    product = altered(
        node,
        weights=_dequantised(plain) if is_depthwise else plain,
        bias=layer.zero_bias(),
        fused_activation_function="NONE",
    )
    factors = np.divide(quant.scale, largest)
    if layer.bias is None:
        return op.MUL(product, factors, fused_activation_function=activation)
    return op.ADD(product * factors, layer.bias, fused_activation_function=activation)


@rule(lambda activation: any_activation(_LAYERS, activation), quantized=True, approximate=True)
def dequantize_weights(node: Node) -> Operand:
    """Let a dynamic-range layer compute in float, from uint8 weights behind a DEQUANTIZE.

    The file stays small, but the runtime holds the weights as floats. The input is no longer
    rounded to 8 bits, so results move by that rounding error.
    """
    weights, quant = _weights(node)
    require(quant.per_tensor, "it has a scale per channel")
    plain = dict.fromkeys(node.options.keys() & {"asymmetric_quantize_inputs"}, False)
    return altered(node, **{ROWS[node.op].operands[1]: _dequantised(weights)}, **plain)


def _dequantised(weights: Value) -> Operand:
    """The first DEQUANTIZE takes only uint8."""
    unsigned = np.asarray(weights.array).view(np.uint8) ^ 128
    quant = known(weights.type.quant, "its weights have no scale")
    return op.DEQUANTIZE(Value.constant(unsigned, weights.name, with_scales(quant.scale, 128)))


def _weights(node: Node) -> tuple[Value, Quantization]:
    x, weights = node.input(0), node.input(1)
    require(x.type.dtype == "FLOAT32" and weights.type.dtype == "INT8", "it is not dynamic-range")
    quant = known(weights.type.quant, "its weights have no scale")
    require(weights.array is not None and not quant.details, "its weights are no plain constant")
    require(quant.is_symmetric, "its weights are not symmetric")
    return weights, quant
