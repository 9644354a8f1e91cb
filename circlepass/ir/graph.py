"""A graph of nodes, and the few mutators that keep both ends of every edge right."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from circlepass.errors import InternalError
from circlepass.ir.node import RETURN, SUBGRAPH_OPTIONS, Node, Value
from circlepass.ir.options import frozen_options
from circlepass.ir.types import TensorType

DECODE = "TFLM_DECODE"


class Graph:
    """The main graph, that of a signature, or the body of a loop, a branch or a composite."""

    def __init__(self, inputs: Iterable[Value] = (), name: str | None = None) -> None:
        self.name = name
        self.inputs = list(inputs)
        self._undo: list[Callable[[], object]] | None = None  # kept only in a transaction
        # Outputs are the inputs of a node, so that they count as uses.
        # That node is also the head of the ring of nodes.
        self._return = Node(RETURN, (), (), {})
        self._exposed = Node(RETURN, (), (), {})  # tensors that only a signature returns
        self._order: list[Node] | None = None
        self._count = 0
        self._decodes = 0
        self._callers: dict[Node, None] = {}
        self.edits = 0  # grows with every change; 0 for a graph as it was read
        self.stored: Any = None

    @property
    def outputs(self) -> list[Value]:
        return self._return.operands

    @property
    def exposed(self) -> list[Value]:
        return self._exposed.operands

    @property
    def nodes(self) -> list[Node]:
        """A snapshot in execution order: as placed, but every producer before its users.

        A DECODE comes right before its reader.
        """
        if self._order is None:
            self._order = _producers_first(list(self._placed()))
            if self._decodes:
                self._order = _decoded_last_minute(self._order)
        return self._order

    @property
    def callers(self) -> list[Node]:
        """Its nodes that call other graphs, in execution order."""
        return [node for node in self.nodes if node in self._callers] if self._callers else []

    @property
    def subgraphs(self) -> list[Graph]:
        """The graphs that its nodes call."""
        return [graph for node in self.callers for graph in node.subgraphs]

    @property
    def has_decodes(self) -> bool:
        return self._decodes > 0

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return True

    def values(self) -> list[Value]:
        """Every tensor that the graph mentions, once."""
        found: dict[Value | None, None] = dict.fromkeys(self.inputs)
        for node in self.nodes:
            for value in (*node.inputs, *node.outputs, *node.intermediates):
                found[value] = None
        found.update(dict.fromkeys(self.outputs + self.exposed))
        values = [value for value in found if value is not None]
        scales = (s for value in values if value.type.quant for s in value.scale_tensors.values())
        return values + [value for value in dict.fromkeys(scales) if value not in found]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the block raises, what the mutators did in it is undone. The cost is theirs alone."""
        edits, self._undo = self.edits, []
        try:
            yield
        except BaseException:
            steps, self._undo = self._undo, None
            for step in reversed(steps):
                step()
            self.edits = edits
            raise
        finally:
            self._undo = None

    def add(self, node: Node, before: Node | None = None) -> Node:
        """Place a node, by default at the end. Only the order of effects depends on the place."""
        following = before or self._return
        node.before, node.after = following.before, following
        node.before.after = following.before = node
        node.graph = self
        for position, value in enumerate(node.inputs):
            if value is not None:
                value.uses[node, position] = None
        for value in node.outputs:
            value.producer = node
        if not SUBGRAPH_OPTIONS.isdisjoint(node.options):
            self._callers[node] = None
        self._count += 1
        self._decodes += is_decode(node)
        self._changed(self.erase, node)
        return node

    def erase(self, *nodes: Node) -> None:
        """Remove nodes whose results no other node reads."""
        for node in nodes:
            _release_inputs(node)
            node.before.after, node.after.before = node.after, node.before
            node.graph = None
            self._callers.pop(node, None)
            self._count -= 1
            self._decodes -= is_decode(node)
            self._changed(self.add, node, node.after)
        for node in nodes:
            if any(value.uses for value in node.outputs):
                raise InternalError(f"{node} was erased while its result is in use")

    def reorder(self, nodes: Sequence[Node]) -> None:
        """Place all the nodes anew."""
        placed = list(self._placed())
        if len(nodes) != self._count or set(nodes) != set(placed):
            raise InternalError("a new order must hold each operator once")
        for earlier, later in pairwise([self._return, *nodes, self._return]):
            earlier.after, later.before = later, earlier
        self._changed(self.reorder, placed)

    def set_input(self, node: Node, position: int, value: Value | None) -> None:
        old = node.inputs[position]
        if old is not None:
            del old.uses[node, position]
        node.inputs[position] = value
        if value is not None:
            value.uses[node, position] = None
        self._changed(self.set_input, node, position, old)

    def set_options(self, node: Node, options: Mapping[str, Any], stored: Any = None) -> None:
        """For a user's edit, which holds on to the node. The file's record of it is outdated."""
        self._changed(self.set_options, node, node.options, node.stored)
        node._options, node.stored = frozen_options(options), stored

    def set_inputs(self, values: Iterable[Value]) -> None:
        self._changed(self.set_inputs, self.inputs)
        self.inputs = list(values)

    def set_outputs(self, values: Iterable[Value], exposed: Iterable[Value] = ()) -> None:
        self._changed(self.set_outputs, self.outputs, self.exposed)
        for holder, held in ((self._return, list(values)), (self._exposed, list(exposed))):
            _release_inputs(holder)
            holder.inputs = list(held)
            for position, value in enumerate(held):
                value.uses[holder, position] = None

    def redirect(self, old: Value, new: Value, keep: Iterable[Node] = ()) -> None:
        """Make this graph's nodes read `new` where they read `old`. Graph outputs stay."""
        kept = set(keep)
        for node, position in list(old.uses):
            if node.graph is self and node not in kept:
                self.set_input(node, position, new)

    def swap_producers(self, a: Value, b: Value) -> None:
        """Let the producer of `a` write `b` and the reverse. Names and uses stay where they are."""
        first, second = a.producer, b.producer
        if first is None or second is None:
            raise InternalError("only results of operators can trade producers")
        at_first, at_second = first.outputs.index(a), second.outputs.index(b)
        first.outputs[at_first], second.outputs[at_second] = b, a
        a.producer, b.producer = second, first
        self._changed(self.swap_producers, a, b)

    def retype(self, value: Value, new_type: TensorType) -> None:
        if value.type != new_type:
            self._edited(self.retype, value, value.type)
            value.type, value.stated = new_type, None

    def rename(self, value: Value, name: str | None) -> None:
        if value.name != name:
            self._edited(self.rename, value, value.name)
            value.name = name

    def _changed(self, undo: Callable[..., object], *arguments: Any) -> None:
        self._order = None
        self._edited(undo, *arguments)

    def _edited(self, undo: Callable[..., object], *arguments: Any) -> None:
        self.edits += 1
        if self._undo is not None:
            self._undo.append(partial(undo, *arguments))

    def _placed(self) -> Iterator[Node]:
        node = self._return.after
        while node is not self._return:
            yield node
            node = node.after

    def __repr__(self) -> str:
        return f"<graph {self.name or ''}: {self._count} nodes>"


