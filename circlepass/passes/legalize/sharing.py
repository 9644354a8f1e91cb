"""Tensors that both a kernel and something else read: the caller, a loop or a branch.

onert plans memory for its kernels alone. It reuses a tensor's memory after the last kernel has
read it, although the other reader is still to come.
"""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.ir import Graph, Node
from circlepass.ir.node import RETURN
from circlepass.rewrite import Context, Rewrite, graph_pass, require
from circlepass.rewrite.decline import require_unpinned

REASON = "onert may overwrite a result that is read both by an operator and by the caller or a loop"
_CONTROL = (RETURN, "WHILE", "IF")


def _are_mixed(readers: Iterable[Node], graph: Graph | None) -> bool:
    """The outputs of other graphs than the main one have memory of their own."""
    is_main = graph is not None and graph.stored is not None and graph.stored.position == 0
    return len({node.op in _CONTROL for node in readers if is_main or node.op != RETURN}) == 2


def is_overwritten(node: Node) -> bool:
    """A loop of changing shapes is spared: onert plans no memory for what follows it."""
    return any(
        _are_mixed((user for user in value.users if not _has_dynamic_body(user)), node.graph)
        for value in node.outputs
        if len(value.uses) > 1
    )


def _has_dynamic_body(node: Node) -> bool:
    body = node.options["body"].nodes if node.op == "WHILE" else ()
    return any(not value.type.is_static for inner in body for value in inner.outputs)


def no_new_sharing(rewrite: Rewrite) -> None:
    """A guard, which keeps the copies that `copy_shared_results` makes."""
    graph, added, removed = rewrite.graph, set(rewrite.added), set(rewrite.removed)
    stands_for = dict(zip(rewrite.new, rewrite.old))
    for value in {*stands_for, *(value for node in added for value in node.operands)}:
        merged = [value, stands_for.get(value, value)]
        readers = {user for each in merged for user in each.users}
        if value.producer is not None and _are_mixed(readers - removed, graph):
            require(any(_are_mixed(set(each.users) - added, graph) for each in merged), REASON)


@graph_pass()
def copy_shared_results(graph: Graph, ctx: Context) -> None:
    """Give the caller, loops and branches their own copy of a result that operators also read.

    onert may otherwise reuse its memory too early.
    """
    shared = [
        (n, value) for n in graph.nodes for value in n.outputs if _are_mixed(value.users, graph)
    ]
    for node, value in shared:
        with ctx.attempt(node):
            require_unpinned(node)  # what the file says of its result would go to the copy
            ctx.edit.copy_for(graph, value, [user for user in value.users if user.op in _CONTROL])
