"""What is known before a run: each tensor's shape, and the content of small integer tensors.

The two feed each other, since SHAPE turns a shape into content and RESHAPE turns it back.
Nothing here edits the graph, so a loop's body can be tried on a guess.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import numpy as np

from circlepass.ir import UNKNOWN, Array, Graph, Model, Node, TensorType, Value
from circlepass.ir.dims import Dim, is_open, open_dim
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.infer import RULES, infer, infer_node
from circlepass.ops.kernels import evaluate, moved
from circlepass.ops.table import (
    CONVOLUTIONS,
    COPIES,
    ELEMENTWISE,
    JOINS,
    POOLS,
    REDUCTIONS,
    RESIZES,
    ROWS,
    has_effects,
    position_of,
)

MAX_TRACKED = 64  # elements of a tensor whose content is followed
_TRACKED_TYPES = ("INT32", "INT64", "BOOL")
_MAX_INDICES = 4096  # in an operand whose content may decide a shape
_UNTOLD = open_dim("?")  # a number that only the run will tell; two of them need not be equal
# The data decides their sizes, whatever the file says.
_DATA_DEPENDENT = ("WHERE", "UNIQUE")
# The rank of their results does not depend on that of their data.
_OWN_RANK = POOLS | CONVOLUTIONS | RESIZES
_OWN_RANK |= {"RESHAPE", "TRANSPOSE", "SLICE", "TRANSPOSE_CONV", "SHAPE", "RANK"}


class Fact:
    """A value as analysis knows it. Where it knows no more than the graph, the Value serves."""

    def __init__(
        self,
        type: TensorType,
        array: Array | None = None,
        partial: Array | None = None,
        is_doubted: bool = False,
    ) -> None:
        self.type = type
        self.array = array  # the whole content
        self.partial = partial  # or a part of it, as objects of `Dim`
        # Its shape, or a size that it holds, may not be the file's. So no stated size counts that
        # follows from it.
        self.is_doubted = is_doubted


Known = Fact | Value


class Shapes:
    """Facts about one graph and, where `may_enter` allows, the graphs that it calls."""

    def __init__(
        self, graph: Graph | None = None, may_enter: Callable[[Graph], bool] = lambda _: False
    ) -> None:
        self.facts: dict[Graph, dict[Value, Fact]] = {}
        self.misfits: dict[Node, str] = {}  # the operators that cannot take their operands, and why
        self._may_enter = may_enter
        if graph is not None:
            self.visit(graph, graph.inputs)

    def visit(self, graph: Graph, given: Sequence[Known]) -> list[Known]:
        """What is known of the graph's outputs, given this of its inputs."""
        facts = {v: fact for v, fact in zip(graph.inputs, given) if isinstance(fact, Fact)}
        self.facts[graph] = self.follow(graph.nodes, facts)
        return [facts.get(value, value) for value in graph.outputs]

    def follow(self, nodes: Sequence[Node], facts: dict[Value, Fact]) -> dict[Value, Fact]:
        """Add to `facts` what follows for the results of the nodes."""
        for node in nodes:
            if node.outputs or node.subgraphs:
                self._follow(node, facts)
        return facts

    def sure_misfits(self) -> dict[Node, str]:
        """Without those in a branch, which may never run."""
        callers = (node for graph in self.facts for node in graph.nodes if node.op == "IF")
        branches = set(Model([graph for node in callers for graph in node.subgraphs]).graphs())
        return {node: text for node, text in self.misfits.items() if node.graph not in branches}

    def believed(self, node: Node, inputs: Sequence[Known | None]) -> list[Fact] | None:
        """What is left of the stated types of the results, if they are in doubt."""
        doubted = [each for each in inputs if each is not None and is_doubted(each)]
        if not doubted:
            return None
        keeps_rank = _has_own_rank(node) or not any(map(_lost_rank, node.inputs, inputs))
        keeps_rank &= not _lost_length(node, inputs)
        holds_size = node.op in ("SHAPE", "RANK") or any(each.type.is_static for each in doubted)
        return [Fact(loosened(v.type, keeps_rank), is_doubted=holds_size) for v in node.outputs]

    def settled(self, value: Value, found: TensorType) -> TensorType:
        """For a subclass that knows more of a value than follows from its operands."""
        return found

    def _follow(self, node: Node, facts: dict[Value, Fact]) -> None:
        inputs = [None if v is None else facts.get(v, v) for v in node.inputs]
        believed = self.believed(node, inputs)
        results = self._call(node, inputs) if node.subgraphs else self._inferred(node, inputs)
        is_stale = believed is None and _is_stale(node, facts, results)
        for position, value in enumerate(node.outputs):
            found = loosened(value.type) if is_stale else value.type
            found = believed[position].type if believed else found
            found = narrowed(found, results[position].type) if results else found
            found = self.settled(value, found)
            doubt = bool(results and is_doubted(results[position])) or (
                believed is not None and (believed[position].is_doubted or not found.is_static)
            )
            if (found != value.type or doubt) and not value.is_variable:
                facts[value] = Fact(found, is_doubted=doubt)
        if node.outputs and node.output.type.dtype in _TRACKED_TYPES:
            _track_content(node, inputs, facts)

    def _inferred(self, node: Node, inputs: Sequence[Known | None]) -> list[Fact] | None:
        if _has_own_rank(node) and node.op not in ("SHAPE", "RANK"):
            inputs = list(map(_with_any_rank, node.inputs, inputs))
        op = "ZEROS_LIKE" if node.op == "QUANTIZE" else node.op  # only the shape matters here
        if node.pinned or op not in RULES:
            return None
        try:
            results = _results(op, tuple(map(_Operand.of, inputs)), *node.options.items())
        except ValueError as error:
            self.misfits[node] = str(error)
            return None
        return results if results and len(results) == len(node.outputs) else None

    def _call(self, node: Node, inputs: Sequence[Known | None]) -> Sequence[Known] | None:
        operands = [each for each in inputs if each is not None][node.op == "IF" :]
        graphs = node.subgraphs
        givers = [node.options["body"]] if node.op == "WHILE" else graphs
        if not all(map(self._may_enter, graphs)):
            return None
        if (
            node.op not in ROWS
            or node.pinned
            or not all(len(g.inputs) == len(operands) for g in graphs)
            or not all(g and len(g.outputs) == len(node.outputs) for g in givers)
            or (node.op == "WHILE" and len(operands) != len(node.outputs))
        ):
            for graph in graphs if any(map(is_doubted, operands)) else ():
                self.visit(graph, [Fact(loosened(v.type), is_doubted=True) for v in graph.inputs])
            return None
        if node.op == "WHILE":
            return self._loop(node, operands)
        results = [self.visit(g, list(map(self._passed, g.inputs, operands))) for g in graphs]
        return [_either(each[0], each[-1]) for each in zip(*results)]

    def _loop(self, node: Node, operands: Sequence[Known]) -> list[Fact]:
        """Guess that each variable keeps its first shape, and give up what the body disproves."""
        body = node.options["body"]
        given = [
            self._passed(before, first if before is after else _either(first, first))
            for first, before, after in zip(operands, body.inputs, body.outputs)
        ]
        while True:
            carried = list(map(_either, given, self.visit(body, given)))
            if all(map(_says_the_same, carried, given)):
                break
            given = [a if _says_the_same(a, b) else b for a, b in zip(given, carried)]
        if cond := node.options["cond"]:
            self.visit(cond, [_shaped_as(v, fact) for v, fact in zip(cond.inputs, given)])
        return carried

    def _passed(self, parameter: Value, argument: Known) -> Fact:
        doubt, stated = is_doubted(argument), parameter.type
        stated = loosened(stated, argument.type.ranked or not stated.shape) if doubt else stated
        return Fact(narrowed(stated, argument.type), argument.array, is_doubted=doubt)


