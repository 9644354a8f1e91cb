"""Clamps: into one activation, and activations into the operator before them."""

from __future__ import annotations

import math

from circlepass.ir import Node, TensorType, Value
from circlepass.ops.constants import uniform_value
from circlepass.ops.elementwise import UNBOUNDED, Range
from circlepass.ops.quantization import Grid, grid_of
from circlepass.ops.signs import may_become_nan
from circlepass.ops.table import (
    BOUNDS,
    FUSABLE,
    FUSED_CLAMPS,
    HOSTS,
    LAYOUT,
    RESCALING_HOSTS,
    SLICES,
)
from circlepass.passes.fuse.gain import require_harmless_step
from circlepass.passes.fuse.trail import require_plain, trail_to
from circlepass.rewrite import Context, Operand, Term, const, known, op, require, rule
from circlepass.rewrite.inline import reapplied

# These only pick and move elements, so a clamp may come before them as well as after.
COMMUTING = LAYOUT | SLICES | {
    "BATCH_TO_SPACE_ND", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "RESIZE_NEAREST_NEIGHBOR",
}  # fmt: skip
_NAMES = {limits: name for name, limits in FUSED_CLAMPS.items()}


@rule(
    lambda x, own: op(FUSABLE)(x @ op(HOSTS | COMMUTING)(..., fused_activation_function=own)),
    quantized=True,
)
def fuse_activation(x: Value, node: Node, out: Value, ctx: Context) -> Operand:
    """Fuse RELU, RELU6 or RELU_N1_TO_1 into the convolution, FULLY_CONNECTED, pool or arithmetic
    operator that feeds it, also through RESHAPE, TRANSPOSE and slices.

    A quantised activation that changes the scale is fused if the result stays within one step.
    """
    trail = trail_to(x, COMMUTING)
    host = trail.host(HOSTS, "operator that can hold an activation")
    both = _within(known(FUSED_CLAMPS.get(host.activation), f"it follows {host.activation}"), node)
    activation = known(_NAMES.get(both), f"no activation is {host.activation} and then {node.op}")
    require(x.type.dtype == out.type.dtype, "it changes the type")
    require(x.type.dtype == "FLOAT32" or x.type.quant, "it is neither float32 nor quantised")
    if x.type.quant != out.type.quant:
        require(host.op in RESCALING_HOSTS, f"{host.op} cannot change the scale")
        require(_rescaling_error(x.type, out.type, both) < 0.95, "it could move by over one step")
        require_harmless_step(out, ctx)
    fused = reapplied(host, *host.inputs, fused_activation_function=activation)
    return trail.replayed(fused.typed(host.output.type._replace(quant=out.type.quant)))


def _rescaling_error(inner: TensorType, outer: TensorType, limits: Range) -> float:
    """In steps of the result: how much rounding and saturating to `inner` first can change it."""
    first, last = byte_grid(inner), byte_grid(outer)
    cut_off = max(first.low - max(last.low, limits[0]), min(last.high, limits[1]) - first.high)
    return max(first.step / 2, cut_off) / last.step


def byte_grid(tensor: TensorType) -> Grid:
    require(tensor.dtype in ("INT8", "UINT8"), "it changes the scale of wide integers")
    return known(grid_of(tensor), "it has no single scale")


@rule(lambda x, limit: op(BOUNDS)(x, const(limit)) | op(FUSABLE)(x @ op(BOUNDS | FUSABLE)(...)))
def fuse_relu6(x: Value, node: Node, out: Value) -> Term:
    """Turn MINIMUM, MAXIMUM and RELU that clamp to 0..6 into RELU6.

    Likewise 0..infinity becomes RELU, and -1..1 becomes RELU_N1_TO_1.
    """
    require(out.type.dtype == "FLOAT32", "it is not float32")
    clamps = [node]
    if len(x.uses) == 1 and (inner := x.made_by(*BOUNDS, *FUSABLE)):
        operands = [value for value in inner.operands if uniform_value(value) is None]
        if len(operands) == 1:
            require_plain(inner)
            clamps, x = [inner, node], operands[0]
    require(len(clamps) > 1 or node.op in BOUNDS, "it follows no other clamp to a constant")
    require(x.shape == out.shape, "a limit widens the result")
    is_bound = any(clamp.op in BOUNDS for clamp in clamps)
    require(not (is_bound and may_become_nan(x)), "MAXIMUM and MINIMUM can drop a NaN, unlike RELU")
    limits = UNBOUNDED
    for clamp in clamps:
        limits = _within(limits, clamp)
    if limits not in _NAMES and x.producer is not None and x.producer.activation in FUSABLE:
        limits = _clamped(FUSED_CLAMPS[x.producer.activation], limits)
    name = _NAMES.get(limits, "NONE")
    require(name != "NONE", f"no activation clamps to {limits[0]:g}..{limits[1]:g}")
    return op(name)(x)


def _within(limits: Range, clamp: Node) -> Range:
    """The limits of one clamp that does the work of `limits` and then of the node."""
    if clamp.op in FUSED_CLAMPS:
        return _clamped(limits, FUSED_CLAMPS[clamp.op])
    numbers = [number for v in clamp.operands if (number := uniform_value(v)) is not None]
    require(len(numbers) == 1 and not math.isnan(numbers[0]), "its limit is not one number")
    own = (numbers[0], math.inf) if clamp.op == "MAXIMUM" else (-math.inf, numbers[0])
    return _clamped(limits, own)


def _clamped(first: Range, second: Range) -> Range:
    low, high = (min(max(end, second[0]), second[1]) for end in first)
    return low, high
