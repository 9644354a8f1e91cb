"""Finds the values that are an elementwise function of one other value, and works out which.

An activation has too many forms to list, so passes compare functions: formula by formula
between the breakpoints, and number by number at the breakpoints, at NaN and at infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from circlepass.analysis.strides.constants import compact
from circlepass.ir import Array, Graph, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.kernels import KERNELS, Kernel, activated
from circlepass.ops.signs import may_become_nan
from circlepass.ops.table import FUSED_CLAMPS
from circlepass.passes.fuse.formulas import TOLERANCE, erf
from circlepass.passes.fuse.pieces import IDENTITY, OPERATORS, Pieces, clamped
from circlepass.passes.fuse.precision import TINY
from circlepass.rewrite import Context, Declined, require

MAX_NODES = 64  # enough for erf as a series

_KERNELS: dict[str, Kernel] = KERNELS | {
    "SELECT": KERNELS["SELECT_V2"],  # its condition has the shape of its result
    "CAST": lambda node, x: x.astype(np.float32),
    **dict.fromkeys(["Erf", "FlexErf"], lambda node, x: erf(x)),
    "FlexErfc": lambda node, x: 1 - erf(x),
}
# Unlike XNNPACK, the builtin kernels give their second operand where the first is NaN.
_DROPPING_NAN: dict[str, Kernel] = _KERNELS | {
    "MAXIMUM": lambda node, x, y: np.where(x > y, x, y),
    "MINIMUM": lambda node, x, y: np.where(x < y, x, y),
}
_SMOOTH = frozenset({"ADD", "SUB", "MUL", "DIV", "NEG", "SQUARE", "POW", "EXP", "TANH", "LOGISTIC"})


class Curve(NamedTuple):
    source: Value
    result: Value
    pieces: Pieces
    nodes: list[Node]  # every operator that depends on the source alone, operands first

    def at(self, x: float) -> Array:
        """What the operators themselves make of one number, in float32."""
        table = _constants(self.nodes) | {self.source: np.asarray(x, np.float32)}
        kernels = _DROPPING_NAN if math.isnan(x) and may_become_nan(self.source) else _KERNELS
        with np.errstate(all="ignore"):
            for node in self.nodes:
                y = kernels[_name(node)](node, *(table[value] for value in node.operands))
                table[node.output] = activated(node, y)
        return table[self.result]

    def is_function(self, expected: Pieces, is_relu: bool = False) -> bool:
        """Whether it is that continuous function. Declines if it is so only between its edges.

        Of the fused activations only RELU makes a number of anything that is not finite.
        """
        if not self.pieces.matches(expected):
            return False
        for x in _with_neighbours(self.pieces.breaks):
            error = np.abs(self.at(x) - expected.right_of(x).at(x))
            fits = (error <= TOLERANCE * abs(x) + (TINY if x else 0)).all()
            require(fits, f"it has a value of its own at {x:g}")
        for x in (math.nan, math.inf) if is_relu else (math.nan, math.inf, -math.inf):
            require(not np.isfinite(self.at(x)).any(), f"it also makes a number of {x}")
        return True


def _with_neighbours(breaks: tuple[float, ...]) -> list[float]:
    """The floats on and beside each breakpoint, which itself need not be one."""
    with np.errstate(over="ignore"):
        near = np.array(breaks, np.float32)
        points = np.concatenate([near, *(np.nextafter(near, end) for end in (-np.inf, np.inf))])
    return [float(x) for x in points[np.isfinite(points)]]


def has_corner(nodes: list[Node]) -> bool:
    return any(node.op not in _SMOOTH or node.activation != "NONE" for node in nodes)


def curves(
    graph: Graph, could_be: Callable[[list[Node]], bool], ctx: Context
) -> Iterator[list[Curve]]:
    """For each value that forks and joins again: the curves after the join, the longest first.

    `could_be` looks at the operators, and saves reading what cannot be the wanted curve.
    """
    forks = [value for node in graph.nodes for value in node.outputs if len(value.uses) > 1]
    for source in (*graph.inputs, *forks):
        if len(source.uses) > 1 and source.type.dtype == "FLOAT32" and not source.is_variable:
            nodes, joined = _dependents(source)
            if joined and could_be(nodes):
                yield _read(source, nodes, joined, ctx)


def _name(node: Node) -> str:
    return str(node.options["custom_code"]) if node.op == "CUSTOM" else node.op


def _dependents(source: Value) -> tuple[list[Node], list[Value]]:
    """The operators on the source and constants alone, and the results that need it twice."""
    reached, nodes, joined = [source], list[Node](), list[Value]()
    for value in reached:
        for node, _ in value.uses:
            if _name(node) not in OPERATORS or node in nodes or len(nodes) == MAX_NODES:
                continue
            others = [each for each in node.inputs if each not in reached]
            if all(real_values(each) is not None for each in others) and _is_plain(node, source):
                variables = set(node.inputs) - set(others)
                if len(variables) > 1 or not variables.isdisjoint(joined):
                    joined.append(node.output)
                nodes.append(node)
                reached.append(node.output)
    return nodes, joined


def _is_plain(node: Node, source: Value) -> bool:
    if node.pinned or len(node.outputs) != 1 or node.activation not in FUSED_CLAMPS:
        return False
    result = node.output.type
    if node.op == "SELECT" and node.input(0).shape != result.shape:  # it would pick whole rows
        return False
    dtypes = ("FLOAT32",) if node.op in ("CAST", "CUSTOM") else ("FLOAT32", "BOOL")
    if node.op == "CUSTOM":  # its result has no stated shape in some files
        return len(node.inputs) == 1 and result.dtype in dtypes
    return result.dtype in dtypes and result.ranked and result.shape == source.shape


def _constants(nodes: list[Node]) -> dict[Value, Array]:
    arrays = {value: real_values(value) for node in nodes for value in node.operands}
    return {value: compact(array) for value, array in arrays.items() if array is not None}


def _read(source: Value, nodes: list[Node], joined: list[Value], ctx: Context) -> list[Curve]:
    table = {
        value: Pieces.of(array)
        for value, array in _constants(nodes).items()
        if array.size and np.isfinite(array).all()
    } | {source: IDENTITY}
    for node in nodes:
        if all(value in table for value in node.operands):
            attempt = suppress(Declined) if ctx.policy.is_quiet else ctx.attempt(node)
            with attempt, np.errstate(all="ignore"):
                bare = OPERATORS[_name(node)](*(table[value] for value in node.operands))
                table[node.output] = clamped(bare, *FUSED_CLAMPS[node.activation])
    results = [value for value in reversed(joined) if value.type.dtype == "FLOAT32"]
    return [Curve(source, value, table[value], nodes) for value in results if value in table]