def has_one_caller(model: Model) -> Callable[[Graph], bool]:
    """Only such a graph may take on the shapes that its caller passes."""

    @cache
    def calls() -> Counter[Graph]:
        return Counter([*model.entries, *(g for each in model.graphs() for g in each.subgraphs)])

    return lambda graph: calls()[graph] == 1


def is_doubted(known: Known | None) -> bool:
    return isinstance(known, Fact) and known.is_doubted


def _lost_rank(value: Value | None, known: Known | None) -> bool:
    return bool(value and known and value.type.ranked and not known.type.ranked)


def _lost_length(node: Node, inputs: Sequence[Known | None]) -> bool:
    """The length of a shape operand is the rank of the result. A PACK's is its number of parts."""
    roles = ROWS[node.op].operands if node.op in ROWS else ()
    named = zip(roles, node.inputs, inputs)
    shapes = (k for role, v, k in named if role.startswith("shape") and v and not v.made_by("PACK"))
    return any(each and is_doubted(each) and not each.type.is_static for each in shapes)


def _has_own_rank(node: Node) -> bool:
    is_flat = node.op == "FULLY_CONNECTED" and not node.options["keep_num_dims"]
    return is_flat or node.op in _OWN_RANK


def _with_any_rank(value: Value | None, known: Known | None) -> Known | None:
    if value is None or not _lost_rank(value, known):
        return known
    return Fact(value.type._replace(shape=(UNKNOWN,) * max(value.type.rank, 1)))


