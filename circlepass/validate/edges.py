"""Inputs at the edges: zeros, saturating numbers, breakpoints, and other sizes than the file's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from circlepass.analysis.resizing import misfits_at
from circlepass.ir import UNKNOWN, Array, TensorType, Value
from circlepass.ops.quantization import grid_of
from circlepass.ops.table import COMPARISONS
from circlepass.validate import inputs
from circlepass.validate.breakpoints import breakpoints
from circlepass.validate.cases import Case, Role
from circlepass.validate.entries import Entry

FEW_ELEMENTS = 16  # an input of so few is filled with a breakpoint; a larger one only half
MAX_RESIZES = 12
DECADES_IN_A_CALL = 3
ORDINARY_REACH = 3.0


def edge_cases(entry: Entry, sizes: inputs.Sizes, seed: int, is_heavy: bool) -> list[Case]:
    kinds = inputs.EDGE_KINDS[:2] if is_heavy else inputs.EDGE_KINDS
    usual, *others = inputs.generate(entry, sizes, seed, ("normal", *kinds))
    cases = [
        Case(entry.key, arrays, Role.EXACT if kind == "zero" else Role.EDGE, f"{kind} inputs")
        for kind, arrays in zip(kinds, others)
    ]
    found, rng = breakpoints(entry.graph), np.random.default_rng(seed)
    for role, where, pick in ((Role.EXACT, "at", _around), (Role.EDGE, "between", _between)):
        columns = [
            _calls(pick(found.get(value, []), value, usual[slot].dtype, sizes), is_heavy)
            for slot, value in entry.inputs.items()
        ]
        for row in zip_longest(*columns):
            chosen = {slot: numbers for slot, numbers in zip(entry.inputs, row) if numbers}
            arrays = {slot: _holding(usual[slot], numbers, rng) for slot, numbers in chosen.items()}
            label = f"inputs of {next(iter(chosen.values()))[0]!s}, {where} its breakpoints"
            cases.append(Case(entry.key, usual | arrays, role, label))
    return cases


def _calls(numbers: list[Any], is_heavy: bool) -> list[list[Any]]:
    """A large number must not set the scale for a small one. So each gets a call of its own, or
    for a heavy model each band of magnitudes does."""
    calls: dict[Any, list[Any]] = {}
    for number in numbers:
        band = math.log10(max(abs(float(number)), 1)) // DECADES_IN_A_CALL
        calls.setdefault(band if is_heavy else number, []).append(number)
    return list(calls.values())


def nan_cases(entry: Entry, sizes: inputs.Sizes, seed: int) -> list[Case]:
    """Only a comparison treats NaN alike in every kernel, so only its operands get one."""
    (usual,) = inputs.generate(entry, sizes, seed, ("normal",))
    arrays = {
        slot: _holding(usual[slot], [np.nan], np.random.default_rng(seed))
        for slot, value in entry.inputs.items()
        if value.type.is_float and any(user.op in COMPARISONS for user in value.users)
    }
    return [Case(entry.key, usual | arrays, Role.EXACT, "inputs that hold NaN")] if arrays else []


def _around(
    points: list[float], value: Value, dtype: np.dtype[Any], sizes: inputs.Sizes
) -> list[Any]:
    """Each point and its two neighbours, as the input stores them."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            sides = np.array([-np.inf, np.inf], dtype)
            near = [x for p in np.array(points).astype(dtype) for x in (p, *np.nextafter(p, sides))]
        # Some kernels flush the numbers next to zero, so those are the least that all keep.
        least = np.finfo(dtype).tiny
        kept = [np.copysign(least, x) if 0 < abs(x) < least else x for x in near]
        return list(dict.fromkeys(x for x in kept if np.isfinite(x)))
    if dtype.kind not in "iu":
        return []
    if grid := grid_of(value.type):
        points = [point / grid.step + grid.zero_point for point in points]
    allowed = inputs.whole_numbers(value, dtype, sizes)
    whole = (round(point) + step for point in points for step in (0, -1, 1))
    return list(dict.fromkeys(x for x in whole if x in allowed))


def _between(
    points: list[float], value: Value, dtype: np.dtype[Any], sizes: inputs.Sizes
) -> list[Any]:
    """A number in each piece that ordinary inputs may miss: a clamp shows only well beyond it."""
    if not points:
        return []
    low, *_, high = ends = [min(points), *sorted(points), max(points)]
    inner = [(a + b) / 2 for a, b in pairwise(ends) if 0 < b - a < 1 or max(-a, b) > ORDINARY_REACH]
    outer = [x for x in (low - abs(low), high + abs(high)) if abs(x) > ORDINARY_REACH]
    wanted = [x for x in inner + outer if x not in points]
    return [numbers[0] for x in wanted if (numbers := _around([x], value, dtype, sizes))]


def _holding(usual: Array, numbers: list[Any], rng: np.random.Generator) -> Array:
    """A whole tensor of one number would leave a normalisation only rounding errors to scale."""
    filled = np.resize(np.array(numbers, usual.dtype), usual.shape)
    if usual.size <= FEW_ELEMENTS:
        return filled
    return np.where(rng.random(usual.shape) < 0.5, filled, usual)


def resized_cases(entry: Entry, sizes: inputs.Sizes, seed: int) -> Iterator[Case]:
    """Applications resize inputs that the file calls fixed. The original may refuse any of them."""
    for types in _resized_types(entry)[:MAX_RESIZES]:
        try:
            (arrays,) = inputs.generate(entry._replace(input_types=types), sizes, seed, ("normal",))
        except inputs.NoInputsError:
            return
        shapes = {value: arrays[slot].shape for slot, value in entry.inputs.items()}
        if misfits_at(entry.graph, [shapes.get(v, v.shape) for v in entry.graph.inputs]):
            continue
        changed = (slot for slot, tensor in types.items() if tensor != entry.input_types[slot])
        named = " and ".join(str(list(arrays[slot].shape)) for slot in changed)
        yield Case(entry.key, arrays, Role.RESIZED, f"an input resized to {named}")


def _resized_types(entry: Entry) -> list[dict[Any, TensorType]]:
    """The batch; axes of one size together, as a height and a width; then one at a time."""
    fixed = [
        (axis, dim)
        for tensor in entry.input_types.values()
        for axis, dim in enumerate(tensor.shape)
        if dim not in (UNKNOWN, 0)
    ]
    alike = [frozenset(x for x in fixed if x[0] and x[1] == dim) for axis, dim in fixed if axis]
    batches, inner = ([frozenset([x]) for x in fixed if bool(x[0]) == side] for side in (0, 1))
    return [
        {slot: _grown(tensor, group, factor) for slot, tensor in entry.input_types.items()}
        for factor in (1, 2)
        for group in dict.fromkeys(batches + alike + inner)
    ]


def _grown(tensor: TensorType, group: frozenset[tuple[int, int]], factor: int) -> TensorType:
    """One more changes what strides and pools leave over; twice as many keeps sizes divisible."""
    shape = tuple(
        max(dim * factor, dim + factor) if (axis, dim) in group else dim
        for axis, dim in enumerate(tensor.shape)
    )
    return tensor._replace(shape=shape)
