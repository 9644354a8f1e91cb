"""Puts a replacement into the graph: checks its type, carries names over, erases what died."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from circlepass.errors import InternalError
from circlepass.ir import Graph, Node, TensorType, Value
from circlepass.ir.graph import is_decode
from circlepass.ops.table import has_effects
from circlepass.rewrite.build import Builder, copy_of
from circlepass.rewrite.decline import Declined, require
from circlepass.rewrite.terms import Apply, Operand, Term, as_input

# What a rule returns: a term for the root's result, a list with one for each of its results
# (None where it is unused), or a mapping from any values to their replacements.
Replacement: TypeAlias = Term | Value | Sequence[Operand] | Mapping[Value, Operand]

MAX_ORIGINS = 256


@dataclass
class Rewrite:
    """One rewrite, as guards see it: with both the old and the new nodes in the graph."""

    pass_name: str
    graph: Graph
    root: Node
    old: list[Value]
    new: list[Value]
    added: list[Node]
    removed: list[Node]


Guard = Callable[[Rewrite], None]  # may raise Declined


def commit(
    pass_name: str,
    graph: Graph,
    root: Node,
    replacements: Mapping[Value, Operand],
    guards: Iterable[Guard] = (),
    erase: Iterable[Node] = (),
) -> Rewrite:
    """Replace values, with the new nodes placed before `root`. On Declined nothing has changed.

    Nodes with effects never die by themselves: name those that the replacement covers in `erase`.
    """
    old, builder = list(replacements), Builder()
    new = builder.values([_fitted(term, value.type) for value, term in replacements.items()])
    require(all(a is not b for a, b in zip(old, new)), "it is in that form already")
    only_renames = not builder.nodes
    new = _with_copies(builder, old, new)
    edits = graph.edits
    for node in builder.nodes:
        graph.add(node, before=root)
    removed = _doomed(old, new, builder.nodes, [root, *erase])
    rewrite = Rewrite(pass_name, graph, root, old, new, builder.nodes, removed)
    try:
        if only_renames and len(removed) <= len(builder.nodes) and not root.subgraphs:
            raise Declined("its result is an output, which needs an operator of its own")
        _check_scales(builder.nodes)
        _check_decodes(rewrite)
        for guard in guards:
            guard(rewrite)
    except Declined:
        graph.erase(*builder.nodes)
        graph.edits = edits
        raise
    _swap_in(rewrite)
    return rewrite


def substitute(graph: Graph, old: Value, operand: Operand) -> Rewrite:
    """`commit` for a user's edit: the type may change, and what is left unread stays for now."""
    builder, term = Builder(), as_input(operand)
    if isinstance(term, Apply) and _may_take_type(term, old.type):
        term = _fitted(term, old.type)
    new = _with_copies(builder, [old], builder.values([term]), keeps_types=False)
    place = old.producer or next((user for user in old.users if user.graph is graph), None)
    for node in builder.nodes:
        graph.add(node, before=place)
    rewrite = Rewrite("", graph, place or Node("", (), (), {}), [old], new, builder.nodes, [])
    _check_scales(builder.nodes)
    _check_decodes(rewrite)
    given, types = new[0], (old.type, new[0].type)
    _swap_in(rewrite)
    if rewrite.new == [old]:  # the two traded producers, so they trade types too
        graph.retype(given, types[0])
        graph.retype(old, types[1])
    return rewrite


def _may_take_type(term: Apply, wanted: TensorType) -> bool:
    """Whether the term leaves its type, or only its scale, to the value that it replaces."""
    if term.given_types is not None:
        return False
    found = term.inferred_types()
    return found is None or (found[0].quant is None and found[0][:2] == wanted[:2])


def _fitted(operand: Operand, wanted: TensorType) -> Operand:
    """The operand, once it is known to have the type of the value that it replaces."""
    term = as_input(operand)
    if term is None:
        raise InternalError("a rule returned None; use `require` to decline")
    if isinstance(term, Apply) and term.given_types is None:
        inferred = term.inferred_types()
        if inferred is None:
            return term.typed(wanted)
        if len(inferred) == 1 and inferred[0].quant is None and wanted.quant is not None:
            term.typed(inferred[0]._replace(quant=wanted.quant))
    found = term.type
    if (found.dtype, found.quant) != (wanted.dtype, wanted.quant) or not found.admits_shape(wanted):
        raise Declined(f"the result would be {found}, not {wanted}")
    return term


