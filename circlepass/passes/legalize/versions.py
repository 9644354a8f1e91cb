"""Operator versions no higher than each operator needs."""

from __future__ import annotations

from circlepass.ir import Graph
from circlepass.ops.releases import first_release
from circlepass.ops.table import is_well_formed
from circlepass.ops.versions import is_explained, needed_version
from circlepass.rewrite import Context, graph_pass, require


@graph_pass()
def lower_versions(graph: Graph, ctx: Context) -> None:
    """Give each operator the lowest version that has every feature which it uses.

    The converter marks all operators of one kind with the highest version that any of them needs.
    """
    for node in graph.nodes:
        if node.version is None or node.version == 1 or node.op == "CUSTOM":
            continue
        with ctx.attempt(node):
            is_known = first_release(node.op, node.version) and is_well_formed(node)
            require(
                is_known and not node.pinned and is_explained(node, node.version),
                f"what version {node.version} adds is unknown",
            )
            needed = needed_version(node)
            require(needed < node.version, f"it needs version {node.version}")
            ctx.edit.set_version(graph, node, needed)
