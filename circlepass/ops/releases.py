"""The first TFLite release that loads each version of each operator, and each tensor type."""

from __future__ import annotations

from circlepass.ir import Model, Node
from circlepass.ops.versions import version_of

Release = tuple[int, ...]

# The releases for versions 1, 2, 3... of the operators. "-" is a version that never shipped.
_ROWS = {
    "1.5": "RESHAPE EMBEDDING_LOOKUP_SPARSE HASHTABLE_LOOKUP L2_POOL_2D "
    "LOCAL_RESPONSE_NORMALIZATION SKIP_GRAM LSH_PROJECTION RELU_N1_TO_1",
    "1.5 1.10": "FAKE_QUANT",
    "1.5 1.14": "L2_NORMALIZATION SPACE_TO_DEPTH",
    "1.5 1.14 2.3": "AVERAGE_POOL_2D MAX_POOL_2D RNN",
    "1.5 1.14 2.5": "RELU6",
    "1.5 2.1 2.5": "RELU",
    "1.5 1.14 2.2 2.3": "SVDF",
    "1.5 1.14 2.3 2.23": "SOFTMAX",
    "1.5 1.14 1.14 2.3 2.23": "SPLIT",
    "1.5 1.14 2.4 2.6 2.13 2.23": "ADD",
    "1.5 1.14 2.4 2.6 2.20 2.23": "PAD",
    "1.5 1.12 1.14 2.2 2.3 2.3 2.11": "DEPTHWISE_CONV_2D",
    "1.5 1.14 2.3 2.14 2.21 2.23 2.23": "CONCATENATION",
    "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15": "CONV_2D",
    "1.5 1.14 1.15 2.3 2.6 2.11 2.13 2.23": "MUL",
    "1.5 2.7 2.8 2.9 2.12 2.15 2.17 2.21 2.23": "CAST",
    "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21": "FULLY_CONNECTED",
    "1.6 2.3": "DIV",
    "1.6 2.5": "SQUEEZE",
    "1.6 1.14 2.4": "MEAN",
    "1.6 1.14 2.3 2.12": "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
    "1.6 1.14 2.3 2.4 2.4": "SUB",
    "1.6 1.14 1.15 2.4 2.5 2.13 2.15 2.23": "GATHER",
    "1.6 1.14 2.1 2.2 2.5 2.6 2.14 2.14": "STRIDED_SLICE",
    "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4 2.22 2.23": "TRANSPOSE",
    "1.7 2.12": "EXP",
    "1.7 1.14 2.13": "TOPK_V2",
    "1.7 1.10 1.14 2.3": "LSTM",
    "1.7 1.14 2.2 2.5": "RESIZE_BILINEAR",
    "1.8": "PRELU",
    "1.9": "FLOOR NEG",
    "1.9 2.23": "SIN",
    "1.9 1.14 1.15": "SPARSE_TO_DENSE",
    "1.9 1.14 2.9": "ARG_MAX ARG_MIN",
    "1.9 2.2 2.3 2.13 2.15": "TRANSPOSE_CONV",
    "1.9 1.14 2.4 2.6 2.20 2.23": "PADV2",
    "1.10": "EXPAND_DIMS SHAPE POW",
    "1.10 1.15": "SUM",
    "1.10 2.21": "SQRT",
    "1.10 2.5 2.15": "RSQRT",
    "1.10.1 2.2 2.8": "TILE",
    "1.11": "REDUCE_ANY ONE_HOT LOGICAL_OR LOGICAL_AND LOGICAL_NOT",
    "1.11 2.6": "REDUCE_PROD",
    "1.11 1.14 2.5": "REDUCE_MAX REDUCE_MIN",
    "1.11 1.14 2.3 2.13 2.23": "PACK",
    "1.11 1.14 2.2 2.3 2.22 2.23": "UNPACK",
    "1.12": "SQUARE ZEROS_LIKE",
    "1.13 2.13": "FLOOR_MOD",
    "1.13 2.14": "RANGE",
    "1.13 1.14 1.14 2.18 2.21": "EMBEDDING_LOOKUP",
    "1.13 2.3 2.5 2.12 2.23": "FILL",
    "1.13 2.4 2.5 2.6 2.12": "ABS",
    "1.13.1 2.3": "LEAKY_RELU",
    "1.13.1 2.5": "SQUARED_DIFFERENCE",
    "1.13.1 2.3 2.12": "MIRROR_PAD",
    "1.13.1 2.3 2.23": "SPLIT_V",
    "1.13.1 1.14 2.3 2.4": "RESIZE_NEAREST_NEIGHBOR",
    "1.13.1 1.14 2.3 2.12": "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "1.13.1 1.14 1.15 2.2 2.7 2.18 2.21 2.22 2.23": "DEQUANTIZE",
    "1.14": "ADD_N UNIQUE REVERSE_SEQUENCE CEIL MATRIX_DIAG MATRIX_SET_DIAG ELU ROUND RANK",
    "1.14 1.14": "LOG_SOFTMAX GREATER LESS_EQUAL",
    "1.14 2.8": "WHERE",
    "1.14 2.15": "LOG",
    "1.14 2.23": "COS",
    "1.14 1.14 1.14": "BIDIRECTIONAL_SEQUENCE_LSTM",
    "1.14 1.14 2.3": "TANH LOGISTIC BIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_RNN",
    "1.14 1.14 2.13": "GREATER_EQUAL LESS FLOOR_DIV",
    "1.14 1.14 2.3 2.3": "MAXIMUM MINIMUM",
    "1.14 1.14 2.3 2.21": "NOT_EQUAL",
    "1.14 1.14 2.12 2.12": "SELECT",
    "1.14 2.2 2.5 2.23": "REVERSE_V2",
    "1.14 1.14 2.3 2.13 2.21": "EQUAL",
    "1.14 1.15 2.7 2.21 2.21 2.21": "QUANTIZE",
    "1.14 2.3 2.5 2.13 2.16 2.23": "GATHER_ND",
    "1.14 1.14 1.14 2.4 2.5 2.14 2.21 2.23": "SLICE",
    "1.15": "IF WHILE HARD_SWISH",
    "2.1": "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND",
    "2.1 2.5": "DEPTH_TO_SPACE",
    "2.2": "DENSIFY SEGMENT_SUM",
    "2.2 2.12": "SELECT_V2",
    "2.3 2.3 2.4 2.5": "BATCH_MATMUL",
    "2.4": "CUMSUM",
    "2.5": "CALL_ONCE RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND "
    "HASHTABLE_IMPORT HASHTABLE_SIZE",
    "- 2.5 2.5 2.23": "BROADCAST_TO",
    "2.6": "REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS",
    "2.8": "RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL",
    "2.9 2.9 2.23": "GELU",
    "2.9 2.17 2.19 2.20 2.21 2.22": "DYNAMIC_UPDATE_SLICE",
    "2.10": "RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2",
    "2.11": "UNSORTED_SEGMENT_MIN",
    "2.11 2.12": "SIGN",
    "2.13": "BITCAST BITWISE_XOR RIGHT_SHIFT",
    "2.15": "STABLEHLO_SCATTER DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW",
    "2.16": "STABLEHLO_GATHER STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_REDUCE_WINDOW "
    "STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_PAD",
    "2.17": "STABLEHLO_COMPOSITE STABLEHLO_AND STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE",
}
_RELEASES = {op: releases.split() for releases, ops in _ROWS.items() for op in ops.split()}
_NEWEST = (2, 23, 0)
# Many operators take a new type with no new version. Every release has the first row.
_TYPE_ROWS = {
    "1.5": "FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING",
    "1.9": "BOOL",
    "1.10": "INT16 COMPLEX64",
    "1.13": "INT8",
    "2.3": "FLOAT64",
    "2.4": "COMPLEX128",
    "2.5": "UINT64 RESOURCE VARIANT UINT32",
    "2.9": "UINT16",
    "2.11": "INT4",
    "2.17": "BFLOAT16",
    "2.21": "INT2 UINT4",
    "2.23": "FLOAT8_E4M3FN FLOAT8_E5M2",
}


