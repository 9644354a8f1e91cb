"""Finds unrolled steps, and links those that run one cell on each other's state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from circlepass.analysis.affine import Form, Forms
from circlepass.analysis.tracing.elements import Elements, Selection, Tracer, open_size_for
from circlepass.analysis.tracing.sequences import FEATURES, Layout
from circlepass.ir import UNKNOWN, Graph, Node, Value
from circlepass.ops.table import SELECTS
from circlepass.passes.recurrent.cells import Step, read_steps
from circlepass.passes.recurrent.first_step import constant_states
from circlepass.passes.recurrent.layer import Cell
from circlepass.passes.recurrent.step_candidates import Candidates
from circlepass.passes.recurrent.sweep import state_layout
from circlepass.rewrite import Declined, known


@dataclass(eq=False)
class Link:
    """One step, and the one before it."""

    step: Step
    output: Layout
    memory: Elements | None  # an LSTM's new c, if a tensor holds it
    masking: Selection | None = None  # between the new h and the old
    previous: Link | None = None
    length: int = 1

    @property
    def node(self) -> Node:
        return known(self.output.value.producer, "it is not computed")

    @property
    def values(self) -> list[Value]:
        return [self.output.value, *([self.masking.taken.value] if self.masking else [])]

    @property
    def kind(self) -> tuple[object, ...]:
        """What all steps of a layer have in common, apart from their weights."""
        step = self.step
        functions = step.activation, step.gate_activation, step.memory and step.memory.activation
        return step.x.index.shape, functions, self.masking and self.masking.holds

    def chain(self) -> list[Link]:
        links = [self]
        while links[-1].previous is not None:
            links.append(links[-1].previous)
        return links[::-1]


class Chains:
    def __init__(self, graph: Graph, cell: Cell) -> None:
        self._cell = cell
        self._candidates = Candidates(graph)
        self.tracer = Tracer(open_size_for(graph.nodes if self._candidates.states else ()))
        self._forms = Forms(self.tracer, None, self._candidates.cuts, self._candidates.factor_cuts)
        self._links: dict[Value, list[Link]] = {}

    def longest(self) -> list[list[Link]]:
        """The longest chains that share no step."""
        links = [link for value in self._candidates.states for link in self._ending_at(value)]
        for link in links:
            self._join(link)
        chains, taken = [], set[Value]()
        for link in sorted(links, key=self._rank):
            if link.output.value not in taken and self._may_end(link):
                chain = link.chain()
                values = [value for each in chain for value in each.values]
                if taken.isdisjoint(values):
                    taken.update(values)
                    chains.append(chain)
        return chains

    def _rank(self, link: Link) -> tuple[int, bool]:
        """In a lone LSTM step x and h could trade roles; h is the one that is kept beside c."""
        c = _leaf(link.step.states[-1])
        return -link.length, c is not None and self.tracer.origin(link.step.x).value is c.value

    def _may_end(self, link: Link) -> bool:
        """One step of an RNN is any dense layer on two inputs; one gated step is a layer."""
        may_be_alone = self._cell != "rnn" and link.masking is None
        return link.step.is_complete and (link.length > 1 or may_be_alone)

    def _ending_at(self, value: Value) -> list[Link]:
        if value not in self._links:
            self._links[value] = []
            if (layout := state_layout(value)) and layout.size(FEATURES) != UNKNOWN:
                self._links[value] = list(self._read(layout))
        return self._links[value]

    def _read(self, output: Layout) -> Iterator[Link]:
        new = self.tracer.whole(output.value)
        for masking in self.tracer.selections(new):
            if self.tracer.is_whole(masking.taken):
                for step in self._steps(masking.taken):
                    yield from self._masked(step, output, masking)
        for step in self._steps(new):
            yield Link(step, output, self._memory(step))

    def _steps(self, new: Elements) -> list[Step]:
        with suppress(Declined):
            return read_steps(self._forms, new, self._cell, may_be_first=True)
        return []

    def _memory(self, step: Step) -> Elements | None:
        if step.memory is None or (source := step.memory.source) is None:
            return None
        is_c = self._forms.expanded(source).equals(step.memory.argument)
        return source if is_c and self.tracer.is_whole(source) else None

    def _masked(self, step: Step, output: Layout, masking: Selection) -> Iterator[Link]:
        """The link, if a skipped step keeps the states that the step reads."""
        h, *others = step.states
        skipped = self._forms.of(masking.skipped)
        if not (skipped.constant is not None if h is None else skipped.equals(h)):
            return
        memory = self._kept(self._memory(step), others[0], masking) if others else None
        yield Link(replace(step, states=(skipped, *others)), output, memory, masking)

    def _kept(self, new: Elements | None, old: Form | None, masking: Selection) -> Elements | None:
        """The tensor that chooses between a new and an old c, by the same mask as for h."""
        if new is None or old is None:
            return None
        for kept in (self.tracer.whole(u.output) for u in new.value.users if u.op in SELECTS):
            for condition, holds, taken, skipped in self.tracer.selections(kept):
                is_alike = (condition, holds, taken) == (masking.condition, masking.holds, new)
                if is_alike and self._forms.of(skipped).equals(old):
                    return kept
        return None

    def _join(self, link: Link) -> None:
        h = _leaf(link.step.states[0])
        if h is None or not link.step.is_complete or not self.tracer.is_whole(h):
            return
        for earlier in self._ending_at(h.value):
            is_longer = earlier.length >= link.length
            if is_longer and link.kind == earlier.kind and _follows(link.step, earlier):
                link.previous, link.length = earlier, earlier.length + 1


def _follows(step: Step, earlier: Link) -> bool:
    before = earlier.step
    if before.memory and (earlier.memory is None or _leaf(step.states[1]) != earlier.memory):
        return False
    if not before.is_complete:
        with suppress(Declined):  # if the weights have no fused form
            return constant_states(before, step) is not None
        return False
    return step.reset_after == before.reset_after and all(
        gate is not None and gate.equals(other) for gate, other in zip(step.gates, before.gates)
    )


def _leaf(state: Form | None) -> Elements | None:
    return None if state is None else state.leaf
