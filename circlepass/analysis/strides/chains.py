"""Reads operators as views."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.analysis.strides.views import View
from circlepass.ir import UNKNOWN, Node, Shape, TensorType, Value
from circlepass.ir.dims import Dims, declared, product, symbolic
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.indexing import permutation_of, reduced_axes, slice_index, takes_all
from circlepass.ops.infer import infer_node
from circlepass.ops.table import LAYOUT, REDUCTIONS, SLICES, VIEWS, has_effects

_MAY_BE_VIEWS = LAYOUT | REDUCTIONS | SLICES | {"PACK", "UNPACK", "GATHER"}


def is_rearrangeable(tensor: TensorType) -> bool:
    return (
        tensor.ranked
        and tensor.dtype in NUMPY_DTYPES
        and not tensor.sparsity
        and (tensor.quant is None or tensor.quant.per_tensor)
        and 0 not in tensor.shape
    )


def is_view(node: Node) -> bool:
    """Whether the operator gives every element of its first input once, and nothing else."""
    if node.op not in _MAY_BE_VIEWS or len(node.outputs) != 1 or has_effects(node):
        return False
    x, out = node.input(0).type, node.output.type
    if (x.dtype, x.quant) != (out.dtype, out.quant):
        return False
    return is_rearrangeable(x) and is_rearrangeable(out) and _keeps_every_element(node)


def _keeps_every_element(node: Node) -> bool:
    shape = node.input(0).shape
    if node.op in VIEWS or node.op == "UNPACK":
        return True
    if node.op == "PACK":
        return len(node.inputs) == 1
    if node.op == "TRANSPOSE":
        return permutation_of(node) is not None
    if node.op in REDUCTIONS:
        axes = reduced_axes(node)
        return axes is not None and bool(shape) and all(shape[axis] == 1 for axis in axes)
    index = slice_index(node)
    entries = [entry for entry in index or () if entry is not None]
    return index is not None and all(
        takes_all(entry, dim) if isinstance(entry, slice) else dim == 1
        for entry, dim in zip(entries, shape)
    )


def transposes(node: Node, order: Shape) -> bool:
    """Also true for the RESHAPE that exporters write when only axes of size 1 move."""
    if node.op not in LAYOUT or node.pinned or node.input(0).type.quant != node.output.type.quant:
        return False
    if node.op == "TRANSPOSE":
        return permutation_of(node) == order
    view = View.of(symbolic(node.input(0).shape))
    fits = len(view.shape) == len(order) and 0 not in view.shape
    return fits and extended(view, node) == view.transposed(order)


def chain_above(value: Value, limit: int = 12) -> list[Node]:
    """The views that lead to the value, in the order in which they run."""
    chain: list[Node] = []
    while len(chain) < limit and value.producer is not None and is_view(value.producer):
        chain.append(value.producer)
        value = value.producer.input(0)
    return chain[::-1]


def view_through(chain: Sequence[Node]) -> View | None:
    view: View | None = View.of(symbolic(chain[0].input(0).shape))
    for node in chain:
        view = view and extended(view, node)
    return view


def extended(view: View, node: Node, shape: Dims | None = None) -> View | None:
    """The view, followed by an operator for which `is_view` holds.

    `shape` is what a RESHAPE asks for, where that says more than the type of its result.
    """
    if node.op == "TRANSPOSE":
        order = permutation_of(node) or ()
        return view.transposed(order) if len(order) == len(view.shape) else None
    shape = shape or node.output.shape
    if shape.count(UNKNOWN) > 1 and (inferred := infer_node(node)):
        shape = inferred[0].shape
    if shape.count(UNKNOWN) > 1:  # only a RESHAPE could mix up the open dimensions
        dims = None if node.op == "RESHAPE" else with_units_of(view.shape, shape)
        return view.reshaped(dims) if dims and declared(dims) == shape else None
    size, known = product(view.shape), product(dim for dim in shape if dim != UNKNOWN)
    if not known or size % known or (size != known and UNKNOWN not in shape):
        return None
    return view.reshaped(tuple(size // known if dim == UNKNOWN else dim for dim in shape))


def with_units_of(dims: Dims, shape: Dims) -> Dims | None:
    """The same sizes in the same order, with axes of size 1 just where `shape` has them."""
    others = [dim for dim in dims if dim != 1]
    if len(others) != len(shape) - shape.count(1):
        return None
    return tuple(1 if dim == 1 else others.pop(0) for dim in shape)
