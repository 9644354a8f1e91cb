"""ONE's fold_* flags: constant folding for one operator each, whatever the result's size."""

from __future__ import annotations

from circlepass.ir import Graph, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import has_effects
from circlepass.passes.fold.constants import folded
from circlepass.rewrite import Context, Operand, Pass, graph_pass, known, narrow, op, require, rule
from circlepass.rewrite.inline import reapplied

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


@rule(lambda table, indices: op.DEQUANTIZE(op.GATHER(table, indices)), quantized=True)
def _gather_in_floats(table: Value, indices: Value, node: Node) -> Operand:
    numbers = known(real_values(table), "its table is not a constant that can be read")
    gather = known(node.input(0).producer, "nothing computes its input")
    return reapplied(gather, Value.constant(numbers, table.name), indices)


_ALSO = {"DEQUANTIZE": [_gather_in_floats]}
PASSES = [
    narrow(
        name,
        f"Compute each {operator} whose inputs are constant.",
        folder(operator),
        *_ALSO.get(operator, ()),
    )
    for name, operator in FOLDED.items()
]
