"""Equal constants, and operators that compute the same thing twice."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from circlepass.ir import Buffer, Graph, Model, Node, Value
from circlepass.ops.table import COMMUTATIVE, has_effects
from circlepass.rewrite import Context, graph_pass, model_pass
from circlepass.rewrite.decline import require_unpinned

_SAMPLE = 128  # bytes


class _Contents:
    """Maps each buffer to the first with its content. Large ones are read only if alike."""

    def __init__(self) -> None:
        self._first: dict[Buffer, Buffer] = {}
        self._by_sample: dict[Hashable, Buffer] = {}
        self._by_digest: dict[bytes, Buffer] = {}
        self._digested: set[Buffer] = set()

    def first(self, data: Buffer) -> Buffer:
        found = self._first.get(data)
        if found is None:
            sample = len(data), bytes(data.view[:_SAMPLE]), bytes(data.view[_SAMPLE:][-_SAMPLE:])
            found = self._by_sample.setdefault(sample, data)
            if found is not data and len(data) > 2 * _SAMPLE:
                if found not in self._digested:
                    self._by_content(found)
                found = self._by_content(data)
            self._first[data] = found
        return found

    def _by_content(self, data: Buffer) -> Buffer:
        self._digested.add(data)
        return self._by_digest.setdefault(hashlib.sha256(data.view).digest(), data)


def _plain_data(value: Value) -> Buffer | None:
    return None if value.opaque or value.is_variable else value.data


@graph_pass()
def common_subexpression_elimination(graph: Graph, ctx: Context) -> None:
    """Compute once what several operators compute from the same inputs with the same options."""
    contents = _Contents()
    seen: dict[Hashable, Node] = {}
    for node in graph.nodes:
        if node.graph is None or _has_a_private_input(node) or has_effects(node):
            continue
        key = _key(node, contents)
        twin = seen.get(key)
        if twin is None or twin.graph is None:
            seen[key] = node
        elif used := {old: new for old, new in zip(node.outputs, twin.outputs) if old.uses}:
            with ctx.attempt(node):
                ctx.replace(node, used)


def _has_a_private_input(node: Node) -> bool:
    """Most operators are the only reader of some tensor, so they can have no twin."""
    return any(v is not None and v.data is None and len(v.uses) == 1 for v in node.inputs)


def _key(node: Node, contents: _Contents) -> Hashable:
    inputs: list[Hashable] = [
        (value.type, contents.first(data)) if value and (data := _plain_data(value)) else value
        for value in node.inputs
    ]
    # With a shape operand the option only repeats it, where the exporter wrote it at all.
    is_repeated = node.op == "RESHAPE" and node.output.type.is_static
    return (
        node.op,
        frozenset(inputs) if node.op in COMMUTATIVE else tuple(inputs),
        None if is_repeated else frozenset(node.options.items()),
        tuple(value.type for value in node.outputs),
    )


@model_pass()
def remove_duplicate_const(model: Model, ctx: Context) -> None:
    """Make equal constants of a graph one tensor, and store equal bytes once in the whole file."""
    contents = _Contents()
    for graph in model.graphs():
        public = {*graph.inputs, *graph.outputs, *graph.exposed}
        seen: dict[Hashable, Value] = {}
        for value in graph.values():
            data = _plain_data(value)
            if data is None or not value.uses or value in public:
                continue
            first = contents.first(data)
            if pinned := next((user for user in value.users if user.pinned), None):
                if (value.type, first) in seen:
                    with ctx.attempt(pinned):
                        require_unpinned(pinned)
                continue
            twin = seen.setdefault((value.type, first), value)
            if twin is not value:
                ctx.edit.merge(graph, value, twin)
            elif first is not data:
                ctx.edit.set_data(graph, value, first)
