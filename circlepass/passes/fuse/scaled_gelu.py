"""A GELU whose constants the converter has folded into two copies of the layer before it."""

from __future__ import annotations

import math

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.ir import Array, Graph, Node, Value
from circlepass.ops.constants import real_values, uniform_value
from circlepass.ops.tensorflow.attributes import tensorflow_name
from circlepass.passes.fuse.formulas import TOLERANCE
from circlepass.rewrite import Context, Operand, graph_pass, known, op, require
from circlepass.rewrite.inline import altered

ROOT_2 = math.sqrt(2)


@graph_pass()
def fuse_scaled_gelu(graph: Graph, ctx: Context) -> None:
    """Turn a * L(x) * (1 + Erf(b * L(x))) into GELU, where a and b are in the weights of two L."""
    for erf in graph.nodes:
        if tensorflow_name(erf) == "Erf" and len(erf.inputs) == len(erf.outputs) == 1:
            with ctx.attempt(erf):
                product, front, gain = _product_after(erf.output)
                z = erf.input(0)
                require(front.type == z.type == product.output.type, "the shapes differ")
                ratio = _ratio(front, z)
                x = _again(front) if _is_one(ratio / ROOT_2) else _again(z) * ROOT_2
                factor = gain * ratio * ROOT_2
                gelu: Operand = op.GELU(x) if _is_one(factor) else op.GELU(x) * factor
                ctx.replace(product, {product.output: gelu}, erase=[erf])


def _again(result: Value) -> Operand:
    """From the layers' input, so that the check of this rewrite alone sees them both."""
    return altered(known(result.producer, "it follows no two layers"))


def _is_one(number: float) -> bool:
    return abs(number - 1) <= TOLERANCE


def _product_after(value: Value) -> tuple[Node, Value, float]:
    """The MUL that reads gain * (1 + value), its other operand, and the gain."""
    gain, offset = 1.0, 0.0
    while True:
        node = value.users[0] if len(value.uses) == 1 else None
        node = known(node if node and node.op in ("ADD", "MUL") else None, "no product follows")
        require(node.activation == "NONE" and not node.pinned, f"its {node.op} is not plain")
        other = next(each for each in node.operands if each is not value)
        if (number := uniform_value(other)) is None:
            require(node.op == "MUL" and gain and _is_one(offset / gain), "it is not added to 1")
            return node, other, gain
        scale, shift = (number, 0.0) if node.op == "MUL" else (1.0, number)
        value, gain, offset = node.output, gain * scale, offset * scale + shift


def _ratio(first: Value, second: Value) -> float:
    """Of the results of two layers that differ only by a factor."""
    a, b = (Layer(known(v.made_by(*LAYERS), "it follows no two layers")) for v in (first, second))
    is_alike = (a.node.op, a.x, a.weights.shape) == (b.node.op, b.x, b.weights.shape)
    require(is_alike and a.node.options == b.node.options, "the layers differ")
    require(a.node.activation == "NONE" and not (a.node.pinned or b.node.pinned), "it is clamped")
    ours, theirs = _numbers(a), _numbers(b)
    require(ours.shape == theirs.shape and theirs.any(), "the layers differ")
    ratio = float(ours @ theirs / (theirs @ theirs))
    require(np.allclose(ours, ratio * theirs, TOLERANCE, 0), "the layers differ")
    return ratio


def _numbers(layer: Layer) -> Array:
    bias = real_values(layer.bias) if layer.bias else np.zeros(layer.units)
    parts = (known(each, "its weights are computed") for each in (real_values(layer.weights), bias))
    return np.concatenate([part.ravel() for part in parts], dtype=float)
