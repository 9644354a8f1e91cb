"""Activations that exporters write out: GELU, HARD_SWISH, LEAKY_RELU and PRELU."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from circlepass.analysis.strides.constants import compact, trimmed
from circlepass.ir import Array, Graph, Node
from circlepass.passes.fuse.curves import Curve, curves, has_corner
from circlepass.passes.fuse.formulas import TOLERANCE, Formula, X
from circlepass.passes.fuse.gain import replace_if_leaner
from circlepass.passes.fuse.pieces import Pieces
from circlepass.rewrite import Context, Operand, Term, graph_pass, op, require

MAX_PRELU_RANK = 4
MIN_GELU_NODES = 4  # a factor, erf, an addend and the product with x

_ONE = Formula.of(1)
_Z = X.times(1 / math.sqrt(2))


def _erf_series(z: Formula) -> Formula:
    """Abramowitz and Stegun's 7.1.26, within 1.5e-7 for z above 0. onnx2tf writes erf so."""
    t, series = (_ONE + z.times(0.3275911)).applied("inverse"), Formula()
    for factor in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + Formula.of(factor)) * t
    return _ONE - series * (z * z).times(-1).applied("exp")


def _gelu(left: Formula, right: Formula) -> Pieces:
    """x * (1 + s) / 2, for the s on each side of 0."""
    return Pieces((0.0,), tuple((X * (_ONE + s)).times(0.5) for s in (left, right)))


_TANH = (X + (X * X * X).times(0.044715)).times(math.sqrt(2 / math.pi)).applied("tanh")
_GELUS = (  # with GELU's option `approximate`
    (_gelu(_Z.applied("erf"), _Z.applied("erf")), False),
    (_gelu(_erf_series(_Z.times(-1)).times(-1), _erf_series(_Z)), False),
    (_gelu(_TANH, _TANH), True),
)
_HARD_SWISH = Pieces((-3.0, 3.0), (Formula(), (X * (X + Formula.of(3))).times(1 / 6), X))


def _fuse(
    graph: Graph,
    ctx: Context,
    recognise: Callable[[Curve], Operand | None],
    could_be: Callable[[list[Node]], bool] = has_corner,
) -> None:
    for family in curves(graph, could_be, ctx):
        for curve in family:
            root = curve.result.producer
            if root is None or root.graph is None:
                continue
            with ctx.attempt(root):
                if (term := recognise(curve)) is not None:
                    replace_if_leaner(ctx, root, {curve.result: term}, erase=curve.nodes)
                    break
                require(ctx.policy.is_quiet, "its operators compute another function")


def _multiple_of(curve: Curve, expected: Pieces, term: Term) -> Term | None:
    """The term, times a factor if need be, if the curve is a multiple of the expected one."""
    ratio = curve.pieces.formulas[-1].slope / expected.formulas[-1].slope
    factor = ratio.item() if ratio.size == 1 else 0
    if not factor or not curve.is_function(expected.times(factor)):
        return None
    return term if abs(factor - 1) <= TOLERANCE else term * factor


@graph_pass()
def fuse_gelu(graph: Graph, ctx: Context) -> None:
    """Turn any elementwise form of GELU, with erf or with tanh, into the GELU operator."""

    def recognise(curve: Curve) -> Term | None:
        for expected, approximate in _GELUS:
            term = op.GELU(curve.source, approximate=approximate)
            if multiple := _multiple_of(curve, expected, term):
                return multiple
        return None

    _fuse(graph, ctx, recognise, lambda nodes: len(nodes) >= MIN_GELU_NODES)


@graph_pass()
def fuse_hard_swish(graph: Graph, ctx: Context) -> None:
    """Turn any elementwise form of x * relu6(x + 3) / 6 into HARD_SWISH."""

    def recognise(curve: Curve) -> Term | None:
        return _multiple_of(curve, _HARD_SWISH, op.HARD_SWISH(curve.source))

    _fuse(graph, ctx, recognise)


def _negative_slope(curve: Curve) -> Array | None:
    """The slope left of 0, if the curve is a straight line there and x itself to the right."""
    slope = curve.pieces.formulas[0].slope
    expected = Pieces((0.0,), (X.times(slope), X))
    if (slope == 1).all() or not curve.is_function(expected, is_relu=not slope.any()):
        return None
    return trimmed(compact(np.asarray(slope, np.float32)))


@graph_pass()
def fuse_leaky_relu(graph: Graph, ctx: Context) -> None:
    """Turn any elementwise form of a leaky ReLU, such as MAXIMUM(x, 0.2 * x), into one."""

    def recognise(curve: Curve) -> Term | None:
        slope = _negative_slope(curve)
        if slope is None or slope.size > 1:
            return None
        return op.LEAKY_RELU(curve.source, alpha=slope.item()) if slope else op.RELU(curve.source)

    _fuse(graph, ctx, recognise)


@graph_pass()
def fuse_prelu(graph: Graph, ctx: Context) -> None:
    """Turn any elementwise form of a PReLU, such as that with RELU, ABS and SUB, into PRELU."""

    def recognise(curve: Curve) -> Term | None:
        slope = _negative_slope(curve)
        if slope is None or (ctx.policy.is_quiet and slope.size == 1):  # that is a LEAKY_RELU
            return None
        require(slope.any(), "it is a RELU")
        require(0 < curve.source.type.rank <= MAX_PRELU_RANK, "PRELU takes rank 1 to 4")
        return op.PRELU(curve.source, np.atleast_1d(slope))

    _fuse(graph, ctx, recognise)
