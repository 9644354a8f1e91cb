"""Custom and Flex operators as builtins."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from circlepass.ir import Graph, Node, Value
from circlepass.ir.walk import upstream
from circlepass.ops import mediapipe
from circlepass.ops.constants import ints
from circlepass.ops.table import COPIES
from circlepass.ops.tensorflow.attributes import tensorflow_attributes, tensorflow_name
from circlepass.ops.tensorflow.definitions import is_complex, is_odd_transform, name_of
from circlepass.passes.fold.shapes import retype
from circlepass.passes.legalize import custom_windows as windows
from circlepass.passes.legalize.activations import normal_logit
from circlepass.passes.legalize.einsum import einsum
from circlepass.passes.legalize.regions import unchecked
from circlepass.rewrite import Context, Operand, graph_pass, known, op, require
from circlepass.rewrite.build import copy_of
from circlepass.rewrite.terms import Apply

Attributes = Mapping[str, Any]
Resolver = Callable[[Node, Attributes], list[Operand]]

FLOAT = ("FLOAT32",)
NARROW = ("FLOAT32", "INT32")
NUMBERS = ("FLOAT32", "INT32", "INT64")
ANY = (*NUMBERS, "BOOL")
_REAL_TRANSFORMS = {"RFFT", "RFFT2D"}
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class Builtin(NamedTuple):
    """A converter often keeps an operator because the kernel lacks its type or its rank."""

    resolve: Resolver
    operands: int | None  # None: any number
    dtypes: tuple[str, ...] = FLOAT  # of the first operand
    max_rank: int = 5


def _plain(name: str, *options: str, indices: int = 0) -> Resolver:
    """The builtin on the same operands, with these attributes as its options.

    The last `indices` operands say where, and kernels want those as int32.
    """

    def resolve(node: Node, attributes: Attributes) -> list[Operand]:
        data = len(node.inputs) - indices
        operands = [*node.operands[:data], *map(_int32, node.operands[data:])]
        return [op(name)(*operands, **{key: attributes.get(key) or 0 for key in options})]

    return resolve


def _int32(value: Value) -> Operand:
    if value.type.dtype == "INT32":
        return value
    require(value.type.dtype == "INT64", "an index is not an integer")
    if value.array is None:
        return op.CAST(value, out_data_type="INT32")
    return value.array.clip(-(2**31), 2**31 - 1)  # an open end is stored as the largest number


def _add(node: Node, _: Attributes) -> list[Operand]:
    """ADD broadcasts, so it needs no BroadcastTo up to the shape of its other operand."""
    x, y = node.operands
    for full, other in ((x, y), (y, x)):
        source = other.producer
        is_broadcast = source and (
            source.op == "BROADCAST_TO" or tensorflow_name(source) == "BroadcastTo"
        )
        if source and is_broadcast and full.type.is_static and full.type == other.type:
            return [full + source.input(0)]
    return [x + y]


def _batch_matmul(node: Node, attributes: Attributes) -> list[Operand]:
    flags = {key: bool(attributes.get(key)) for key in ("adj_x", "adj_y")}
    return [op.BATCH_MATMUL(*node.operands, **flags)]


def _matmul(node: Node, attributes: Attributes) -> list[Operand]:
    x, y = node.operands
    require(x.type.rank == y.type.rank == 2, "its operands are not matrices")
    left = op.TRANSPOSE(x, [1, 0]) if attributes.get("transpose_a") else x
    weights: Operand = y
    if not attributes.get("transpose_b"):
        weights = op.TRANSPOSE(y, [1, 0]) if y.array is None else y.array.T
    return [op.FULLY_CONNECTED(left, weights, None)]


def _split_v(node: Node, _: Attributes) -> list[Operand]:
    x, sizes, axis = node.operands
    known(ints(axis), "its axis is computed at run time")
    split = op.SPLIT_V(x, _int32(sizes), _int32(axis), num_splits=len(node.outputs))
    return list(split.typed(*(value.type for value in node.outputs)).results())


def _bias_add(node: Node, attributes: Attributes) -> list[Operand]:
    require(attributes.get("data_format", "NHWC") == "NHWC", "its channels are not last")
    return [op.ADD(*node.operands)]


def _identity(node: Node, _: Attributes) -> list[Operand]:
    x = node.input(0)
    return [copy_of(x, x.type) if node.output.is_output else x]


def _floor_div(node: Node, _: Attributes) -> list[Operand]:
    """The builtin fails on a divisor of zero, where TensorFlow's floats give infinity."""
    x, y = node.operands
    return [op.FLOOR(x / y) if x.type.is_float else op.FLOOR_DIV(x, y)]


def _erf(node: Node, _: Attributes) -> list[Operand]:
    return [op.TANH(normal_logit(node.input(0) * math.sqrt(2)) * 0.5)]


