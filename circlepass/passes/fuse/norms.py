"""Layer, RMS, instance and L2 norms as single operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from circlepass.ir import UNKNOWN, Graph
from circlepass.passes.fuse.gain import replace_if_leaner
from circlepass.passes.fuse.moments import ROUNDING
from circlepass.passes.fuse.norm_terms import (
    as_composite,
    epsilon_of,
    input_of,
    is_shortest,
    over_axes,
    shortest_form,
)
from circlepass.passes.fuse.precision import as_float32
from circlepass.passes.fuse.standardize import Norm, is_root, norms_at
from circlepass.rewrite import Context, Operand, Term, graph_pass, known, op, require
from circlepass.rewrite.build import reshaped

L2_FLOOR = 1e-12  # the kernel of L2_NORMALIZATION holds the sum of squares above this

# Given where one norm could end: those endings that are the pass's kind of norm.
Chooser = Callable[[list[Norm]], list[Norm]]


def _fuse(
    graph: Graph,
    ctx: Context,
    choose: Chooser,
    build: Callable[[Norm, Context], Operand],
    centred: bool,
) -> None:
    if ctx.in_composite:
        return
    for root in filter(is_root, graph.nodes):
        if root.graph is None or (ctx.policy.needs_gain and is_shortest(root)):
            continue
        with ctx.attempt(root):
            for endings in norms_at(root, centred):
                require(endings, "it does not normalise whole axes of its result")
                if not ctx.policy.inlines_composites:  # a delegate's kernel would not broadcast x
                    endings = [norm for norm in endings if not norm.stretches]
                    require(endings, "its constants could stretch an open axis")
                if fitting := choose(endings):
                    _replace(max(reversed(fitting), key=_merit), ctx, build)


def _merit(norm: Norm) -> tuple[bool, int, bool]:
    return norm.is_last_axis, norm.steps, not norm.needs_reshape


def _replace(norm: Norm, ctx: Context, build: Callable[[Norm, Context], Operand]) -> None:
    last = known(norm.result.producer, "it has no result")
    if ctx.policy.inlines_composites:  # so none is made
        require(not norm.is_quantised, "it is quantised")
        replace_if_leaner(ctx, last, {norm.result: shortest_form(norm)})
    else:
        term = build(norm, ctx)
        is_bare = norm.activation == "NONE" or norm.is_quantised
        ctx.replace(last, {norm.result: term if is_bare else op(norm.activation)(term)})


def _unclamped(norms: list[Norm]) -> list[Norm]:
    require(not any(norm.spread.floor for norm in norms), "its variance is clamped")
    return norms


@graph_pass()
def fuse_layer_norm(graph: Graph, ctx: Context) -> None:
    """Turn a layer norm, in any spelling and over any axes, into one composite.

    That is `odml.group_norm` over the last axis up to rank 4, else `circlepass.layer_norm`. The
    default pipeline leaves the shortest spelling in its place, where that has fewer operators.
    """
    _fuse(graph, ctx, _layer_norms, _layer_norm, centred=True)


def _layer_norms(endings: list[Norm]) -> list[Norm]:
    is_instance = any(
        not norm.is_last_axis and norm.affine_axes for norm in _instance_norms(endings)
    )
    require(not is_instance, "it is an instance norm")
    return _unclamped(_with_own_affine(endings))


def _with_own_affine(endings: list[Norm]) -> list[Norm]:
    """Constants that vary along other axes stay outside, unless they are woven into the norm."""
    return [norm for norm in endings if norm.affine_axes <= set(norm.axes)] or endings[:1]


def _fits_odml(norm: Norm, lowest_rank: int) -> bool:
    is_per_channel = norm.is_last_axis and norm.affine_axes <= set(norm.axes)
    is_plain = norm.result.shape[-1] != UNKNOWN and not norm.is_quantised
    return is_per_channel and is_plain and lowest_rank <= norm.rank <= 4


def _layer_norm(norm: Norm, ctx: Context) -> Term:
    constants = [over_axes(array, norm) for array in (norm.gamma, norm.beta)]
    if not _fits_odml(norm, 1):
        return as_composite("circlepass.layer_norm", norm, constants, {"axes": list(norm.axes)})
    attributes = {"num_groups": 1, "sub_type": 1, "channel_axis": norm.rank - 1}
    return as_composite("odml.group_norm", norm, constants, attributes, version=1)


@graph_pass()
def fuse_rms_norm(graph: Graph, ctx: Context) -> None:
    """Turn an RMS norm into the composite `odml.rms_norm`, or in a Circle model into RMS_NORM.

    One that is not over the last axis at rank 2 to 4 becomes `circlepass.rms_norm`. The default
    pipeline leaves the shortest spelling in its place, where that has fewer operators.
    """
    _fuse(graph, ctx, _rms_norms, _rms_norm, centred=False)


def _rms_norms(endings: list[Norm]) -> list[Norm]:
    return _unclamped(_with_own_affine(endings))


def _rms_norm(norm: Norm, ctx: Context) -> Operand:
    gamma = over_axes(norm.gamma, norm)
    if not _fits_odml(norm, 2):
        return as_composite("circlepass.rms_norm", norm, [gamma], {"axes": list(norm.axes)})
    if ctx.format != "circle":
        return as_composite("odml.rms_norm", norm, [gamma], {})
    shape = norm.result.shape  # ONE's kernel starts at rank 3
    x = input_of(norm) if norm.rank > 2 else reshaped(norm.x, (1, *shape))
    result = op.RMS_NORM(x, gamma, epsilon=epsilon_of(norm))
    return result if norm.rank > 2 else reshaped(result, shape)


@graph_pass()
def fuse_instance_norm(graph: Graph, ctx: Context) -> None:
    """Turn an instance norm, with channels first or last, into `circlepass.instance_norm`.

    The default pipeline leaves the shortest spelling in its place, where that has fewer operators.
    """
    _fuse(graph, ctx, _instance_norms, _instance_norm, centred=True)


def _channel_axis(norm: Norm) -> int | None:
    shape = norm.result.shape
    for channel in (norm.rank - 1, 1) if 3 <= norm.rank <= 5 else ():
        spatial = tuple(i for i in range(1, norm.rank) if i != channel and shape[i] != 1)
        if norm.axes == spatial and norm.affine_axes <= {channel} and shape[channel] != UNKNOWN:
            return channel
    return None


def _instance_norms(endings: list[Norm]) -> list[Norm]:
    norms = [n for n in endings if _channel_axis(n) is not None]
    # Only constants for each channel tell it from a layer norm, if it is over the last axis.
    if any(norm.affine_axes for norm in norms):
        return _unclamped([norm for norm in norms if norm.affine_axes])
    is_layer = endings[-1].is_last_axis or any(n.affine_axes & set(n.axes) for n in endings)
    return _unclamped([norm for norm in norms if not is_layer and not norm.is_last_axis])


def _instance_norm(norm: Norm, ctx: Context) -> Term:
    channel = known(_channel_axis(norm), "it has no channel axis")
    count = norm.result.shape[channel]
    constants = [as_float32(np.broadcast_to(a.ravel(), count)) for a in (norm.gamma, norm.beta)]
    return as_composite("circlepass.instance_norm", norm, constants, {"channel_axis": channel})


@graph_pass()
def fuse_l2_norm(graph: Graph, ctx: Context) -> None:
    """Turn a division by the length of the last axis into L2_NORMALIZATION.

    That operator takes a length below 1e-6 as 1e-6, so the graph must do the same.
    XNNPACK does not take it.
    """
    _fuse(graph, ctx, _l2_norms, _l2_norm, centred=False)


def _l2_norms(endings: list[Norm]) -> list[Norm]:
    norms = [
        norm
        for norm in endings
        if norm.gamma.size == 1
        and abs(norm.gamma**2 * _count(norm) - 1) <= 4 * ROUNDING
        and norm.gamma > 0
    ]
    fitting = [norm for norm in norms if _fits_odml(norm, 1)]
    require(fitting or not norms, "it is not float32 over the last axis at rank 4 or less")
    for norm in fitting:
        epsilon, floor = (part * _count(norm) for part in (norm.spread.epsilon, norm.spread.floor))
        is_same = epsilon == 0 and math.isclose(floor, L2_FLOOR, rel_tol=4 * ROUNDING)
        require(is_same, "its epsilon is not the operator's, so short vectors would change")
    return fitting


def _count(norm: Norm) -> int:
    return math.prod(norm.result.shape[axis] for axis in norm.axes)


def _l2_norm(norm: Norm, ctx: Context) -> Term:
    return op.L2_NORMALIZATION(input_of(norm))
