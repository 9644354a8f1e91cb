"""Finds where a graph divides a value by the root of its own variance or mean square."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from circlepass.analysis.strides.constants import compact, trimmed, varying_axes
from circlepass.analysis.strides.views import axes_over, joined
from circlepass.ir import Array, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import ARITHMETIC, CONVERSIONS, LAYOUT
from circlepass.passes.fuse.moments import (
    DR,
    MR,
    ONE,
    ROUNDING,
    D,
    Form,
    M,
    Moments,
    Spread,
    exponent_of,
    squared_operand,
)
from circlepass.passes.fuse.trail import MAX_STEPS
from circlepass.rewrite import Declined, known

MAX_VISITS = 40
_REDUCTIONS = ("MEAN", "SUM")
_BETWEEN = LAYOUT | CONVERSIONS | ARITHMETIC | {"MAXIMUM", "RELU", "BROADCAST_TO"}


class Norm(NamedTuple):
    """result = activation(gamma * normalised(x in the shape of the result) + beta)."""

    x: Value
    result: Value
    axes: tuple[int, ...]  # of the result, without those of size 1
    spread: Spread
    gamma: Array
    beta: Array
    activation: str
    steps: int  # how many constant operators after the bare norm it takes in
    needs_reshape: bool
    stretches: bool  # gamma or beta makes an open axis longer, if that is 1
    nodes: list[Node]  # between x and the result, operands first

    @property
    def is_quantised(self) -> bool:
        return any(node.output.type.quant for node in self.nodes)

    @property
    def rank(self) -> int:
        return self.result.type.rank

    @property
    def is_last_axis(self) -> bool:
        return self.axes == (self.rank - 1,)

    @property
    def affine_axes(self) -> set[int]:
        return {*varying_axes(self.gamma, self.rank), *varying_axes(self.beta, self.rank)}


def is_root(node: Node) -> bool:
    return node.op in ("RSQRT", "SQRT", "POW") and exponent_of(node) in (0.5, -0.5)


def norms_at(root: Node, centred: bool) -> list[list[Norm]]:
    """For each norm on this root, with or without a mean: the places where it could end, in order.

    Declines if the root is one of a reduced square, and yet no norm.
    """
    reason = None
    for source in _sources(root, centred):
        try:
            moments = Moments(source)
            spread = moments.form(root.output).spread
            if spread is None or spread.centred != centred:
                return []
            return [_endings(moments, value) for value in _normalised(moments, root.output)]
        except Declined as declined:
            reason = reason or declined
    if reason:
        raise reason
    return []


def _makers(value: Value, limit: int = MAX_VISITS) -> Iterator[Node]:
    """The reductions that the value comes from by arithmetic alone, the nearest first."""
    reached = [value]
    for each in reached:
        node = each.producer
        if node is not None and node.op in _REDUCTIONS:
            yield node
        elif node is not None and node.op in _BETWEEN and len(reached) < limit:
            reached += [v for v in node.operands if v.producer and v not in reached]


def _earlier_views(value: Value) -> list[Value]:
    """The value and those that it is a view of. Earlier is better, but first within one type."""
    runs = [[value]]
    for _ in range(MAX_STEPS):
        node = value.made_by(*LAYOUT, *CONVERSIONS)
        if node is None or not node.input(0).type.ranked:
            break
        value = node.input(0)
        if node.op in CONVERSIONS:
            runs.append([])
        runs[-1].insert(0, value)
    return [each for run in runs for each in run]


def _squared(value: Value) -> list[Value]:
    """What the value is the square of: one value, or the two of a difference."""
    for view in _earlier_views(value):
        node = view.producer
        if node is None:
            continue
        if node.op == "SQUARED_DIFFERENCE":
            return node.operands
        if squared := squared_operand(node):
            return [squared]
        if node.op == "MUL" and all(real_values(v) is None for v in node.operands):
            return node.operands[:1]
    return []


def _sources(root: Node, centred: bool) -> Iterator[Value]:
    """What may be normalised. A centred value comes last: alone it looks like an RMS norm's."""
    reductions = list(_makers(root.input(0)))
    parts = next((p for node in reductions if (p := _squared(node.input(0)))), [])
    if len(parts) == 1:
        differences = [n for v in _earlier_views(parts[0]) if (n := v.made_by("SUB", "ADD"))]
        yield from _centred_operand(differences[0].operands) if differences else ()
        if not centred or len(reductions) > 1:  # as in mean(x * x) - mean(x) ** 2
            yield from _earlier_views(parts[0])
    elif parts and centred:
        yield from _centred_operand(parts)


