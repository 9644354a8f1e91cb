"""ONE's fold_* flags: constant folding for one operator each, whatever the result's size."""

from __future__ import annotations

from circlepass.ir import Graph
from circlepass.ops.table import has_effects
from circlepass.passes.fold.constants import folded
from circlepass.rewrite import Context, Pass, graph_pass, narrow, require

FOLDED = {
    "fold_cast": "CAST",
    "fold_densify": "DENSIFY",
    "fold_dequantize": "DEQUANTIZE",
    "fold_dwconv": "DEPTHWISE_CONV_2D",
    "fold_fully_connected": "FULLY_CONNECTED",
    "fold_gather": "GATHER",
    "fold_mul": "MUL",
    "fold_reshape": "RESHAPE",
    "fold_sparse_to_dense": "SPARSE_TO_DENSE",
    "fold_squeeze": "SQUEEZE",
}


def folder(operator: str) -> Pass:
    @graph_pass()
    def fold(graph: Graph, ctx: Context) -> None:
        for node in graph.nodes:
            if node.op == operator and node.graph is not None and not has_effects(node):
                with ctx.attempt(node):
                    require(all(v.is_constant for v in node.operands), "an input is not constant")
                    ctx.replace(node, {node.output: folded(node)[0]})

    return fold


PASSES = [
    narrow(name, f"Compute each {operator} whose inputs are constant.", folder(operator))
    for name, operator in FOLDED.items()
]
