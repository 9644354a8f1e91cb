"""Constant MUL, DIV, ADD and SUB: into each other, and into the weights before or after them."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.analysis.strides.constants import compact, regrouped, trimmed
from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ir.walk import reachable
from circlepass.ops.constants import real_values
from circlepass.ops.indexing import broadcast_shapes
from circlepass.ops.rounding import MAX_ADDEND
from circlepass.ops.table import (
    ARITHMETIC,
    BLENDS,
    CONVERSIONS,
    LAYOUT,
    MOVES_DATA,
    RANGES,
    SLICES,
    SUMS,
    source_of,
)
from circlepass.passes.fuse.gain import require_unshared
from circlepass.passes.fuse.operands import FloatLayer, in_place_of
from circlepass.passes.fuse.precision import (
    MAX_BIAS,
    MAX_FACTOR,
    MAX_SHIFT,
    TINY,
    added,
    as_float32,
    multiplied,
    require_no_epsilon,
    require_small,
    scaled_weights,
)
from circlepass.passes.fuse.steps import ZERO, Affine, affine_of, constant_step
from circlepass.passes.fuse.trail import MAX_STEPS, Trail, require_plain, trail_to
from circlepass.rewrite import Context, Declined, Operand, Term, const, known, op, require, rule
from circlepass.rewrite.match import same_value

POOLING = frozenset({"AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN"})


def _per_channel(array: Array, channels: int) -> Array:
    if array.size != channels or array.shape[-1:] != (channels,):
        array = compact(array)
        is_last = array.size == 1 or array.shape[-1] == array.size == channels
        require(is_last, "its constant is not one number for each channel")
        array = np.broadcast_to(array.ravel(), channels)
    return array.ravel()


@rule(
    lambda x, constant, activation, own: constant_step(
        x @ op(LAYERS | LAYOUT | SLICES)(..., fused_activation_function=own), constant, activation
    ),
    quantized=True,
)
def fuse_affine_after(x: Value, node: Node, ctx: Context) -> Operand:
    """Fold a constant MUL, DIV, ADD or SUB, such as a batch norm, into the weights and bias of the
    convolution or FULLY_CONNECTED before it, also through RESHAPE, TRANSPOSE and slices.

    Compressed weights stay as they are stored: float16 and sparse ones take only an addend.
    """
    trail = trail_to(x, LAYOUT | SLICES)
    host = trail.host(LAYERS, "convolution or FULLY_CONNECTED")
    layer, step = FloatLayer(host), affine_of(node).along(trail, backwards=True)
    activation = node.activation
    if host.activation != "NONE":
        # relu(y) * s is relu(y * s) for positive s. No other step passes an activation.
        passes = host.activation == "RELU" and not step.shifts and (step.scale > 0).all()
        require(passes and activation != "RELU_N1_TO_1", f"{host.op} has a fused {host.activation}")
        activation = "RELU" if activation == "NONE" else activation
    weights, bias = None, layer.plain_bias()
    if step.scales:
        scale = _per_channel(step.scale, layer.units)
        require(scale.any(), "its factor is 0")
        weights, bias = _scaled_units(layer, scale), bias * scale
        require_small(bias, MAX_BIAS)
        require_unshared(layer.weights, ctx)
    if step.shifts:
        bias = _shifted(bias, _per_channel(step.shift, layer.units))
    is_unchanged = not step.shifts and not bias.any()  # an absent bias stays absent
    return trail.replayed(layer.rebuilt(None, weights, None if is_unchanged else bias, activation))


@fuse_affine_after.also(
    lambda layered, y, constant, activation: (
        op.ADD(
            op.ADD(layered @ op(LAYERS)(...), y),
            const(constant),
            fused_activation_function=activation,
        )
        | op.ADD(
            layered @ op(LAYERS)(...),
            op.ADD(y, const(constant)),
            fused_activation_function=activation,
        )
    )
)
def _across_a_sum(layered: Value, y: Value, constant: Value, activation: str, out: Value) -> Term:
    """Addition is associative, so a residual's or a gate's constant can join the layer's bias."""
    layer = FloatLayer(Trail(layered, []).host(LAYERS, "layer"))
    shift = known(real_values(constant), "its addend is not constant")
    require(shift.ndim <= max(layered.type.rank, y.type.rank), "its addend raises the rank")
    require_small(shift)
    require(out.shape == broadcast_shapes(layered.shape, y.shape), "its addend widens the sum")
    biased = layer.rebuilt(bias=_shifted(layer.plain_bias(), _per_channel(shift, layer.units)))
    return op.ADD(biased, y, fused_activation_function=activation)


def _shifted(bias: Array, shift: Array) -> Array:
    require_small(bias, MAX_BIAS)
    require_small(shift, MAX_BIAS)
    total = added(bias, shift)
    require_no_epsilon(shift)
    return total


