"""Finds regions of operators that need fewer views around them in another layout."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator

from circlepass.analysis.strides.chains import chain_above, is_view, view_through
from circlepass.analysis.strides.layouts import Layout, layout_of
from circlepass.ir import Graph, Node, Value
from circlepass.ops.constants import is_computed_from_constants
from circlepass.ops.indexing import inverse_permutation, permutation_of
from circlepass.passes.simplify.layout_moves import MOVERS, Move, moved
from circlepass.passes.simplify.layout_plan import Plan
from circlepass.passes.simplify.spelling import USUAL_RANK
from circlepass.rewrite import Context, Declined, graph_pass

# Regions are tried at these sizes, nearest operators first, and then at their full extent.
_SIZES = (1, 2, 3, 4, 6, 8, 16, 32)
_NEARBY = 4  # how far a search goes where another has been with the same layout
_OPERATOR = 8000  # the time that any operator takes, as Cost.traffic
_MAX_VISITS = 12  # by searches with any layout; this keeps the time linear


@graph_pass()
def propagate_layout(graph: Graph, ctx: Context) -> None:
    """Move TRANSPOSE and RESHAPE through other operators until they cancel.

    They pass through elementwise operators, reductions, PAD, slices, SPLIT, CONCATENATION and
    GATHER, and along the leading axes through SOFTMAX and matrix products. A whole region moves at
    once, and only if that leaves fewer views or less data to copy, and more of neither. The default
    pipeline also keeps a layout in which broadcasts, reductions or GATHERs run much faster.
    """
    search = _Search(graph, ctx)
    for node in graph.nodes:
        if node.graph is not None and is_view(node):
            any(search.improve(start, layout, node) for start, layout in _proposals(node))


def _proposals(node: Node) -> Iterator[tuple[Node, Layout]]:
    """An operator next to this view, and a layout in which it would not need the view."""
    chain = chain_above(node.output)
    users = [user for user in node.output.users if user.op in MOVERS and not is_view(user)]
    for links in [chain, chain[-1:]][: len(chain)]:
        if users and (layout := _layout_through(links, backwards=True)):
            yield from ((user, layout) for user in users)
    producer = chain[0].input(0).producer
    if producer and producer.op in MOVERS and (layout := _layout_through(chain, backwards=False)):
        yield producer, layout


def _layout_through(chain: list[Node], backwards: bool) -> Layout | None:
    if len(chain) == 1 and chain[0].op == "TRANSPOSE":  # it also says where axes of size 1 go
        order = permutation_of(chain[0]) or ()
        return Layout.permuting(inverse_permutation(order) if backwards else order)
    view = view_through(chain)
    return view and layout_of(view.inverse() if backwards else view)


class _Search:
    def __init__(self, graph: Graph, ctx: Context) -> None:
        self.ctx = ctx
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.tried: set[tuple[Node, Layout]] = set()
        self.visits: Counter[Node] = Counter()

    def improve(self, start: Node, layout: Layout, view: Node) -> bool:
        if len(layout.axes) > max(USUAL_RANK, layout.old_rank):
            return False
        region = self._region(start, layout)
        for plan in _gainful_plans(region, layout, self.ctx.policy.prefers.is_vectorised):
            with self.ctx.attempt(view):
                self._carry_out(plan)
                return True
        if region:
            self.ctx.decline(view, "moving it would not leave fewer views, or would cost time")
        return False

    def _region(self, start: Node, layout: Layout) -> dict[Node, Move]:
        """The operators around `start` that can take the layout, nearest first."""
        is_known = (start, layout) in self.tried or self.visits[start] > _MAX_VISITS
        region: dict[Node, Move] = {}
        pending, seen = deque([start]), {start}
        while pending and not (is_known and len(region) == _NEARBY):
            node = pending.popleft()
            move = self._move(node, layout)
            if move is None:
                continue
            region[node] = move
            self.tried.add((node, layout))
            self.visits[node] += not is_known
            for value in (*node.outputs, *move.data):
                for neighbour in _touching(value, layout):
                    if neighbour not in seen:
                        seen.add(neighbour)
                        pending.append(neighbour)
        return region

    def _move(self, node: Node, layout: Layout) -> Move | None:
        # onert ignores keep_num_dims, so in Circle only rank 2 is safe.
        if node.op == "FULLY_CONNECTED" and self.ctx.format == "circle" and len(layout.axes) > 2:
            return None
        if node.op not in MOVERS or is_view(node) or is_computed_from_constants(node.output, 2):
            return None
        return moved(node, layout)

    def _carry_out(self, plan: Plan) -> None:
        # New operators go where the last old one was, so that none drags an effect forward.
        last = max(plan.region, key=self.positions.__getitem__)
        rewrite = self.ctx.replace(last, plan.replacements(), [*plan.region, *plan.views])
        self.positions.update(dict.fromkeys(rewrite.added, self.positions[last]))


def _touching(value: Value, layout: Layout) -> list[Node]:
    if value.is_constant or value.type.rank != layout.old_rank or len(value.uses) > 256:
        return []
    users = [user for user, _ in value.uses]
    return users if value.producer is None else [value.producer, *users]


def _gainful_plans(region: dict[Node, Move], layout: Layout, keep_speed: bool) -> list[Plan]:
    """The best first."""
    found = []
    moves = list(region.items())
    for size in sorted({min(size, len(moves)) for size in (*_SIZES, len(moves))} - {0}):
        try:
            plan = Plan(dict(moves[:size]), layout)
        except Declined:
            continue
        old, new = plan.costs()
        saved = old.traffic - new.traffic + _OPERATOR * (old.operators - new.operators)
        is_slower = sum(move.slowdown for move in plan.region.values()) > saved
        if new != old and new.is_within(old) and not (keep_speed and is_slower):
            found.append(([after - before for before, after in zip(old, new)], plan))
    return [plan for _, plan in sorted(found, key=lambda pair: pair[0])]
