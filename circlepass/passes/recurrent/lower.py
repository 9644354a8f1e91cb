"""Layers as the recurrent operators that runtimes have kernels for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from circlepass.ir import UNKNOWN, Graph, Node
from circlepass.passes.recurrent.contract import from_composite, is_layer
from circlepass.passes.recurrent.fuse import Emit, fuse_layers
from circlepass.passes.recurrent.layer import SIGMOID, STATES, TANH, Cell, Direction, Layer, Weights
from circlepass.passes.recurrent.schedule import assembled, swapped
from circlepass.passes.recurrent.sequence_ops import to_sequence_ops
from circlepass.rewrite import Context, Operand, graph_pass, op, require


@graph_pass()
def lower_to_sequence_ops(graph: Graph, ctx: Context) -> None:
    """Turn RNN and LSTM layers, fused or as exported, into the builtin sequence operators.

    These keep their state between calls, so the application must reset the variables before each.
    Dynamic-range products become float ones, so results move by their rounding error.
    """
    matrices: list[Weights] = []

    def emit(layer: Layer) -> list[Operand]:
        results = to_sequence_ops(layer)
        matrices.extend(w for d in layer.directions for w in (d.input_weights, d.state_weights))
        return results

    before = ctx.applied[ctx.pass_name]
    _lower(graph, ctx, ("rnn", "lstm"), emit)
    if ctx.applied[ctx.pass_name] > before:
        ctx.expect.reset_state = True
        if any(each.hybrid for each in matrices) and ctx.pass_name not in ctx.expect.approximate:
            ctx.expect.approximate.append(ctx.pass_name)
        ctx.warn(
            "lower_to_sequence_ops: the model now keeps its state between calls; "
            "call reset_all_variables() before each"
        )


@graph_pass()
def lower_to_circle_gru(graph: Graph, ctx: Context) -> None:
    """Turn GRU layers, fused or as exported, into Circle's GRU operator where it computes the same.

    That takes a batch of one, only the last step as output, no mask, the reset gate after the
    product, tanh and sigmoid, and float32 weights.
    """

    def emit(layer: Layer) -> list[Operand]:
        require(ctx.format == "circle", "only Circle has a GRU operator; write a .circle file")
        return _to_circle_gru(layer)

    _lower(graph, ctx, ("gru",), emit)


def _lower(graph: Graph, ctx: Context, cells: Sequence[Cell], emit: Emit) -> None:
    if ctx.in_composite:
        return
    for node in list(filter(is_layer, graph.nodes)):
        with ctx.attempt(node):
            layer = _as_read(from_composite(node), node)
            results = emit(layer) if layer.cell in cells else []
            require(results, f"it is a layer of {layer.cell.upper()} cells")
            ctx.replace(node, {old: new for old, new in zip(node.outputs, results) if old.uses})
    fuse_layers(graph, ctx, cells, emit)


def _as_read(layer: Layer, node: Node) -> Layer:
    """Without its final states, if nothing reads them."""
    states = node.outputs[-STATES[layer.cell] * len(layer.directions) :]
    return replace(layer, final_states=layer.final_states and any(value.uses for value in states))


def _to_circle_gru(layer: Layer) -> list[Operand]:
    require(layer.output != "sequence", "Circle's GRU returns only the last step")
    require(layer.batch == 1, "Circle's GRU takes only a batch of one")
    require(layer.steps != UNKNOWN, "its length is open; pin it with --input-shape")
    require(not layer.is_masked, "Circle's GRU takes no mask")
    x = layer.x if layer.time_major else swapped(layer.x)
    lasts = [_circle_gru(layer, x, direction) for direction in layer.directions]
    return assembled(layer, (), lasts, [[h] for h in lasts])


def _circle_gru(layer: Layer, x: Operand, direction: Direction) -> Operand:
    w, u = direction.input_weights.stored, direction.state_weights.stored
    activations = direction.activation, direction.gate_activation
    require(direction.reset_after, "Circle's GRU applies the reset gate after the product")
    require(activations == (TANH, SIGMOID), "Circle's GRU has only tanh and sigmoid")
    require({w.type.dtype, u.type.dtype} == {"FLOAT32"}, "Circle's GRU takes only float32 weights")
    input_bias, state_bias = direction.biases
    (state,) = layer.initial_states(direction)
    x = op.REVERSE_V2(x, [0]) if direction.reverse else x
    return op.GRU(x, w, input_bias, u, state_bias, state, time_major=True)