def _scaled_units(layer: FloatLayer, scale: Array) -> Operand:
    stored = layer.stored
    column = scale if layer.unit_axis else scale.reshape(-1, *[1] * (stored.type.rank - 1))
    quant, array = stored.type.quant, stored.array
    if quant is None or array is None or stored.type.dtype != "INT8":
        return scaled_weights(layer.plain_weights(), column)
    # Symmetric int8 weights take the factor in their scales, and its sign in their numbers.
    sizes = np.abs(scale)
    if len(quant.scale) == 1 and (sizes == sizes[0]).all():
        sizes = sizes[:1]
    is_per_unit = len(quant.scale) == len(sizes) and (
        quant.per_tensor or quant.axis == layer.unit_axis
    )
    require(
        is_per_unit and quant.is_symmetric and array.min() > -128,
        "its weights would have to be quantised anew",
    )
    scales = as_float32(sizes * quant.scale)
    require(scales.min() >= TINY, "a scale of its weights would be 0")
    signed = array * np.sign(column).astype(np.int8)
    new = Value.constant(signed, quant=quant._replace(scale=tuple(scales.tolist())))
    return in_place_of(layer.weights, new)


def _layer_of(x: Term, activation: Term) -> Term:
    return op(LAYERS - {"TRANSPOSE_CONV"})(x, ..., fused_activation_function=activation)


@rule(
    lambda x, shape, weights, activation, own: (
        _layer_of(
            made := x @ op(ARITHMETIC | LAYOUT | POOLING)(..., fused_activation_function=own),
            activation,
        )
        | op.TRANSPOSE_CONV(shape, weights, made, ..., fused_activation_function=activation)
    ),
    shared=True,
)
def fuse_affine_before(x: Value, node: Node, ctx: Context) -> dict[Value, Operand]:
    """Fold a constant MUL, DIV, ADD or SUB into the weights and bias of the convolutions or
    FULLY_CONNECTEDs that read it, also through RESHAPE, TRANSPOSE, pools and MEAN.

    An addend is folded only where the layer does not pad, since the padding does not get it.
    """
    trail = trail_to(x, LAYOUT | POOLING)
    before = known(trail.source.made_by(*ARITHMETIC), "it follows no constant arithmetic")
    require(before.activation == "NONE", f"{before.op} has a fused {before.activation}")
    require_plain(before)
    step = _with_offset(affine_of(before), node).along(trail, backwards=False)
    require_small(step.shift)
    _require_no_exact_result(step, any(each.op in BLENDS for each in trail.steps))
    is_maximum = any(each.op == "MAX_POOL_2D" for each in trail.steps)
    require(not is_maximum or step.scale.min() >= 0, "a negative factor does not pass a maximum")
    readers = [node] if trail.steps else x.users
    is_all = len(readers) == len(trail.source.uses) and all(
        each.op in LAYERS and Layer(each).x is x for each in readers
    )
    require(is_all, f"the result of {before.op} has another user")
    source = trail.replayed(step.x)
    return {each.output: _absorbing(each, step, source, ctx) for each in readers}


def _require_no_exact_result(step: Affine, is_summed: bool) -> None:
    """`1 - p` is exactly 0 where p saturates, and `x - 6.52` exact for an input near 6.52. In a
    layer, both would be what rounding leaves of large terms."""
    is_complement = (step.scale < 0).all() and not (step.scale + step.shift).any()
    require(not is_complement, "1 - x would no longer be exactly 0 at 1")
    source = source_of(step.x, MOVES_DATA | CONVERSIONS)
    is_exact = source is None or np.isfinite(RANGES.get(source.op, np.inf)).all()
    is_offset = (np.abs(step.scale) == 1).all() and np.abs(step.shift).max() >= 1
    require(not (is_exact and is_offset), "an offset would cancel after it is rounded")
    may_overflow = source is None and is_summed and np.abs(step.scale).min() < 1
    require(not may_overflow, "a sum of inputs that are not yet scaled could overflow")


def _with_offset(step: Affine, reader: Node) -> Affine:
    """The 127.5 of `(x - 127.5) / 127.5` is too large to move alone, but not with its factor."""
    if step.scales and not step.shifts and step.x.made_by("ADD", "SUB"):
        with suppress(Declined):
            offset = _inner_step(Trail(step.x, []))
            is_shrunk = np.abs(offset.shift).max() >= 1 > np.abs(step.scale).max()
            if is_shrunk and not Layer(reader).pads:
                return _composed(offset, step)
    return step


