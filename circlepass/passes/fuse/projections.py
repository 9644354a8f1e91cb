"""The scale of attention, into the projection that made the queries or keys."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from circlepass.analysis.strides.constants import carried, compact, with_rank
from circlepass.ir import Array, Node, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.indexing import cuts_of
from circlepass.ops.table import LAYOUT, SPLITS, has_effects, position_of
from circlepass.passes.fuse.gain import require_unshared
from circlepass.passes.fuse.operands import FloatLayer
from circlepass.passes.fuse.precision import (
    MAX_BIAS,
    require_small,
    scaled_weights,
)
from circlepass.rewrite import Context, Declined, Operand, const, known, op, require, rule
from circlepass.rewrite.inline import reapplied

_MOVES = LAYOUT | SPLITS
_LINK = op(_MOVES | {"BATCH_MATMUL"})(...)
_MAX_LINKS = 8
_SHARED = "its units have other users"


@rule(lambda x, factor: op.MUL(x @ (_LINK | _LINK[1] | _LINK[2]), const(factor)), shared=True)
def fuse_attention_scale(x: Value, factor: Value, out: Value, ctx: Context) -> dict[Value, Operand]:
    """Fold a scalar MUL into the rows of the FULLY_CONNECTED that its operand comes from.

    It looks through views, a SPLIT into queries, keys and values, and a BATCH_MATMUL.
    """
    scale = known(uniform_value(factor), "its factor is not one number")
    require(x.type == out.type and scale != 0, "it changes the shape, or gives zeros")
    reason = "its operand does not come from a FULLY_CONNECTED alone"
    for path in _paths_above(x, _MAX_LINKS):
        try:
            return _rescaled(path, scale, out, ctx)
        except Declined as declined:
            reason = str(declined)
    raise Declined(reason)


def _paths_above(value: Value, links: int) -> Iterator[list[Value]]:
    """Chains of values with one user each, from the result of a FULLY_CONNECTED to this one."""
    node = value.producer
    if node is None or len(value.uses) > 1 or not links or has_effects(node):
        return
    if node.op == "FULLY_CONNECTED":
        yield [value]
    elif node.op in _MOVES or (node.op == "BATCH_MATMUL" and value.type.dtype == "FLOAT32"):
        sources = [node.input(position_of(node.op, "x"))] if node.op in _MOVES else node.operands
        for source in sources:
            yield from ([*path, value] for path in _paths_above(source, links - 1))


def _rescaled(path: list[Value], scale: float, out: Value, ctx: Context) -> dict[Value, Operand]:
    product, *links = (known(value.producer, "it has no producer") for value in path)
    require(product.activation == "NONE", f"FULLY_CONNECTED has a fused {product.activation}")
    layer = FloatLayer(product)
    weights = layer.plain_weights()
    require_unshared(layer.weights, ctx)
    factors = np.where(_units_reaching(path, links), scale, np.ones(layer.units))
    bias = layer.plain_bias() * factors if product.optional_input(2) else None
    if bias is not None:
        require_small(bias, MAX_BIAS)
    scaled = scaled_weights(weights, factors[:, None])
    terms: dict[Value | None, Operand] = {path[0]: layer.rebuilt(weights=scaled, bias=bias)}
    for node in links:
        term = reapplied(node, *(terms.get(value, value) for value in node.inputs))
        terms.update(zip(node.outputs, term.typed(*(v.type for v in node.outputs)).results()))
    siblings = [value for node in links for value in node.outputs if value not in path]
    return {out: terms[path[-1]]} | {value: terms[value] for value in siblings if value.uses}


def _units_reaching(path: list[Value], links: list[Node]) -> Array:
    """Which units reach the end of the path. None of them may also reach another user."""
    reaches = np.array(True)  # broadcasts over each value of the path in turn, from the last
    for node, result in zip(links[::-1], path[::-1]):
        if len(node.outputs) > 1:
            reaches = _before_split(reaches, node, result)
        elif node.op in LAYOUT:
            reaches = known(carried(reaches, [node], backwards=True), _SHARED)
        else:
            require(node.op in SPLITS or reaches.all(), "it is split after a product")
    require(reaches.shape[-1:] in ((), (reaches.size,)), _SHARED)
    return reaches.ravel()


def _before_split(reaches: Array, split: Node, part: Value) -> Array:
    ((axis, taken),) = known(cuts_of(part), _SHARED).items()
    size = split.input(position_of(split.op, "x")).shape[axis]
    require(taken and size >= taken.stop, _SHARED)
    reaches = with_rank(reaches, part.type.rank)
    whole = np.zeros((*reaches.shape[:axis], size, *reaches.shape[axis + 1 :]), bool)
    whole[(slice(None),) * axis + (taken,)] = reaches
    return compact(whole)
