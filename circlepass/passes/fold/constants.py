"""Operators whose inputs are all constant."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Graph, Node, TensorType, Value
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ops.constants import real_values
from circlepass.ops.infer import infer_node
from circlepass.ops.kernels import KERNELS, evaluate
from circlepass.ops.sparse import densified, packed_constant
from circlepass.ops.table import MOVES_DATA, VIEWS, has_effects, position_of
from circlepass.rewrite import Context, Operand, graph_pass, known, require
from circlepass.rewrite.inline import inlined, reapplied

_EXPANDERS = ("DEQUANTIZE", "DENSIFY")
_FOLDABLE = frozenset([*KERNELS, *_EXPANDERS, "QUANTIZE"])
_COPIES = MOVES_DATA | {"CONCATENATION", "PACK"}
_KEEP_SPECIALS = _COPIES | {"FILL", "PAD", "PADV2", "SELECT", "SELECT_V2", "NEG", "CAST", "SHAPE"}
_REARRANGEMENTS = VIEWS | {"TRANSPOSE", "SLICE", "STRIDED_SLICE"}
_FEW_USERS = 64


@graph_pass()
def fold_constants(
    graph: Graph, ctx: Context, *, max_growth: int = 1024, expand_weights: bool = False
) -> None:
    """Compute operators whose inputs are all constant, and take the branch of a constant IF.

    An operator stays if its results would add over `max_growth` bytes to the file. Weights that
    are stored as fp16, quantised or sparse stay so, unless `expand_weights` is set.
    """
    for node in graph.nodes:
        if node.graph is None or not _may_fold(node) or has_effects(node):
            continue
        with ctx.attempt(node):
            results = _replacements(node, max_growth, expand_weights)
            used = {v: term for v, term in zip(node.outputs, results, strict=True) if v.uses}
            if used:
                ctx.replace(node, used)


def _may_fold(node: Node) -> bool:
    if node.op == "IF":
        return bool(node.inputs) and node.input(0).is_constant
    if node.op == "ZEROS_LIKE":
        return node.output.type.is_static
    if node.op not in _FOLDABLE:
        return False
    for value in node.inputs:
        if value is not None and not value.is_constant and packed_constant(value) is None:
            return False
    return True


def _replacements(node: Node, max_growth: int, expand_weights: bool) -> list[Operand]:
    if node.op == "IF":
        return _taken_branch(node)
    is_expansion = node.op in _EXPANDERS
    if is_expansion:
        require(expand_weights or node.input(0).type.size == 1, "it would expand stored weights")
    types = _result_types(node)
    if node.op != "ZEROS_LIKE" and not all(value.is_constant for value in node.operands):
        return [_rearranged_while_packed(node, types[0], max_growth)]
    growth = sum(map(_bytes, types)) - sum(map(_bytes_freed, set(node.operands)))
    require(is_expansion or growth <= max_growth, "the file would grow")
    return list(folded(node))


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
        require(node.op in _COPIES and _keeps_scales(node), "it computes on quantised numbers")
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
    x, quant = node.input(0), result.quant
    if node.op == "DENSIFY":
        return densified(x)
    if node.op == "DEQUANTIZE":
        return real_values(x)
    if x.type.dtype != "FLOAT32" or quant is None or not quant.per_tensor or quant.scale[0] <= 0:
        return None
    require(not result.is_float, "its result is no integer")
    return _quantized(_numbers(x), np.float32(quant.scale[0]), quant.zero_point[0], result.dtype)


def _quantized(numbers: Array, scale: np.float32, zero_point: int, dtype: str) -> Array:
    """Kernels divide or multiply, and round a tie to even or outwards, even within one tensor."""
    with np.errstate(all="ignore"):
        ways = [steps.astype(np.float64) for steps in (numbers / scale, numbers * (1 / scale))]
    require((np.abs(ways) < 2**30).all(), "it holds numbers that overflow the kernel's integers")
    limits = np.iinfo(NUMPY_DTYPES[dtype])
    first, *others = (
        np.clip(rounded + zero_point, limits.min, limits.max)
        for steps in ways
        for rounded in (np.rint(steps), np.trunc(steps + np.copysign(0.5, steps)))
    )
    require(all((first == other).all() for other in others), "kernels round a tie differently")
    return np.asarray(first)


def _rearranged_while_packed(node: Node, result: TensorType, max_growth: int) -> Operand:
    """Rearrange the numbers behind a DEQUANTIZE, which so stay as small as they were."""
    require(node.op in _REARRANGEMENTS, "it would expand stored weights")
    x, *rest = node.operands
    stored = known(packed_constant(x), "it would expand stored weights")
    quant = stored.type.quant
    if quant is not None and not quant.per_tensor:
        require(node.op == "TRANSPOSE" and quant.details is None, "it moves per-channel scales")
        quant = reapplied(node, stored, *rest).type.quant
    (array,) = known(evaluate(node, [_numbers(stored), *map(_numbers, rest)]), "it is not valid")
    require(array.shape == result.shape, "its result does not have the stated shape")
    smaller = Value.constant(array.astype(_numbers(stored).dtype), quant=quant)
    freed = _bytes_freed(stored) if len(x.uses) == 1 else 0
    require(_bytes(smaller.type) - freed <= max_growth, "the file would grow")
    return reapplied(known(x.producer, "it has no producer"), smaller)


def _bytes(tensor: TensorType) -> int:
    return tensor.size * NUMPY_DTYPES[tensor.dtype].itemsize


def _bytes_freed(value: Value) -> float:
    """One user's share of a constant, if all its users will fold and so let it go."""
    if value.data is None or len(value.uses) > _FEW_USERS:
        return 0
    users = value.users
    return len(value.data) / len(users) if all(map(_may_fold, users)) else 0


def _taken_branch(node: Node) -> list[Operand]:
    condition = _numbers(node.input(0))
    require(condition.size == 1, "its condition is not one value")
    branch = node.options["then_branch" if condition.item() else "else_branch"]
    require(branch and len(branch.outputs) == len(node.outputs), "it does not fit its branch")
    return inlined(branch, node.operands[1:])