def parse_release(text: str) -> Release:
    """ "2.8" is (2, 8, 0). Raises ValueError for anything that is not a release number."""
    parts = tuple(int(part) for part in text.split("."))
    if len(parts) > 3 or min(parts) < 0:
        raise ValueError(text)
    return parts + (0,) * (3 - len(parts))


_TYPE_RELEASES = {
    dtype: parse_release(release)
    for release, types in _TYPE_ROWS.items()
    for dtype in types.split()
}


def format_release(release: Release) -> str:
    return ".".join(map(str, release))


def first_release(op: str, version: int) -> Release | None:
    """None for a custom operator, or a version that is newer than this table."""
    releases = _RELEASES.get(op, [])
    known = 1 <= version <= len(releases) and releases[version - 1] != "-"
    return parse_release(releases[version - 1]) if known else None


def type_release(dtype: str) -> Release | None:
    """None for one of Circle's own types, or a type that is newer than this table."""
    return _TYPE_RELEASES.get(dtype)


def is_in(release: Release, first: Release | None) -> bool:
    """What this table lacks is newer than all that it has."""
    return release > _NEWEST if first is None else release >= first


def loads(release: Release, op: str, version: int) -> bool:
    """Custom operators have no release."""
    return op == "CUSTOM" or is_in(release, first_release(op, version))


def missing_type(release: Release, node: Node) -> str | None:
    """A type of the node's tensors that the release lacks."""
    dtypes = (value.type.dtype for value in (*node.operands, *node.outputs, *node.intermediates))
    return next((dtype for dtype in dtypes if not is_in(release, type_release(dtype))), None)


def _versions(model: Model) -> set[tuple[str, int]]:
    return {(node.op, version_of(node)) for node in model.nodes() if node.op != "CUSTOM"}


def min_runtime(model: Model) -> str:
    """The newest release that any operator needs, as the converter would record it.

    A version beyond the table needs at least what the operator's last known version does.
    """
    releases = [
        first_release(op, min(version, len(_RELEASES.get(op, ())))) or ()
        for op, version in _versions(model)
    ]
    return format_release(max([model.least_runtime, *releases]))


def explains(model: Model, release: Release) -> bool:
    """Whether the table knows all that the model uses, and some of it needs this release."""
    releases = [first_release(op, version) for op, version in _versions(model)]
    return all(releases) and any(each and each >= release for each in releases)
