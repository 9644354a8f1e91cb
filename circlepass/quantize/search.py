"""Finds the narrowest plan within the budget: rank the layers by their harm, widen the worst."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from circlepass.ir import Model, Node
from circlepass.ir.walk import reachable
from circlepass.ops.table import LAYOUT, LINEAR
from circlepass.quantize.build import Source
from circlepass.quantize.consumers import has_floats
from circlepass.quantize.loops import accumulators, loop_states
from circlepass.quantize.lstm import LSTM
from circlepass.quantize.precisions import DTYPES, FLOAT, Choices, Plan
from circlepass.quantize.running import Meter
from circlepass.quantize.scales import users_of_variables, variable_of
from circlepass.quantize.states import State
from circlepass.quantize.weights import Techniques
from circlepass.validate import traits

# The verdict is given on other samples. A few of them often hold most of the noise.
MARGIN_DB, STANDARD_ERRORS = 0.5, 3.0
FEW_SAMPLES_DB = 4.0  # over their number, and at most 1, since few also understate their spread
MIN_GAIN = 1.5  # in noise, of a precision that the budget does not ask for
MAX_PROBES, MIN_PROBES = 64, 32
PROBE_WORK = 1 << 32  # elements that all the probes of one ranking may read


class Group(NamedTuple):
    """Operators that are widened together."""

    nodes: list[Node]
    harm: float  # the noise that they add, as a share of the signal


@dataclass
class Search:
    source: Source
    choices: Choices
    meter: Meter
    ladder: Sequence[str]  # the precisions that it may use, the narrowest first
    progress: Callable[[str], None]
    runnable: Callable[[Model], Model] = lambda model: model
    how: Techniques = field(default_factory=Techniques)
    harms: dict[Node, float] = field(default_factory=dict)  # at the narrowest, where measured
    _plans: dict[str, Plan] = field(default_factory=dict)

    @property
    def margin(self) -> float:
        return MARGIN_DB + min(FEW_SAMPLES_DB / len(self.meter.calls), 1.0)

    def run(self, min_snr: float | None, may_fit: bool) -> tuple[Plan, bool]:
        """Also whether it is the widest, which is the only plan that may miss the budget."""
        goal = math.inf if min_snr is None else 10 ** (-(min_snr + self.margin) / 10)
        self.how = Techniques()
        plan, noise = self._narrowest()
        for wider in map(self.all_at, self.ladder[1:]):
            if math.isfinite(noise) and noise <= goal:
                break
            found = self._widened(plan, wider | {n: FLOAT for n in plan if plan[n] == FLOAT}, goal)
            if set(found[0].values()) - (
                {FLOAT, "fp16"} - {self.ladder[0]}
            ):  # some is still narrow
                plan, noise = found
        if may_fit:
            self._drop_useless_techniques(plan, noise)
        return plan, noise > goal

    def measure_in_the_worse(self, *meters: Meter) -> None:
        """The verdict runs both sets of kernels, and one may lack a form or round it worse."""
        built = self.source.build(self.all_at(self.ladder[0]), self.how)
        first, *others = (meter.noise(built, 1) for meter in meters)
        if others and others[0] > MIN_GAIN * first:
            self.meter = meters[1]

    def all_at(self, precision: str) -> Plan:
        if precision not in self._plans:
            plan = self._nearest(precision)
            while refused := self._refused(plan):
                self.choices.refused |= refused
                plan = self._nearest(precision)
            self._plans[precision] = plan
        return self._plans[precision]

    def _refused(self, plan: Plan) -> set[tuple[Node, str]]:
        """Where there are no floats to fall back on, the verdict names what is refused."""
        target = self.choices.target
        nodes = self.source.refused(plan, target) if target and has_floats(target) else ()
        return {(node, plan[node]) for node in nodes} - self.choices.refused

    def _nearest(self, precision: str) -> Plan:
        plan = {node: self.choices.nearest(node, precision) for node in self.source.model.nodes()}
        # All who read or assign a variable must agree on its type.
        users = [node for node in plan if node.op.endswith("_VARIABLE")]
        precisions = defaultdict(set)
        for node in users:
            precisions[variable_of(node)].add(plan[node])
        is_mixed = {
            name: len(found) > 1 or None in precisions for name, found in precisions.items()
        }
        return plan | {node: FLOAT for node in users if is_mixed[variable_of(node)]}

    def _narrowest(self) -> tuple[Plan, float]:
        """A loop's running sums cost next to nothing in int16, so they need no missed budget."""
        plan = self.all_at(self.ladder[0])
        model, noise = self.source.model, self.noise(plan)
        summing = list(accumulators([*self.source.states, *loop_states(model)]))
        for users in users_of_variables(model):
            if path := list(accumulators(_steps_of(users))):
                summing += [*path, *users]
        wider = {node: self.all_at("int16")[node] for node in summing if plan[node] == "int8"}
        if wider and (less := self.noise(plan | wider)) < noise / MIN_GAIN:
            return plan | wider, less
        return plan, noise

    def noise(self, plan: Plan, count: int | None = None) -> float:
        errors = STANDARD_ERRORS if count is None else 0
        return self.meter.noise(self.runnable(self.source.build(plan, self.how)), count, errors)

    def _widened(self, narrow: Plan, wide: Plan, goal: float) -> tuple[Plan, float]:
        best = wide, self.noise(wide)
        is_last = all(precision == FLOAT for precision in wide.values())
        if not best[1] <= goal and (self.harms or is_last):
            return best
        groups = self._ranked(narrow, wide)
        low, high = 0, len(groups) * (best[1] <= goal)  # too few groups, and enough
        while high - low > 1:
            middle = (low + high) // 2
            self.progress(f"widening {middle} of {len(groups)} kinds of layer")
            widened = {node: wide[node] for group in groups[:middle] for node in group.nodes}
            plan = self._without_islands(narrow | widened, wide)
            if (noise := self.noise(plan)) <= goal and math.isfinite(noise):
                high, best = middle, (plan, noise)
            else:
                low = middle
        return best

    def _ranked(self, narrow: Plan, wide: Plan) -> list[Group]:
        """Each group is narrow in turn, in a model that is otherwise wide."""
        work = max(traits.work(self.source.model), 1)
        probes = min(max(PROBE_WORK // work, MIN_PROBES), MAX_PROBES)
        groups = _groups([node for node in narrow if narrow[node] != wide[node]], probes)
        count = max(1, min(PROBE_WORK // work // max(len(groups), 1), len(self.meter.calls)))
        floor, found = self.noise(wide, count), []
        for at, nodes in enumerate(groups, 1):
            self.progress(f"ranking layers by their harm: {at} of {len(groups)}")
            noise = self.noise(wide | {node: narrow[node] for node in nodes}, count)
            found.append(Group(nodes, max(noise - floor, 0.0) if math.isfinite(floor) else noise))
        if not self.harms:
            self.harms = {
                node: group.harm / len(group.nodes) for group in found for node in group.nodes
            }
        by_size = DTYPES.keys().isdisjoint(narrow.values())  # then only the weights cost anything
        return sorted(found, key=lambda g: -g.harm / (_weights(g.nodes) if by_size else 1))

    def _without_islands(self, plan: Plan, wide: Plan) -> Plan:
        """Among floats, integer operators are worth their conversions only if one is a layer."""

        def beside(node: Node) -> list[Node]:
            near = [v.producer for v in node.operands] + [u for v in node.outputs for u in v.users]
            return [each for each in near if each is not None and plan.get(each) in DTYPES]

        def is_anchor(node: Node) -> object:
            return node.op in layers or wide[node] in DTYPES or node.subgraphs or variable_of(node)

        layers = LINEAR | {LSTM}
        anchors = [node for node in plan if plan[node] in DTYPES and is_anchor(node)]
        has_layers = any(node.op in layers for node in plan)
        kept = set(reachable(anchors, beside) if has_layers else plan)
        return {n: wide[n] if p in DTYPES and n not in kept else p for n, p in plan.items()}

    def _drop_useless_techniques(self, plan: Plan, noise: float) -> None:
        is_dynamic = not {"dynamic", "int4"}.isdisjoint(plan.values())
        for name in Techniques._fields[not is_dynamic :]:
            self.progress(f"measuring {name.replace('_', ' ')}")
            before, self.how = self.how, self.how._replace(**{name: False})
            if (without := self.noise(plan)) <= noise:
                noise = without
            else:
                self.how = before
        self.how = self.how._replace(smoothing=self.how.smoothing and is_dynamic)


def _steps_of(users: list[Node]) -> list[State]:
    """What is read of a variable, with what is assigned to it."""
    reads = [node.output for node in users if node.op == "READ_VARIABLE"]
    return [(read, n.input(1)) for read in reads for n in users if n.op == "ASSIGN_VARIABLE"]


def _groups(nodes: list[Node], most: int) -> list[list[Node]]:
    """Each operator alone if there are few; else those that play one role in repeated blocks."""
    for role in (lambda node: node, _role, lambda node: node.op):
        groups: dict[Hashable, list[Node]] = {}
        for node in nodes:
            groups.setdefault(variable_of(node) or role(_host(node)), []).append(node)
        if len(groups) <= most:
            break
    return list(groups.values())


def _host(node: Node) -> Node:
    """An operator that only rearranges a result goes with the one that computed it."""
    while node.op in LAYOUT and (producer := node.input(0).producer) is not None:
        node = producer
    return node


def _role(node: Node) -> Hashable:
    sources = (value.producer and _host(value.producer).op for value in node.operands)
    return node.op, *sources, node.outputs[0].shape if node.outputs else ()


def _weights(nodes: list[Node]) -> int:
    return 1 + sum(v.type.size for node in nodes for v in node.operands if v.is_constant)
