"""Circle's own operators in terms of TFLite's, as ONE's kernels compute them.

Both the pass `decompose_circle_ops` and validation use these, so their tests do not rest on
validation: they compare with onert and with NumPy.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from circlepass.ir import UNKNOWN, Graph, Node, Value
from circlepass.ops.releases import first_release
from circlepass.ops.table import FUSED_CLAMPS
from circlepass.ops.versions import needed_version
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.context import Context
from circlepass.rewrite.decline import known, require, require_unpinned
from circlepass.rewrite.inline import altered
from circlepass.rewrite.operators import op
from circlepass.rewrite.terms import Operand, Term

SHUFFLED_ROWS = 16
# By rank: the axes that INSTANCE_NORM normalises over, and the axis of its channels.
INSTANCE_NORM_AXES = {4: ((1, 2), 3), 3: ((2,), 1)}


def needs_decomposing(node: Node) -> bool:
    is_shuffled = node.options.get("weights_format") == "SHUFFLED16x1FLOAT32"
    return node.op in _DECOMPOSITIONS and (node.op != "FULLY_CONNECTED" or is_shuffled)


def decompose_all(graph: Graph, ctx: Context) -> None:
    for node in graph.nodes:
        if needs_decomposing(node) and node.graph is not None:
            with ctx.attempt(node):
                ctx.replace(node, {node.output: _decomposed(node, ctx)}, erase=[node])


def _decomposed(node: Node, ctx: Context) -> Operand:
    require_unpinned(node)
    require(all(v.type.ranked for v in node.operands), "one of its tensors has an unknown rank")
    is_float = all(value.type.dtype == "FLOAT32" for value in node.operands + node.outputs)
    require(is_float, "its kernel is defined only for float32")
    return _DECOMPOSITIONS[node.op](node, ctx)


def unloadable_versions(graph: Graph) -> list[Node]:
    """The nodes whose version TFLite never had. Circle's runtimes ignore it, and TICO writes 1."""
    return [
        node
        for node in graph.nodes
        if node.version is not None
        and not node.pinned
        and first_release(node.op, node.version) is None
        and node.version < needed_version(node)
    ]


def raise_versions(graph: Graph, ctx: Context) -> None:
    for node in unloadable_versions(graph):
        ctx.edit.set_version(graph, node, None)


def _per_channel(parameter: Value, x: Value, axis: int) -> Operand:
    """A gamma or beta, in a shape that broadcasts along `axis` of x."""
    size, channels = parameter.type.size, x.shape[axis]
    fits = size in (1, channels, UNKNOWN) or channels == UNKNOWN
    require(fits, f"it has {size} parameters for {channels} channels")
    return reshaped(parameter, [size] + [1] * (x.type.rank - 1 - axis))


def _instance_norm(node: Node, ctx: Context) -> Operand:
    x, gamma, beta = node.operands
    over, channels = known(INSTANCE_NORM_AXES.get(x.type.rank), "its kernel takes rank 3 or 4")
    require(node.activation in FUSED_CLAMPS, f"its kernel has no fused {node.activation}")
    centred = x - op.MEAN(x, list(over), keep_dims=True)
    variance = op.MEAN(centred * centred, list(over), keep_dims=True)
    scale = op.RSQRT(variance + node.options["epsilon"]) * _per_channel(gamma, x, channels)
    shift = _per_channel(beta, x, channels)
    return op.ADD(centred * scale, shift, fused_activation_function=node.activation)


def _rms_norm(node: Node, ctx: Context) -> Operand:
    x, gamma = node.operands
    require(x.type.rank > 0, "its input is a scalar")
    last = x.type.rank - 1
    mean_square = op.MEAN(x * x, [last], keep_dims=True)
    return x * op.RSQRT(mean_square + node.options["epsilon"]) * _per_channel(gamma, x, last)


def _rope(node: Node, ctx: Context) -> Operand:
    x, sin, cos = node.operands
    require(node.options["mode"] == "GPT_NEOX", "no kernel implements the mode GPT_J")
    require(x.type.rank == 4, "its kernel takes rank 4")
    depth = x.shape[-1]
    require(depth > 0 and depth % 2 == 0, "its last dimension is open or odd")
    require(sin.shape[-1:] == cos.shape[-1:] == (depth,), "its tables do not fit its input")
    if not (has_one_row(sin) and has_one_row(cos)):
        ctx.warn(f"{node} has tables of several rows; like ONE's kernels, this uses only the first")
    halves = op.SPLIT(3, x, num_splits=2)
    rotated = op.CONCATENATION(-halves[1], halves[0], axis=3)
    return x * _first_row(cos) + rotated * _first_row(sin)


def has_one_row(table: Value) -> bool:
    """Whether every position of a ROPE table is sure to hold the same numbers."""
    if all(dim == 1 for dim in table.shape[:-1]):
        return True
    array = table.array
    return array is not None and bool((array == array[(0,) * (array.ndim - 1)]).all())


def _first_row(table: Value) -> Operand:
    depth = table.shape[-1]
    if table.array is not None:
        return table.array.reshape(-1)[:depth]
    return op.SLICE(reshaped(table, [table.type.size]), [0], [depth])


def _gru(node: Node, ctx: Context) -> Operand:
    """Unrolled. The kernels read none of the options, and return only the last state."""
    x, input_weights, input_bias, state_weights, state_bias, first = node.inputs
    assert x and input_weights and state_weights and first
    require(x.type.is_static and first.type.is_static, "its length is open")
    require(x.type.rank == 3 and x.shape[0] > 0 and x.shape[1] == 1, "its input is not [T, 1, I]")
    (steps, _, depth), units = x.shape, first.type.size
    shapes = input_weights.shape, state_weights.shape
    require(shapes == ((3 * units, depth), (3 * units, units)), "its weights do not fit")
    require(node.output.type.size in (units, UNKNOWN), "its kernels return only the last state")

    def gates(rows: Operand, weights: Value, bias: Value | None) -> Term:
        flat = np.zeros(3 * units) if bias is None else reshaped(bias, [3 * units])
        return op.FULLY_CONNECTED(rows, weights, flat)

    from_input = gates(reshaped(x, [steps, depth]), input_weights, input_bias)
    state = reshaped(first, [1, units])
    for step in range(steps):
        a = op.SPLIT(1, op.SLICE(from_input, [step, 0], [1, 3 * units]), num_splits=3)
        b = op.SPLIT(1, gates(state, state_weights, state_bias), num_splits=3)
        update, reset = op.LOGISTIC(a[0] + b[0]), op.LOGISTIC(a[1] + b[1])
        state = update * state + (1 - update) * op.TANH(a[2] + reset * b[2])
    return reshaped(state, node.output.shape if node.output.type.is_static else first.shape)


def _unshuffled(node: Node, ctx: Context) -> Operand:
    """Shuffled weights are stored in blocks of 16 rows, each block column by column."""
    stored = known(node.input(1).array, "its shuffled weights are not constant")
    require(stored.ndim == 2 and len(stored) % SHUFFLED_ROWS == 0, "its weights do not fit")
    plain = stored.reshape(-1, stored.shape[1], SHUFFLED_ROWS).swapaxes(1, 2).reshape(stored.shape)
    return altered(node, weights=plain, weights_format="DEFAULT")


_DECOMPOSITIONS: dict[str, Callable[[Node, Context], Operand]] = {
    "INSTANCE_NORM": _instance_norm,
    "RMS_NORM": _rms_norm,
    "ROPE": _rope,
    "GRU": _gru,
    "FULLY_CONNECTED": _unshuffled,
}
