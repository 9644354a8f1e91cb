"""A user's own edits of a graph. Each costs what it touches, and not a pass over the model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from circlepass.errors import CirclepassWarning, EditError, InternalError, UsageError
from circlepass.formats.metadata import MIN_RUNTIME
from circlepass.ir import Graph, Model, Node, Quantization, Value
from circlepass.ir.node import is_name
from circlepass.ir.walk import upstream
from circlepass.ops.options import checked_options
from circlepass.ops.table import CONVERSIONS
from circlepass.rewrite import Declined, Operand, Rewrite, Term, op, require
from circlepass.rewrite.build import Builder, copy_of
from circlepass.rewrite.commit import substitute
from circlepass.rewrite.decline import require_unpinned
from circlepass.rewrite.terms import leaves, with_leaves
from circlepass.surgery.edit.changes import Changes
from circlepass.surgery.edit.constants import constant_for, numbers_of
from circlepass.surgery.interface import Interface, signature_for
from circlepass.surgery.liveness import erase_unread
from circlepass.surgery.names import title
from circlepass.surgery.port import Port
from circlepass.validate.inputs import is_index

Outputs = Mapping[str, Operand] | Sequence[Operand]

# What an argument that cannot be right makes the engine, or NumPy, raise.
MISTAKES = (Declined, InternalError, ValueError, TypeError, LookupError, OverflowError)


@contextmanager
def editing(model: Model, graph: Graph) -> Iterator[Edit]:
    """`graph` is the one whose inputs and outputs may change."""
    if model.is_being_edited:
        raise EditError(f"{model.label}: another edit of it has not ended")
    with ExitStack() as transactions:
        edit, model.is_being_edited = Edit(model, graph, transactions), True
        try:
            yield edit
            edit._finish()
        finally:
            edit._is_open = model.is_being_edited = False
    for message in edit._warnings:
        warnings.warn(message, CirclepassWarning, stacklevel=3)


def from_terms(outputs: Outputs, inputs: Sequence[Value] | None, format: str) -> Model:
    """An edit of an empty model, so that a new one is verified in the same way."""
    model = Model([Graph(name="main")], format)
    model.signatures.append(signature_for(model.main))
    model.set_metadata(MIN_RUNTIME, b"")
    with editing(model, model.main) as edit:
        with edit._step("cannot build it"):
            names, terms = zip(*_named(outputs))
            free = [value for value in leaves(terms) if not value.is_constant]
            given = free if inputs is None else inputs
            require(all(isinstance(v, Value) for v in given), "an input must be a `Value.input`")
            own = {
                v: edit.add_input(v.name or "", v.type.dtype, v.shape, v.type.quant) for v in given
            }
            for value in free:
                require(value in own, f"the terms read {title(value)}, which is not an input")
        named = (name or f"output_{at}" for at, name in enumerate(names))
        edit.set_outputs(dict(zip(named, with_leaves(terms, own))))
    return model


class Edit:
    """What `with model.edit() as edit:` gives. If the block raises, the model is as it was."""

    def __init__(self, model: Model, graph: Graph, transactions: ExitStack) -> None:
        self._model, self._graph, self._transactions = model, graph, transactions
        self._warnings: list[str] = []
        self._interface = Interface(model, graph, self._warnings.append)
        self._inputs = [Port(value, value, was=value) for value in graph.inputs]
        self._outputs = [Port(value, value, was=value) for value in graph.outputs]
        self._replaced: dict[Value, list[Value]] = {}  # each with what its replacement reads
        self._changes: dict[Graph, Changes] = {}
        self._is_open, self._failure = True, ""

    def replace(self, old: Value, new: Operand) -> Value:
        """Let whatever reads `old` read an array, another value or a term, which may read `old`.

        Floats for a quantised tensor are quantised. Returns the value that now stands there.
        """
        with self._step(f"cannot replace {_described(old)}"):
            graph = self._graph_of(old)
            require(not old.is_variable, "an operator keeps its state there")
            new = _as_operand(old, new)
            require(new is not old, "it is given as its own replacement")
            (new,) = _in_graph(graph, [new])
            read = leaves([new])
            _require_no_cycle(old, read)
            changes = self._changes_in(graph)
            changes.note(old.users)
            producer, rewrite = old.producer, substitute(graph, old, new)
            self._replaced[old] = read
            self._follow_outputs(rewrite)
            changes.follow(rewrite.added, rewrite.new[0], unread=[producer])
        return rewrite.new[0]

    def set_options(self, node: Node, **options: Any) -> None:
        """Options go by their names in the file format, and enums by name."""
        with self._step(f"cannot set the options of {node}"):
            require(isinstance(node, Node) and node.outputs, "it is no operator with a result")
            graph = self._graph_of(node.output)
            require(node.graph is graph, "an earlier edit removed it")
            require_unpinned(node)
            changes = self._changes_in(graph)
            changes.note([node])
            graph.set_options(node, checked_options(node.op, options, node.options))
            changes.follow([node])

    def add_input(
        self, name: str, dtype: str, shape: Sequence[int], quant: Quantization | None = None
    ) -> Value:
        """`dtype` is the format's name for it, such as "UINT8". -1 is an open dimension."""
        with self._step(f"cannot add the input '{name}'"):
            value = Value.input(name, dtype, shape, quant)
            self._inputs.append(Port(value, value, new_name=name))
            self._changes_in(self._graph)
            self._graph.set_inputs([*self._graph.inputs, value])
        return value

    def set_outputs(self, outputs: Outputs) -> list[Value]:
        """All the outputs, as values or terms: by their new names, or in a list to keep names."""
        with self._step("cannot set the outputs"):
            graph, named = self._graph, _named(outputs)
            terms = _in_graph(graph, [term for _, term in named])
            changes, builder = self._changes_in(graph), Builder()
            values = builder.values(terms)
            fresh = {value for node in builder.nodes for value in node.outputs}
            for at, value in enumerate(values):  # an output needs a tensor of its own, for its name
                if (value.producer is None and value not in fresh) or value in values[:at]:
                    (values[at],) = builder.values([copy_of(value, value.type)])
            dropped = [value.producer for value in graph.outputs + graph.exposed]
            for node in builder.nodes:
                graph.add(node)
            graph.set_outputs(values)
            was = {port.value: port.was for port in self._outputs}
            self._outputs = [
                Port(value, value, was=was.get(value), new_name=name)
                for value, (name, _) in zip(values, named)
            ]
            changes.follow(builder.nodes, unread=dropped)
        return values

    @contextmanager
    def _step(self, what: str) -> Iterator[None]:
        """A step that fails may be half made, so the edit fails even if the caller goes on."""
        if not self._is_open:
            raise EditError(f"{self._model.label}: {what}: the edit has ended")
        try:
            yield
        except (*MISTAKES, UsageError) as error:
            cause = str(error).removeprefix(f"{self._model.label}: ")
            self._failure = self._failure or f"{what}: {cause}"
            raise EditError(f"{self._model.label}: {what}: {cause}") from None

    def _changes_in(self, graph: Graph) -> Changes:
        if graph not in self._changes:
            is_called = graph not in self._model.entries
            require(not is_called or not self._is_decomposition(graph), _IN_COMPOSITE)
            self._transactions.enter_context(graph.transaction())
            self._changes[graph] = Changes(graph, is_called)
        return self._changes[graph]

    def _is_decomposition(self, graph: Graph) -> bool:
        callers = (node for each in self._model.graphs() for node in each.callers)
        return any(node.options.get("decomposition") is graph for node in callers)

    def _graph_of(self, value: Value) -> Graph:
        require(isinstance(value, Value), "it is no value of the graph; see `model.value(name)`")
        nodes = [value.producer] if value.producer else value.users
        graph = next((node.graph for node in nodes if node.graph), None)
        if graph is not None and graph in self._model.entries:
            return graph
        for each in self._model.entries if graph is None else ():
            if value in each.inputs or value in each.outputs:
                return each
        if graph is None or graph not in self._model.graphs():
            raise Declined("it belongs to another model, or an earlier edit removed it")
        return graph

    def _follow_outputs(self, rewrite: Rewrite) -> None:
        """A result keeps its identity. An input or a constant that is an output does not."""
        graph, (old,), (new,) = rewrite.graph, rewrite.old, rewrite.new
        if old.is_output and new is not old:
            require(graph is self._graph, "it is an output of another graph as it stands")
            graph.set_outputs([new if v is old else v for v in graph.outputs], graph.exposed)
            for port in (port for port in self._outputs if port.value is old):
                port.value, port.new_name = new, port.new_name or f"{old.name or 'output'}_out"

    def _finish(self) -> None:
        if self._failure:
            raise EditError(f"{self._model.label}: {self._failure}")
        with self._step("the edit cannot be right"):
            for graph, changes in self._changes.items():
                erase_unread(graph, changes.unread)
                changes.verify()
            inputs = self._remaining_inputs()
            is_same = self._interface.is_as_before(inputs, self._outputs)
            if not is_same:
                self._graph.set_inputs(port.value for port in inputs)
                self._interface.name(inputs + self._outputs)
        # Nothing below can fail, and no transaction covers it.
        for changes in self._changes.values():
            changes.raise_versions()
        if not is_same:
            self._interface.follow(inputs, self._outputs)
        self._interface.warn_of_labels()

    def _remaining_inputs(self) -> list[Port]:
        """A replaced input goes once nothing reads it, and new ones that stand in get its place."""
        added = {port.value: port for port in self._inputs if port.was is None}
        ports: list[Port] = []
        for port in self._inputs:
            if port.value in self._replaced and not port.value.uses:
                ports += [added[value] for value in self._replaced[port.value] if value in added]
            else:
                ports.append(port)
        return list(dict.fromkeys(ports))


