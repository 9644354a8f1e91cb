"""Expressions whose inputs are all constant."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from circlepass.ir import Array, Graph, Node, TensorType, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.constants import real_values, stored_constant
from circlepass.ops.infer import infer_node
from circlepass.ops.kernels import KERNELS, evaluate
from circlepass.ops.quantization import Grid, grid_of, packed, stored_numbers
from circlepass.ops.rounding import folds_exactly
from circlepass.ops.sparse import densified
from circlepass.ops.table import (
    COPIES,
    LAYOUT,
    MOVES_DATA,
    SELECTS,
    SLICES,
    has_effects,
    position_of,
)
from circlepass.rewrite import Context, Declined, Operand, graph_pass, known, require
from circlepass.rewrite.inline import inlined, reapplied

_EXPANDERS = ("DEQUANTIZE", "DENSIFY")
_FOLDABLE = frozenset([*KERNELS, *_EXPANDERS, "QUANTIZE"])
_KEEP_SPECIALS = COPIES | SELECTS | {"FILL", "PAD", "PADV2", "NEG", "CAST", "SHAPE"}
_FEW_USERS = 64
# Of an expression that is computed at once.
MAX_OPERATORS = 256
MAX_INNER_BYTES = 1 << 28


@graph_pass()
def fold_constants(
    graph: Graph, ctx: Context, *, max_growth: int = 1024, expand_weights: bool = False
) -> None:
    """Compute expressions whose inputs are all constant, and take the branch of a constant IF.

    An expression stays if its result would add over `max_growth` bytes to the file, however large
    the tensors inside it are. Weights that are stored as fp16, quantised or sparse stay so, unless
    `expand_weights` is set.
    """
    candidates: dict[Node, None] = {}
    for node in graph.nodes:
        if _may_fold(node, candidates) and not has_effects(node):
            candidates[node] = None
    folding = _Folding(candidates, max_growth, expand_weights)
    for node in candidates:
        if node.graph is not None and _may_fold(node, folding.deferred):
            with ctx.attempt(node):
                if used := {v: term for v, term in folding.replacements(node).items() if v.uses}:
                    ctx.replace(node, used)


def _may_fold(node: Node, earlier: Container[Node | None]) -> bool:
    """Whether it reads only constants, and results of these operators."""
    if node.op == "IF":
        return bool(node.inputs) and node.input(0).is_constant
    if node.op == "ZEROS_LIKE":
        return node.output.type.is_static
    if node.op not in _FOLDABLE:
        return False
    for value in node.inputs:
        if value and value.producer not in earlier and not stored_constant(value).is_constant:
            return False
    return True


@dataclass
class _Folding:
    candidates: Container[Node]
    max_growth: int
    expand_weights: bool
    # Operators whose results are too large to store, though what is made of them may not be.
    # For each, the operators that compute it from constants, operands first.
    deferred: dict[Node | None, list[Node]] = field(default_factory=dict)
    # The results within the latest such expression. Keeping more would not bound the memory.
    computed: dict[Value, Value] = field(default_factory=dict)

    def replacements(self, node: Node) -> Mapping[Value, Operand]:
        if node.op == "IF":
            return dict(zip(node.outputs, _taken_branch(node)))
        if node.op in _EXPANDERS:
            is_allowed = self.expand_weights or node.input(0).type.size == 1
            require(is_allowed, "it would expand stored weights")
        elif node.op != "ZEROS_LIKE" and any(stored_constant(v) is not v for v in node.operands):
            return {node.output: self._rearranged_while_packed(node)}
        inner = [each for value in node.operands for each in self.deferred.get(value.producer, ())]
        nodes = list(dict.fromkeys([*inner, node]))
        dying = _read_only_by_last(nodes)
        freed = sum(self._bytes_freed(value) for each in dying for value in set(each.operands))
        if node.op not in _EXPANDERS and _bytes(node) - freed > self.max_growth:
            if len(nodes) < MAX_OPERATORS and sum(map(_bytes, nodes)) <= MAX_INNER_BYTES:
                self.deferred[node] = nodes
            raise Declined("the file would grow")
        # What a kernel might round otherwise is replaced too, so that the guard of the last bit
        # sees what reads it.
        rounding = [each for each in nodes[:-1] if not folds_exactly(each)]
        require(dying.issuperset(rounding), "a part of it that rounds has another user")
        found = self._evaluated(nodes)
        return {value: found[value] for each in (node, *rounding) for value in each.outputs}

    def _evaluated(self, nodes: list[Node]) -> dict[Value, Value]:
        """The results of the operators. The next expression may share the deferred ones."""
        results = {value for node in nodes for value in node.outputs}
        found = {value: held for value, held in self.computed.items() if value in results}
        for node in nodes:
            if node.output not in found:
                twin = node.clone((v and found.get(v, v) for v in node.inputs), node.outputs)
                try:
                    found.update(zip(node.outputs, folded(twin)))
                finally:
                    twin.inputs = []  # a node is a cycle, and the collector is paused
        if len(nodes) > 1:
            self.computed = found
        return found

    def _bytes_freed(self, value: Value) -> float:
        """One user's share of a constant, if all its users may fold and so let it go."""
        if value.data is None or len(value.uses) > _FEW_USERS:
            return 0
        users = value.users
        is_let_go = all(user in self.candidates or _may_fold(user, ()) for user in users)
        if is_let_go and len(users) > 1:  # else the first would fold, and the others keep it alive
            made = sum(_bytes_of(v.type) for user in users for v in user.outputs if self._is_end(v))
            is_let_go = made <= len(value.data) + self.max_growth * len(users)
        return len(value.data) / len(users) if is_let_go else 0

    def _is_end(self, value: Value) -> bool:
        """Whether it would be stored, and not only be a step of a longer expression."""
        return any(user not in self.candidates for user in value.users)

    def _rearranged_while_packed(self, node: Node) -> Operand:
        """Rearrange the numbers behind a DEQUANTIZE, which so stay as small as they were."""
        (result, *_), (x, *rest) = _result_types(node), node.operands
        stored, quant = stored_constant(x), stored_constant(x).type.quant
        require(node.op in LAYOUT | SLICES and stored is not x, "it would expand stored weights")
        if quant is not None and not quant.per_tensor:
            require(node.op == "TRANSPOSE" and quant.details is None, "it moves per-channel scales")
            quant = reapplied(node, stored, *rest).type.quant
        numbers = known(stored_numbers(stored), "an input is not a plain constant")
        (array,) = known(evaluate(node, [numbers, *map(_numbers, rest)]), "it is not valid")
        require(array.shape == result.shape, "its result does not have the stated shape")
        smaller = packed(array.astype(numbers.dtype), quant)
        freed = self._bytes_freed(stored) if len(x.uses) == 1 else 0
        require(len(smaller.data or ()) - freed <= self.max_growth, "the file would grow")
        return reapplied(known(x.producer, "it has no producer"), smaller)


