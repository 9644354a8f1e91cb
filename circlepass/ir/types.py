"""Tensor types and the read-only bytes behind constants."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:  # reading and writing need no NumPy, and importing it is a third of `convert`'s time
    Array = Any
Shape = tuple[int, ...]

UNKNOWN = -1  # a dimension that is known only at run time
MAX_DIMENSION = 2**31 - 1

# Bytes per element of the types that NumPy has too, under the same name in lower case.
ITEM_SIZES = {
    "BOOL": 1, "INT8": 1, "INT16": 2, "INT32": 4, "INT64": 8, "UINT8": 1, "UINT16": 2, "UINT32": 4,
    "UINT64": 8, "FLOAT16": 2, "FLOAT32": 4, "FLOAT64": 8, "COMPLEX64": 8, "COMPLEX128": 16,
}  # fmt: skip


class Quantization(NamedTuple):
    """real = scale * (stored - zero_point), with one pair, or one per index of `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int = 0
    # Blockwise, multi-axis and custom schemes: the scheme's name and its fields.
    details: tuple[str, tuple[tuple[str, Any], ...]] | None = None

    @property
    def per_tensor(self) -> bool:
        return len(self.scale) == 1 and self.details is None

    @property
    def is_symmetric(self) -> bool:
        return not any(self.zero_point) and self.details is None


class TensorType(NamedTuple):
    dtype: str  # by the formats' name: FLOAT32, INT8, STRING...
    shape: Shape
    quant: Quantization | None = None
    sparsity: Any = None  # the stored description, as nested tuples of (field, value)
    ranked: bool = True  # if False, even the rank is unknown and `shape` is empty

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def unknown_dims(self) -> int:
        return self.shape.count(UNKNOWN)

    @property
    def is_static(self) -> bool:
        return self.ranked and UNKNOWN not in self.shape

    @property
    def size(self) -> int:
        """The number of elements, or UNKNOWN."""
        return math.prod(self.shape) if self.is_static else UNKNOWN

    @property
    def is_float(self) -> bool:
        return self.dtype in ("FLOAT32", "FLOAT16", "FLOAT64")

    @property
    def is_quantized(self) -> bool:
        """Some files give floats a scale too, which means nothing."""
        return self.quant is not None and not self.is_float

    @property
    def has_many_scales(self) -> bool:
        """One for each channel or block, so that moving its elements must move them too."""
        return self.quant is not None and not self.quant.per_tensor

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(self.dtype, tuple(map(int, shape)), self.quant)

    def admits_shape(self, other: TensorType) -> bool:
        """Whether the two shapes can be the same at run time."""
        if self.shape == other.shape or not (self.ranked and other.ranked):
            return True
        return self.rank == other.rank and all(
            a == b or UNKNOWN in (a, b) for a, b in zip(self.shape, other.shape)
        )

    def __str__(self) -> str:
        dims = ",".join("?" if dim == UNKNOWN else str(dim) for dim in self.shape)
        text = f"{self.dtype.lower()}[{dims if self.ranked else '*'}]"
        if self.quant is not None:
            text += f"{{{_describe(self.quant)}}}"
        return text + (" sparse" if self.sparsity else "")


def _describe(quant: Quantization) -> str:
    if quant.details:
        return quant.details[0]
    if quant.per_tensor:
        return f"{quant.scale[0]:.4g},{quant.zero_point[0]}"
    return f"{len(quant.scale)} scales on axis {quant.axis}"


class Mapped(Protocol):
    """A file that is mapped into memory."""

    view: memoryview

    def fileno(self) -> int: ...


class Buffer:
    """Read-only bytes. Tensors that hold the same Buffer share it in the written file too."""

    __slots__ = ("_length", "_view", "file", "offset", "outside")

    def __init__(
        self, data: bytes | memoryview, file: Mapped | None = None, offset: int = 0
    ) -> None:
        view = memoryview(data).toreadonly()
        self._length = view.nbytes
        # Holding a view of a mapped file would keep that file from being closed.
        self._view = view if file is None else _NO_VIEW
        # Where the bytes lay. From a mapped file, the writer copies without paging them in.
        self.file = file
        self.offset = offset
        self.outside = False  # stored after the flatbuffer

    @property
    def view(self) -> memoryview:
        if self.file is None:
            return self._view[:]  # a view of its own, which the caller may release
        return self.file.view[self.offset : self.offset + self._length]

    def part(self, start: int, end: int) -> Buffer:
        return Buffer(self.view[start:end], self.file, self.offset + start)

    def __len__(self) -> int:
        return self._length


_NO_VIEW = memoryview(b"")
