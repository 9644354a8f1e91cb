"""The edits that are no rewrite. With `Context.replace` they are the only way to change a model.

Each either cannot change a result, which is checked here, or is recorded as a doubt that
validation must settle on the whole model.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from circlepass.errors import InternalError
from circlepass.ir import Buffer, Graph, Metadata, Model, Node, TensorType, Value
from circlepass.ops.table import has_effects
from circlepass.ops.versions import needed_version
from circlepass.rewrite.build import add_term, copy_of

INTERFACE = "it changes the interface"


class Editor:
    def __init__(self, model: Model, running: Callable[[], str], applied: Counter[str]) -> None:
        self._model, self._running, self._applied = model, running, applied
        self.doubts: Counter[tuple[str, str]] = Counter()  # by pass and reason
        self._seen: dict[object, int] = {}  # each graph's edits, and under None the model's
        self._accept(model.graphs())

    def erase(self, graph: Graph, node: Node) -> None:
        """An operator whose results nothing reads."""
        with self._recorded(graph, "it erases an operator with effects" * has_effects(node)):
            graph.erase(node)

    def retype(self, graph: Graph, value: Value, new: TensorType) -> None:
        """Runtimes work out the shapes of results themselves, so only those are free to state."""
        old = value.type
        if old._replace(ranked=new.ranked) == new:  # "this is a scalar", which files spell alike
            value.type = new
            return
        is_shape = not value.is_constant and old._replace(shape=new.shape, ranked=new.ranked) == new
        with self._recorded(graph, "it retypes a tensor" * (not is_shape), counts=False):
            graph.retype(value, new)

    def set_data(self, graph: Graph, value: Value, data: Buffer) -> None:
        with self._recorded(graph, "it changes a constant" * _differ(value.data, data)):
            value.data = data
            graph.edits += 1

    def merge(self, graph: Graph, value: Value, twin: Value) -> None:
        """Let the readers of a constant read an equal one."""
        differ = value.type != twin.type or _differ(value.data, twin.data)
        with self._recorded(graph, "it changes a constant" * differ):
            graph.redirect(value, twin)

    def copy_for(self, graph: Graph, value: Value, readers: Collection[Node]) -> None:
        """Let these readers of a result read a copy of it. An output counts as a reader."""
        with self._recorded(graph):
            inner = add_term(graph, copy_of(value, value.type))
            graph.swap_producers(value, inner)
            graph.redirect(value, inner, keep=readers)

    def reorder(self, graph: Graph, nodes: Sequence[Node]) -> None:
        """Run the operators in this order, as far as each still follows what it reads."""
        effects = [list(filter(has_effects, order)) for order in (graph.nodes, nodes)]
        with self._recorded(graph, "it reorders effects" * (effects[0] != effects[1])):
            graph.reorder(nodes)

    def rename(self, graph: Graph, value: Value, name: str) -> None:
        is_public = (value.is_output or value in graph.inputs) and graph in self._model.entries
        with self._recorded(graph, INTERFACE * is_public, counts=False):
            graph.rename(value, name)

    def set_version(self, graph: Graph, node: Node, version: int | None) -> None:
        """None leaves it to the writer."""
        is_usual = version is None or version == needed_version(node)
        with self._recorded(graph, "it sets a version" * (not is_usual), version is not None):
            node.version = version
            graph.edits += 1

    def set_origins(self, node: Node, origins: tuple[int, ...]) -> None:
        node.origins = origins

    def set_metadata(self, name: str, data: bytes | None) -> None:
        self._model.set_metadata(name, data)
        self._accept([])

    def move_metadata(self, moved: Callable[[Buffer], Buffer]) -> None:
        """Store the same entries elsewhere in the file."""
        self._model.metadata = [Metadata(name, moved(data)) for name, data in self._model.metadata]

    def keep_entries(self, graphs: list[Graph]) -> None:
        """Drop the graphs that no operator or signature calls, and the tensors that none uses."""
        if graphs[0] is not self._model.main:
            self.doubts[self._running(), INTERFACE] += 1
        self._model.entries = graphs
        self._model.edits += 1  # the writer leaves out what an edited model does not use
        self._accept([])

    @contextmanager
    def unrestricted(self) -> Iterator[None]:
        """For surgery, which edits freely and tells validation how to compare the result."""
        yield
        if self._has_unrecorded(self._model.graphs()):
            self.doubts[self._running(), INTERFACE] += 1
            self._accept(self._model.graphs())

    @contextmanager
    def rewriting(self, graph: Graph) -> Iterator[None]:
        """Around a commit, which guards and observers see for themselves."""
        is_clean = self._seen.get(graph, graph.edits) == graph.edits
        yield
        if is_clean:
            self._seen[graph] = graph.edits

    def check(self, graphs: Iterable[Graph]) -> None:
        if self._has_unrecorded(graphs):
            raise InternalError("it edits the graph directly; use ctx.replace or ctx.edit")

    @contextmanager
    def _recorded(self, graph: Graph, doubt: str = "", counts: bool = True) -> Iterator[None]:
        with self.rewriting(graph):
            yield
        if doubt:
            self.doubts[self._running(), doubt] += 1
        if counts:
            self._applied[self._running()] += 1

    def _has_unrecorded(self, graphs: Iterable[Graph]) -> bool:
        is_seen = all(self._seen.setdefault(graph, graph.edits) == graph.edits for graph in graphs)
        return not is_seen or self._seen[None] != self._model.edits

    def _accept(self, graphs: Iterable[Graph]) -> None:
        self._seen.update({graph: graph.edits for graph in graphs})
        self._seen[None] = self._model.edits


def _differ(a: Buffer | None, b: Buffer | None) -> bool:
    if a is None or b is None:
        return True
    is_same_place = a.file is not None and (a.file, a.offset, len(a)) == (b.file, b.offset, len(b))
    return not (a is b or is_same_place or a.view == b.view)