def _erfc(node: Node, _: Attributes) -> list[Operand]:
    return [op.LOGISTIC(normal_logit(node.input(0) * -math.sqrt(2))) * 2]


def _angle(node: Node, _: Attributes) -> list[Operand]:
    """RFFT2D gives a real bin the imaginary part -0, and TensorFlow +0: that turns pi into -pi."""
    z = node.input(0)
    real = op.REAL(z)
    imaginary: Operand = op.IMAG(z)
    steps = {name_of(v.producer) for v in upstream([z], is_complex) if is_complex(v) and v.producer}
    if steps & _REAL_TRANSFORMS:
        require(steps <= _REAL_TRANSFORMS | COPIES, "its sign at pi rests on complex arithmetic")
        size = op.ABS(imaginary)
        imaginary = (imaginary + size) - size  # exact, and a zero loses its sign
    return [op.ATAN2(imaginary, real).typed(real.type)]


def _concat(node: Node, _: Attributes) -> list[Operand]:
    (axis,) = known(ints(node.operands[-1]), "its axis is computed at run time")
    return [op.CONCATENATION(*node.operands[:-1], axis=axis)]


def _gather(node: Node, attributes: Attributes) -> list[Operand]:
    (axis,) = known(ints(node.input(2)), "its axis is computed at run time")
    shared = attributes.get("batch_dims") or 0
    return [op.GATHER(node.input(0), _int32(node.input(1)), axis=axis, batch_dims=shared)]


def _pad(node: Node, _: Attributes) -> list[Operand]:
    return [op.PADV2(node.input(0), _int32(node.input(1)), node.input(2))]


def _select(node: Node, _: Attributes) -> list[Operand]:
    dtype = node.output.type.dtype
    require(dtype in NUMBERS, f"the builtin does not take {dtype.lower()}")
    return [op.SELECT_V2(*node.operands)]


def _rfft(node: Node, _: Attributes) -> list[Operand]:
    x, sizes = node.input(0), known(ints(node.input(1)), "its length is computed at run time")
    require(not is_odd_transform(node), "its length is no power of 2")
    if len(sizes) == 2:
        return [op.RFFT2D(x, list(sizes))]
    row = op.RFFT2D(op.EXPAND_DIMS(x, x.type.rank - 1), [1, *sizes])
    return [op.SQUEEZE(row, squeeze_dims=[x.type.rank - 1])]


def _table(names: str, *limits: Any, indices: int = 0) -> dict[str, Builtin]:
    """From "TensorFlowName:BUILTIN:option:option", where the builtin is by default in capitals."""
    rows = {}
    for entry in names.split():
        name, *rest = entry.split(":")
        builtin, *options = rest or [name.upper()]
        rows[name] = Builtin(_plain(builtin, *options, indices=indices), *limits)
    return rows