def _is_stale(node: Node, facts: dict[Value, Fact], results: Sequence[Known] | None) -> bool:
    """Whether the stated shapes of the results may be wrong, as when an operand's was."""
    if node.pinned:
        return False
    if any(not _refines(facts[v].type, v.type) for v in node.inputs if v in facts):
        return True
    if node.op == "WHILE" and results:
        stated_inputs = (value.type for value in node.options["body"].inputs)
        return not all(map(_refines, (each.type for each in results), stated_inputs))
    return node.op in _DATA_DEPENDENT or (node.op == "IF" and _branches_differ(node))


def _branches_differ(node: Node) -> bool:
    """Then the shape that the file states for a result is that of one branch at best."""
    results = zip(*(branch.outputs for branch in node.subgraphs))
    return not all(each[0].type.admits_shape(each[-1].type) for each in results)


def _either(first: Known, second: Known) -> Fact:
    doubt = is_doubted(first) or is_doubted(second)
    return Fact(widened(first.type, second.type), is_doubted=doubt)


def _says_the_same(first: Fact, second: Fact) -> bool:
    return (first.type, first.is_doubted) == (second.type, second.is_doubted)


def _shaped_as(parameter: Value, fact: Fact) -> Fact:
    shaped = parameter.type._replace(shape=fact.type.shape, ranked=fact.type.ranked)
    return Fact(shaped, fact.array, is_doubted=fact.is_doubted)


def hides_open_sizes(graph: Graph) -> bool:
    """Whether only the inputs say what is open, as in a file that was edited by a script."""
    if all(value.type.is_static for value in graph.inputs):
        return False
    inner = (value for node in graph.nodes for value in node.outputs if not value.is_output)
    if any(value.type.unknown_dims for value in inner):
        return False
    readers = (user for value in graph.inputs if value.type.unknown_dims for user in value.users)
    results = (value.type for node in graph.nodes for value in node.outputs)
    has_static_data = any(t.is_static and t.dtype not in _TRACKED_TYPES for t in results)
    if has_static_data and any(user.op == "SHAPE" for user in readers):
        return True
    return any(
        found.unknown_dims and value.type.is_static
        for node in graph.nodes
        if all(v.producer is None or v.type.is_float for v in node.operands)
        for value, found in zip(node.outputs, infer_node(node) or ())
    )


class _Operand(NamedTuple):
    """All that decides the shapes of results, so that operators alike are inferred only once."""

    type: TensorType
    content: bytes | None
    symbols: tuple[Dim, ...] | None

    @staticmethod
    def of(known: Known | None) -> _Operand | None:
        if known is None:
            return None
        own = known.type
        is_index = own.dtype in _TRACKED_TYPES and own.quant is None
        array = known.array if is_index or own.shape in ((), (1,)) else None
        partial = known.partial if isinstance(known, Fact) else None
        return _Operand(
            own._replace(quant=None, sparsity=None) if own.quant or own.sparsity else own,
            None if array is None or array.size > _MAX_INDICES else array.tobytes(),
            None if partial is None else tuple(partial.flat),
        )

    def as_fact(self) -> Fact:
        dtype = NUMPY_DTYPES.get(self.type.dtype)
        array = None if self.content is None else np.frombuffer(self.content, dtype)
        return Fact(self.type, array, None if self.symbols is None else np.array(self.symbols))


@lru_cache(4096)
def _results(
    op: str, inputs: tuple[_Operand | None, ...], *options: tuple[str, object]
) -> list[Fact] | None:
    types = infer(op, [each and each.as_fact() for each in inputs], dict(options)) or ()
    return (
        list(map(Fact, types)) if all(min(t.shape, default=0) >= UNKNOWN for t in types) else None
    )


