"""Which stated sizes hold in every run.

LiteRT lets an application resize any input, whatever the file calls fixed, and lets a custom
operator give a result of any shape. A size that follows from these is believed only where the graph
cannot run with another.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress

from circlepass.analysis.loops import list_operation
from circlepass.analysis.shapes import (
    Fact,
    Known,
    Shapes,
    has_one_caller,
    is_doubted,
    loosened,
    widened,
)
from circlepass.analysis.ties import FIXED, Ties
from circlepass.ir import UNKNOWN, Graph, Model, Node, Shape, TensorType, Value
from circlepass.ops.constants import ints
from circlepass.ops.infer import infer_node

# Each round carries what is fixed through the whole model. Stopping early only leaves more open.
MAX_ROUNDS = 4


def possible_types(model: Model, resizable: bool) -> dict[Value, TensorType]:
    """For each value whose type says too much, one that holds in every run."""
    if not resizable and not any(node.op in ("CUSTOM", "SQUEEZE") for node in model.nodes()):
        return {}
    usual = _Runs(model, False, {}, set())
    runs = _with_open_variables(model, resizable, usual)
    wider = ((value, widened(value.type, found)) for value, found in runs.types.items())
    return {value: found for value, found in wider if found != value.type}


def misfits_at(graph: Graph, shapes: Sequence[Shape]) -> dict[Node, str]:
    """The operators that cannot take their operands if the graph's inputs have these shapes.

    LiteRT still runs some of them, as FULLY_CONNECTED on a part of a row. Such a run means nothing.
    """
    found = Shapes(may_enter=lambda _: True)
    types = (value.type.with_shape(shape) for value, shape in zip(graph.inputs, shapes))
    found.visit(graph, [Fact(each, is_doubted=True) for each in types])
    facts = found.facts[graph]
    return found.sure_misfits() | _lacking_anchors(graph, facts) | _regrouped(graph, facts)


def _regrouped(graph: Graph, facts: Mapping[Value, Fact]) -> dict[Node, str]:
    """Some kernels take twice the channels for twice the groups, and others refuse them."""
    found = {}
    for node in (n for n in graph.nodes if n.op == "CONV_2D" and n.input(0) in facts):
        depths = {*node.input(0).shape[3:], *facts[node.input(0)].type.shape[3:]}
        if len(depths - {UNKNOWN}) > 1:
            found[node] = "it has another number of channels"
    return found


def _lacking_anchors(graph: Graph, facts: Mapping[Value, Fact]) -> dict[Node, str]:
    """The kernel does not check that it has an anchor for each box, and reads past them."""
    found = {}
    for node in (n for n in graph.nodes if n.title == "CUSTOM(TFLite_Detection_PostProcess)"):
        boxes, *_, anchors = (facts[v].type if v in facts else v.type for v in node.operands)
        if boxes.shape[1:2] != anchors.shape[:1]:
            found[node] = "it has not one anchor for each box"
    return found


def _with_open_variables(model: Model, resizable: bool, usual: _Runs) -> _Runs:
    """A variable keeps its first shape if, given that, it is assigned no other."""
    variables: set[Hashable] = set()
    while True:
        runs = _with_fixed_sizes(model, usual, variables) if resizable else usual
        if runs.resized_variables <= variables or None in variables:
            return runs
        variables = {None} if variables else runs.resized_variables
        usual = usual if resizable else _Runs(model, False, {}, variables)


def _with_fixed_sizes(model: Model, usual: _Runs, variables: set[Hashable]) -> _Runs:
    fixed: dict[Value, Shape] = {}
    runs = _Runs(model, True, fixed, variables)
    for _ in range(MAX_ROUNDS):
        more = _ties(model, runs, usual).fixed_shapes()
        if not more:
            break
        fixed |= more
        runs = _Runs(model, True, fixed, variables)
    return runs


def _ties(model: Model, runs: _Runs, usual: _Runs) -> Ties:
    ties, is_own = Ties(runs.type_of, usual.type_of), has_one_caller(model)
    bodies = {node.options["body"] for node in model.nodes() if node.op == "WHILE"}
    for graph in filter(is_own, model.graphs()):
        nodes = [node for node in graph.nodes if not node.pinned and node not in usual.misfits]
        for node in nodes + nodes[::-1]:
            with suppress(IndexError, ValueError):  # it does not fit its operands, and says nothing
                ties.add(node, in_loop=graph in bodies)
            # A loop is taken to run at least once. Either branch of an IF may never run.
            callee = node.options.get("body") or node.options.get("decomposition")
            if callee and is_own(callee):
                _fix_arguments(ties, node.operands, callee.inputs)
    return ties


def _fix_arguments(ties: Ties, arguments: Sequence[Value], parameters: Sequence[Value]) -> None:
    for argument, parameter in zip(arguments, parameters):
        for outer, inner in zip(ties.sizes(argument), ties.sizes(parameter)):
            if ties.find(inner) is FIXED:
                ties.tie(outer, FIXED)


class _Runs(Shapes):
    """What holds in all runs of a model, in every call of each of its graphs."""

    def __init__(
        self, model: Model, resizable: bool, fixed: Mapping[Value, Shape], variables: set[Hashable]
    ) -> None:
        super().__init__(may_enter=lambda _: True)
        self._fixed, self._variables = fixed, variables
        self._is_own: Callable[[Graph], bool] = has_one_caller(model)
        self.types: dict[Value, TensorType] = {}
        self.resized_variables: set[Hashable] = set()  # None stands for any
        for graph in model.entries:
            self.visit(graph, [self._resized(v) if resizable else v for v in graph.inputs])

    def type_of(self, value: Value) -> TensorType:
        return self.types.get(value, value.type)

    def _resized(self, value: Value) -> Known:
        if value.is_variable or 0 in value.shape or value.type.dtype in ("RESOURCE", "VARIANT"):
            return value
        found = self.settled(value, loosened(value.type))
        return Fact(found, is_doubted=not found.is_static)

    def settled(self, value: Value, found: TensorType) -> TensorType:
        fixed = self._fixed.get(value)
        if fixed is None or len(fixed) != found.rank:
            return found
        return found._replace(shape=tuple(map(max, found.shape, fixed)))

    def visit(self, graph: Graph, given: Sequence[Known]) -> list[Known]:
        replaced = self.facts.get(graph, {})
        results = super().visit(graph, given)
        facts = self.facts[graph]
        if self._is_own(graph):  # a loop's last guess is the one that holds
            for value in replaced:
                del self.types[value]
            self.types.update({value: fact.type for value, fact in facts.items()})
        else:
            self.types.update({v: widened(self.type_of(v), fact.type) for v, fact in facts.items()})
        return results

    def believed(self, node: Node, inputs: Sequence[Known | None]) -> list[Fact] | None:
        present = [each for each in inputs if each is not None]
        if node.op == "CUSTOM" and infer_node(node) is None:
            return _custom_results(node, present)
        if node.op == "SQUEEZE" and _drops_any_unit_axis(node, present):
            return _doubted(node, keeps_rank=False)
        if node.op == "READ_VARIABLE" and self._may_be_resized(_variable(node)):
            return _doubted(node, keeps_rank=True)
        return super().believed(node, inputs)

    def _may_be_resized(self, variable: Hashable) -> bool:
        return bool(self._variables if variable is None else self._variables & {None, variable})

    def follow(self, nodes: Sequence[Node], facts: dict[Value, Fact]) -> dict[Value, Fact]:
        super().follow(nodes, facts)
        for node in nodes:
            if node.op == "ASSIGN_VARIABLE":
                assigned = [facts[value] for value in node.operands[1:] if value in facts]
                if any(each.is_doubted and not each.type.is_static for each in assigned):
                    self.resized_variables.add(_variable(node))
        return facts


def _drops_any_unit_axis(squeeze: Node, inputs: Sequence[Known]) -> bool:
    """Without axes it also drops an open one whenever that is 1."""
    has_axes = not squeeze.pinned and squeeze.options["squeeze_dims"]
    return not has_axes and not all(each.type.is_static for each in inputs)


def _custom_results(node: Node, inputs: Sequence[Known]) -> list[Fact]:
    if list_operation(node) == "GetItem" and inputs[2].array is not None:
        return [Fact(node.output.type)]  # the kernel checks the item against this shape
    if list_operation(node) == "Stack" and _has_fixed_length(node.input(0)):
        shape, items = node.output.shape, ints(node.input(1)) or ()
        if len(shape) == len(items) + 1:
            return [Fact(node.output.type.with_shape((shape[0], *items)), is_doubted=True)]
    if list_operation(node) and not any(map(is_doubted, inputs)):
        return [Fact(node.output.type)]
    # A converter that does not know a shape writes ones, and then the rank is a guess too.
    is_flex = node.title.startswith("CUSTOM(Flex")
    return [
        Fact(loosened(value.type, is_flex or not set(value.shape) <= {1}), is_doubted=True)
        for value in node.outputs
    ]


def _has_fixed_length(items: Value) -> bool:
    """Whether a loop fills a TensorList that was reserved for a constant number of items."""
    loop = items.made_by("WHILE")
    first = loop and loop.optional_input(loop.outputs.index(items))
    maker = first.producer if first else None
    return bool(maker and list_operation(maker) == "Reserve" and maker.input(1).is_constant)


def _doubted(node: Node, keeps_rank: bool) -> list[Fact]:
    return [Fact(loosened(value.type, keeps_rank), is_doubted=True) for value in node.outputs]


def _variable(node: Node) -> Hashable:
    handle = node.operands[0].made_by("VAR_HANDLE") if node.operands else None
    return handle and (handle.options["container"] or "", handle.options["shared_name"])
