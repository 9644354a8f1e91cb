"""Runs a group of passes together until nothing changes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

from circlepass.errors import (
    CirclepassError,
    InternalError,
    ModelError,
    PluginError,
    described,
    place_of,
)
from circlepass.ir import Graph, Model, Node
from circlepass.ops.misfits import first_misfit
from circlepass.rewrite.apply import try_rule
from circlepass.rewrite.commit import Rewrite
from circlepass.rewrite.context import Context
from circlepass.rewrite.match import root_operators
from circlepass.rewrite.passes import Pass, Step

# Rules that settle need a few rewrites for each operator. Far more than that is a cycle.
REWRITES_PER_NODE = 40
SPARE_REWRITES = 500
LARGE_REWRITE = 16  # one that adds more nodes, such as unrolling, brings new work with it
MAX_ROUNDS = 200
FEW_USERS = 4


class _Rule(NamedTuple):
    owner: Pass
    step: Step
    needs: list[list[frozenset[str]]]  # see `root_operators`


RuleIndex = dict[str, list[_Rule]]


def run_group(passes: Sequence[Pass], ctx: Context) -> None:
    before = Counter(ctx.applied)
    driver = _Driver(passes, ctx)
    ctx.observers.append(driver.count)
    try:
        driver.run()
    except Exception as error:
        if isinstance(error, CirclepassError) and not isinstance(error, InternalError):
            raise
        raise _blamed(error, ctx, driver.suspects()) from error
    finally:
        ctx.observers.remove(driver.count)
    for each in passes:
        fired = ctx.applied[each.name] > before[each.name]
        if each.approximate and fired and each.name not in ctx.expect.approximate:
            ctx.expect.approximate.append(each.name)


def _blamed(error: Exception, ctx: Context, suspects: list[tuple[Pass, Step]]) -> CirclepassError:
    """Passes assume that operands fit their operator. If they do not, the file is at fault."""
    with suppress(InternalError):  # the pass may have left the graph broken
        if misfit := first_misfit(ctx.model):
            return ModelError(
                f"{ctx.model.label}: damaged, so {ctx.pass_name} cannot run: {misfit}"
            )
    for owner, step in suspects:
        if not step.is_builtin:
            code = step.function.__code__
            start = f"{code.co_filename}, line {code.co_firstlineno}"
            place = place_of(error, [code.co_filename]) or start
            return PluginError(f"{place}: in the rule {owner.name}: {described(error)}")
    return InternalError(f"in pass {ctx.pass_name}: {described(error)}")


class _Driver:
    def __init__(self, passes: Sequence[Pass], ctx: Context) -> None:
        self.ctx = ctx
        self.steps = [(each, step) for each in passes for step in each.steps]
        self.backward_rules = self._index(backwards=True)
        self.forward_rules = self._index(backwards=False)
        size = sum(map(len, ctx.model.graphs()))
        self.allowance = SPARE_REWRITES + REWRITES_PER_NODE * size
        self.last_fired: Counter[str] = Counter()

    def _index(self, backwards: bool) -> RuleIndex:
        index: RuleIndex = defaultdict(list)
        for owner, step in self.steps:
            if step.scope == "rule" and step.backwards == backwards:
                self.ctx.pass_name = owner.name
                for op, needs in root_operators(step.pattern).items():
                    index[op].append(_Rule(owner, step, needs))
        return dict(index)

    def suspects(self) -> list[tuple[Pass, Step]]:
        """The steps of the running pass, and of those that keep undoing each other."""
        names = {self.ctx.pass_name, *(self.last_fired if self.allowance < 0 else ())}
        return [(owner, step) for owner, step in self.steps if owner.name in names]

    def count(self, rewrite: Rewrite) -> None:
        added = len(rewrite.added)
        self.allowance += (REWRITES_PER_NODE * added if added > LARGE_REWRITE else 0) - 1
        if self.allowance < SPARE_REWRITES // 2:
            self.last_fired[rewrite.pass_name] += 1
        if self.allowance < 0:
            raise InternalError(
                f"these rules keep undoing each other: {', '.join(self.last_fired)}"
            )

    def run(self) -> None:
        settled: dict[Graph, int] = {}
        for _ in range(MAX_ROUNDS):
            graphs = [g for g in self.ctx.model.graphs() if settled.get(g) != _state(g)]
            if not graphs:
                break
            decompositions = _decompositions(self.ctx.model)
            for graph in graphs:
                settled[graph] = _state(graph)
                self.ctx.in_composite = graph in decompositions
                self._round(graph)
        else:
            raise InternalError("the passes do not settle")
        self.ctx.in_composite = False
        for owner, step in self.steps:
            if step.scope == "model":
                self._run_whole(owner, step, None)

    def _round(self, graph: Graph) -> None:
        if self.backward_rules:
            self._work(list(graph.nodes), self.backward_rules)
        if self.forward_rules:
            self._work(graph.nodes[::-1], self.forward_rules)
        self.ctx.edit.check([graph])
        for owner, step in self.steps:
            if step.scope == "graph":
                self._run_whole(owner, step, graph)

    def _run_whole(self, owner: Pass, step: Step, graph: Graph | None) -> None:
        """A pass that only states types or names counts as fired once."""
        ctx, model = self.ctx, self.ctx.model

        def edits() -> int:
            return model.edits + (graph.edits if graph else sum(g.edits for g in model.graphs()))

        ctx.pass_name, ctx.pass_guard = owner.name, step.guard
        before, count = edits(), ctx.applied[owner.name]
        with ctx.edit.unrestricted() if step.is_surgery else nullcontext():
            step.function(graph or model, ctx, **step.options)
        ctx.edit.check([graph] if graph else model.graphs())
        if edits() != before and ctx.applied[owner.name] == count:
            ctx.applied[owner.name] += 1
        for listener in ctx.after_pass:
            listener()

    def _work(self, stack: list[Node], index: RuleIndex) -> None:
        """Visit the nodes from the stack's end. After a rewrite its neighbours come next."""
        waiting = set(stack)
        while stack:
            node = stack.pop()
            waiting.discard(node)
            rules = index.get(node.op)
            if rules and node.graph is not None and (rewrite := self._try_rules(rules, node)):
                for neighbour in reversed(list(_neighbours(rewrite))):
                    if neighbour not in waiting:
                        waiting.add(neighbour)
                        stack.append(neighbour)

    def _try_rules(self, rules: list[_Rule], node: Node) -> Rewrite | None:
        ctx = self.ctx
        producers = {v.producer.op for v in node.inputs if v is not None and v.producer is not None}
        for owner, step, needs in rules:
            for wanted in needs:
                if not any(map(producers.isdisjoint, wanted)):
                    ctx.pass_name, ctx.pass_guard = owner.name, step.guard
                    if rewrite := try_rule(step, node, ctx):
                        return rewrite
                    break
        return None


def _decompositions(model: Model) -> set[Graph]:
    inside: set[Graph] = set()
    for graph in reversed(model.graphs()):
        for node in graph.nodes if graph.subgraphs else ():
            if graph in inside or node.op == "STABLEHLO_COMPOSITE":
                inside.update(node.subgraphs)
    return inside


def _state(graph: Graph) -> int:
    """Grows when the graph changes, or one that it calls."""
    return graph.edits + sum(inner.edits for inner in graph.subgraphs)


def _neighbours(rewrite: Rewrite) -> Iterator[Node]:
    yield from rewrite.added
    for value in rewrite.new:
        if value.producer is not None or len(value.uses) <= FEW_USERS:
            yield from (user for user, _ in value.uses)
    for node in rewrite.removed:  # its operands lost a user, which may free the others to fuse
        for value in node.operands:
            if value.producer is not None and len(value.uses) <= FEW_USERS:
                yield from (user for user, _ in value.uses)