def narrowed(stated: TensorType, found: TensorType) -> TensorType:
    """All that either says of the shape. Where they clash, the runtime will do as `found` says."""
    if not found.ranked or (stated.ranked and stated.shape == found.shape):
        return stated
    if not stated.ranked or not stated.admits_shape(found):
        return stated._replace(shape=found.shape, ranked=True)
    return stated._replace(shape=tuple(map(max, stated.shape, found.shape)))


def widened(first: TensorType, second: TensorType) -> TensorType:
    """What holds for a tensor that may have either shape."""
    if not (first.ranked and second.ranked) or first.rank != second.rank:
        return first._replace(shape=(), ranked=False)
    dims = (a if a == b else UNKNOWN for a, b in zip(first.shape, second.shape))
    return first._replace(shape=tuple(dims))


def loosened(stated: TensorType, keeps_rank: bool = True) -> TensorType:
    if not keeps_rank:
        return stated._replace(shape=(), ranked=False)
    return stated._replace(shape=(UNKNOWN,) * stated.rank)


def _refines(found: TensorType, stated: TensorType) -> bool:
    return not stated.ranked or widened(stated, found) == stated


def _track_content(node: Node, inputs: Sequence[Known | None], facts: dict[Value, Fact]) -> None:
    types = [facts.get(value, value).type for value in node.outputs]
    if has_effects(node) or not all(0 < t.size <= MAX_TRACKED and t.quant is None for t in types):
        return
    contents = _contents(node, [each for each in inputs if each is not None]) or ()
    for value, found, content in zip(node.outputs, types, contents):
        if content.size == found.size:
            content = content.reshape(found.shape)
            if content.dtype == object and any(map(is_open, content.flat)):
                facts[value] = Fact(found, partial=content, is_doubted=is_doubted(facts.get(value)))
            else:
                facts[value] = Fact(found, content.astype(NUMPY_DTYPES[found.dtype]))


def _contents(node: Node, inputs: list[Known]) -> list[Array] | None:
    if node.op in ("SHAPE", "RANK"):
        x = inputs[0].type
        dims = [_UNTOLD if dim == UNKNOWN else dim for dim in x.shape]
        return [np.array(dims if node.op == "SHAPE" else x.rank, object)] if x.ranked else None
    if any(each.type.quant is not None or each.type.size > MAX_TRACKED for each in inputs):
        return None
    arrays = [each.array for each in inputs]
    if all(array is not None for array in arrays):
        return evaluate(node, arrays)
    if node.op in COPIES:
        is_join = node.op in JOINS
        for position in range(len(inputs)) if is_join else [position_of(node.op, "x")]:
            arrays[position] = _as_partial(inputs[position])
        return moved(node, arrays)
    return _computed(node, inputs) if node.op in ELEMENTWISE | REDUCTIONS else None


def _computed(node: Node, inputs: list[Known]) -> list[Array] | None:
    """Arithmetic, with an open number wherever one went in."""
    data = inputs[:1] if node.op in REDUCTIONS else inputs
    parts = [part for part in map(_as_partial, data) if part is not None]
    if len(parts) < len(data) or node.output.type.dtype == "BOOL":
        return None
    masks = [np.reshape(list(map(is_open, part.flat)), part.shape) for part in parts]
    dtypes = (NUMPY_DTYPES[each.type.dtype] for each in data)
    numbers = [np.where(mask, 1, x).astype(dtype) for mask, x, dtype in zip(masks, parts, dtypes)]
    axes = inputs[1].array if node.op in REDUCTIONS else None
    if node.op in REDUCTIONS and axes is None:
        return None
    results = evaluate(node, numbers if axes is None else [*numbers, axes])
    if results is None:
        return None
    mask: Array = reduce(np.logical_or, masks)
    if axes is not None and mask.ndim:
        mask = np.reshape(mask.any(tuple(set(axes.ravel() % mask.ndim))), results[0].shape)
    return [np.where(mask, np.array(_UNTOLD), results[0].astype(object))]


def _as_partial(known: Known) -> Array | None:
    if known.type.dtype not in ("INT32", "INT64") or not 0 <= known.type.size <= MAX_TRACKED:
        return None
    if known.array is not None:
        return known.array.astype(object)
    partial = known.partial if isinstance(known, Fact) else None
    return np.full(known.type.shape, _UNTOLD) if partial is None else partial
