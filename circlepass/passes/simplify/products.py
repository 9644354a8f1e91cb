"""Views around matrix products, which can often do that work themselves."""

from __future__ import annotations

from circlepass.analysis.stated import stated_type
from circlepass.analysis.tracing.sizes import restores_shape
from circlepass.ir import Node, Value
from circlepass.ir.node import RETURN
from circlepass.ops.indexing import permutation_of
from circlepass.ops.table import BINARY, CONVERSIONS, UNARY, VIEWS, has_effects
from circlepass.passes.simplify.spelling import USUAL_RANK
from circlepass.rewrite import Context, Operand, known, op, require, rule
from circlepass.rewrite.inline import reapplied
from circlepass.rewrite.terms import Apply

_VIEW = op(VIEWS)
_NAME_NO_AXIS = UNARY | BINARY | CONVERSIONS | {RETURN, "RESHAPE", "FULLY_CONNECTED", "SOFTMAX"}


@rule(
    lambda x, flat, act: op.FULLY_CONNECTED(
        flat @ _VIEW(x, ...), ..., fused_activation_function=act
    ),
    quantized=True,
)
def absorb_views(x: Value, flat: Value, node: Node, out: Value) -> Operand:
    """Let FULLY_CONNECTED and BATCH_MATMUL do the work of the views next to them.

    FULLY_CONNECTED flattens its input itself, and restores the leading axes with keep_num_dims.
    BATCH_MATMUL takes over the slow part of a TRANSPOSE: that which moves the last axis.
    """
    require(out.type.rank == 2, "it keeps the axes that the view gives it")
    return _on_rows_of(x, flat, node).typed(out.type)


def _on_rows_of(x: Value, flat: Value, product: Node) -> Apply:
    weights = product.input(1)
    require(len(product.outputs) == 1 and weights.type.rank == 2, "its weights are shuffled")
    require(x.type.quant == flat.type.quant and not x.type.sparsity, "the view changes the scale")
    require(2 <= x.type.rank <= USUAL_RANK, "some runtimes refuse the rank of the view's input")
    # Kernels that quantise float rows on the fly take the last axis for the row.
    is_plain = stated_type(x).is_static and x.type.dtype == weights.type.dtype
    require(x.shape[-1] == weights.shape[-1] > 0 or is_plain, "its rows are not the last axis")
    return reapplied(product, x, *product.inputs[1:], keep_num_dims=False)


@absorb_views.also(
    lambda x, rows, act: _VIEW(
        rows @ op.FULLY_CONNECTED(x, ..., fused_activation_function=act), ...
    ),
    quantized=True,
)
def _view_after(x: Value, rows: Value, node: Node, out: Value, ctx: Context) -> Operand:
    product = known(rows.producer, "it has no producer")
    require(len(product.outputs) == 1 and rows.type.quant == out.type.quant, "the scale changes")
    depth, units = product.input(1).shape[-1:], rows.shape[-1:]
    require(product.input(1).type.is_static, "the size of its weights is open")
    is_clear = out.type.unknown_dims <= 1 or restores_shape(node, x, units)
    require(is_clear and out.shape, "several of its dimensions are open")
    if out.shape[1:] == units and min(units) > 0:
        return reapplied(product, *product.inputs, keep_num_dims=False).typed(out.type)
    # onert ignores keep_num_dims. So the view stays in Circle, and before what names an axis.
    may_keep = ctx.format != "circle" and all(user.op in _NAME_NO_AXIS for user in out.users)
    if may_keep and x.shape == (*out.shape[:-1], *depth) and out.shape[-1:] == units:
        require(out.type.rank <= USUAL_RANK, "some runtimes refuse the rank of the result")
        return reapplied(product, *product.inputs, keep_num_dims=True).typed(out.type)
    # A RESHAPE follows anyway, so one before the product can go.
    before = known(x.made_by(*VIEWS), "no form of FULLY_CONNECTED gives that shape")
    require(len(x.uses) == 1 and not has_effects(before), "the view before it has another user")
    # TFLite Micro would take an open count of rows for 1.
    is_known = stated_type(before.input(0)).is_static and out.type.unknown_dims <= 1
    require(is_known and 0 not in out.shape, "a size is open or zero")
    flat = _on_rows_of(before.input(0), x, product)
    flat.typed(flat.type._replace(dtype=out.type.dtype, quant=out.type.quant))
    return op.RESHAPE(flat, list(out.shape))


@absorb_views.also(
    lambda x, y, moved: op.BATCH_MATMUL(x, moved @ op.TRANSPOSE(y, ...), adj_y=False),
    quantized=True,
)
def _keep_last_axis(x: Value, y: Value, moved: Value, node: Node, out: Value) -> Operand:
    """The queries, keys and values of attention then share one TRANSPOSE, above their SPLIT."""
    order = known(permutation_of(known(moved.producer, "it has no producer")), "its order is open")
    require(len(order) > 2 and order[-2] == len(order) - 1, "the last axis would move all the same")
    rest = [*order[:-2], order[-1], order[-2]]
    require(rest != sorted(rest), "it only swaps the last two axes")
    require(x.type.dtype == y.type.dtype and y.type.quant == moved.type.quant, "the types differ")
    return reapplied(node, x, op.TRANSPOSE(y, rest), adj_y=True).typed(out.type)
