"""ONE's rules for FULLY_CONNECTED that no general pass has."""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import Graph, Node, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.table import has_effects
from circlepass.ops.tensorflow.attributes import tensorflow_name
from circlepass.passes.fuse.operands import FloatLayer
from circlepass.passes.fuse.precision import as_float32
from circlepass.passes.fuse.trail import require_plain
from circlepass.rewrite import Context, graph_pass, known, op, require
from circlepass.rewrite.circle_ops import SHUFFLED_ROWS
from circlepass.rewrite.inline import altered


@graph_pass()
def replace_with_fc_gelu_fc(graph: Graph, ctx: Context) -> None:
    """Restore the GELU between two FULLY_CONNECTED whose weights took its constants.

    The pattern is FC3(FC1(x) * (1 + Erf(FC2(x)))), where FC2 is FC1 over the root of 2.
    """
    for erf in graph.nodes:
        if tensorflow_name(erf) == "Erf" and len(erf.operands) == len(erf.outputs) == 1:
            with ctx.attempt(erf):
                add, one = _next(erf, "ADD")
                product, front = _next(add, "MUL")
                back, _ = _next(product, "FULLY_CONNECTED")
                require(uniform_value(one) == 1, "it is not added to 1")
                require(front.type == product.output.type == erf.output.type, "the shapes differ")
                gelu, last = op.GELU(_unscaled(front, erf.input(0)).rebuilt()), FloatLayer(back)
                term = last.rebuilt(gelu, as_float32(2 * last.plain_weights()))
                ctx.replace(back, {back.output: term}, erase=[erf])


def _next(node: Node, operator: str) -> tuple[Node, Value]:
    """The only user of the node's result, and that user's other operand."""
    require(node.activation == "NONE", f"{node.op} has a fused {node.activation}")
    users = node.output.users
    require(len(node.output.uses) == 1 and users[0].op == operator, f"no lone {operator} follows")
    require_plain(users[0])
    return users[0], next(value for value in users[0].operands if value is not node.output)


def _unscaled(front: Value, scaled: Value) -> FloatLayer:
    """The layer that gives `front`, if `scaled` is that over the root of 2."""
    layers = []
    for value in (front, scaled):
        node = known(value.made_by("FULLY_CONNECTED"), "it does not follow two FULLY_CONNECTED")
        require_plain(node)
        require(node.activation == "NONE", f"{node.op} has a fused {node.activation}")
        layers.append(FloatLayer(node))
    require(layers[0].x is layers[1].x, "the layers read different inputs")
    for read in (FloatLayer.plain_weights, FloatLayer.plain_bias):
        whole, part = map(read, layers)
        is_scaled = whole.shape == part.shape and np.allclose(whole, part * math.sqrt(2), 1e-5, 0)
        require(is_scaled, "the Erf's layer is not the other one over the root of 2")
    return layers[0]


@graph_pass()
def shuffle_weight_to_16x1float32(graph: Graph, ctx: Context) -> None:
    """Store float FULLY_CONNECTED weights in Circle's order for onert: 16 rows at a time."""
    shuffled: dict[Value, Value] = {}  # layers that share weights still do
    for node in graph.nodes:
        if node.op == "FULLY_CONNECTED":
            with ctx.attempt(node):
                require(ctx.format == "circle", "TFLite has no such order; write a .circle file")
                require(not has_effects(node), "it has effects")
                old, weights = node.input(1), FloatLayer(node).plain_weights()
                is_whole = len(weights) % SHUFFLED_ROWS == 0
                require(is_whole, f"its rows are no multiple of {SHUFFLED_ROWS}")
                if old not in shuffled:
                    blocks = weights.reshape(-1, SHUFFLED_ROWS, weights.shape[1]).swapaxes(1, 2)
                    shuffled[old] = Value.constant(blocks.reshape(weights.shape))
                term = altered(node, weights=shuffled[old], weights_format="SHUFFLED16x1FLOAT32")
                ctx.replace(node, {node.output: term})
