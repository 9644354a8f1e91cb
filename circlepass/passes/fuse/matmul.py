"""BATCH_MATMUL: transposes into its flags, and constant weights into FULLY_CONNECTED."""

from __future__ import annotations

from circlepass.analysis.strides.chains import is_view, view_through
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.constants import stored_constant
from circlepass.ops.indexing import permutation_of
from circlepass.ops.table import LAYOUT, VIEWS, has_effects
from circlepass.passes.fuse.gain import require_harmless_step, require_unshared
from circlepass.passes.fuse.operands import in_place_of
from circlepass.passes.fuse.trail import trail_to
from circlepass.rewrite import Context, Operand, Term, const, known, op, require, rule
from circlepass.rewrite.build import reshaped
from circlepass.rewrite.inline import altered, reapplied

_SLOW_ADJOINT = "the kernels transpose a left operand at run time"


def without_transpose(value: Value) -> tuple[Value, bool]:
    """The operand of a TRANSPOSE that swaps exactly the last two axes, and True; or the value."""
    node = value.made_by("TRANSPOSE")
    if node is None or has_effects(node) or node.input(0).type.quant != value.type.quant:
        return value, False
    rank = value.type.rank
    swaps = permutation_of(node) == (*range(rank - 2), rank - 1, rank - 2)
    return (node.input(0), True) if swaps else (value, False)


@rule(
    lambda x, y: (
        op.BATCH_MATMUL(x @ op.TRANSPOSE(...), y) | op.BATCH_MATMUL(x, y @ op.TRANSPOSE(...))
    ),
    shared=True,
    quantized=True,
)
def fuse_transpose_into_bmm(x: Value, y: Value, node: Node, ctx: Context) -> Term:
    """Turn a TRANSPOSE of the last two axes, before or after a BATCH_MATMUL, into adjoint flags.

    The default pipeline does not set the flag of the left operand, which gains no time.
    """
    (left, flips_x), (right, flips_y) = without_transpose(x), without_transpose(y)
    require(flips_x or flips_y, "the TRANSPOSE does not swap just the last two axes")
    if ctx.policy.needs_gain and flips_x and not node.options["adj_x"]:
        require(flips_y, _SLOW_ADJOINT)
        left, flips_x = x, False
    adj_x, adj_y = node.options["adj_x"] != flips_x, node.options["adj_y"] != flips_y
    return altered(node, x=left, y=right, adj_x=adj_x, adj_y=adj_y)


@fuse_transpose_into_bmm.also(
    lambda product, x, y: op.TRANSPOSE(product @ op.BATCH_MATMUL(x, y), ...)
)
def _transposed_product(product: Value, x: Value, y: Value, out: Value, ctx: Context) -> Term:
    node = known(product.producer, "it follows no BATCH_MATMUL")
    require(without_transpose(out)[1], "the TRANSPOSE does not swap just the last two axes")
    adj_x, adj_y = not node.options["adj_y"], not node.options["adj_x"]
    if ctx.policy.needs_gain:
        require(not adj_x, _SLOW_ADJOINT)
        require(not stored_constant(y).is_constant, "its weights would no longer be packed once")
    return reapplied(node, y, x, adj_x=adj_x, adj_y=adj_y).typed(out.type)


@rule(lambda x, y: op.BATCH_MATMUL(x, const(y)), quantized=True)
def bmm_to_fc(x: Value, y: Value, node: Node, out: Value, ctx: Context) -> Term:
    """Replace a BATCH_MATMUL by one constant matrix with FULLY_CONNECTED, which can also hold a
    bias and an activation. Float16 and int8 weights stay as they are stored."""
    rows: Operand = x
    if node.options["adj_x"]:  # free where the swap moves no data
        is_view = 1 in x.shape[-2:] and x.type.unknown_dims <= 1
        require(is_view, "its left operand is transposed")
        rows = reshaped(x, (*x.shape[:-2], x.shape[-1], x.shape[-2]))
        require(not ctx.policy.needs_gain or x.made_by(*VIEWS), "a RESHAPE would be added")
    is_matrix = 2 <= y.type.rank <= x.type.rank and set(y.shape[:-2]) <= {1}
    require(is_matrix and y.type.size > 0, "its constant is not one matrix")
    types = x.type.dtype, y.type.dtype, out.type.dtype
    if types != ("FLOAT32",) * 3:
        require(types in (("INT8",) * 3, ("FLOAT32", "INT8", "FLOAT32")), "it has unusual types")
        quant = known(y.type.quant, "its weights have no scale")
        require(quant.per_tensor and quant.is_symmetric, "its weights are not symmetric")
        require_harmless_step(out, ctx)  # the two kernels round differently
    return op.FULLY_CONNECTED(
        rows,
        _as_weights(y, node.options["adj_y"], ctx),
        None,
        keep_num_dims=x.type.rank != 2,
        asymmetric_quantize_inputs=node.options["asymmetric_quantize_inputs"],
    ).typed(out.type)


@bmm_to_fc.also(lambda w, y: op.BATCH_MATMUL(const(w), y @ op(LAYOUT)(...), adj_y=False))
def _weights_on_the_left(w: Value, y: Value, node: Node, out: Value, ctx: Context) -> Term:
    """W times a transposed x, as einsum is exported, is the transpose of a layer on x."""
    require(
        w.type.rank == y.type.rank == 2 and out.type.dtype == "FLOAT32", "it is no float matrix"
    )
    trail = trail_to(y)
    view = view_through(trail.steps) if trail.steps and all(map(is_view, trail.steps)) else None
    back = view and view.transposed([1, 0])
    is_transposed = back and back.keeps_order and y.shape[0] != UNKNOWN and 1 not in back.shape
    require(is_transposed and len(y.uses) == 1, "its right operand is no transposed input")
    require(trail.source.shape[-1:] == y.shape[:1], "its input's last axis is not the depth")
    weights = _as_weights(w, not node.options["adj_x"], ctx)
    return op.TRANSPOSE(op.FULLY_CONNECTED(trail.source, weights, None), [1, 0])


def _as_weights(y: Value, is_adjoint: bool, ctx: Context) -> Operand:
    """The matrix with a row for each unit."""
    if is_adjoint and y.type.rank == 2:
        return y
    require_unshared(y, ctx)
    stored = stored_constant(y)
    matrix = known(stored.array, "its weights are no plain constant").reshape(y.shape[-2:])
    quant = stored.type.quant
    if quant is not None:
        is_per_unit = quant.axis == y.type.rank - (2 if is_adjoint else 1)
        require(quant.per_tensor or is_per_unit, "its weights have no scale for each unit")
        quant = quant._replace(axis=0)
    return in_place_of(y, Value.constant(matrix if is_adjoint else matrix.T, quant=quant))