def _release_inputs(node: Node) -> None:
    for position, value in enumerate(node.inputs):
        if value is not None:
            del value.uses[node, position]


def _producers_first(placed: list[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    follows: dict[Node, Node] | None = None
    for start in placed:
        for value in start.inputs:
            if value is not None and value.producer is not None and value.producer not in done:
                if follows is None:
                    ordered = [node for node in placed if _shares_state(node)]
                    follows = dict(zip(ordered[1:], ordered))
                _hoist(value.producer, done, follows)
        done[start] = None
    return list(done)


def is_decode(node: Node) -> bool:
    """TFLite Micro's DECODE expands weights into memory that lasts for the next operator only."""
    return node.op == "CUSTOM" and node.options.get("custom_code") == DECODE


def _decoded_last_minute(order: list[Node]) -> list[Node]:
    before: dict[Node | None, list[Node]] = {}  # by reader; None stands for the graph's outputs
    for node in filter(is_decode, order):
        readers = {user for value in node.outputs for user in value.users}
        if len(readers) == 1 and not is_decode(reader := readers.pop()):
            before.setdefault(None if reader.op == RETURN else reader, []).append(node)
    moved = {node for decodes in before.values() for node in decodes}
    kept = [each for node in order if node not in moved for each in (*before.get(node, ()), node)]
    return kept + before.get(None, [])


def _shares_state(node: Node) -> bool:
    """Whether another operator could tell if this one ran earlier or later."""
    return (
        node.pinned
        or node.op == "CALL_ONCE"
        or any(value.is_variable or value.type.dtype == "RESOURCE" for value in node.operands)
        or any(_shares_state(inner) for graph in node.subgraphs for inner in graph.nodes)
    )


def _hoist(start: Node, done: dict[Node, None], follows: dict[Node, Node]) -> None:
    """Add a node that is needed before its place, after whatever must precede it in turn."""

    def predecessors(node: Node) -> Iterator[Node | None]:
        return iter([follows.get(node), *(value.producer for value in node.operands)])

    path = {start: predecessors(start)}
    while path:
        node = next(reversed(path))
        for earlier in path[node]:
            if earlier is not None and earlier not in done:
                if earlier in path:
                    raise InternalError(f"{earlier} depends on its own result")
                path[earlier] = predecessors(earlier)
                break
        else:
            done[node] = None
            del path[node]
