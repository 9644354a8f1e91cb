"""Carries an edit's types downstream, as far as they change."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from circlepass.ir import Graph, Node, TensorType, Value
from circlepass.ir.verify import verify_calls
from circlepass.ops.infer import infer
from circlepass.ops.options import checked_options, default_options, option_fields
from circlepass.ops.table import LINEAR, ROWS, is_well_formed
from circlepass.ops.versions import needed_version
from circlepass.rewrite import Declined, require
from circlepass.rewrite.terms import repeated_options
from circlepass.surgery.edit.constants import rescale_bias
from circlepass.surgery.edit.kernels import objection
from circlepass.validate.inputs import is_index


class Changes:
    """Of one graph. An operator may misfit for a while, as new weights do an old bias."""

    def __init__(self, graph: Graph, is_called: bool) -> None:
        self.graph = graph
        self.unread: list[Node | None] = []  # those that may have lost their last reader
        self._fixed = [value.type for value in graph.outputs] if is_called else None
        self._was: dict[Node, Node] = {}  # each touched operator, on copies of its old tensors
        self._new: set[Node] = set()
        self._misfits: dict[Node, str] = {}
        self._altered: set[Value] = set()  # sizes and indices whose numbers may have changed

    def note(self, nodes: Iterable[Node]) -> None:
        """Call it before the operators, or their tensors, change."""
        for node in nodes:
            if node.graph is not None and node not in self._was:
                inputs = [value and value.clone() for value in node.inputs]
                self._was[node] = node.clone(inputs, (value.clone() for value in node.outputs))

    def follow(
        self, nodes: list[Node], value: Value | None = None, unread: Iterable[Node | None] = ()
    ) -> None:
        """After the operators were added or changed, and `value` took another's place."""
        for node in (node for node in nodes if node not in self._was):
            _check_new(node)
            self._new.add(node)
        self.note(nodes)
        self.unread += [*unread, *nodes]
        if value is not None and is_index(value.type) and not value.is_constant:
            self._altered.add(value)
        pending = deque([*nodes, *(value.users if value else ())])
        waiting = set(pending)
        while pending:
            waiting.discard(node := pending.popleft())
            for user in self._retype(node) if node.graph is not None else ():
                if user not in waiting:
                    waiting.add(user)
                    pending.append(user)

    def verify(self) -> None:
        """Raises Declined for the first operator that cannot work."""
        for node, was in self._was.items():
            if node.graph is not None:
                require(node not in self._misfits, f"{node}: {self._misfits.get(node)}")
                if node.op in LINEAR:
                    rescale_bias(self.graph, node, was)
                options = node.options | repeated_options(node.op, node.inputs)
                if options != node.options and not node.pinned:
                    self.graph.set_options(node, options)
                if problem := objection(node, None if node in self._new else was):
                    raise Declined(f"{node}: {problem}")
        is_kept = self._fixed in (None, [value.type for value in self.graph.outputs])
        require(is_kept, f"the graph '{self.graph.name}' would give its caller other types")

    def raise_versions(self) -> None:
        """None is lowered, since we may not know what a version stands for."""
        for node in self._was:
            if node.graph is not None and node.version is not None and not node.pinned:
                node.version = max(node.version, needed_version(node))

    def _retype(self, node: Node) -> list[Node]:
        """Returns the operators that have to be looked at in turn."""
        self.note([node])
        self._misfits.pop(node, None)
        is_altered = self._reads_other_sizes(node)
        try:
            types = self._result_types(node, is_altered)
        except ValueError as error:
            self._misfits[node] = str(error)
            return []
        users = []
        for value, found in zip(node.outputs, types):
            holds_sizes = is_altered and is_index(found) and value not in self._altered
            if found != value.type or holds_sizes:
                users += value.users
                self.note(value.users)
                self.graph.retype(value, found)
                self._altered.update([value] * holds_sizes)
        return users

    def _reads_other_sizes(self, node: Node) -> bool:
        was = self._was[node]
        if node.op in ("SHAPE", "RANK"):
            return node.input(0).shape != was.input(0).shape
        return any(
            value in self._altered or (is_index(value.type) and value.data is not old.data)
            for value, old in zip(node.operands, was.operands)
        )

    def _result_types(self, node: Node, is_altered: bool) -> list[TensorType]:
        """Only what inference finds changed is changed, since the file may know more than it."""
        was = self._was[node]
        stated, found = [value.type for value in was.outputs], _inferred(node)
        if found is None:
            if [v.type for v in node.operands] != [v.type for v in was.operands]:
                raise ValueError("an operand changes its type, and circlepass cannot follow that")
            return stated
        if len(found) != len(stated):
            raise ValueError(f"it would have {len(found)} results, and not {len(stated)}")
        try:
            before = _inferred(was) or found
        except ValueError:
            before = found
        return [_updated(*each, is_altered) for each in zip(stated, before, found)]


def _check_new(node: Node) -> None:
    """A term is built as it is written, since the engine trusts its own rules."""
    roles = ", ".join(ROWS[node.op].operands) if node.op in ROWS else ""
    require(is_well_formed(node), f"the operands of {node.op} are {roles}")
    verify_calls(node)
    if not node.subgraphs:
        fields = option_fields(node.op)
        given = {key: setting for key, setting in node.options.items() if key in fields}
        checked_options(node.op, given, default_options(node.op))
    for value, found in zip(node.outputs, _inferred(node) or ()):
        require(value.type.admits_shape(found), f"{node.op} gives {found}, and not {value.type}")


def _inferred(node: Node) -> list[TensorType] | None:
    if node.op == "QUANTIZE":
        return [node.output.type.with_shape(node.input(0).shape)]
    return None if node.subgraphs or node.pinned else infer(node.op, node.inputs, node.options)


def _updated(stated: TensorType, was: TensorType, now: TensorType, is_altered: bool) -> TensorType:
    if is_altered or now.shape != was.shape:
        stated = stated._replace(shape=now.shape, ranked=True)
    if (now.dtype, now.quant) != (was.dtype, was.quant):
        stated = stated._replace(dtype=now.dtype, quant=now.quant)
    return stated
