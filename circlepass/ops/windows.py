"""How the window of a convolution or a pool moves over an image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from circlepass.ir import UNKNOWN, Node
from circlepass.ops.table import LINEAR


class Window(NamedTuple):
    """Along one axis."""

    size: int
    stride: int
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, length: int, padding: str) -> int:
        """How many results it gives on an axis of this length."""
        lost = self.extent - 1 if padding == "VALID" else 0
        return UNKNOWN if length == UNKNOWN else (length - lost + self.stride - 1) // self.stride

    def padding(self, length: int, count: int) -> tuple[int, int]:
        """How far `count` places reach beyond the axis, before it and after it.

        It is also what a TRANSPOSE_CONV of `count` elements crops to give `length`.
        """
        total = max(0, (count - 1) * self.stride + self.extent - length)
        return total // 2, total - total // 2


def windows(options: Mapping[str, Any], weights: Sequence[int] = ()) -> list[Window]:
    """Down and across: of a convolution with weights of this shape, or else of a pool."""
    is_pool = "filter_height" in options
    sizes = (options["filter_height"], options["filter_width"]) if is_pool else weights[1:3]
    return [
        Window(size, options[f"stride_{axis}"], options.get(f"dilation_{axis}_factor", 1))
        for axis, size in zip("hw", sizes)
    ]


def windows_of(node: Node) -> list[Window]:
    return windows(node.options, node.input(1).shape if node.op in LINEAR else ())
