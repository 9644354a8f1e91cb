"""FULLY_CONNECTED operators on one input, as one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from circlepass.analysis.stated import stated_type
from circlepass.ir import Graph, Node, Value
from circlepass.ops.constants import stored_constant
from circlepass.passes.fuse.gain import require_unshared
from circlepass.passes.fuse.operands import FloatLayer, in_place_of
from circlepass.passes.fuse.precision import added, as_float32
from circlepass.passes.fuse.trail import require_plain
from circlepass.passes.simplify.slices import split_into
from circlepass.rewrite import Context, Operand, Term, graph_pass, known, op, require
from circlepass.rewrite.inline import reapplied

MIN_GAINFUL = 3  # one layer and a SPLIT are no fewer operators than two layers
# The SPLIT copies the result. Up to this many elements that costs no more than the calls saved.
MAX_COPIED = 2048


@graph_pass()
def fuse_sibling_fc(graph: Graph, ctx: Context) -> None:
    """Merge FULLY_CONNECTED operators that read one input.

    If their results are added or concatenated, one operator is left. Otherwise a SPLIT follows it;
    the default pipeline does that only for three or more of one size with small results.
    """
    families: dict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "FULLY_CONNECTED" and len(node.input(0).uses) > 1:
            stored = stored_constant(node.input(1))
            if stored.array is not None and node.graph is not None:
                kind = stored.type.dtype, stored.shape[1:], stored is node.input(1)
                families[(node.input(0), *kind, *node.options.items())].append(node)
    for family in families.values():
        if len(family) > 1:
            with ctx.attempt(family[0]):
                _split_from_one(family, ctx)


def _split_from_one(family: Sequence[Node], ctx: Context) -> None:
    sizes = [node.input(1).shape[0] for node in family]
    is_even = len(set(sizes)) == 1
    is_small = 0 <= stated_type(family[0].output).size * len(family) <= max(MAX_COPIED, sum(sizes))
    is_gain = is_even and is_small and len(family) >= MIN_GAINFUL
    require(is_gain or not ctx.policy.needs_gain, "one layer and a split would be no faster")
    whole = _stacked(family, ctx)
    parts = split_into(whole, whole.type.rank - 1, sizes)
    ctx.replace(family[0], {node.output: part for node, part in zip(family, parts.results())})


def _layers(nodes: Sequence[Node]) -> list[FloatLayer]:
    for node in nodes:
        require_plain(node)
        require(node.options == nodes[0].options, "the layers have different options")
        require(node.input(0) is nodes[0].input(0), "the layers read different inputs")
    return [FloatLayer(node) for node in nodes]


def _stacked(nodes: Sequence[Node], ctx: Context) -> Term:
    """One layer whose units are those of all, in order."""
    layers = _layers(nodes)
    stored = [layer.stored for layer in layers]
    kinds = {(each.type.dtype, each.shape[1:]) for each in stored}
    require(len(kinds) == 1, "their weights are stored in different ways")
    require(not any(each.type.quant for each in stored), "their weights are quantised")
    for layer in layers:
        require_unshared(layer.weights, ctx)
    arrays = [known(each.array, "their weights are not constant") for each in stored]
    weights = in_place_of(layers[0].weights, Value.constant(np.concatenate(arrays)))
    bias = np.concatenate([layer.plain_bias() for layer in layers])
    return reapplied(nodes[0], layers[0].x, weights, bias if bias.any() else None)


def _layer(x: Term, activation: Term) -> Term:
    return op.FULLY_CONNECTED(x, ..., fused_activation_function=activation)


@fuse_sibling_fc.also(lambda x, own: op.CONCATENATION(_layer(x, own), _layer(x, own), ...))
def _concatenated(node: Node, out: Value, ctx: Context) -> Term:
    require(node.options["axis"] in (-1, out.type.rank - 1), "it does not join their units")
    nodes = [
        known(v.made_by("FULLY_CONNECTED"), "it joins other values too") for v in node.operands
    ]
    require(all(len(value.uses) == 1 for value in node.operands), "a layer has another user")
    return _stacked(nodes, ctx)


@fuse_sibling_fc.also(
    lambda x, activation: op(("ADD", "SUB"))(
        op.FULLY_CONNECTED(x, ...), op.FULLY_CONNECTED(x, ...), fused_activation_function=activation
    )
)
def _added(node: Node, ctx: Context) -> Operand:
    first, second = _layers([value.producer for value in node.operands if value.producer])
    require(first.weights.shape == second.weights.shape, "their weights differ in shape")
    require_unshared(first.weights, ctx)
    require_unshared(second.weights, ctx)
    sign = 1 if node.op == "ADD" else -1
    weights = as_float32(first.plain_weights() + sign * second.plain_weights())
    # Either layer may give 0, which leaves the other's result, however small that is.
    for a, b in ((first, second), (second, first)):
        added(a.plain_bias(), b.plain_bias())
        added(*(np.abs(each.plain_weights()).max(axis=1) for each in (a, b)))
    return first.rebuilt(
        None, weights, first.plain_bias() + sign * second.plain_bias(), node.activation
    )
