"""Chooses which layers to compute in strips, and in how many.

Strips cost multiplications, and each operator that they add costs arena too. So the search lowers
a ceiling on the live bytes step by step, and finds the cheapest strips that stay under each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise, product
from operator import attrgetter
from typing import NamedTuple

from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copy import Copier
from circlepass.memory.kernels import TENSOR_BYTES, multiplications, persistent_bytes
from circlepass.memory.lifetimes import Timeline, planned_size
from circlepass.memory.order import graph_of
from circlepass.memory.sharing import Sharing
from circlepass.memory.strips import Overlap, in_strips, strip_axis

CEILING_STEP = 0.96
MAX_RISE = 1.05  # of the arena above the least so far; lower ceilings then only add operators
COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
MAX_REACH = 48  # operators from the peak to either end of a run
MAX_ENDS = 3  # tried on either side


class Run(NamedTuple):
    """Operators from `start` up to `stop`, in strips."""

    start: int
    stop: int
    strips: int
    overlap: Overlap


class Choice(NamedTuple):
    runs: tuple[Run, ...] = ()
    peak: int = 0  # of the live bytes
    records: int = 0  # the bytes that the interpreter keeps for the added operators and tensors
    multiplications: int = 0  # added

    @property
    def arena(self) -> int:
        """At best, and without the original's records."""
        return self.peak + self.records

    def then(self, other: Choice) -> Choice:
        added = self.records + other.records, self.multiplications + other.multiplications
        return Choice(self.runs + other.runs, max(self.peak, other.peak), *added)


Cost = Callable[[Choice], tuple[int, int]]
FEWEST_MULTIPLICATIONS: Cost = attrgetter("multiplications", "records")
FEWEST_RECORDS: Cost = attrgetter("records", "multiplications")


