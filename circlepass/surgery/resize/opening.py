"""Opens sizes that the file fixes: each constant that follows from them becomes a formula.

Shapes are followed at the old and at the new input sizes, operator by operator. A rule for each
operator rewrites its constants, or declines if weights depend on the size or a number is ambiguous.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from circlepass.analysis.shapes import Fact, Shapes
from circlepass.ir import UNKNOWN, Array, Graph, Node, Shape, TensorType, Value
from circlepass.ir.dims import concrete
from circlepass.ops.table import ON_IMAGES
from circlepass.rewrite import Declined, Operand, Term, op, require
from circlepass.rewrite.build import Builder
from circlepass.rewrite.commit import commit
from circlepass.surgery.liveness import erase_unread
from circlepass.surgery.resize.sizes import Parts, Size, new_size, old_size

STAND_IN = 7  # for a dimension that stays open

Rebuild = Callable[[Node], Sequence[Term]]  # from an operator on tensors of the new sizes


class Opening:
    """What the rules in `constants.py` read and edit through."""

    def __init__(self, graph: Graph, wanted: Mapping[Value, Shape]) -> None:
        self.graph = graph
        self.is_pinned = all(value.type.is_static for value in graph.inputs)
        self.doubts: list[str] = []  # where a number was a guess, for the user to check
        self.changing: set[int] = set()  # the old sizes of all the axes that change
        self._rebuilt: dict[Node, Rebuild] = {}
        self._shapes = Shapes()
        self._types: dict[Value, TensorType] = {}  # as the file states them
        self._old = {value: _fact(value, value.shape) for value in graph.inputs}
        self._new = {value: _fact(value, wanted.get(value, value.shape)) for value in graph.inputs}
        # A tensor's size has no name, so it goes by what it is and what it becomes.
        self._merged: dict[tuple[int, int], list[Parts]] = {}
        self._images: dict[tuple[int, int], dict[int, Size]] = {}

    def old(self, value: Value) -> TensorType:
        return self._old[value].type if value in self._old else self._types.get(value, value.type)

    def new(self, value: Value) -> TensorType:
        return self._new[value].type if value in self._new else self._types.get(value, value.type)

    def numbers(self, value: Value) -> Array | None:
        """Those of a constant, or of a size that the model computes but does not let change."""
        old, new = (facts.get(value, value).array for facts in (self._old, self._new))
        return old if old is not None and new is not None and (old == new).all() else None

    def holds_sizes(self, value: Value) -> bool:
        """Whether its numbers follow from shapes and constants alone."""
        return self._old.get(value, value).array is not None

    def doubt(self, node: Node, reason: str) -> None:
        self.doubts.append(f"{node}: {reason}")

    def sizes(self, value: Value) -> list[Size]:
        shapes = zip(self.old(value).shape, self.new(value).shape)
        return [Size(old, new, value, axis) for axis, (old, new) in enumerate(shapes)]

    def changed(self, value: Value | None) -> list[Size]:
        return [size for size in self.sizes(value) if size.changes] if value else []

    def parts(self, size: Size) -> Parts:
        """What an earlier RESHAPE merged into this axis, unless two merged different things."""
        found = self._merged.get(size[:2], [])
        return found[0] if len(found) == 1 else (size if size.changes else size.old,)

    def note_merged(self, parts: Parts) -> None:
        sizes = old_size(parts), new_size(parts)
        is_constant = all(isinstance(part, int) for part in parts)
        require(is_constant or sizes[0] != sizes[1], "it merges axes that only trade sizes")
        if len(parts) > 1 and not is_constant:
            known = self._merged.setdefault(sizes, [])
            if _numbers_of(parts) not in map(_numbers_of, known):
                known.append(parts)

    def images(self, axis: int, old: int) -> list[Size]:
        """The heights, or widths, of earlier images that were `old`: one for each new size."""
        return list(self._images.get((axis, old), {}).values())

    def set_operand(self, node: Node, position: int, operand: Operand) -> None:
        builder, old = Builder(), node.inputs[position : position + 1]
        (value,) = builder.values([operand])
        for added in builder.nodes:
            self.graph.add(added, before=node)
        self._shapes.follow(builder.nodes, self._old)
        self._shapes.follow(builder.nodes, self._new)
        self.graph.set_input(node, position, value)
        self._shapes.follow([node], self._old)
        self._shapes.misfits.pop(node, None)
        erase_unread(self.graph, (each.producer for each in old if each))

    def set_numbers(self, node: Node, position: int, entries: Sequence[Operand]) -> None:
        """Give the operator a vector of numbers and formulas, if any is a formula."""
        if any(isinstance(entry, Term) for entry in entries):
            term, dtype = op.PACK(*entries, axis=0), node.input(position).type.dtype
            wide = term if dtype == "INT32" else op.CAST(term, out_data_type=dtype)
            self.set_operand(node, position, wide)

    def rebuild(self, node: Node, how: Rebuild) -> None:
        """For an operator whose options hold a size, which no formula can stand for."""
        self._rebuilt[node] = how
        if node.subgraphs:  # which `Shapes` does not enter
            self._follow_rebuilt(node, self._old)

    def _follow_rebuilt(self, node: Node, facts: dict[Value, Fact]) -> None:
        operands = (Value(facts[v].type) if v in facts else v for v in node.inputs)
        for value, result in zip(node.outputs, self._rebuilt[node](node.clone(operands, ()))):
            facts[value] = Fact(value.type.with_shape(result.shape))

    def enter(self, node: Node) -> None:
        """Before the node's rule: what it gives at the old size."""
        self._shapes.follow([node], self._old)
        self._shapes.misfits.pop(node, None)
        self._types.update((value, value.type) for value in node.outputs)
        if node.op in ON_IMAGES:
            self._note_images(node.operands)

    def leave(self, node: Node) -> None:
        """After its rule: what it gives at the new size."""
        if node in self._rebuilt:
            self._follow_rebuilt(node, self._new)
        else:
            self._shapes.follow([node], self._new)
        if problem := self._shapes.misfits.get(node):
            has_table = any(value.is_constant and value.type.rank > 1 for value in node.operands)
            raise Declined(
                f"a table in it depends on the size: {problem}" if has_table else problem
            )
        for value in node.outputs:
            old, new = self.old(value), self.new(value)
            require(old == new or (old.is_static and new.is_static), "its new shape is unknown")
            require(old == new or min(new.shape) > 0, f"its result would be empty: {new}")
        for value in (*node.operands, *node.outputs):
            self.changing.update(size.old for size in self.changed(value))
        if node.op in ON_IMAGES:
            self._note_images(node.outputs)

    def retype(self, is_open: bool) -> None:
        """State each size that changes: as an open one, or as the new one."""
        for value in self.graph.values():
            if changed := {size.axis: size.new for size in self.changed(value)}:
                stated = value.shape if value.type.ranked else self.old(value).shape
                changed = dict.fromkeys(changed, UNKNOWN) if is_open else changed
                shape = (changed.get(axis, dim) for axis, dim in enumerate(stated))
                self.graph.retype(value, value.type.with_shape(shape))

    def finish(self) -> None:
        """Let the graph work at the new size, and no longer at the old one."""
        self.retype(is_open=False)
        for node, how in self._rebuilt.items():
            results = {old: new for old, new in zip(node.outputs, how(node)) if old.uses}
            commit("", self.graph, node, results, erase=[node])

    def _note_images(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.type.rank == 4 and (value in self._new or value.producer is not None):
                is_weights = value.made_by("DEQUANTIZE", "DENSIFY") and value not in self._new
                for size in () if is_weights else self.sizes(value)[1:3]:
                    self._images.setdefault((size.axis, size.old), {}).setdefault(size.new, size)


def _fact(value: Value, shape: Shape) -> Fact:
    return Fact(value.type._replace(shape=concrete(shape, STAND_IN)))


def _numbers_of(parts: Parts) -> list[object]:
    return [part if isinstance(part, int) else part[:2] for part in parts]
