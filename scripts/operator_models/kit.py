"""Inputs, constants and results in one type of number, in seeded sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from circlepass.ir import Array, Quantization, Shape, TensorType, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.quantization import with_scales
from circlepass.rewrite.terms import Apply

DTYPES = ("FLOAT32", "INT8", "UINT8", "INT16", "INT32", "INT64", "BOOL")
QUANTISED = {"INT8": (128, 3), "UINT8": (128, 125), "INT16": (32768, 0)}  # steps, zero point
REACH = 4.0  # the largest magnitude of a quantised input

Forms = Iterator[tuple[str, Apply]]  # what sets each apart, and the operator


class Kit:
    def __init__(self, dtype: str, seed: int, family: str) -> None:
        self.dtype = dtype
        self.rng = np.random.default_rng([seed, *family.encode()])

    @property
    def is_quantised(self) -> bool:
        return self.dtype in QUANTISED

    @property
    def is_real(self) -> bool:
        return self.is_quantised or self.dtype == "FLOAT32"

    def size(self, low: int = 3, high: int = 8) -> int:
        return int(self.rng.integers(low, high + 1))

    def shape(self, rank: int, batch: int | None = None) -> Shape:
        dims = [self.size() if rank < 5 else self.size(2, 4) for _ in range(rank)]
        return tuple(dims if batch is None else [batch, *dims[1:]])

    def ranks(self, *ranks: int) -> Iterator[tuple[str, Shape]]:
        """Rank 4 comes with and without a batch."""
        for rank in ranks:
            yield f"rank {rank}", self.shape(rank, 1 if rank == 4 else None)
            if rank == 4:
                yield "rank 4 with a batch", self.shape(4, self.size(2, 3))

    def type(self, shape: Sequence[int], reach: float = REACH, dtype: str = "") -> TensorType:
        dtype = dtype or self.dtype
        if dtype not in QUANTISED:
            return TensorType(dtype, tuple(shape))
        steps, zero_point = QUANTISED[dtype]
        return TensorType(dtype, tuple(shape), with_scales([reach / steps], zero_point))

    def input(self, *shape: int, name: str = "x", dtype: str = "", reach: float = REACH) -> Value:
        return Value(self.type(shape, reach, dtype), name)

    def numbers(self, *shape: int) -> Array:
        """Of both signs, and none near 0, so that they can divide."""
        return np.asarray(self.rng.uniform(1, 3, shape) * self.rng.choice([-1, 1], shape))

    def constant(self, real: Any, dtype: str = "") -> Value:
        real = np.asarray(real)
        tensor = self.type(real.shape, dtype=dtype)
        if tensor.quant:
            real = np.round(real / tensor.quant.scale[0]) + tensor.quant.zero_point[0]
        stored = real > 0 if tensor.dtype == "BOOL" else real
        return Value.constant(np.asarray(stored, NUMPY_DTYPES[tensor.dtype]), quant=tensor.quant)

    def result(self, term: Apply, reach: float = REACH) -> Apply:
        """With a scale of its own, if it is quantised."""
        return term.typed(self.type(term.shape, reach)) if term.type.dtype in QUANTISED else term

    def between(self, term: Apply, low: float, high: float) -> Apply:
        """With the scale that kernels demand for a result in this range."""
        if not self.is_quantised:
            return term
        limits = np.iinfo(NUMPY_DTYPES[self.dtype])
        if self.dtype == "INT16":
            quant = with_scales([max(-low, high) / (limits.max + 1)])
        else:
            step = (high - low) / 256
            quant = with_scales([step], min(limits.max, round(limits.min - low / step)))
        return term.typed(term.type._replace(quant=quant))


def per_channel(scales: Array, axis: int) -> Quantization:
    return Quantization(tuple(scales.astype(np.float32).tolist()), (0,) * len(scales), axis)
