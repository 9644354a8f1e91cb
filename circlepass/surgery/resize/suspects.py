"""Numbers that an exporter may have computed from a size, though no operator's shape shows it.

Validation cannot tell, since they are right at the old size. So where chance is unlikely the
resize is refused, and otherwise the user is told.
"""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import Node, Value
from circlepass.ir.walk import upstream
from circlepass.ops.constants import real_values
from circlepass.ops.table import ELEMENTWISE, LAYOUT, PADS, REDUCTIONS, source_of
from circlepass.rewrite import require
from circlepass.surgery.resize.opening import Opening

MAX_NUMBERS = 4  # in one constant, as in the four coordinates of a box
MIN_TELLING_SIZE = 16  # smaller numbers are everywhere, as strides and as attention's scale
MIN_TELLING_MULTIPLE = 8
RELATIVE_ERROR = 1e-3  # of a float16


def check_suspects(sizes: Opening, node: Node) -> None:
    """After every operator had its rule, so that formulas have replaced what they can."""
    if node.op in PADS:
        _padding(sizes, node)
    elif node.op in ("MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD"):
        for data, constant in (node.operands, node.operands[::-1]):
            numbers = real_values(constant)
            if numbers is not None and not sizes.holds_sizes(data):
                _factor(sizes, node, data, np.unique(numbers).tolist())


def is_preprocessing(value: Value) -> bool:
    """Whether it is an input, at most normalised or transposed, that nothing else reads."""
    while len(value.users) == 1 and (node := value.producer) is not None:
        data = [each for each in node.operands if real_values(each) is None]
        if node.op not in ELEMENTWISE | LAYOUT or len(data) != 1:
            return False
        (value,) = data
    return len(value.users) == 1


def _factor(sizes: Opening, node: Node, data: Value, numbers: list[float]) -> None:
    if len(numbers) > MAX_NUMBERS:
        return
    if not data.type.is_float and not data.type.is_quantized:
        size = _size_among(numbers, sizes.changing)
        is_place = size and any(_finds_a_place(sizes, value) for value in upstream([data]))
        require(not is_place, f"its {size} may be the size with which it takes an index apart")
        return
    size = _size_among(numbers, {each for each in sizes.changing if each >= MIN_TELLING_SIZE})
    source = source_of(data)
    if size and not is_preprocessing(data) and not (source and source.op in REDUCTIONS):
        images = (value for value in sizes.graph.inputs if value.type.rank == 4)
        of_input = {each.old for value in images for each in sizes.changed(value)}
        require(size not in of_input, f"it scales by {size}, which may be the image's size")
        sizes.doubt(node, f"it still scales by {size}, which was also a size that changes")


def _size_among(numbers: list[float], sizes: set[int]) -> int | None:
    """The largest size that is one of the numbers, or its reciprocal."""
    found = (
        size
        for size in sizes - {1}
        for number in numbers
        for form in (size, 1 / size)
        if math.isclose(abs(number), form, rel_tol=RELATIVE_ERROR)
    )
    return max(found, default=None)


def _finds_a_place(sizes: Opening, value: Value) -> bool:
    node = value.made_by("ARG_MAX", "ARG_MIN", "TOPK_V2")
    return node is not None and bool(sizes.changed(node.input(0)))


def _padding(sizes: Opening, node: Node) -> None:
    """Models pad the end of an axis up to a multiple of their stride."""
    amounts = sizes.numbers(node.input(1))
    if amounts is None:
        return
    for size in sizes.changed(node.input(0)):
        before, after = amounts[size.axis].tolist()
        multiple = max(MIN_TELLING_MULTIPLE, 2 ** after.bit_length())
        was_whole, is_whole = ((each + after) % multiple == 0 for each in (size.old, size.new))
        if after and not before and was_whole and not is_whole:
            problem = f"it pads {size.old} up to a multiple of {multiple}, and still adds {after}"
            sizes.doubt(node, problem)
