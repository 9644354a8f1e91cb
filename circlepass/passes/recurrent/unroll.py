"""Fused layers and the builtin sequence operators, written out step by step."""

from __future__ import annotations

from circlepass.ir import Graph, Node
from circlepass.passes.recurrent.contract import from_composite, is_layer
from circlepass.passes.recurrent.layer import Layer
from circlepass.passes.recurrent.schedule import unrolled
from circlepass.passes.recurrent.sequence_ops import SEQUENCE_OPS, from_sequence_op
from circlepass.rewrite import Context, Operand, graph_pass, op, require, rule


@rule(lambda: op.STABLEHLO_COMPOSITE(...), quantized=True)
def unroll_recurrent(node: Node, *, max_steps: int = 1024) -> list[Operand]:
    """Write out a fused GRU, RNN or LSTM layer of at most `max_steps` steps, with no loop."""
    require(is_layer(node), "it is not a recurrent layer")
    return _steps(from_composite(node), max_steps)


@graph_pass()
def unroll_sequence_ops(graph: Graph, ctx: Context, *, max_steps: int = 1024) -> None:
    """Write out each float sequence LSTM or RNN operator of at most `max_steps` steps.

    These operators keep their state between calls. The result starts every call from zeros, as the
    original does after its variables are reset. `make_streaming` keeps the state.
    """
    for node in [node for node in graph.nodes if node.op in SEQUENCE_OPS]:
        with ctx.attempt(node):
            results = _steps(from_sequence_op(node), max_steps)
            ctx.replace(node, dict(zip(node.outputs, results)))
            ctx.expect.reset_state = True
            ctx.warn(
                "unroll_sequence_ops: each call now starts from a zero state, where the original "
                "went on from the call before; make_streaming keeps the state"
            )


def _steps(layer: Layer, max_steps: int) -> list[Operand]:
    require(layer.steps <= max_steps, f"it has more than max_steps={max_steps} steps")
    return unrolled(layer)