class Search:
    def __init__(self, graph: Graph) -> None:
        self.nodes = nodes = graph.nodes
        self.axes = list(map(strip_axis, nodes))
        timeline, own = Timeline(graph.inputs, nodes, graph.outputs), set(nodes)
        live = Sharing(timeline).live_bytes()
        times = [now for now, node in enumerate(timeline.steps) if node in own]
        self.live = [max(live[now:then]) for now, then in pairwise([*times, len(live)])]
        self.last_read = {v: index for index, node in enumerate(nodes) for v in node.operands}
        self.last_read |= dict.fromkeys(graph.outputs + graph.exposed, len(nodes))
        changes = [0] * (len(nodes) + 2)
        for index, made in enumerate([graph.inputs, *(node.outputs for node in nodes)]):
            for value in filter(self.last_read.__contains__, made):
                changes[index] += planned_size(value)
                changes[self.last_read[value] + 1] -= planned_size(value)
        self.carried = list(accumulate(changes))  # into each operator from those before it
        self._weighed: dict[Run, Choice] = {}

    def choices(self) -> Iterator[Choice]:
        """From the cheapest to the smallest. Each comes once."""
        ceiling = least = max(self.live, default=0)
        seen = set[Choice]()
        while ceiling := int(ceiling * CEILING_STEP):
            costs = FEWEST_MULTIPLICATIONS, FEWEST_RECORDS
            found = [choice for cost in costs if (choice := self._under(ceiling, cost))]
            if not found or min(each.arena for each in found) > least * MAX_RISE:
                return
            least = min(least, *(each.arena for each in found))
            yield from (each for each in dict.fromkeys(found) if each not in seen)
            seen.update(found)

    def operators(self, choice: Choice) -> list[Node]:
        nodes, done = list[Node](), 0
        for run, strips in self._built(choice):
            nodes += self.nodes[done : run.start] + strips
            done = run.stop
        return nodes + self.nodes[done:]

    def parts(self, choice: Choice) -> list[tuple[Model, Model]]:
        """Each run as a model of its own: whole, and in strips."""

        def alone(run: Run, nodes: list[Node]) -> Model:
            inputs, results = self._interface(run)
            return Model([graph_of(Copier(), inputs, nodes, results)])

        return [
            (alone(run, self.nodes[run.start : run.stop]), alone(run, strips))
            for run, strips in self._built(choice)
        ]

    def _built(self, choice: Choice) -> Iterator[tuple[Run, list[Node]]]:
        """A run's result takes over its input's memory from one end. Runs take turns at the two
        ends, or their results would creep through the arena."""
        for index, run in enumerate(choice.runs):
            yield run, self._in_strips(run, upwards=index % 2 == 1)

    def _in_strips(self, run: Run, upwards: bool = False) -> list[Node]:
        layers = self.nodes[run.start : run.stop]
        return in_strips(layers, self._interface(run)[1], run.strips, run.overlap, upwards)

    def _interface(self, run: Run) -> tuple[list[Value], list[Value]]:
        """The tensors that it reads from outside, and those that are read after it."""
        layers = self.nodes[run.start : run.stop]
        made = dict.fromkeys(node.output for node in layers)
        read = dict.fromkeys(v for node in layers for v in node.operands if not v.is_constant)
        return [v for v in read if v not in made], self._read_after(list(made), run)

    def _read_after(self, values: list[Value], run: Run) -> list[Value]:
        return [value for value in values if self.last_read.get(value, 0) >= run.stop]

    def _under(self, ceiling: int, cost: Cost) -> Choice | None:
        """A shortest path through the operators, on which runs cover each that is too high."""
        best = {0: Choice()}  # by the number of operators that it covers
        for peak in (index for index, size in enumerate(self.live) if size > ceiling):
            behind = {done: best.pop(done) for done in sorted(best) if done <= peak}
            for start, stop in self._stretches(peak, ceiling) if behind else ():
                before = [self._up_to(start, *each) for each in behind.items() if each[0] <= start]
                for way in self._fitting(start, stop, ceiling) if before else ():
                    choice = min(before, key=cost).then(way)
                    best[stop] = min(best.get(stop, choice), choice, key=cost)
        ends = (self._up_to(len(self.nodes), *each) for each in best.items())
        return min(ends, key=cost, default=None)

    def _up_to(self, stop: int, done: int, choice: Choice) -> Choice:
        """With the operators in between left whole."""
        return choice.then(Choice(peak=max(self.live[done:stop], default=0)))

    def _stretches(self, peak: int, ceiling: int) -> Iterator[tuple[int, int]]:
        axis, first, end = self.axes[peak], peak, peak + 1
        while first > max(0, peak - MAX_REACH) and self.axes[first - 1] == axis:
            first -= 1
        while end < min(len(self.nodes), peak + MAX_REACH) and self.axes[end] == axis:
            end += 1
        sides = range(peak, first - 1, -1), range(peak + 1, end + 1)
        if axis:
            starts, stops = (self._narrows(side, ceiling) for side in sides)
            yield from product(starts, stops)

    def _narrows(self, places: range, ceiling: int) -> list[int]:
        """Each place that less is carried through than through any nearer one."""
        found = []
        for place in places:
            if self.carried[place] < ceiling:
                found.append(place)
                ceiling = self.carried[place]
        return found[:MAX_ENDS]

    def _fitting(self, start: int, stop: int, ceiling: int) -> Iterator[Choice]:
        """For each kind of overlap, the fewest strips that stay under the ceiling."""
        results, axis = self._interface(Run(start, stop, 0, Overlap.KEPT))[1], self.axes[start] or 1
        rows = min((value.shape[axis] for value in results), default=0)
        for overlap in Overlap:
            ways: list[Choice] = []
            for count in (count for count in COUNTS if count <= rows):
                ways.append(way := self._weigh(Run(start, stop, count, overlap)))
                if way.peak <= ceiling:
                    yield way
                if way.peak <= ceiling or (len(ways) > 2 and way.arena >= ways[-2].arena):
                    break

    def _weigh(self, run: Run) -> Choice:
        if run not in self._weighed:
            old, new = self.nodes[run.start : run.stop], self._in_strips(run)
            inputs, results = self._interface(run)
            timeline = Timeline(inputs, new, results + self._read_after(inputs, run))
            passing = self.carried[run.start] - sum(map(planned_size, inputs))
            peak = passing + max(Sharing(timeline).live_bytes())
            added = _records(new) - _records(old), multiplications(new) - multiplications(old)
            self._weighed[run] = Choice((run,), peak, *added)
        return self._weighed[run]


def _records(nodes: Sequence[Node]) -> int:
    tensors = {value for node in nodes for value in (*node.operands, *node.outputs)}
    return TENSOR_BYTES * len(tensors) + sum(map(persistent_bytes, nodes))
