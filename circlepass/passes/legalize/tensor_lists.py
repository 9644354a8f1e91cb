"""TensorFlow's tensor lists as tensors with one more axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from circlepass.ir import UNKNOWN, Graph, Node, TensorType, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.walk import reachable
from circlepass.ops.constants import ints
from circlepass.ops.tensorflow.attributes import tensorflow_attributes, tensorflow_name
from circlepass.passes.legalize.regions import regions, require_closed, unchecked
from circlepass.rewrite import Context, Declined, Operand, graph_pass, op, require
from circlepass.rewrite.build import build_graph
from circlepass.rewrite.inline import reapplied, with_own_graphs

Terms = dict[Value | None, Operand]


def _is_list(value: Value) -> bool:
    return value.type.dtype == "VARIANT"


def _operation(node: Node) -> str:
    return tensorflow_name(node).removeprefix("TensorList") or node.op


@graph_pass()
def lists_to_tensors(graph: Graph, ctx: Context) -> None:
    """Keep each Flex tensor list in one tensor, also through loops.

    Items are read with GATHER and set with DYNAMIC_UPDATE_SLICE, so they must have one shape.
    """
    for nodes in regions(graph, _is_list):
        if any(_is_list(value) for value in graph.inputs):
            return  # it goes with the loop that calls it
        root = next((node for node in nodes if node.op == "CUSTOM"), nodes[0])
        with ctx.attempt(root):
            require_closed(nodes, _is_list, "a tensor list")
            with unchecked("a tensor list"):
                terms = _lowered(nodes, {})
            results = (value for node in nodes for value in node.outputs if not _is_list(value))
            ctx.replace(root, {value: terms[value] for value in results if value.uses}, nodes)


def _lowered(nodes: Sequence[Node], terms: Terms) -> Terms:
    for node in nodes:
        operands = [terms.get(value, value) for value in node.inputs]
        if not any(map(_is_list, (*node.operands, *node.outputs))):
            term = reapplied(node, *operands, **with_own_graphs(node))
            results = term.typed(*(value.type for value in node.outputs)).results()
        elif node.op == "WHILE":
            results = _loop(node, operands)
        else:
            results = [_on_tensor(node, operands)]
        terms.update(zip(node.outputs, results, strict=True))
    return terms


def _loop(node: Node, operands: list[Operand]) -> list[Operand]:
    def rebuilt(graph: Graph) -> Graph:
        pairs = zip(graph.inputs, operands, strict=True)
        inputs = [Value(given.type) if _is_list(old) else old.clone() for old, given in pairs]
        terms = _lowered(graph.nodes, dict(zip(graph.inputs, inputs)))
        return build_graph(inputs, [terms.get(v, v) for v in graph.outputs], graph.name)

    graphs = {key: rebuilt(node.options[key]) for key in ("cond", "body")}
    types = [(given if _is_list(old) else old).type for old, given in zip(node.outputs, operands)]
    return list(op.WHILE(*operands, **graphs).typed(*types).results())


def _on_tensor(node: Node, operands: list[Operand]) -> Operand:
    match _operation(node), operands:
        case "Reserve", [_, count]:
            return _zeros(count, _item_type(node.output), any(map(_grows, _users(node.output))))
        case "FromTensor" | "Stack", [items, _]:
            return items
        case "GetItem", [items, index, _]:
            return op.GATHER(items, index, axis=0)
        case "SetItem", [items, index, item]:
            return _with_item(_extended(items, index) if _grows(node) else items, index, item)
        case "Length", [items]:
            return op.GATHER(op.SHAPE(items), 0, axis=0)
    raise Declined(f"{node.title} has no form for a tensor")


def _grows(node: Node) -> bool:
    return bool((tensorflow_attributes(node) or {}).get("resize_if_index_out_of_bounds"))


def _users(reserved: Value) -> list[Node]:
    """Of the list and of all that becomes of it."""

    def later(value: Value) -> Iterator[Value]:
        for user, at in value.uses:
            if user.op == "WHILE":
                yield from (user.options["body"].inputs[at], user.outputs[at])
            elif _operation(user) == "SetItem":
                yield user.output

    return [user for value in reachable([reserved], later) for user in value.users]


def _item_type(reserved: Value) -> TensorType:
    """That of the items which are set. An open size must follow them, so none is read before."""
    users = _users(reserved)
    types = {user.input(2).type for user in users if _operation(user) == "SetItem"}
    require(len(types) == 1, "its items do not have one type")
    (item,) = types
    require(item.ranked and item.dtype in NUMPY_DTYPES and not item.quant, f"it holds {item}")
    is_read = any(_operation(user) == "GetItem" for user in users)
    require(item.is_static or not is_read, "its items have an open size (--batch pins it)")
    return item


def _zeros(count: Operand, item: TensorType, grows: bool) -> Operand:
    """An open size starts at 1."""
    length = ints(count) if isinstance(count, Value) else None
    dims = [1 if dim == UNKNOWN else dim for dim in item.shape]
    shape = [*length, *dims] if length else op.PACK(count, *dims, axis=0)
    whole = item.with_shape((length[0] if length and not grows else UNKNOWN, *item.shape))
    return op.FILL(shape, Value.constant(np.zeros((), NUMPY_DTYPES[item.dtype]))).typed(whole)


def _extended(items: Operand, index: Operand) -> Operand:
    require(items.shape[0] == UNKNOWN, "a list that is made from a tensor may grow")
    lack = op.MAXIMUM(index + 1 - op.GATHER(op.SHAPE(items), 0, axis=0), 0)
    after_last = np.eye(1, 2 * items.type.rank, 1).reshape(-1, 2)
    return op.PAD(items, lack * after_last).typed(items.type)


def _with_item(items: Operand, index: Operand, item: Operand) -> Operand:
    update, whole = op.EXPAND_DIMS(item, 0), items.type
    require(whole.admits_shape(update.type.with_shape((UNKNOWN, *item.shape))), "its items differ")
    if not item.type.is_static:
        shape = op.CONCATENATION(op.SLICE(op.SHAPE(items), [0], [1]), op.SHAPE(item), axis=0)
        items = op.BROADCAST_TO(items, shape).typed(whole)
    start = op.PACK(index, *[0] * item.type.rank, axis=0)
    return op.DYNAMIC_UPDATE_SLICE(items, update, start).typed(whole)