_IN_COMPOSITE = "runtimes need not run a composite's graph; optimise with inline_composites first"


def _named(outputs: Outputs) -> list[tuple[str | None, Operand]]:
    if isinstance(outputs, Term | Value):
        outputs = [outputs]
    named: list[tuple[str | None, Operand]]
    named = list(outputs.items()) if isinstance(outputs, Mapping) else [(None, o) for o in outputs]
    require(named, "there must be at least one")
    require(all(name is None or is_name(name) for name, _ in named), "a name must be text")
    require(all(term is not None for _, term in named), "None is no output")
    return named


def _as_operand(old: Value, new: Operand) -> Operand:
    require(new is not None, "None is no replacement")
    if not isinstance(new, Term | Value):
        return constant_for(old, new)
    readers = [user for user in old.users if user.graph]
    if not (readers and _is_typed(new)):
        return new
    to_quantise = new.type.is_float and old.type.is_quantized
    # New weights need new scales, and a shape or an index has to be known to be checked.
    if to_quantise or (old.is_constant and is_index(old.type) and new.type.dtype == old.type.dtype):
        if (numbers := numbers_of(new)) is not None:
            return constant_for(old, numbers)
        is_weights = to_quantise and all(value.is_constant for value in leaves([new]))
        require(not is_weights, "its scale needs the numbers of the term; give them as an array")
    is_other_integer = new.type.is_quantized and new.type.dtype != old.type.dtype
    is_computed_on = not old.is_constant and any(each.op not in CONVERSIONS for each in readers)
    if to_quantise or (old.type.is_quantized and is_other_integer and is_computed_on):
        return op.QUANTIZE(new).typed(old.type.with_shape(new.shape))
    return new


