"""Moves the mean and the outlying channels of a layer's input into its bias and its weights.

    W x + b  =  (W s) ((x - m) / s) + (b + W m)

A dynamic-range kernel rounds each row to the range of its largest channel, so one outlier costs all
the others their precision (SmoothQuant; Xiao et al., 2022).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.ir import Array
from circlepass.quantize.calibrate import Moments

STRENGTHS = (0.0, 0.25, 0.5, 0.75)
MIN_GAIN = 1.2  # in the layer's noise, for each operator that it costs
MAX_UNITS = 512  # that the estimate looks at


class Smoothing(NamedTuple):
    shift: Array | None
    factor: Array | None  # s


def smoothing(matrices: list[Array], moments: Moments, block: int | None) -> Smoothing:
    """For the layers that read one tensor. `block` is that of int4 weights; None is int8."""
    rows, mean = np.concatenate(moments.rows), moments.mean
    matrix = np.concatenate([each[:: -(-len(each) // MAX_UNITS)] for each in matrices])
    variances, widths = np.square(rows - mean).mean(0), np.abs(matrix).max(0)
    found = []
    for shift in (None, mean):
        x = rows if shift is None else rows - shift
        sizes = np.abs(x).max(0) + np.sqrt(variances)
        for strength in STRENGTHS:
            wanted = _floored(sizes) ** strength / _floored(widths) ** (1 - strength)
            factor = (wanted / np.median(wanted)).astype(np.float32) if strength else None
            scale = np.float32(1) if factor is None else factor
            noise = _noise(x / scale, matrix * scale, variances / scale**2, block)
            cost = MIN_GAIN ** ((shift is not None) + (factor is not None))
            found.append((noise * cost, Smoothing(shift, factor)))
    return min(found, key=lambda pair: pair[0])[1]


def _floored(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes, np.median(sizes) / 16 + 1e-12))


def _noise(x: Array, matrix: Array, variances: Array, block: int | None) -> float:
    """Up to a factor, if rounding errors are independent. The bias makes up for their mean."""
    of_inputs = np.square(np.ptp(x, axis=1) / 255).mean() * np.square(matrix).sum()
    blocks = np.abs(matrix).reshape(len(matrix), -1, block or matrix.shape[1]).max(-1)
    weights = variances.reshape(blocks.shape[1], -1).sum(1)
    return float(of_inputs + (np.square(blocks / (7.5 if block else 127)) @ weights).sum())
