"""Moves a conversion at a graph's edge out to the caller: of the number type, or of the layout."""

from __future__ import annotations

from circlepass.analysis.strides.chains import transposes
from circlepass.ir import Node, Value
from circlepass.ir.walk import reachable
from circlepass.ops.indexing import inverse_permutation
from circlepass.ops.table import ELEMENTWISE, PADS
from circlepass.rewrite import known, op, require
from circlepass.rewrite.build import add_term
from circlepass.surgery.boundary import Boundary
from circlepass.surgery.names import title
from circlepass.surgery.port import Port

Axes = tuple[int, ...]

_KEEP_AXES = ELEMENTWISE | PADS | {"CONCATENATION"}
_CHANNELS_LAST_RANKS = (3, 4, 5)


def integer_input(boundary: Boundary, port: Port) -> None:
    """Each function here raises Declined, and changes nothing, where it does not apply."""
    users = port.value.users
    quantizers = [node for node in users if node.op == "QUANTIZE" and not node.pinned]
    require(quantizers, "no QUANTIZE reads it")
    require(quantizers == users, "not only QUANTIZE reads it")
    results = [node.output for node in quantizers]
    require(len({value.type for value in results}) == 1, "it is quantised in several ways")
    port.source, port.axes, port.value = results[0], None, results[0].clone()
    for value in results:
        boundary.substitute(value, port.value)


def integer_output(boundary: Boundary, port: Port) -> None:
    node = known(port.value.made_by("DEQUANTIZE", "QUANTIZE"), "no DEQUANTIZE writes it")
    require(not node.pinned and node.input(0).type.quant, "it is not computed from integers")
    _require_free(boundary, node.input(0))
    port.source = port.value = node.input(0)
    port.axes = None


def channels_last_input(boundary: Boundary, port: Port) -> None:
    old, axes = port.value, _channels_last(port.value)
    direct = [node for node in old.users if transposes(node, axes)]
    require(direct or _is_near(old, axes, forward=True), "no TRANSPOSE makes it channels-last")
    port.axes, port.value = axes, old.clone()
    port.value.type = old.type.with_shape(old.shape[axis] for axis in axes)
    for node in direct:
        boundary.substitute(node.output, port.value)
    if len(direct) < len(old.users):
        back = op.TRANSPOSE(port.value, list(inverse_permutation(axes)))
        boundary.substitute(old, add_term(boundary.graph, back))
        _warn_of_transpose(boundary, old)


def channels_last_output(boundary: Boundary, port: Port) -> None:
    old, axes = port.value, _channels_last(port.value)
    node = old.producer
    if node is not None and transposes(node, inverse_permutation(axes)):
        _require_free(boundary, node.input(0))
        port.value = node.input(0)
    else:
        require(
            _is_near(old, inverse_permutation(axes), forward=False),
            "no TRANSPOSE makes it channels-first",
        )
        port.value = add_term(boundary.graph, op.TRANSPOSE(old, list(axes)))
        _warn_of_transpose(boundary, old)
    port.axes = axes


def _require_free(boundary: Boundary, value: Value) -> None:
    is_taken = any(port.value is value for port in boundary.inputs + boundary.outputs)
    require(not is_taken, f"{title(value)} is an input or an output already")


def _channels_last(value: Value) -> Axes:
    rank = value.type.rank
    require(rank in _CHANNELS_LAST_RANKS, "its rank is not 3, 4 or 5")
    require(value.type.quant is None or value.type.quant.per_tensor, "it has a scale per channel")
    return (0, *range(2, rank), 1)


def _is_near(start: Value, axes: Axes, forward: bool) -> bool:
    """Whether only operators that keep the axes lie between `start` and such a TRANSPOSE."""

    def beside(value: Value) -> list[Node]:
        return value.users if forward else [value.producer] if value.producer else []

    def beyond(value: Value) -> list[Value]:
        nodes = (node for node in beside(value) if node.op in _KEEP_AXES)
        return [each for node in nodes for each in (node.outputs if forward else node.operands)]

    return any(transposes(node, axes) for v in reachable([start], beyond) for node in beside(v))


def _warn_of_transpose(boundary: Boundary, value: Value) -> None:
    boundary.ctx.warn(
        f"some operators next to {title(value)} work channels-first, so a TRANSPOSE was added; "
        "optimising the result may remove it"
    )