def _is_typed(operand: Term | Value) -> bool:
    inferred = getattr(operand, "inferred_types", None)
    return inferred is None or inferred() is not None


def _in_graph(graph: Graph, terms: list[Operand]) -> list[Operand]:
    """A constant may come from anywhere: each graph has its own values, on shared data."""
    copies = {}
    for value in leaves(terms):
        is_own = value in graph.inputs or any(user.graph is graph for user in value.users)
        if not (value.producer.graph is graph if value.producer else is_own):
            problem = f"{title(value)} is in another graph, or an earlier edit removed it"
            require(value.data is not None and not value.opaque, problem)
            copies[value] = Value(value.type, None if value.stored else value.name, value.data)
    return with_leaves(terms, copies)


def _require_no_cycle(old: Value, read: list[Value]) -> None:
    """What the old operator read lies before it, so the usual edit needs no search."""
    before = {old, *(old.producer.operands if old.producer else ())}
    others = [value for value in read if value.producer and value not in before]
    if others and any(user.graph for user in old.users):
        behind = upstream(others, lambda value: value not in before)
        require(old not in behind, "its replacement reads a value that is computed from it")


def _described(value: Value) -> str:
    if not isinstance(value, Value):
        return f"a {type(value).__name__}"
    reader = next((user for user in value.users if user.graph), None)
    if value.producer is None and reader is not None:
        return f"{title(value)}, an operand of {reader}"
    return f"the result of {value.producer}" if value.producer else title(value)
