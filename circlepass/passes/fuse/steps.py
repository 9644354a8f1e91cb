"""Arithmetic with one constant operand, read as a scale and a shift."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.analysis.strides.constants import carried
from circlepass.ir import Array, Node, Value
from circlepass.ops.constants import real_values
from circlepass.ops.table import ARITHMETIC, FUSED_CLAMPS
from circlepass.passes.fuse.trail import Trail
from circlepass.rewrite import Term, const, known, op, require

UNIT, ZERO = np.ones(()), np.zeros(())


class Affine(NamedTuple):
    """x * scale + shift, before any fused activation."""

    x: Value
    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return self.scale is not UNIT and bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return self.shift is not ZERO and bool(self.shift.any())

    def along(self, trail: Trail, backwards: bool) -> Affine:
        moved = (carried(part, trail.steps, backwards) for part in self[1:])
        scale, shift = (known(a, "its constant does not follow the layout change") for a in moved)
        return Affine(self.x, scale, shift)


def affine_of(node: Node) -> Affine:
    x, array = node.input(0), real_values(node.input(1))
    is_reversed = array is None
    if is_reversed:
        x, array = node.input(1), real_values(node.input(0))
    array = known(array, f"{node.op} has no constant operand")
    require(x.type.dtype == "FLOAT32", "without its rounding it could move by over one step")
    fits = all(size in (1, dim) for size, dim in zip(array.shape[::-1], x.shape[::-1]))
    require(fits and array.ndim <= x.type.rank, f"the constant of {node.op} widens its operand")
    require(array.size and np.isfinite(array).all(), f"the constant of {node.op} is not finite")
    require(node.activation in FUSED_CLAMPS, f"{node.op} has a fused {node.activation}")
    array = array.astype(np.float64)
    if node.op == "ADD":
        return Affine(x, UNIT, array)
    if node.op == "SUB":
        return Affine(x, -UNIT, array) if is_reversed else Affine(x, UNIT, -array)
    if node.op == "DIV":
        require(not is_reversed and array.all(), "it does not divide by a constant other than 0")
        array = 1 / array
    return Affine(x, array, ZERO)


def constant_step(operand: Term, constant: Term, activation: Term) -> Term:
    return op(ARITHMETIC)(operand, const(constant), fused_activation_function=activation) | op.SUB(
        const(constant), operand, fused_activation_function=activation
    )