def _absorbing(node: Node, step: Affine, source: Operand, ctx: Context) -> Term:
    require_plain(node)
    layer = FloatLayer(node)
    weights = layer.plain_weights()
    scaled = bias = None
    if step.shifts:
        require(not layer.pads, f"{node.op} pads, and the padding does not get the addend")
        terms = weights * _over_weights(step.shift, layer)
        others = tuple(axis for axis in range(weights.ndim) if axis != layer.unit_axis)
        require_small(np.sqrt(np.square(terms).sum(others)), 4 * MAX_SHIFT)  # as weights magnify it
        bias = added(terms.sum(others), layer.plain_bias())
    if step.scales:
        require_unshared(layer.weights, ctx)
        scaled = scaled_weights(weights, _over_weights(step.scale, layer))
    return layer.rebuilt(source, scaled, bias)


def _over_weights(array: Array, layer: FloatLayer) -> Array:
    """For each weight, the element of a constant over the input that it meets."""
    depth = layer.weights.shape[-1]
    if layer.node.op == "FULLY_CONNECTED":
        size = layer.x.type.size
        rows = regrouped(array, layer.x.shape, (max(UNKNOWN, size // depth), depth))
        return _per_channel(known(rows, "its constant differs from row to row"), depth)
    channels = layer.x.shape[-1]
    require(channels > 0, "the number of channels is open")
    vector = _per_channel(array, channels)
    if layer.node.op == "DEPTHWISE_CONV_2D":
        require(depth % channels == 0, "its weights do not fit its input")
        return vector.repeat(depth // channels)
    groups = channels // depth
    require(channels % depth == 0 and layer.units % groups == 0, "its weights do not fit its input")
    return vector.reshape(groups, 1, 1, depth).repeat(layer.units // groups, axis=0)


@rule(
    lambda x, constant, activation: constant_step(
        x @ op(ARITHMETIC | LAYOUT)(...), constant, activation
    )
)
def merge_affine(x: Value, node: Node) -> Operand:
    """Shorten a chain of constant MUL, DIV, ADD and SUB to one MUL and one ADD at most."""
    trail = trail_to(x)
    earlier = [_inner_step(trail)]
    last = affine_of(node).along(trail, backwards=True)
    merged = _composed(earlier[0], last)
    if _length(merged) > 1:
        require(earlier[0].x.made_by(*ARITHMETIC), "it is a MUL and an ADD already")
        earlier.append(_inner_step(Trail(earlier[0].x, [])))
        merged = _composed(earlier[1], merged)
    may_cancel = any(map(_meets_its_twin, islice(reachable([node], _later_steps), MAX_STEPS)))
    require(not may_cancel, "a sum could cancel it against a value that rounds alike")
    steps = [*earlier, last]
    require_small(last.shift)
    for step in earlier:
        require_small(step.shift, MAX_ADDEND)
    stored = sum(step.scale.size + step.shift.size for step in steps)
    require(merged.scale.size + merged.shift.size <= stored, "its constants would grow")
    return trail.replayed(_as_term(merged, node.activation))


def _later_steps(node: Node) -> list[Node]:
    users = (user for user in node.output.users if user.op in ARITHMETIC)
    return [user for user in users if any(value.is_constant for value in user.operands)]


def _meets_its_twin(node: Node) -> bool:
    """`a / 1000 / 60 - b / 1000 / 60` is exactly 0 where a is b, unless only one side is merged."""
    result = node.output
    addends = {v for user in result.users if user.op in SUMS for v in user.operands} - {result}
    twins = filter(None, (addend.made_by(node.op) for addend in addends))
    return any(
        same_value(own, other) for twin in twins for own in node.operands for other in twin.operands
    )


def _inner_step(trail: Trail) -> Affine:
    node = trail.host(ARITHMETIC, "constant arithmetic")
    require(node.activation == "NONE", f"{node.op} has a fused {node.activation}")
    return affine_of(node)


def _composed(first: Affine, second: Affine) -> Affine:
    shift = multiplied(first.shift, second.scale) if first.shifts else ZERO
    require_small(shift)
    cancels = (np.abs(first.scale) > MAX_FACTOR) & (np.abs(second.scale) < 1)
    require(not cancels.any(), "a factor is too large to cancel")
    scale = multiplied(first.scale, second.scale)
    return Affine(first.x, compact(scale), compact(added(shift, second.shift)))


def _length(step: Affine) -> int:
    return 2 if step.scales and step.shifts and (step.scale != -1).any() else 1


def _as_term(step: Affine, activation: str) -> Operand:
    scale, shift = (trimmed(as_float32(part)) for part in step[1:])
    if not step.shifts:
        if not step.scales and activation == "NONE":
            return step.x
        return op.MUL(step.x, scale, fused_activation_function=activation)
    if (scale == -1).all():
        return op.SUB(shift, step.x, fused_activation_function=activation)
    product = op.MUL(step.x, scale) if step.scales else step.x
    return op.ADD(product, shift, fused_activation_function=activation)
