"""What an inference rule is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from circlepass.ir import UNKNOWN, Array, Shape, TensorType
from circlepass.ir.dims import is_open

MAX_RESULTS = 1 << 16


class Operand(Protocol):
    @property
    def type(self) -> TensorType: ...

    @property
    def array(self) -> Array | None: ...


class NotInferableError(Exception):
    """The result's rank or type depends on something that is known only at run time."""


class Call(NamedTuple):
    op: str
    inputs: Sequence[Operand | None]
    options: Mapping[str, Any]

    def operand(self, position: int) -> Operand:
        operand = self.inputs[position]
        if operand is None:
            raise ValueError(f"{self.op} lacks input {position}")
        return operand

    def type(self, position: int = 0) -> TensorType:
        return self.operand(position).type

    def shape(self, position: int = 0) -> Shape:
        return self.type(position).shape

    def known_ints(self, position: int) -> list[int] | None:
        array = self.operand(position).array
        return None if array is None else [int(item) for item in array.ravel().tolist()]

    def ints(self, position: int) -> list[int]:
        items = self.known_ints(position)
        if items is None:
            raise NotInferableError
        return items

    def partial_ints(self, position: int) -> list[int | None]:
        """A short operand's content, with None for each number that only the run will tell."""
        items = self.known_ints(position)
        if items is not None:
            return list(items)
        # Operands from shape analysis hold their content with a symbol for what is unknown.
        partial = getattr(self.operand(position), "partial", None)
        if partial is not None:
            return [None if is_open(item) else int(item) for item in partial.ravel().tolist()]
        if not 0 <= self.type(position).size <= 32:
            raise NotInferableError
        return [None] * self.type(position).size

    def dims(self, position: int) -> list[int]:
        """A shape operand's content, with an unknown dimension for each unknown number."""
        return [UNKNOWN if item is None else item for item in self.partial_ints(position)]

    def count(self, option: str) -> int:
        """An option that gives the number of results."""
        if not 0 < self.options[option] <= MAX_RESULTS:
            raise ValueError(f"{self.op} has a wrong {option}")
        return int(self.options[option])


Rule = Callable[[Call], TensorType | list[TensorType]]