def _with_copies(
    builder: Builder, old: list[Value], new: list[Value], keeps_types: bool = True
) -> list[Value]:
    """An output keeps a tensor of its own, and so its name: copy what cannot hand one over."""
    fresh = {value for node in builder.nodes for value in node.outputs}
    taken: set[Value] = set()
    result = []
    for before, after in zip(old, new):
        if before.is_output:
            is_free = after in fresh or (after.producer is not None and not after.is_output)
            if not is_free or after in taken or after.is_variable:
                (after,) = builder.values([copy_of(after, (before if keeps_types else after).type)])
            taken.add(after)
        result.append(after)
    return result


def _check_scales(added: list[Node]) -> None:
    for node in added:
        for result in node.outputs:
            if result.type.quant is None and not result.type.is_float:
                scaled = [
                    v for v in node.operands if v.type.quant and v.type.dtype == result.type.dtype
                ]
                require(not scaled or result.type.dtype == "INT32", f"{node.op} would need a scale")


def _check_decodes(rewrite: Rewrite) -> None:
    """Only one operator can follow a DECODE, and only one DECODE can precede an operator."""
    if not rewrite.graph.has_decodes:
        return
    reason = "the result of a DECODE lasts for one operator only"
    replaced, removed = dict(zip(rewrite.old, rewrite.new)), set(rewrite.removed)

    def decodes(values: Iterable[Value]) -> set[Node]:
        makers = (replaced.get(value, value).producer for value in values)
        return {node for node in makers if node is not None and is_decode(node)}

    for decode in decodes([*rewrite.new, *(v for node in rewrite.added for v in node.operands)]):
        results = [*decode.outputs, *(v for v in replaced if replaced[v].producer is decode)]
        readers = {user for value in results for user in value.users} - removed
        require(len(readers) <= 1, reason)
        require(all(len(decodes(reader.operands)) == 1 for reader in readers), reason)


def _doomed(old: list[Value], new: list[Value], added: list[Node], named: list[Node]) -> list[Node]:
    """The nodes that nothing will read once `new` stands for `old`."""
    replaced, kept, fresh, covered = set(old), set(new), set(added), set(named)
    read_by_new = {value for node in added for value in node.inputs}
    doomed: dict[Node, None] = {}

    def is_dead(value: Value) -> bool:
        if value in kept:
            return False
        if value in replaced:
            return value not in read_by_new
        return all(user in doomed for user, _ in value.uses)

    pending = [*named, *(value.producer for value in old if value.producer is not None)]
    while pending:
        node = pending.pop()
        if node in doomed or node in fresh or not all(map(is_dead, node.outputs)):
            continue
        if node in covered or not has_effects(node):
            doomed[node] = None
            pending += [value.producer for value in node.operands if value.producer is not None]
    return list(doomed)


def _swap_in(rewrite: Rewrite) -> None:
    graph, added = rewrite.graph, set(rewrite.added)
    moved: dict[Value, Value] = {}  # a new value, and the old one that took its place
    # Outputs go first, since only they must end up on a tensor of their own.
    for old, new in sorted(zip(rewrite.old, rewrite.new), key=lambda pair: not pair[0].is_output):
        is_fresh = new.producer in added and new not in moved
        if old.producer is not None and (is_fresh or old.is_output):
            _take_over(graph, old, new, added)
            moved[new] = old
        else:
            graph.redirect(old, moved.get(new, new), keep=added)
            if new.name is None and new.stored is None and not new.producer:
                new.name = old.name
    rewrite.new = [moved.get(value, value) for value in rewrite.new]
    origins = sorted({origin for node in rewrite.removed for origin in node.origins})
    for node in rewrite.added:
        node.origins = tuple(origins[:MAX_ORIGINS]) or rewrite.root.origins
    graph.erase(*rewrite.removed)


def _take_over(graph: Graph, old: Value, new: Value, added: set[Node]) -> None:
    """Let the producer of `new` write `old`, which so keeps its name, its uses and its place."""
    reading_old = [use for use in old.uses if use[0] in added]
    graph.swap_producers(old, new)
    graph.redirect(new, old)
    for node, position in reading_old:
        graph.set_input(node, position, new)
