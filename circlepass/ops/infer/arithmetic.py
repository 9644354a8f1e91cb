"""Result types of elementwise operators, reductions, matrix products and calls."""

from __future__ import annotations

import math

from circlepass.ir import UNKNOWN, TensorType
from circlepass.ops.indexing import broadcast_shapes, positive_axis
from circlepass.ops.infer.call import Call, NotInferableError, Rule
from circlepass.ops.infer.windows import mediapipe_results
from circlepass.ops.table import BINARY, COMPARISONS, KEEP_SHAPE, REDUCTIONS, SELECTS, UNARY


def _same_shape(call: Call) -> TensorType:
    return TensorType(call.type().dtype, call.shape())


def _binary(call: Call) -> TensorType:
    x, y = call.type(0), call.type(1)
    if x.dtype != y.dtype:
        raise ValueError(f"{call.op} of {x} and {y}")
    shape = x.shape if x.shape == y.shape else broadcast_shapes(x.shape, y.shape)
    return TensorType("BOOL" if call.op in COMPARISONS else x.dtype, shape)


def _select(call: Call) -> TensorType:
    first = 1 if call.op == "SELECT" else 0  # SELECT's condition may cover only the first axis
    return call.type(1).with_shape(broadcast_shapes(*(call.shape(i) for i in range(first, 3))))


def _reduction(call: Call) -> TensorType:
    shape = call.shape()
    axes = {positive_axis(axis, len(shape)) for axis in call.ints(1)} if shape else set()
    if call.options.get("keep_dims"):
        shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    else:
        shape = tuple(dim for axis, dim in enumerate(shape) if axis not in axes)
    return TensorType(call.options.get("output_type", call.type().dtype), shape)


def _fully_connected(call: Call) -> TensorType:
    x, (units, depth) = call.type(), call.shape(1)
    if call.options["keep_num_dims"]:
        return TensorType(x.dtype, (*x.shape[:-1], units))
    if x.shape and x.shape[-1] == depth and UNKNOWN not in x.shape[:-1]:
        return TensorType(x.dtype, (math.prod(x.shape[:-1]), units))
    known = x.is_static and depth != UNKNOWN
    if known and x.size % depth:  # XNNPACK refuses it, and the builtin kernel drops the rest
        raise ValueError(f"{x} does not divide into rows of {depth}")
    return TensorType(x.dtype, (x.size // depth if known else UNKNOWN, units))


def _batch_matmul(call: Call) -> TensorType:
    x, y = call.shape(0), call.shape(1)
    rows, depth = (x[-1], x[-2]) if call.options["adj_x"] else (x[-2], x[-1])
    other_depth, columns = (y[-1], y[-2]) if call.options["adj_y"] else (y[-2], y[-1])
    if depth != other_depth and UNKNOWN not in (depth, other_depth):
        raise ValueError(f"BATCH_MATMUL of {call.type(0)} and {call.type(1)}")
    return TensorType(call.type().dtype, (*broadcast_shapes(x[:-2], y[:-2]), rows, columns))


def _top_k(call: Call) -> list[TensorType]:
    shape = (*call.shape()[:-1], call.dims(1)[0])
    return [call.type().with_shape(shape), TensorType("INT32", shape)]


def _real_part(call: Call) -> TensorType:
    return TensorType("FLOAT64" if call.type().dtype == "COMPLEX128" else "FLOAT32", call.shape())


def _rfft(call: Call) -> TensorType:
    rows, columns = call.ints(1)
    return TensorType("COMPLEX64", (*call.shape()[:-2], rows, columns // 2 + 1))


def _sequence(call: Call) -> TensorType:
    """The recurrent weights have a column for each number of a step's result."""
    recurrent = call.shape(8 if call.op.endswith("LSTM") else 2)
    return TensorType(call.type().dtype, (*call.shape()[:2], recurrent[1]))


def _custom(call: Call) -> TensorType | list[TensorType]:
    """MediaPipe's operators are known, and those of TensorFlow that rules take into a builtin."""
    name = str(call.options.get("custom_code")).removeprefix("Flex")
    if name in ("Erf", "Erfc") and len(call.inputs) == 1:
        return _same_shape(call)
    if name == "BroadcastTo" and len(call.inputs) == 2:
        return call.type().with_shape(call.dims(1))
    return mediapipe_results(call)


def _results_of(graph: str) -> Rule:
    def rule(call: Call) -> list[TensorType]:
        if call.options.get(graph) is None:
            raise NotInferableError
        return [value.type for value in call.options[graph].outputs]

    return rule


RULES: dict[str, Rule] = {
    **dict.fromkeys([*UNARY, *KEEP_SHAPE], _same_shape),
    **dict.fromkeys(BINARY, _binary),
    **dict.fromkeys([*REDUCTIONS, "ARG_MAX", "ARG_MIN"], _reduction),
    **dict.fromkeys(SELECTS, _select),
    "CAST": lambda call: TensorType(call.options["out_data_type"], call.shape()),
    "DEQUANTIZE": lambda call: TensorType("FLOAT32", call.shape()),
    "DENSIFY": lambda call: call.type().with_shape(call.shape()),
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    **dict.fromkeys(["REAL", "IMAG", "COMPLEX_ABS"], _real_part),
    "RFFT2D": _rfft,
    "TOPK_V2": _top_k,
    "GRU": lambda call: call.type(5).with_shape(call.shape(5)),
    **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"], _sequence),
    "CUSTOM": _custom,
    "WHILE": _results_of("body"),
    "STABLEHLO_COMPOSITE": _results_of("decomposition"),
}
