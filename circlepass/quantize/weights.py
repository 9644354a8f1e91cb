"""The stored weights and the bias of each layer, at each precision. Each is worked out once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from circlepass.analysis.linear import LAYERS, Layer
from circlepass.ir import Array, Buffer, Model, Node, Quantization, Value
from circlepass.ops.integers import Scheme
from circlepass.ops.quantization import balanced, quantized, stored_as, with_scales
from circlepass.ops.table import CONVOLUTIONS
from circlepass.quantize.calibrate import Moments
from circlepass.quantize.rounding import Rounded, by_block, by_unit, compensated
from circlepass.quantize.smoothing import Smoothing, smoothing

BLOCK = 32  # the least that XNNPACK takes
MIN_STEP = 1e-8
NOT_SMOOTHED = Smoothing(None, None)


class Techniques(NamedTuple):
    smoothing: bool = True
    compensation: bool = True
    bias_correction: bool = True


class Stored(NamedTuple):
    weights: Value
    bias: Array | None  # real numbers; None if the layer's own stays
    smoothing: Smoothing


def table_of(node: Node) -> Value | None:
    """The float weights that a layer multiplies by, or whose rows a look-up takes."""
    at = {"EMBEDDING_LOOKUP": 1, "GATHER": 0}.get(node.op, 1 if node.op in LAYERS else None)
    if at is None or node.pinned or (node.op in LAYERS and not Layer(node).has_usual_layout):
        return None
    value = node.input(at)
    return value if value.array is not None and value.type.dtype == "FLOAT32" else None


class Store:
    def __init__(self, model: Model, moments: Mapping[Node, Moments]) -> None:
        self._moments = moments
        self._readers: dict[Buffer | None, list[Node]] = defaultdict(list)
        for node in model.nodes():
            if (table := table_of(node)) is not None:
                self._readers[table.data].append(node)
        self._rounded: dict[Hashable, tuple[Rounded, Value]] = {}
        self._smoothings: dict[Hashable, Smoothing] = {}
        self._biases: dict[Hashable, Array | None] = {}

    def stored(
        self, node: Node, how: Techniques, in_blocks: bool, is_dynamic: bool, shares_scale: bool
    ) -> Stored:
        table, moments = _table(node), self._moments.get(node)
        smoothed = (
            self._smoothing(node, in_blocks) if how.smoothing and is_dynamic else NOT_SMOOTHED
        )
        # A look-up gives rows as they are, so errors that cancel only in a product would show.
        is_product = all(each in self._moments for each in self._readers[table.data])
        compensates = how.compensation and is_product
        form = _axis(node), in_blocks, shares_scale, compensates, id(smoothed.factor)
        key = table.data, table.shape, form
        if key not in self._rounded:
            rounded = _rounded(
                node, smoothed, in_blocks, shares_scale, moments if compensates else None
            )
            self._rounded[key] = rounded, as_constant(node, rounded, in_blocks, shares_scale)
        rounded, constant = self._rounded[key]
        mean = moments.mean if moments and how.bias_correction else None
        own = key, node, id(smoothed.shift), mean is None
        if own not in self._biases:
            self._biases[own] = _bias(node, rounded, smoothed, mean)
        return Stored(constant, self._biases[own], smoothed)

    def _smoothing(self, node: Node, in_blocks: bool) -> Smoothing:
        """Layers that read one tensor share its smoothing. Shared weights can take none."""
        x = node.input(0)
        peers = [user for user in x.users if self._may_smooth(user) and user.input(0) is x]
        peers = [user for user in peers if user.input(1).shape[1] == node.input(1).shape[1]]
        if node not in peers:
            return NOT_SMOOTHED
        if (key := (peers[0], in_blocks)) not in self._smoothings:
            matrices = [_matrix(each) for each in peers]
            found = smoothing(matrices, self._moments[peers[0]], BLOCK if in_blocks else None)
            self._smoothings[key] = found
        return self._smoothings[key]

    def _may_smooth(self, node: Node) -> bool:
        if node.op != "FULLY_CONNECTED" or node not in self._moments or not _has_own_bias(node):
            return False
        x, weights = node.operands[:2]
        return len(self._readers[weights.data]) == 1 and x.shape[-1:] == weights.shape[1:]


def _table(node: Node) -> Value:
    table = table_of(node)
    assert table is not None
    return table


def _axis(node: Node) -> int:
    return Layer(node).unit_axis if node.op in LAYERS else 0


def _matrix(node: Node) -> Array:
    array = _table(node).array
    assert array is not None
    rows = np.moveaxis(array, _axis(node), 0)
    return rows.reshape(len(rows), -1)


def _rounded(
    node: Node, smoothed: Smoothing, in_blocks: bool, shares_scale: bool, moments: Moments | None
) -> Rounded:
    factor = smoothed.factor
    matrix = _matrix(node) if factor is None else _matrix(node) * factor
    plain = by_block(matrix, BLOCK) if in_blocks else by_unit(matrix, shares_scale=shares_scale)
    covariance = moments.covariance() if moments else None
    if moments is None or covariance is None:
        return (
            plain._replace(steps=balanced(matrix / plain.scales))
            if node.op in CONVOLUTIONS
            else plain
        )
    covariance = covariance if factor is None else covariance / np.outer(factor, factor)
    return compensated(matrix, plain, covariance, moments.count, 7 if in_blocks else 127)


def coarser(node: Node, least: Array, shares_scale: bool) -> Value:
    """With scales of at least `least`, for a bias that would overflow at the usual ones."""
    rounded = by_unit(_matrix(node), least[:, None], shares_scale)
    return as_constant(node, rounded, False, shares_scale)


def in_scheme(node: Node, scheme: Scheme, least: Array) -> Value:
    """Rounded to the nearest, on scales that span the weights and are at least `least`."""
    rows = _matrix(node) if scheme.by_unit else _matrix(node).reshape(1, -1)
    low, high = rows.min(1, initial=0), rows.max(1, initial=0)
    is_signed = scheme.weights != "UINT8"
    steps = np.maximum(-low, high) / 32767 if is_signed else (high - low) / 255
    steps = np.maximum(steps, np.maximum(least if scheme.by_unit else least.max(), MIN_STEP))
    zero_points = np.rint(-low / steps * (not is_signed)).astype(int).tolist()
    quant = with_scales(steps)._replace(
        zero_point=(*zero_points,), axis=_axis(node) * scheme.by_unit
    )
    array = _table(node).array
    assert array is not None
    return quantized(array, scheme.weights, quant)


def as_constant(node: Node, rounded: Rounded, in_blocks: bool, shares_scale: bool) -> Value:
    shape, axis = _table(node).shape, _axis(node)
    moved = (shape[axis], *shape[:axis], *shape[axis + 1 :])
    steps = np.moveaxis(rounded.steps.reshape(moved), 0, axis)
    if in_blocks:
        scales = Value.constant(rounded.scales.astype(np.float16))
        fields = ("block_size", BLOCK), ("scales", scales), ("zero_points", -1)
        return stored_as(steps, "INT4", Quantization((), (), 0, ("BlockwiseQuantization", fields)))
    quant = with_scales(rounded.scales[: 1 if shares_scale else None, 0])
    return Value.constant(steps, quant=quant._replace(axis=axis * (len(quant.scale) > 1)))


def _has_own_bias(node: Node) -> bool:
    bias = Layer(node).bias
    return bias is None or bias.array is not None


def _bias(node: Node, rounded: Rounded, smoothed: Smoothing, mean: Array | None) -> Array | None:
    """So that the layer gives what it gave at its mean input, or else at the shift."""
    point = smoothed.shift if mean is None else mean
    if point is None or not _has_own_bias(node):
        return None
    seen = point if smoothed.shift is None else point - smoothed.shift
    seen = seen if smoothed.factor is None else seen / smoothed.factor
    bias = Layer(node).bias
    own = 0 if bias is None or bias.array is None else bias.array.ravel()
    return np.asarray(own + _matrix(node) @ point - rounded.real @ seen, np.float32)