BUILTINS: dict[str, Builtin] = {
    **_table(
        "Abs Ceil Cos Elu Exp Floor Log Neg Relu Relu6 Round Rsqrt Sigmoid:LOGISTIC Sin Sqrt "
        "Square Tanh",
        1,
        FLOAT,
        6,
    ),
    **dict.fromkeys(["Add", "AddV2"], Builtin(_add, 2, NUMBERS, 6)),
    "BiasAdd": Builtin(_bias_add, 2, NUMBERS, 6),
    **_table("Sub Mul Maximum Minimum", 2, NUMBERS),
    **_table("RealDiv:DIV Div", 2),
    **_table("Pow SquaredDifference:SQUARED_DIFFERENCE", 2, FLOAT, 4),
    **_table("FloorMod:FLOOR_MOD", 2, NARROW, 4),
    "FloorDiv": Builtin(_floor_div, 2, NARROW, 4),
    **_table(
        "Equal NotEqual:NOT_EQUAL Less LessEqual:LESS_EQUAL Greater GreaterEqual:GREATER_EQUAL",
        2,
        NUMBERS,
        4,
    ),
    **_table(
        "Sum:SUM:keep_dims Max:REDUCE_MAX:keep_dims Min:REDUCE_MIN:keep_dims "
        "Cumsum:CUMSUM:exclusive:reverse",
        2,
        NUMBERS,
        indices=1,
    ),
    **_table("Mean:MEAN:keep_dims", 2, indices=1),
    **_table("Reshape Transpose", 2, ANY, 8, indices=1),
    **_table("BroadcastTo:BROADCAST_TO", 2, ANY, 6, indices=1),
    **_table("ComplexAbs:COMPLEX_ABS Real Imag", 1, ("COMPLEX64",), 6),
    **dict.fromkeys(sorted(_REAL_TRANSFORMS), Builtin(_rfft, 2)),
    "Angle": Builtin(_angle, 1, ("COMPLEX64",), 6),
    "Erf": Builtin(_erf, 1),
    "Erfc": Builtin(_erfc, 1),
    "ConcatV2": Builtin(_concat, None, ANY, 6),
    **dict.fromkeys(["Conv2D", "DepthwiseConv2dNative"], Builtin(windows.convolution, 2)),
    **_table("Slice", 3, ANY, indices=2),
    **_table(f"StridedSlice:STRIDED_SLICE:{':'.join(_MASKS)}", 4, ANY, indices=3),
    **_table("Tile ExpandDims:EXPAND_DIMS", 2, ANY, indices=1),
    **_table("Pad", 2, NUMBERS, indices=1),
    "PadV2": Builtin(_pad, 3, NUMBERS),
    **_table("Pack:PACK:axis", None, NUMBERS),
    "GatherV2": Builtin(_gather, 3, ANY),
    "SelectV2": Builtin(_select, 3, ("BOOL",)),
    **_table("Softmax", 1, FLOAT, 4),
    **dict.fromkeys(["Identity", "StopGradient"], Builtin(_identity, 1, ANY, 6)),
    "SplitV": Builtin(_split_v, 3, NUMBERS),
    "MatMul": Builtin(_matmul, 2),
    **dict.fromkeys(["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], Builtin(_batch_matmul, 2)),
    "Einsum": Builtin(
        lambda node, given: [einsum(given["equation"], node.operands)], None, FLOAT, 6
    ),
    "MaxPoolWithArgmax": Builtin(windows.max_pool_with_argmax, 1),
    mediapipe.MAX_POOL: Builtin(windows.mediapipe_max_pool, 1),
    mediapipe.TRANSPOSE_CONV: Builtin(windows.mediapipe_transpose_conv, 3),
}


@graph_pass()
def resolve_custom_ops(graph: Graph, ctx: Context) -> None:
    """Replace custom and Flex operators with builtins that compute the same.

    It knows TensorFlow's arithmetic, comparisons, reductions, slices, matrix products and
    convolutions, Einsum, Erf, RFFT and MaxPoolWithArgmax, and MediaPipe's three operators.
    """
    for node in graph.nodes:
        if node.op == "CUSTOM" and node.graph is not None:
            with ctx.attempt(node):
                _resolve(graph, node, ctx)


def _resolve(graph: Graph, node: Node, ctx: Context) -> None:
    found = zip(node.outputs, builtin_results(node))
    results = {value: term for value, term in found if term is not None}
    erased = windows.unpoolings(node)
    results |= {each.output: windows.unpooled(each, node, results) for each in erased}
    # Of a custom operator that the new ones no longer read, the result was all that mattered.
    sources = [v.producer for v in node.operands if v.producer is not None]
    erased += [each for each in sources if tensorflow_name(each) in BUILTINS]
    ctx.replace(node, results, erased)
    for value, term in results.items():
        if not value.type.ranked and value.producer is not None and isinstance(term, Apply):
            retype(graph, value, term.type, ctx)


def builtin_results(node: Node) -> list[Operand]:
    name = tensorflow_name(node)
    builtin = known(BUILTINS.get(name), _why_unknown(node))
    _check_limits(node, builtin)
    with unchecked(name):
        attributes = mediapipe.window_options(node.options) or tensorflow_attributes(node)
        results = builtin.resolve(node, known(attributes, "its attributes cannot be read"))
        for term in results:
            if isinstance(term, Apply):
                term.inferred_types()
    require(len(results) == len(node.outputs), f"its results do not fit {name}")
    return results


def _why_unknown(node: Node) -> str:
    dtypes = {value.type.dtype for value in (*node.operands, *node.outputs)}
    for dtype, what in (("COMPLEX64", "complex tensors"), ("VARIANT", "tensor list")):
        if dtype in dtypes:
            return f"it can go only together with the other operators on its {what}"
    return "no builtin is known to match it"


def _check_limits(node: Node, builtin: Builtin) -> None:
    require(not node.pinned, "the file says more about it than circlepass understands")
    is_whole = node.inputs and node.outputs and None not in node.inputs
    require(is_whole and builtin.operands in (None, len(node.inputs)), "it has other operands")
    dtype = node.input(0).type.dtype
    require(dtype in builtin.dtypes, f"the builtin does not take {dtype.lower()}")
    for value in node.operands:
        require(value.type.ranked, "an operand has an unknown rank")
        require(value.type.sparsity is None, "an operand is sparse")
    for value in (*node.operands, *node.outputs):
        require(value.type.quant is None, "it is quantised")
        require(value.type.rank <= builtin.max_rank, f"it has over {builtin.max_rank} axes")
