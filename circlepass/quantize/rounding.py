"""Rounds a matrix of weights, [units, depth], to symmetric integers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.ir import Array

CLIPS = (1.0, 0.92, 0.84, 0.76)  # of a block's largest weight; the one of least error is taken
LAZY_COLUMNS = 64  # whose errors are passed on in one product
MIN_DAMPING = 0.01  # of the mean variance
CHUNK = 1 << 22  # elements, so that a large table needs little more memory than it has


class Rounded(NamedTuple):
    steps: Array  # int8
    scales: Array  # [units, blocks]

    @property
    def real(self) -> Array:
        blocks = self.steps.reshape(*self.scales.shape, -1)
        return np.asarray(blocks * self.scales[..., None]).reshape(self.steps.shape)


def by_unit(matrix: Array, least: Array | float = 0.0, shares_scale: bool = False) -> Rounded:
    """To int8, at a scale of at least `least`."""
    largest = np.abs(matrix).max(1, keepdims=True, initial=0)
    scales = np.maximum(largest / 127, least)
    scales = np.full_like(scales, scales.max()) if shares_scale else scales
    scales = np.where(scales > 0, scales, scales.max() or 1.0).astype(np.float32)
    return Rounded(np.rint(matrix / scales).astype(np.int8), scales)


def by_block(matrix: Array, size: int) -> Rounded:
    """To int4, with a 16-bit scale for each block of a row."""
    rows = max(1, CHUNK // matrix.shape[1])
    parts = [_clipped(matrix[at : at + rows], size) for at in range(0, len(matrix), rows)]
    return Rounded(*map(np.concatenate, zip(*parts)))


def _clipped(matrix: Array, size: int) -> Rounded:
    blocks = matrix.reshape(len(matrix), -1, size)
    full = np.maximum(blocks.max(-1) / 7, blocks.min(-1) / -8)
    best, least = full, np.full_like(full, np.inf)
    for clip in CLIPS:
        scales = np.maximum(full * clip, np.finfo(np.float16).tiny).astype(np.float16).astype("f")
        error = np.square(_int4(blocks, scales[..., None]) * scales[..., None] - blocks).sum(-1)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return Rounded(_int4(blocks, best[..., None]).astype(np.int8).reshape(matrix.shape), best)


def _int4(numbers: Array, scales: Array) -> Array:
    return np.asarray(np.clip(np.rint(numbers / scales), -8, 7))


def compensated(matrix: Array, plain: Rounded, covariance: Array, rows: int, most: int) -> Rounded:
    """On the same scales, a column at a time, with each one's error made up for by those that are
    left, as far as their inputs correlate with its own (GPTQ; Frantar et al., 2022).

    The fewer `rows` the covariance was measured on, the less it is believed.
    """
    depth, variances = len(covariance), np.diag(covariance)
    if not variances.any():
        return plain
    order = np.argsort(-variances, kind="stable")
    damping = MIN_DAMPING * variances.mean() + 0.5 * depth / rows * variances[order]
    factor = _upper_factor(covariance[np.ix_(order, order)] + np.diag(damping))
    columns = np.ascontiguousarray(matrix.T[order])
    scales, block = np.ascontiguousarray(plain.scales.T), depth // plain.scales.shape[1]
    steps, errors = np.empty(columns.shape, np.int8), np.zeros_like(columns)
    for start in range(0, depth, LAZY_COLUMNS):
        own = slice(start, start + LAZY_COLUMNS)
        wanted = columns[own] + factor[:start, own].T @ errors[:start]
        for at in range(start, start + len(wanted)):
            scale = scales[order[at] // block]
            target = wanted[at - start] + factor[start:at, at] @ errors[start:at]
            steps[at] = np.clip(np.rint(target / scale), -most - (most == 7), most)
            errors[at] = columns[at] - steps[at] * scale
    return Rounded(np.ascontiguousarray(steps[np.argsort(order)].T), plain.scales)


def _upper_factor(covariance: Array) -> Array:
    """U of U D U', with ones on its diagonal. [i, j] is how much of column i's error j takes."""
    upper = np.linalg.cholesky(covariance[::-1, ::-1].astype(np.float64))[::-1, ::-1]
    return np.ascontiguousarray(upper / np.diag(upper), np.float32)
