"""Makes the operators of a channels-first model work channels-last."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from circlepass.analysis.strides.chains import is_view, transposes
from circlepass.analysis.strides.layouts import Layout
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.constants import is_computed_from_constants
from circlepass.ops.table import ON_IMAGES
from circlepass.passes.simplify.layout_moves import moved
from circlepass.passes.simplify.layout_plan import Plan
from circlepass.rewrite import Context, known, model_pass, op
from circlepass.rewrite.build import add_term
from circlepass.surgery.names import title
from circlepass.surgery.shapes import pin_stated_sizes

Order = tuple[int, ...]

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
NHWC = Layout.permuting(TO_NHWC)


@model_pass(is_surgery=True)
def convert_nchw_to_nhwc(
    model: Model, ctx: Context, *, input_shape: bool = False, output_shape: bool = False
) -> None:
    """Make elementwise operators, pads, reductions, splits and joins of rank 4 work in NHWC.

    They are taken for NCHW unless they are connected to a convolution or to a TRANSPOSE that shows
    otherwise. A TRANSPOSE is left only where they meet other operators. With `input_shape` and
    `output_shape` the model's inputs and outputs of rank 4 become NHWC too.
    """
    main = model.main
    inputs = _images(main.inputs, ctx) if input_shape else []
    outputs = _images(main.outputs, ctx) if output_shape else []
    # The regions are told before the interface changes, since its TRANSPOSEs are no evidence.
    regions = [region for graph in model.graphs() for region in _nchw_regions(graph, ctx)]
    if inputs or outputs:
        _turn_interface(main, inputs, outputs, TO_NHWC, TO_NCHW)
        ctx.expect.adapters.append(partial(_with_old_interface, inputs, outputs))
    for region in regions:
        _convert(region, ctx)
    _cancel_pairs(main, ctx)
    if inputs or outputs or regions:  # axes of size 1 decide what is a layout
        pin_stated_sizes(ctx, ctx.pass_name)


def _is_transposed(node: Node | None, order: Order) -> bool:
    """A RESHAPE that keeps the shape shows no layout."""
    if node is None or not transposes(node, order):
        return False
    return node.op == "TRANSPOSE" or node.input(0).shape != node.output.shape


def _nchw_regions(graph: Graph, ctx: Context) -> Iterator[list[Node]]:
    """Operators that are joined by tensors of rank 4 share one layout."""
    held = {node: _tensors(node) for node in graph.nodes}
    positions = {node: position for position, node in enumerate(held)}
    seen: set[Node] = set()
    for start in graph.nodes:
        if start not in seen and held[start]:
            region, tensors = [start], set[Value]()
            seen.add(start)
            for node in region:
                for value in set(held[node]) - tensors:
                    tensors.add(value)
                    near = (value.producer, *value.users)
                    found = {n for n in near if n and n not in seen and value in held.get(n, ())}
                    seen |= found
                    region += found
            if any(map(_is_nhwc, tensors)):
                ctx.decline(start, "it works in NHWC already")
            else:
                yield sorted(region, key=positions.__getitem__)


def _tensors(node: Node) -> list[Value]:
    """The computed tensors of rank 4 that an operator would have in another layout."""
    move = None if is_view(node) else moved(node, NHWC)
    data = [value for value in (move.data if move else ()) if value.type.rank == 4]
    data = [value for value in data if not is_computed_from_constants(value, 2)]
    return data and data + [value for value in node.outputs if value.type.rank == 4]


def _is_nhwc(value: Value) -> bool:
    if value.made_by(*ON_IMAGES) or _is_transposed(value.producer, TO_NHWC):
        return True
    return any(user.op in ON_IMAGES or _is_transposed(user, TO_NCHW) for user in value.users)


def _convert(region: list[Node], ctx: Context) -> None:
    with ctx.attempt(region[-1]):
        moves = {node: known(moved(node, NHWC), "it does not work in NHWC") for node in region}
        replacements = Plan(moves, NHWC).replacements()
        ctx.replace(region[-1], known(replacements or None, "nothing reads it"))


def _cancel_pairs(graph: Graph, ctx: Context) -> None:
    """Where a new input or output meets a TRANSPOSE that the exporter wrote for the old one."""
    for node in graph.nodes:
        if node.graph is not None and _is_transposed(node, TO_NHWC):
            before = node.input(0).producer
            if before is not None and _is_transposed(before, TO_NCHW):
                with ctx.attempt(node):
                    ctx.replace(node, {node.output: before.input(0)})


def _images(values: list[Value], ctx: Context) -> list[int]:
    """The positions of those whose layout can change."""
    positions = []
    for position, value in enumerate(values):
        if value.type.rank == 4 and values.index(value) == position:
            is_through = value.is_output and value.producer is None
            if is_through or (value.type.quant and not value.type.quant.per_tensor):
                ctx.warn(f"{title(value)} stays NCHW: no operator writes it, or it has many scales")
            else:
                positions.append(position)
    return positions


def _turn_interface(
    graph: Graph, inputs: list[int], outputs: list[int], order: Order, back: Order
) -> None:
    """Transpose inputs and outputs. Each stays the tensor that it was, for its signatures."""
    for value in (graph.inputs[position] for position in inputs):
        graph.retype(value, op.TRANSPOSE(value, order).type)
        inner = add_term(graph, op.TRANSPOSE(value, back))
        graph.redirect(value, inner, keep=filter(None, [inner.producer]))
    for value in (graph.outputs[position] for position in outputs):
        old = value.type
        inner = add_term(graph, op.TRANSPOSE(value, order))
        graph.swap_producers(value, inner)
        graph.redirect(value, inner)
        graph.retype(value, inner.type)
        graph.retype(inner, old)


def _with_old_interface(
    inputs: list[int], outputs: list[int], original: Model, result: Model
) -> tuple[Model, Model]:
    result = copy_model(result)
    _turn_interface(result.main, inputs, outputs, TO_NCHW, TO_NHWC)
    return original, result
