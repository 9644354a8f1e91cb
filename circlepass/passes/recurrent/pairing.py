"""Finds the two directions of a bidirectional layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from circlepass.analysis.loops import list_operation
from circlepass.analysis.tracing.sequences import TIME
from circlepass.ir import Graph, Node, Value
from circlepass.ir.walk import upstream
from circlepass.ops.constants import ints
from circlepass.ops.table import has_effects
from circlepass.passes.recurrent.outputs import demands
from circlepass.passes.recurrent.sweep import Sweep
from circlepass.rewrite import Declined, op


class Group(NamedTuple):
    """The directions of one layer. The fused layer takes the place of the first."""

    sweeps: list[Sweep]
    apart: list[Sweep]  # of a pair: the directions as they are fused one at a time


def grouped(graph: Graph, sweeps: Sequence[Sweep]) -> list[Group]:
    """The layers, in the graph's order."""
    nodes = graph.nodes
    place = {node: position for position, node in enumerate(nodes)} if sweeps else {}
    alike: dict[Hashable, list[Sweep]] = defaultdict(list)
    for sweep in sweeps:
        alike[_source(sweep)].append(sweep)
    groups, paired = [], set[Node]()
    for members in alike.values():
        pairs = [[a, b] for a in members if not a.x.flip for b in members if b.x.flip]
        if not pairs and len(members) == 2 and members[0].x.size(TIME) == 1:
            pairs = [members]  # one step has no direction
        for pair in sorted(pairs, key=lambda pair: not _is_merged(pair)):
            first, second = sorted(pair, key=lambda sweep: place[sweep.root])
            roots = (first.root, second.root)
            if not paired.isdisjoint(roots) or depends_on(second.reads, roots):
                continue
            if moved := _moved_up(second, nodes[place[first.root] + 1 : place[second.root]]):
                paired.update(roots)
                groups.append(Group([first, moved], [first, second]))
    groups += [Group([sweep], []) for sweep in sweeps if sweep.root not in paired]
    return sorted(groups, key=lambda group: place[group.sweeps[-1].root])


def _source(sweep: Sweep) -> Hashable:
    """What both directions must have in common."""
    mask = sweep.mask
    if mask is not None and mask.sequence is not None:
        in_input_order = mask.sequence._replace(flip=mask.sequence.flip != sweep.x.flip)
        mask = mask._replace(sequence=in_input_order)
    return sweep.x.value, sweep.x.axes, ints(sweep.lengths) or mask, sweep.masked_output


def _is_merged(pair: Sequence[Sweep]) -> bool:
    with suppress(Declined):
        return demands(pair).merged is not None
    return False


def _moved_up(sweep: Sweep, passed: Iterable[Node]) -> Sweep | None:
    """The sweep as it runs ahead of these operators, if it may.

    A stateful layer stores one direction's state before it reads the other's. That read moves too.
    """
    stored = set()
    initial, effects = list(sweep.direction.initial), list(sweep.effects)
    for node in passed:
        if node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            handle = node.input(0).made_by("VAR_HANDLE")
            name = handle and handle.options["shared_name"]
            if name is None or name in stored:
                return None
            if node.op == "ASSIGN_VARIABLE":
                stored.add(name)
            elif stored and depends_on(sweep.reads, [node]):
                if node.output not in initial:
                    return None
                again = op.READ_VARIABLE(node.input(0)).typed(node.output.type)
                initial = [again if state is node.output else state for state in initial]
                effects.append(node)
        elif has_effects(node) and node.op != "VAR_HANDLE" and not _only_builds_lists(node):
            return None
    direction = replace(sweep.direction, initial=tuple(initial))
    return replace(sweep, direction=direction, effects=effects)


def _only_builds_lists(node: Node) -> bool:
    if node.op == "WHILE":
        inner = [each for graph in node.subgraphs for each in graph.nodes if has_effects(each)]
        return bool(inner) and all(map(_only_builds_lists, inner))
    return list_operation(node) is not None


def depends_on(values: Iterable[Value], nodes: Container[Node | None]) -> bool:
    return any(value.producer and value.producer in nodes for value in upstream(values))
