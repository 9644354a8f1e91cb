"""Packed weights written out in full, for consumers that cannot unpack them."""

from __future__ import annotations

from circlepass.ir import Graph, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.sparse import densified
from circlepass.ops.table import LINEAR, PRODUCTS
from circlepass.passes.fold.constants import folded
from circlepass.rewrite import Context, Operand, graph_pass, known, op, require, rule
from circlepass.rewrite.inline import reapplied

# Those with a kernel for float inputs and int8 weights.
HYBRID = PRODUCTS | {
    "EMBEDDING_LOOKUP", "SVDF", "RNN", "LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN",
    "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM",
}  # fmt: skip


@rule(lambda x: op.DEQUANTIZE(x), quantized=True, aliases=["convert_half_to_float"])
def expand_fp16_weights(x: Value, node: Node) -> Operand:
    """Store float16 weights as float32, with no DEQUANTIZE. They double in size."""
    require(x.type.dtype == "FLOAT16" and x.is_constant, "it reads no float16 constant")
    return folded(node)


@graph_pass()
def expand_quantized_weights(graph: Graph, ctx: Context) -> None:
    """Store the quantised weights of float operators as float32. They grow at least fourfold.

    A dynamic-range operator also rounds its inputs to 8 bits. The float one does not, so results
    change by that rounding error; the run says so and reports it.
    """
    expanded: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.graph is None or node.pinned or not node.outputs or not node.output.type.is_float:
            continue
        packed = [v for v in node.operands if v.type.is_quantized]
        with ctx.attempt(node):
            if packed and node.op == "DEQUANTIZE" and packed[0].is_constant:
                ctx.replace(node, {node.output: folded(node)[0]})
            elif packed and node.op in HYBRID:
                expanded |= {value: _in_float(value) for value in packed if value not in expanded}
                _expand_hybrid(node, expanded, ctx)


def _in_float(weights: Value) -> Value:
    values = known(real_values(weights), "its weights are no plain quantised constant")
    # Hybrid kernels ignore zero points, and read uint8 weights as int8.
    is_symmetric = weights.type.quant is not None and not any(weights.type.quant.zero_point)
    is_signed = weights.type.dtype in ("INT8", "INT4")
    require(is_signed and is_symmetric, "its weights are not symmetric int8 or int4")
    return Value.constant(values, weights.name)


def _expand_hybrid(node: Node, expanded: dict[Value, Value], ctx: Context) -> None:
    operands = [value and expanded.get(value, value) for value in node.inputs]
    changes = dict.fromkeys(node.options.keys() & {"asymmetric_quantize_inputs"}, False)
    term = reapplied(node, *operands, **changes).typed(*(value.type for value in node.outputs))
    ctx.replace(node, dict(zip(node.outputs, term.results())))
    if node.op != "EMBEDDING_LOOKUP" and ctx.pass_name not in ctx.expect.approximate:
        ctx.expect.approximate.append(ctx.pass_name)
        ctx.warn("dynamic-range operators now compute in float, without their 8-bit rounding")


@graph_pass()
def expand_sparse_weights(graph: Graph, ctx: Context) -> None:
    """Store sparse weights in full, with no DENSIFY."""
    dense: dict[Value, Value] = {}
    for node in graph.nodes:
        sparse = [value for value in node.operands if value.type.sparsity]
        if not sparse or node.pinned or node.op not in LINEAR | {"DENSIFY"}:
            continue
        with ctx.attempt(node):
            for value in sparse:
                if value not in dense:
                    array = known(densified(value), "its description of the sparsity is unusable")
                    dense[value] = Value.constant(array, value.name, value.type.quant)
            operands = [value and dense.get(value, value) for value in node.inputs]
            result = operands[0] if node.op == "DENSIFY" else reapplied(node, *operands)
            ctx.replace(node, {node.output: result})
