"""Normalisation composites as Circle's INSTANCE_NORM and RMS_NORM."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from circlepass.ir import UNKNOWN, Array, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.indexing import inverse_permutation, merged_size
from circlepass.passes.legalize.shaping import viewed
from circlepass.rewrite import Context, Operand, Term, known, op, require, rule
from circlepass.rewrite.build import attributes_of

RMS_NORM_RANKS = (3, 4)
_RMS_NORMS = ("odml.rms_norm", "circlepass.rms_norm")
_LAYER_NORMS = ("odml.group_norm", "circlepass.layer_norm")
_INSTANCE_NORM = "circlepass.instance_norm"


def _fused_norm() -> Term:
    names = (_INSTANCE_NORM, *_RMS_NORMS, *_LAYER_NORMS)
    choices: list[Term] = [op.STABLEHLO_COMPOSITE(..., name=name) for name in names]
    return reduce(Term.__or__, choices)


@rule(_fused_norm)
def lower_to_circle_ops(node: Node, ctx: Context) -> Operand:
    """Turn fused norms into Circle's INSTANCE_NORM and RMS_NORM, where those compute the same.

    A layer norm over the last axes becomes an RMS_NORM of the centred input, which every Circle
    runtime has, and one over inner axes becomes an INSTANCE_NORM. The result must be a .circle.
    """
    require(ctx.format == "circle", "only a .circle file can hold Circle's operators")
    name, (x, *given) = node.options["name"], node.operands
    require(x.type.dtype == "FLOAT32", "Circle's kernels take only float32")
    require(len(given) == (1 if name in _RMS_NORMS else 2), "its operands are not those of a norm")
    require(len(node.outputs) == 1 and x.type.rank > 0, "it is not shaped like a norm")
    parameters = [known(real_values(each), "gamma or beta is not constant") for each in given]
    attributes = known(attributes_of(node), "its attributes cannot be read")
    require(isinstance(attributes.get("epsilon"), float), "it has no epsilon")
    epsilon = attributes["epsilon"]
    if name == _INSTANCE_NORM:
        return _instance_norm(x, attributes.get("channel_axis"), *parameters, epsilon=epsilon)
    axes = _axes(name, attributes, x.type.rank)
    is_trailing = axes[-1] == x.type.rank - 1
    if name in _RMS_NORMS:
        require(is_trailing, "RMS_NORM works only on the last axes")
        return _rms_norm(x, axes[0], parameters[0], epsilon)
    gamma, beta = parameters
    if is_trailing:
        centred = x - op.MEAN(x, axes, keep_dims=True)
        return _shifted(_rms_norm(centred, axes[0], gamma, epsilon), beta)
    return _shifted(_scaled(_standardized(x, axes, epsilon), gamma), beta)


def _axes(name: str, attributes: dict[str, Any], rank: int) -> list[int]:
    if name == "odml.group_norm":
        is_layer_norm = (attributes.get("num_groups"), attributes.get("sub_type")) == (1, 1)
        is_last = attributes.get("channel_axis", -1) in (-1, rank - 1)
        require(is_layer_norm and is_last, "this group norm is no layer norm over the last axis")
    if name.startswith("odml."):
        return [rank - 1]
    axes = sorted(int(axis) % rank for axis in attributes.get("axes", ()))
    require(axes and axes == list(range(axes[0], axes[-1] + 1)), "its axes are not neighbours")
    return axes


def _scaled(term: Operand, gamma: Array) -> Operand:
    return term if (gamma == 1).all() else term * gamma


def _shifted(term: Operand, beta: Array) -> Operand:
    return term + beta if beta.any() else term


def _rms_norm(x: Operand, first_axis: int, gamma: Array, epsilon: float) -> Operand:
    """Over the axes from `first_axis` on."""
    require(epsilon > 0, "onert reads an epsilon of 0 as 1e-6")
    outer, inner = x.type.shape[:first_axis], x.type.shape[first_axis:]
    require(UNKNOWN not in inner, "a normalised axis is open")
    fits = len(inner) == 1 and x.type.rank in RMS_NORM_RANKS
    rows = x if fits else viewed(x, (1, merged_size(outer), merged_size(inner)))
    varies_outside = math.prod(gamma.shape[: -len(inner)]) > 1
    own = np.ones(()) if varies_outside else gamma.reshape(gamma.shape[-len(inner) :])
    flat = np.broadcast_to(own, inner).astype(np.float32).ravel()
    result = viewed(op.RMS_NORM(rows, flat, epsilon=epsilon), x.shape)
    return _scaled(result, gamma) if varies_outside else result


def _standardized(x: Value, axes: list[int], epsilon: float) -> Operand:
    first, end = axes[0], axes[-1] + 1
    outer, over, inner = map(merged_size, (x.shape[:first], x.shape[first:end], x.shape[end:]))
    image = viewed(x, (outer, 1, over, inner))
    return viewed(op.INSTANCE_NORM(image, [1.0], [0.0], epsilon=epsilon), x.shape)


def _instance_norm(x: Value, channel_axis: Any, *parameters: Array, epsilon: float) -> Operand:
    """Always at rank 4 with the channels last: older kernels take nothing else."""
    rank = x.type.rank
    require(rank >= 3 and channel_axis in (1, rank - 1), "its channels are neither first nor last")
    order = (0, *range(2, rank), 1)
    last = x if channel_axis == rank - 1 else op.TRANSPOSE(x, list(order))
    batch, *space, channels = last.type.shape
    image = last if rank == 4 else viewed(last, (batch, 1, merged_size(space), channels))
    require(all(each.size in (1, channels) for each in parameters), "gamma is not per channel")
    normal = op.INSTANCE_NORM(image, *(each.ravel() for each in parameters), epsilon=epsilon)
    result = viewed(normal, last.shape)
    return result if last is x else op.TRANSPOSE(result, list(inverse_permutation(order)))
