"""What it takes to put a region of operators into another layout: the cost, then the terms."""

from __future__ import annotations

from collections.abc import Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from circlepass.analysis.strides.chains import chain_above, extended, is_view, view_through
from circlepass.analysis.strides.layouts import Layout
from circlepass.analysis.strides.views import View
from circlepass.ir import Node, Value
from circlepass.ir.dims import declared, symbolic
from circlepass.ops.constants import stored_constant
from circlepass.ops.table import BROADCASTING
from circlepass.passes.simplify.layout_moves import Move
from circlepass.passes.simplify.spelling import USUAL_RANK, Cost, Step, spelled, spelling
from circlepass.rewrite import Operand, known, require
from circlepass.rewrite.inline import reapplied

_SMALL_CONSTANT = 1024  # elements; a larger one is not stored a second time in another order
_UNSAYABLE = "no operator gives that layout"


class _Route(NamedTuple):
    """From where a tensor is fetched. A root inside the region means its new form."""

    root: Value
    steps: tuple[Step, ...]


class Plan:
    """Raises Declined if the region cannot be moved."""

    def __init__(self, region: Mapping[Node, Move], layout: Layout) -> None:
        self.region, self.layout = region, layout
        self.views: dict[Node, None] = {}  # the views that go
        self._below: dict[Value, tuple[Value, View]] = {}  # by value: its root, the view from it
        self._ends: dict[Value, _Route] = {}
        self._operands: dict[Node, list[_Route | View]] = {}  # a View: of a constant
        self._extra: list[Cost] = []
        for node, move in region.items():
            for value, view in zip(node.outputs, move.results):
                self._follow(value, view.inverse())
        for node, move in region.items():
            anchor = max(move.data, key=lambda value: (value.type.rank, value.type.size < 0))
            self._operands[node] = [
                self._operand(value, node.op in BROADCASTING and value is not anchor)
                for value in move.data
            ]
        self._release_inputs()

    def _follow(self, root: Value, view: View) -> None:
        """Take over the tree of views below a result, and route its leaves."""
        pending = [(root, view)]
        while pending:
            value, view = pending.pop()
            self._below[value] = root, view
            for user, position in value.uses:
                if user in self.region:
                    require(self._is_data(user, position), "it is a weight of the region too")
                elif position == 0 and is_view(user) and (longer := extended(view, user)):
                    self.views[user] = None
                    pending.append((user.output, longer))
                else:
                    self._ends[value] = _Route(root, known(spelling(view), _UNSAYABLE))

    def _is_data(self, node: Node, position: int) -> bool:
        value = node.input(position)
        return node.inputs.count(value) == self.region[node].data.count(value)

    def _operand(self, value: Value, may_broadcast: bool) -> _Route | View:
        if stored_constant(value).is_constant:
            return self._constant(value, may_broadcast)
        root, view = self._below.get(value) or _source_of(value)
        wanted = known(self.layout.view(view.shape), _UNSAYABLE)
        if may_broadcast:
            wanted = _without_leading_units(wanted, len(view.source))
        return _Route(root, known(spelling(known(view.then(wanted), _UNSAYABLE)), _UNSAYABLE))

    def _constant(self, value: Value, may_broadcast: bool) -> View:
        stored = stored_constant(value)
        quant = stored.type.quant
        require(stored.array is not None, "a constant cannot be read")
        require(quant is None or quant.per_tensor, "a constant has a scale per channel")
        view = known(self.layout.view(value.shape), _UNSAYABLE)
        if may_broadcast:
            view = _without_leading_units(view, value.type.rank)
        is_large = value.type.size > _SMALL_CONSTANT and not view.keeps_order
        if is_large or (stored is not value and spelling(view) != ()):
            is_private = all(user in self.region for user, _ in value.uses)
            require(not is_large or is_private, "a large constant has other users")
            self._extra += [Cost(1)] * (stored is not value and len(value.uses) > 1)
        return view

    def _routes(self) -> list[_Route]:
        operands = (each for group in self._operands.values() for each in group)
        return [*self._ends.values(), *(each for each in operands if isinstance(each, _Route))]

    def _release_inputs(self) -> None:
        """Add the views above the region that nothing else reads."""
        needed = {route.root for route in self._routes()}
        pending = [value for move in self.region.values() for value in move.data]
        while pending:
            value = pending.pop()
            node = value.producer
            if node is None or value in needed or node in self.views or not is_view(node):
                continue
            if all(
                user in self.views or (user in self.region and self._is_data(user, position))
                for user, position in value.uses
            ):
                self.views[node] = None
                pending.append(node.input(0))

    def costs(self) -> tuple[Cost, Cost]:
        """Before and after."""
        old = [Cost.of_node(node) for node in self.views]
        prefixes = {
            _Route(root, steps[: i + 1])
            for root, steps in self._routes()
            for i in range(len(steps))
        }
        new = [Cost.of_step(steps[-1], root.type) for root, steps in prefixes] + self._extra
        taken: set[_Route] = set()
        for value, route in self._ends.items():
            if value.is_output:  # it needs a tensor of its own, if need be a copy
                copy = [Cost.of("RESHAPE", value.type, value.type.rank)]
                copy += [Cost(operators=1)] * (value.type.unknown_dims > 1)  # and its SHAPE
                new += copy * (route in taken)
                taken.add(route)
        for node, move in self.region.items():
            old.append(Cost(excess_rank=max(0, node.output.type.rank - USUAL_RANK)))
            new.append(Cost(excess_rank=max(0, len(move.results[0].shape) - USUAL_RANK)))
        return Cost.total(old), Cost.total(new)

    def replacements(self) -> dict[Value, Operand]:
        terms: dict[_Route, Operand] = {}

        def fetched(route: _Route) -> Operand:
            root, steps = route
            if route not in terms:
                terms[route] = (
                    spelled(fetched(_Route(root, steps[:-1])), steps[-1:]) if steps else root
                )
            return terms[route]

        for node in self._in_order():
            move = self.region[node]
            operands = [
                fetched(each) if isinstance(each, _Route) else _rearranged(value, each)
                for value, each in zip(move.data, self._operands[node])
            ]
            shapes = [declared(view.shape) for view in move.results]
            types = [value.type.with_shape(shape) for value, shape in zip(node.outputs, shapes)]
            results = move.build(*operands).typed(*types).results()
            terms.update((_Route(value, ()), term) for value, term in zip(node.outputs, results))
        return {value: fetched(route) for value, route in self._ends.items()}

    def _in_order(self) -> list[Node]:
        sources = {
            node: [each.root.producer for each in group if isinstance(each, _Route)]
            for node, group in self._operands.items()
        }
        order = TopologicalSorter(sources).static_order()
        return [node for node in order if node is not None and node in self.region]


def _source_of(value: Value) -> tuple[Value, View]:
    """The furthest tensor above that one view turns into this value."""
    chain = chain_above(value)
    for start in range(len(chain)):
        if view := view_through(chain[start:]):
            return chain[start].input(0), view
    return value, View.of(symbolic(value.shape))


def _without_leading_units(view: View, rank: int) -> View:
    """Broadcasting restores them, so an operand may keep the lower rank that it has."""
    shape = view.shape
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return view.reshaped(shape)


def _rearranged(value: Value, view: View) -> Operand:
    if spelling(view) == ():
        return value
    stored = stored_constant(value)
    if view.keeps_order:
        twin = Value(stored.type.with_shape(declared(view.shape)), data=stored.data)
    else:
        shape, order = view.as_transpose()
        array = np.reshape(known(stored.array, _UNSAYABLE), declared(shape)).transpose(order)
        twin = Value.constant(array.reshape(declared(view.shape)), quant=stored.type.quant)
    return twin if value.producer is None else reapplied(value.producer, twin)
