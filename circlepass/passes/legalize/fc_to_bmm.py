"""FULLY_CONNECTED with run-time weights as BATCH_MATMUL."""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import UNKNOWN, Node, Quantization, Value
from circlepass.ops.constants import is_computed_from_constants, real_values, uniform_value
from circlepass.ops.quantization import Grid, grid_of, with_scales
from circlepass.ops.table import FUSED_CLAMPS
from circlepass.passes.fuse.matmul import without_transpose
from circlepass.passes.legalize.shaping import scaled_like
from circlepass.rewrite import Operand, Term, known, op, optional, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.terms import Apply

MAX_MATMUL_RANK = 5
INT8_LEVELS = 255


@rule(
    lambda x, weights, bias, activation: op.FULLY_CONNECTED(
        x, weights, optional(bias), fused_activation_function=activation
    ),
    quantized=True,
    aliases=["replace_non_const_fc_with_batch_matmul"],
)
def fc_to_bmm(x: Value, weights: Value, bias: Value | None, activation: str, node: Node) -> Operand:
    """Replace a FULLY_CONNECTED whose weights are computed at run time with BATCH_MATMUL.

    A TRANSPOSE of the last two axes of either operand becomes an adjoint flag. A bias becomes an
    ADD that carries the fused activation. An int8 operator is replaced where the result stays
    within one quantisation step.
    """
    out = node.output
    require(not is_computed_from_constants(weights), "its weights are constant")
    require(node.options["weights_format"] == "DEFAULT", "its weights are shuffled")
    require(activation != "SIGN_BIT", "no operator computes its SIGN_BIT activation")
    require(activation in (*FUSED_CLAMPS, "TANH"), f"its activation {activation} is unknown")
    require(
        weights.type.rank == 2 and not node.options["quant_spec"], "its weights are no plain matrix"
    )
    if bias is not None and uniform_value(bias) == 0:
        bias = None

    product = _product(x, weights, node.options["keep_num_dims"])
    if out.type.dtype != "FLOAT32" or weights.type.dtype != "FLOAT32":
        return _quantised(product, node, bias)
    result = _in_result_shape(product, node)
    if bias is not None and activation in FUSED_CLAMPS:
        return op.ADD(result, _as_row(bias), fused_activation_function=activation)
    if bias is not None:  # ADD's kernels silently ignore a fused TANH
        result = op.ADD(result, _as_row(bias))
    return result if activation == "NONE" else op(activation)(result)


def _product(x: Value, weights: Value, keep_num_dims: bool) -> Apply:
    """x times the transposed weights, where the operator takes x as rows of the weights' depth."""
    depth = weights.shape[1]
    right, is_right_transposed = without_transpose(weights)
    # With an open size on either side, only keep_num_dims promises that the two agree.
    is_rows = x.type.rank >= 2 and (keep_num_dims or x.shape[-1] == depth != UNKNOWN)
    left: Operand
    if is_rows and x.type.rank <= MAX_MATMUL_RANK:
        left, is_left_transposed = without_transpose(x)
    else:
        left, is_left_transposed = op.RESHAPE(x, _rows_of(weights, 1)), False
    return op.BATCH_MATMUL(left, right, adj_x=is_left_transposed, adj_y=not is_right_transposed)


def _dimension(value: Value, axis: int) -> Term:
    return op.SLICE(op.SHAPE(value), [axis], [1])


def _rows_of(weights: Value, axis: int) -> Operand:
    """The shape [-1, n], where n is a dimension of the weights."""
    if weights.shape[axis] != UNKNOWN:
        return [-1, weights.shape[axis]]
    return op.CONCATENATION([-1], _dimension(weights, axis), axis=0)


def _in_result_shape(product: Apply, node: Node) -> Operand:
    x, weights = node.input(0), node.input(1)
    if not node.options["keep_num_dims"]:
        return product if product.type.rank == 2 else op.RESHAPE(product, _rows_of(weights, 0))
    if product.type.rank == x.type.rank:
        return product
    shape = (*x.shape[:-1], weights.shape[0])
    if shape.count(UNKNOWN) <= 1:
        return op.RESHAPE(product, list(shape))
    outer = op.SLICE(op.SHAPE(x), [0], [x.type.rank - 1])
    return op.RESHAPE(product, op.CONCATENATION(outer, _dimension(weights, 0), axis=0))


def _as_row(bias: Value) -> Operand:
    """The kernel reads a bias as a flat list, whatever its shape."""
    return bias if bias.type.rank == 1 else reshaped(bias, [bias.type.size])


def _quantised(product: Apply, node: Node, bias: Value | None) -> Operand:
    types = [node.input(0).type, node.input(1).type, node.output.type]
    require(all(each.dtype == "INT8" for each in types), "it is neither all float nor all int8")
    _, weights, out = (known(grid_of(each), "it has a scale per channel") for each in types)
    require(not weights.zero_point, "runtimes disagree on the zero point of its weights")
    require(node.activation in FUSED_CLAMPS, f"its {node.activation} would need a scale of its own")
    ends = (out.saturated(np.rint(end / out.step)) for end in FUSED_CLAMPS[node.activation])
    live = Grid(out.step, out.zero_point, *map(int, ends))  # what the activation leaves
    if bias is None:
        result = _in_result_shape(scaled_like(product, node.output), node)
        return result if live == out else op(node.activation)(result)
    inner, addend = _bias_in_steps(bias, live)
    result = _in_result_shape(product.typed(product.type._replace(quant=inner)), node)
    return op.ADD(result, addend, fused_activation_function=node.activation)


def _bias_in_steps(bias: Value, result: Grid) -> tuple[Quantization, Value]:
    """The scale of the bare product, and the bias as an int8 constant.

    BATCH_MATMUL rounds and saturates before the bias is added. So its range must hold every
    product that leads to an unsaturated result, with steps fine enough to round only once more.
    """
    values = known(real_values(bias), "an int8 ADD cannot take its run-time int32 bias").ravel()
    low = min(0.0, result.low - float(values.max()))
    high = max(0.0, result.high - float(values.min()))
    step = (high - low) / (INT8_LEVELS - 1)  # a spare level, since the zero point is rounded
    bias_step = float(np.abs(values).max()) / 127
    # Two numbers that differ by less than a step round to neighbours at worst.
    is_fine = (step + bias_step) / 2 < 0.95 * result.step
    require(is_fine, "its bias is too large to stay within one step")
    stored = np.rint(values / bias_step).astype(np.int8)
    inner = with_scales([step], math.ceil(-low / step) - 128)
    return inner, Value.constant(stored, quant=with_scales([bias_step]))
