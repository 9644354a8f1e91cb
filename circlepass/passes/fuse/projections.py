"""The scale of attention, into the projection that made the queries or keys."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.kernels import evaluate
from circlepass.ops.table import VIEWS, has_effects, position_of
from circlepass.passes.fuse.gain import require_unshared
from circlepass.passes.fuse.operands import FloatLayer
from circlepass.passes.fuse.precision import (
    MAX_BIAS,
    require_small,
    scaled_weights,
)
from circlepass.rewrite import Context, Declined, Operand, const, known, op, require, rule
from circlepass.rewrite.inline import reapplied

_MOVES = VIEWS | {"TRANSPOSE", "SPLIT", "SPLIT_V"}
_LINK = op(_MOVES | {"BATCH_MATMUL"})(...)
_MAX_LINKS = 8
_OPEN_SIZES = (2, 3)
_MAX_TRACED = 1 << 24  # elements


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
    factors = np.where(_units_reaching(path, links, layer.units), scale, 1)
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


def _units_reaching(path: list[Value], links: list[Node], count: int) -> Array:
    """Which units reach the end of the path. None of them may also reach another user."""
    forks = [at for at, node in enumerate(links) if len(node.outputs) > 1]
    if not forks:
        return np.ones(count, bool)
    require(path[0].type.unknown_dims <= 1, "several of its sizes are open")
    # Where the parts are cut may depend on an open size, which size 1 alone would hide.
    sizes = (1,) if path[0].type.is_static else _OPEN_SIZES
    first, *others = (_traced(path, links[: forks[-1] + 1], count, size) for size in sizes)
    require(all((first == other).all() for other in others), "its units have other users")
    return first


def _traced(path: list[Value], links: list[Node], count: int, open_size: int) -> Array:
    """Each element is labelled with its unit, and the labels are moved as the data is."""
    shape = [open_size if dim == UNKNOWN else dim for dim in path[0].shape]
    require(0 < np.prod(shape) <= _MAX_TRACED, "it is empty or too large")
    labels = start = np.broadcast_to(np.arange(count, dtype=np.float32), shape)
    for node, source, result in zip(links, path, path[1:]):
        require(node.op in _MOVES, "it is split after a product")
        moved = evaluate(node, [labels if v is source else v.array for v in node.operands])
        labels = known(moved, "its way cannot be followed")[node.outputs.index(result)]
    counts = np.bincount(labels.astype(np.int64).ravel(), minlength=count)
    require(set(counts.tolist()) <= {0, start.size // count}, "its units have other users")
    return counts > 0