def _centred_operand(pair: list[Value]) -> Iterator[Value]:
    for x, mean in (pair, pair[::-1]):
        if any(_makers(mean, MAX_STEPS)) and not _is_smaller(x, mean):
            yield from _earlier_views(x)


def _is_smaller(a: Value, b: Value) -> bool:
    return 0 <= a.type.size < b.type.size


def _affine(form: Form, moments: Moments) -> tuple[Array, Array] | None:
    """Gamma and beta, if the form is that of a norm."""
    terms = form.terms
    if form.spread is None or DR not in terms or not moments.is_whole(form):
        return None
    if form.spread.centred:
        is_norm = terms.keys() <= {DR, ONE}
    else:
        is_norm = terms.keys() == {DR, MR} and np.allclose(terms[DR], terms[MR], ROUNDING, 0)
    if not is_norm:
        return None
    gamma = trimmed(compact(terms[DR]))
    is_one = gamma.size == 1 and abs(gamma - 1) <= ROUNDING
    return np.ones(()) if is_one else gamma, trimmed(compact(terms.get(ONE, np.zeros(()))))


def _normalised(moments: Moments, root: Value) -> list[Value]:
    """The first values after the root that are norms."""
    reached, found, reason = [root], list[Value](), "its root does not scale the value"
    for value in reached:
        for user in value.users:
            if len(user.outputs) != 1 or user.output in (*reached, *found):
                continue
            try:
                form = moments.form(user.output)
            except Declined as declined:
                reason = str(declined)
                continue
            if _affine(form, moments):
                found.append(user.output)
            elif len(reached) < MAX_VISITS:
                reached.append(user.output)
    return known(found or None, reason)


def _endings(moments: Moments, value: Value) -> list[Norm]:
    norms, steps = [], 0
    while affine := _affine(moments.form(value), moments):
        if norm := _norm_at(moments, value, *affine, steps):
            norms.append(norm)
        user = next(iter(value.uses))[0] if len(value.uses) == 1 else None
        if user is None or user.op not in LAYOUT | ARITHMETIC | {"NEG"}:
            break
        try:
            moments.form(user.output)
        except Declined:
            break
        value, steps = user.output, steps + (user.op not in LAYOUT)
    return norms


def _norm_at(moments: Moments, result: Value, gamma: Array, beta: Array, steps: int) -> Norm | None:
    form, x = moments.form(result), _source_for(moments, result)
    axes = axes_over(form.axes, form.reduced or ())
    if not axes or x is None or form.spread is None:
        return None
    is_other, stretches = moments.form(x).axes != form.axes, bool(form.stretched)
    nodes = _between(x, result, moments.source)
    norm = Norm(
        x,
        result,
        axes,
        form.spread,
        gamma,
        beta,
        form.activation,
        steps,
        is_other,
        stretches,
        nodes,
    )
    # A constant that is the same all along an axis becomes one number, and stretches nothing.
    varying = set() if is_other else {axis - norm.rank for axis in norm.affine_axes}
    return norm if form.stretched <= varying else None


def _source_for(moments: Moments, result: Value) -> Value | None:
    """The earliest view of the source that lies like the result, or that one RESHAPE makes so."""
    axes = moments.form(result).axes
    views = [
        (value, form.axes)
        for value, form in moments.forms.items()
        if form.terms.keys() == {D, M}
        and form.activation == "NONE"
        and value.type.dtype == result.type.dtype
        and all(array.size == 1 and array == 1 for array in form.terms.values())
    ]
    exact = [value for value, own in views if own == axes]
    in_order = [value for value, own in views if joined(*own) == joined(*axes)]
    return next(iter(exact + in_order * (result.type.unknown_dims <= 1)), None)


def _between(x: Value, result: Value, source: Value) -> list[Node]:
    found: dict[Node, None] = {}

    def visit(value: Value) -> None:
        node = value.producer
        if node is not None and node not in found and value is not x and value is not source:
            for operand in node.operands:
                visit(operand)
            found[node] = None

    visit(result)
    return list(found)