def _read_only_by_last(nodes: list[Node]) -> set[Node]:
    """Those that go when the last is folded."""
    dying = {nodes[-1]}
    for node in reversed(nodes):
        if all(user in dying for value in node.outputs for user in value.users):
            dying.add(node)
    return dying


def folded(node: Node) -> list[Value]:
    """The results of an operator on constants, however large. Declines if they cannot be told."""
    types = _result_types(node)
    arrays = known(_computed(node, types), "it cannot be computed ahead of time")
    fits = all(array.shape == result.shape for array, result in zip(arrays, types))
    require(fits, "its result does not have the stated shape")
    return [Value.constant(array, quant=result.quant) for array, result in zip(arrays, types)]


def _result_types(node: Node) -> list[TensorType]:
    types = [value.type for value in node.outputs]
    if not all(result.is_static for result in types) and (inferred := infer_node(node)):
        types = [stated.with_shape(found.shape) for stated, found in zip(types, inferred)]
    require(all(result.is_static for result in types), "its size is not known")
    # A file cannot tell an empty constant from a tensor that nothing writes.
    require(all(result.size for result in types), "its result is empty")
    require(all(result.dtype in NUMPY_DTYPES for result in types), "its result is not numeric")
    return types


def _computed(node: Node, types: list[TensorType]) -> list[Array] | None:
    if node.op in (*_EXPANDERS, "QUANTIZE"):
        array = _converted(node, types[0])
        return None if array is None else [array.astype(NUMPY_DTYPES[types[0].dtype], copy=False)]
    scales = {value.type.quant for value in (*node.operands, *node.outputs)} - {None}
    if scales:
        require(node.op in COPIES and _keeps_scales(node), "it computes on quantised numbers")
    if node.op == "ZEROS_LIKE":
        return [np.zeros(types[0].shape, NUMPY_DTYPES[types[0].dtype])]
    arrays = [None if value is None else _numbers(value) for value in node.inputs]
    if node.op not in _KEEP_SPECIALS:
        # The builtin ADD clamps infinity where XNNPACK does not, and MAXIMUM may drop a NaN.
        is_finite = all(np.isfinite(array).all() for array in arrays if array is not None)
        require(is_finite, "runtimes differ in what they make of NaN and infinity")
    return evaluate(node, arrays)


def _numbers(value: Value) -> Array:
    return known(value.array, "an input is not a plain constant")


def _keeps_scales(node: Node) -> bool:
    data = [node.input(position_of(node.op, "x"))] if node.op in MOVES_DATA else node.operands
    quant = node.output.type.quant
    if node.op == "TRANSPOSE" and (inferred := infer_node(node)):
        return quant is not None and quant.details is None and inferred[0].quant == quant
    is_shared = all(value.type.quant == quant for value in (*data, *node.outputs))
    return quant is not None and quant.per_tensor and is_shared


def _converted(node: Node, result: TensorType) -> Array | None:
    x, grid = node.input(0), grid_of(result)
    if node.op == "DENSIFY":
        return densified(x)
    if node.op == "DEQUANTIZE":
        return real_values(x)
    return _quantized(_numbers(x), grid) if grid and x.type.dtype == "FLOAT32" else None


def _quantized(numbers: Array, grid: Grid) -> Array:
    """Kernels divide or multiply, and round a tie to even or outwards, even within one tensor."""
    scale = np.float32(grid.step)
    with np.errstate(all="ignore"):
        ways = [steps.astype(np.float64) for steps in (numbers / scale, numbers * (1 / scale))]
    require((np.abs(ways) < 2**30).all(), "it holds numbers that overflow the kernel's integers")
    first, *others = (
        grid.saturated(rounded)
        for steps in ways
        for rounded in (np.rint(steps), np.trunc(steps + np.copysign(0.5, steps)))
    )
    require(all((first == other).all() for other in others), "kernels round a tie differently")
    return np.asarray(first)


def _bytes(node: Node) -> float:
    return sum(map(_bytes_of, _result_types(node)))


def _bytes_of(tensor: TensorType) -> float:
    is_sized = tensor.is_static and tensor.dtype in NUMPY_DTYPES
    return tensor.size * NUMPY_DTYPES[tensor.dtype].itemsize if is_sized else math.inf


def _taken_branch(node: Node) -> list[Operand]:
    condition = _numbers(node.input(0))
    require(condition.size == 1, "its condition is not one value")
    branch = node.options["then_branch" if condition.item() else "else_branch"]
    require(branch and len(branch.outputs) == len(node.outputs), "it does not fit its branch")
    return inlined(branch, node.operands[1:])
