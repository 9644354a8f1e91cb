"""Limits that several targets have, and the tests that limits are made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import groupby, zip_longest

from circlepass.analysis.linear import Layer
from circlepass.errors import UsageError
from circlepass.formats.tensors import planned_shape
from circlepass.ir import UNKNOWN, Node, Value
from circlepass.ops.infer import infer
from circlepass.ops.options import is_circle_only
from circlepass.ops.releases import (
    Release,
    first_release,
    format_release,
    loads,
    missing_type,
    parse_release,
    type_release,
)
from circlepass.ops.table import COMPARISONS, PRODUCTS, VIEWS
from circlepass.ops.versions import lowest_version, needed_version, version_of
from circlepass.targets.replacers import EXPAND_WEIGHTS, UNROLL, replacers
from circlepass.targets.target import ANY, Limit

Test = Callable[[Node], bool]
_LOWER_RANK = "reduce_rank fc_to_rank2 decompose_pack unpack_to_split"


def max_rank(operators: str, rank: int) -> Limit:
    def applies(node: Node) -> bool:
        for value in node.inputs + node.outputs:  # no generator: the guards call this very often
            if value is not None and len(value.type.shape) > rank:
                return True
        return False

    return Limit(operators, applies, f"its rank is above {rank}", _LOWER_RANK)


def computed(*positions: int) -> Test:
    """Whether one of these operands is known only at run time."""
    return lambda node: any(
        (value := node.optional_input(position)) and not value.is_constant for position in positions
    )


def has_type(position: int, *dtypes: str) -> Test:
    return lambda node: bool((v := node.optional_input(position)) and v.type.dtype in dtypes)


def is_hybrid(node: Node) -> bool:
    """Whether it computes in float with quantised weights."""
    return node.output.type.is_float and any(value.type.is_quantized for value in node.operands)


def int32_indices(operators: str) -> Limit:
    is_other = has_type(1, "INT64", "INT16")
    return Limit(operators, is_other, "its indices are not int32", "narrow_indices")


def with_bias(operators: str) -> Limit:
    return Limit(operators, lambda node: not Layer(node).bias, "it has no bias", "add_zero_bias")


def _is_fancy_slice(node: Node) -> bool:
    masks = any(node.options[key] for key in ("ellipsis_mask", "new_axis_mask", "offset"))
    return masks or node.input(1).type.size != node.input(0).type.rank


def _outgrows_plan(node: Node) -> bool:
    """An open dimension does no harm where the shapes in the file fit together."""
    for value in node.outputs:
        if UNKNOWN in value.type.shape:
            return not node.subgraphs and _misfits(node)
    return False


def _misfits(node: Node) -> bool:
    if node.op in VIEWS:
        return math.prod(planned_shape(node.input(0))) != math.prod(planned_shape(node.output))
    stand_ins = [
        Value(value.type.with_shape(planned_shape(value)), data=value.data) if value else None
        for value in node.inputs
    ]
    try:
        types = infer(node.op, stand_ins, node.options)
    except ValueError:
        return True
    if types is None or not all(each.is_static for each in types):
        return node.op in ("SLICE", "STRIDED_SLICE", "WHERE", "UNIQUE", "RANGE")
    return [each.shape for each in types] != list(map(planned_shape, node.outputs))


def _why_float(node: Node) -> str:
    if node.op == "QUANTIZE" and node.input(0).producer is None:
        return "the NPU reads no floats (`circlepass io --integer-input` drops it)"
    if node.op == "DEQUANTIZE" and node.output.is_output:
        return "the NPU writes no floats (`circlepass io --integer-output` drops it)"
    return "the NPU has no floats"


NO_FLOATS = Limit(
    "QUANTIZE DEQUANTIZE",
    lambda node: node.input(0).type.is_float or node.output.type.is_float,
    _why_float,
    lambda node: "compute_in_int8" if node.op == "QUANTIZE" else "",
)
FIXED_SHAPES = Limit(
    ANY,
    _outgrows_plan,
    "the shape of its result is known only at run time (--batch and --input-shape pin inputs)",
    UNROLL,
)
EMBEDDED_CONSTANTS = Limit(
    ANY,
    lambda node: [v for v in node.inputs if v and v.data is not None and v.data.outside],
    "a constant of it is stored after the flatbuffer, where it would not be read",
    "embed_constants",
)
ONE_MATMUL_TYPE = Limit(
    "BATCH_MATMUL",
    lambda node: (node.input(0).type.dtype, node.input(1).type.dtype) == ("INT16", "INT8"),
    "it multiplies int16 by int8",
    "compute_in_float",
)
NO_CIRCLE_OPERATORS = Limit(
    ANY, lambda node: is_circle_only(node.op), "only Circle has it", "decompose_circle_ops"
)
DENSE_WEIGHTS = Limit(
    "FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D",
    lambda node: node.input(1).type.sparsity,
    "its weights are sparse",
    "expand_sparse_weights",
)
NO_HYBRIDS = Limit(
    "FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV BATCH_MATMUL SVDF "
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    is_hybrid,
    "it has quantised weights and float inputs",
    "expand_quantized_weights",
)
ONE_DEQUANTIZE_SCALE = Limit(
    "DEQUANTIZE",
    lambda node: node.input(0).type.has_many_scales,
    "the kernel reads one scale, not one per channel",
    "expand_quantized_weights",
)
PLAIN_STRIDED_SLICE = Limit(
    "STRIDED_SLICE",
    _is_fancy_slice,
    "it has an ellipsis, a new axis, an offset or too few indices",
    "gather_to_slice",
)
PLAIN_LSTM = Limit(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    lambda node: (
        node.optional_input(1) is None
        or any(map(node.optional_input, (9, 10, 11, 16, 17, 20, 21, 22, 23)))
    ),
    "it has coupled gates, peepholes, a projection or normalisation",
)


def _broadcasts_above(operators: str, rank: int) -> Limit:
    def applies(node: Node) -> bool:
        if node.output.type.rank <= rank:
            return False
        changes = _broadcast_runs(node)
        return changes > 1 if node.op in ("ADD", "MUL") else changes > 0  # those have a fast path

    return Limit(operators, applies, f"it broadcasts above rank {rank}", "reduce_rank")


def _broadcast_runs(node: Node) -> int:
    """How many runs of neighbouring axes it broadcasts, counting differing ranks as one."""
    shapes = {value.shape for value in node.operands}
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    stretched = [tuple(dim == 1 for dim in dims) for dims in columns if set(dims) != {1}]
    return max(sum(any(run) for run, _ in groupby(stretched)), len(shapes) > 1)


_OLD_BROADCASTS = "MUL SQUARED_DIFFERENCE POW FLOOR_DIV FLOOR_MOD " + " ".join(sorted(COMPARISONS))
# What no operator version records, and the first release that is known to have it.
_UNVERSIONED = [
    (EMBEDDED_CONSTANTS, (2, 14)),
    (ONE_MATMUL_TYPE, (2, 15)),
    (_broadcasts_above("ADD SELECT_V2", 4), (2, 14)),
    (_broadcasts_above(_OLD_BROADCASTS, 4), (2, 22)),
    (_broadcasts_above("SUB DIV MAXIMUM MINIMUM SELECT_V2", 5), (2, 22)),
    (max_rank("SLICE STRIDED_SLICE", 5), (2, 22)),
]
# What raises a version, and so the passes that may lower it.
_LOWER_VERSION = (
    f"{EXPAND_WEIGHTS} fc_to_rank2 add_zero_bias decompose_activation decompose_bias "
    "decompose_grouped_conv gather_to_slice narrow_indices reduce_rank"
)


def release_limits(text: str) -> list[Limit]:
    """The limits of one TFLite release, such as "2.8"."""
    try:
        newest = parse_release(text)
    except ValueError:
        raise UsageError(f"--max-runtime: '{text}' is no TFLite release such as 2.8") from None
    newest = (1, 13, 1) if newest == (1, 13, 0) else newest  # the first of its line to be published

    def is_too_new(op: str, version: int) -> bool:
        return not is_circle_only(op) and not loads(newest, op, version)

    def real_version(node: Node) -> int:
        """A file may state less than its operator needs."""
        return max(version_of(node), needed_version(node))

    def version_reason(node: Node) -> str:
        version = real_version(node)
        return f"its version {version} needs {_named(first_release(node.op, version))}"

    def type_reason(node: Node) -> str:
        dtype = missing_type(newest, node) or ""
        return f"its type {dtype.lower()} needs {_named(type_release(dtype))}"

    return [
        *(limit for limit, first in _UNVERSIONED if newest < first),
        Limit(ANY, lambda n: is_too_new(n.op, lowest_version(n)), version_reason, _older_forms),
        Limit(ANY, lambda n: missing_type(newest, n), type_reason, _version_passes),
        Limit(ANY, lambda n: is_too_new(n.op, version_of(n)), version_reason, "lower_versions"),
    ]


def max_versions(newest: Mapping[int, str]) -> list[Limit]:
    """For each version, the operators of which it is the newest that a target takes."""

    def above(version: int, operators: str) -> list[Limit]:
        reason = f"its version is above {version}"
        return [
            Limit(operators, lambda node: lowest_version(node) > version, reason, _version_passes),
            Limit(operators, lambda node: version_of(node) > version, reason, "lower_versions"),
        ]

    return [limit for row in newest.items() for limit in above(*row)]


def _named(release: Release | None) -> str:
    return f"TFLite {format_release(release)}" if release else "a newer TFLite"


def _older_forms(node: Node) -> str:
    """Dynamic-range weights are expanded last, since they then take four times the room."""
    is_dynamic_range = node.op in PRODUCTS and is_hybrid(node)
    small = "lower_hybrids fc_to_rank2 add_zero_bias dequantize_weights "
    return small * is_dynamic_range + _version_passes(node)


def _version_passes(node: Node) -> str:
    return " ".join([_LOWER_VERSION, *replacers(node)])
