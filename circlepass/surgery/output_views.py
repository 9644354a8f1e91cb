"""Outputs without the RESHAPE that only gives them their shape."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from circlepass.ir import UNKNOWN, Graph, Model, Node, TensorType, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.constants import ints
from circlepass.ops.table import LAYOUT, VIEWS, has_effects
from circlepass.rewrite import Context, model_pass, op, require
from circlepass.rewrite.build import add_term
from circlepass.rewrite.inline import reapplied
from circlepass.rewrite.terms import Apply
from circlepass.surgery.description import DESCRIPTION
from circlepass.surgery.names import title


class _View(NamedTuple):
    """What was dropped, so that validation can put it back."""

    entry: int
    position: int
    node: Node
    result: TensorType


@model_pass(is_surgery=True)
def drop_output_views(model: Model, ctx: Context, *, transposes: bool = False) -> None:
    """Remove a RESHAPE, SQUEEZE or EXPAND_DIMS that only writes an output.

    The output keeps its name, its place and its numbers, but gets another shape. Use this where
    the caller reads outputs as flat memory. With `transposes` a TRANSPOSE goes too, which changes
    the order of the numbers.
    """
    dropped: list[_View] = []
    operators = LAYOUT if transposes else VIEWS
    for entry, graph in enumerate(model.entries):
        for position, value in enumerate(graph.outputs):
            while node := value.made_by(*operators):
                before = value.type
                if not _dropped(graph, node, ctx):
                    break
                dropped.append(_View(entry, position, node, before))
                ctx.warn(f"the output {title(value)} is now {value.type}, without its {node.op}")
    if dropped:
        ctx.expect.adapters.append(partial(_with_views, dropped))


def _dropped(graph: Graph, node: Node, ctx: Context) -> bool:
    with ctx.attempt(node):
        out, inner = node.output, node.input(0)
        require(not has_effects(node) and inner.type.quant == out.type.quant, "it is no plain view")
        require(len(out.uses) == 1 and out not in graph.exposed, "its result has another user")
        require(inner.producer and not inner.is_output, "its operand is no inner tensor")
        require(out.type.ranked and out.type.unknown_dims <= 1, "its shape is too open to validate")
        require(node.op in VIEWS or ints(node.input(1)), "its permutation is computed at run time")
        is_called = any(graph in caller.subgraphs for caller in ctx.model.nodes())
        require(not is_called, "an operator calls its graph")
        is_described = graph is ctx.model.main and ctx.model.find_metadata(DESCRIPTION) is not None
        require(not is_described, f"{DESCRIPTION} describes the output as it is")
        graph.retype(out, inner.type)
        graph.swap_producers(out, inner)
        graph.redirect(inner, out)
        _erase_with_its_shape(graph, node)
        ctx.applied[ctx.pass_name] += 1
        return True
    return False


def _erase_with_its_shape(graph: Graph, view: Node) -> None:
    pending: list[Node | None] = [view]
    while pending:
        node = pending.pop()
        if node and node.graph and not has_effects(node) and not any(v.uses for v in node.outputs):
            graph.erase(node)
            pending += [value.producer for value in node.operands]


def _with_views(dropped: list[_View], original: Model, result: Model) -> tuple[Model, Model]:
    result = copy_model(result)
    for view in reversed(dropped):
        graph = result.entries[view.entry]
        bare = graph.outputs[view.position]
        restored = add_term(graph, _applied(view, bare).typed(view.result))
        graph.set_outputs([restored if v is bare else v for v in graph.outputs], graph.exposed)
        for signature in result.signatures:
            signature.outputs = [(n, restored if v is bare else v) for n, v in signature.outputs]
    return original, result


def _applied(view: _View, x: Value) -> Apply:
    """As the original has it, so that the two also compare at other input sizes."""
    parameters = view.node.operands[1:]
    if all(value.is_constant for value in parameters):
        return reapplied(view.node, x, *(value.clone() for value in parameters))
    open_batch = (UNKNOWN, *view.result.shape[1:]) if view.result.rank else ()
    return op.RESHAPE(x, list(open_batch if view.result.is_static else view.result.shape))
