"""Shapes that are known before the run, and the arithmetic on them."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from circlepass.analysis.shapes import Fact, Shapes, has_one_caller, hides_open_sizes, narrowed
from circlepass.analysis.stated import stated_type
from circlepass.ir import Graph, Model, Node, TensorType, Value
from circlepass.ops.table import has_effects
from circlepass.rewrite import Context, graph_pass, op, require

_checked: WeakKeyDictionary[Graph, list[TensorType]] = WeakKeyDictionary()  # with these inputs


@graph_pass()
def infer_types(graph: Graph, ctx: Context) -> None:
    """Work out open dimensions and unknown ranks, also inside loops, branches and composites.

    The model's inputs and outputs keep the shapes that they state.
    """
    if not _is_settled(graph):
        refine_inside(graph, ctx)


def refine_inside(graph: Graph, ctx: Context) -> None:
    _refine(graph, ctx, set(graph.outputs + graph.exposed) if graph in ctx.model.entries else set())


def refine_as_stated(model: Model, ctx: Context) -> None:
    """Like `infer_types`, for sizes that hold only until an input is resized.

    LiteRT works those out anew, except for a SLICE: it never resizes a result that is stated fixed.
    """
    kept = {node.output for node in model.nodes() if node.op == "SLICE" and node.outputs}
    kept.update(value for graph in model.entries for value in graph.outputs + graph.exposed)
    for graph in model.entries:
        _refine(graph, ctx, kept)


def _is_settled(graph: Graph) -> bool:
    """Rewrites keep static shapes right, so they are checked again only when the inputs change."""
    inputs = [value.type for value in graph.inputs]
    is_checked, _checked[graph] = _checked.get(graph) == inputs, inputs
    is_static = (value.type.is_static for node in graph.nodes for value in node.outputs)
    return is_checked and all(is_static) and not graph.subgraphs


def refine_outputs(ctx: Context) -> None:
    """Like `infer_types`, but the outputs are refined too: for use once inputs have been pinned."""
    for graph in ctx.model.entries:
        _refine(graph, ctx, set())


def reopen_shapes(ctx: Context) -> None:
    """Rules trust stated sizes, so those that follow from an open input must be open too."""
    for root in filter(hides_open_sizes, ctx.model.entries):
        shapes = Shapes(may_enter=has_one_caller(ctx.model))
        shapes.visit(root, [Fact(v.type, is_doubted=not v.type.is_static) for v in root.inputs])
        for graph, facts in shapes.facts.items():
            for value, fact in facts.items():
                retype(graph, value, fact.type, ctx)


def _refine(root: Graph, ctx: Context, kept: set[Value]) -> None:
    shapes = Shapes(root, has_one_caller(ctx.model))
    for node, problem in shapes.misfits.items():
        ctx.decline(node, problem)
    for graph, facts in shapes.facts.items():
        for value, fact in facts.items():
            if value not in kept:
                retype(graph, value, fact.type, ctx)


def retype(graph: Graph, value: Value, found: TensorType, ctx: Context) -> None:
    """State what inference found. That holds at any size, so it refines the file's shape too."""
    stated = None if value.stated is None else narrowed(stated_type(value), found).shape
    ctx.edit.retype(graph, value, found)
    value.stated = stated


@graph_pass()
def fold_shapes(graph: Graph, ctx: Context) -> None:
    """Replace SHAPE, RANK and the arithmetic on them by constants, as far as sizes are known.

    A known dimension folds although others of its tensor are open, and a RESHAPE to a computed
    shape with one open dimension gets a constant shape with -1 in it.
    """
    nodes = graph.nodes
    if not any(node.op in ("SHAPE", "RANK") or _has_computed_shape(node) for node in nodes):
        return
    facts = Shapes(graph).facts[graph]
    for node in reversed(nodes):  # the end of a chain first: the rest dies with it
        if node.graph is None or has_effects(node):
            continue
        with ctx.attempt(node):
            if constants := _known_results(node, facts):
                ctx.replace(node, constants)
            elif _has_computed_shape(node):
                _fix_shape(node, facts.get(node.output, node.output).type, ctx)
            elif node.op in ("SHAPE", "RANK"):
                ctx.decline(node, "the shape is known only at run time")


def _has_computed_shape(node: Node) -> bool:
    shape = node.optional_input(1) if node.op == "RESHAPE" else None
    return shape is not None and shape.producer is not None


def _known_results(node: Node, facts: Mapping[Value, Fact]) -> dict[Value, Value]:
    arrays = {value: facts[value].array for value in node.outputs if value in facts and value.uses}
    return {value: Value.constant(array) for value, array in arrays.items() if array is not None}


def _fix_shape(node: Node, result: TensorType, ctx: Context) -> None:
    require(result.ranked and result.unknown_dims <= 1, "several of its dimensions are open")
    require(result.shape and 0 not in result.shape, "its result is a scalar or empty")
    fixed = op.RESHAPE(node.input(0), list(result.shape)).typed(result)
    ctx.replace(node, {node.output: fixed})
