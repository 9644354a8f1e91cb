"""Constant folding against LiteRT's kernels, on the numbers where kernels tend to differ."""

from itertools import product

import numpy as np
import pytest

from circlepass.ir import TensorType, Value
from circlepass.ops.kernels import KERNELS
from circlepass.ops.table import BINARY, COMPARISONS, UNARY
from circlepass.passes.fold.constants import folded
from circlepass.rewrite import Declined, build_graph, op
from tests.passes.fuse.layers import computed
from tests.support import quantization

FLOATS = [
    0.0,
    0.1,
    0.2,
    0.3,
    0.49999997,
    0.5,
    1,
    1.5,
    2,
    2.5,
    6,
    100,
    2**24 + 2,
    2**31,
    1e-12,
    1e20,
]
INTEGERS = ("INT8", "UINT8", "INT16", "INT32", "INT64")
# Each runtime approximates these in its own way. All others must give the very same bits.
APPROXIMATED = {"COS", "EXP", "LOG", "LOGISTIC", "POW", "RSQRT", "SIN", "TANH"}


def edges(dtype):
    if dtype == "BOOL":
        return np.array([False, True])
    if dtype == "FLOAT32":
        return np.float32([*FLOATS, *(-np.float32(FLOATS)), 3e38])
    limits = np.iinfo(dtype.lower())
    numbers = [0, 1, 2, 3, 7, -1, -2, -7, 2**24 + 1, 2**53 + 1, limits.min, limits.max]
    return np.array([n for n in numbers if limits.min <= n <= limits.max], limits.dtype)


def fold(make, arrays):
    """The folded result, or None if folding declines."""
    (node,) = build_graph([], [make(*map(Value.constant, arrays))]).nodes
    try:
        return folded(node)[0].array
    except Declined:
        return None


def interpret(make, arrays):
    inputs = [Value(Value.constant(array).type, f"x{i}") for i, array in enumerate(arrays)]
    return computed(make(*inputs), *arrays)


def assert_agrees(make, cases, rtol=0.0):
    """Each case is folded alone, and those that fold are run together, along the first axis."""
    results = [(case, result) for case in cases if (result := fold(make, case)) is not None]
    assert results
    operands = [np.concatenate(arrays) for arrays in zip(*(case for case, _ in results))]
    expected = interpret(make, operands)
    found = np.concatenate([result for _, result in results])
    assert found.dtype == expected.dtype
    differs = found != expected
    if rtol:
        differs = ~np.isclose(found, expected, rtol, 1e-7)
    wrong = [(*(x[i] for x in operands), found[i], expected[i]) for i in np.nonzero(differs)[0]]
    assert not wrong


def singles(dtype, count):
    return [[np.array([n]) for n in case] for case in product(edges(dtype), repeat=count)]


NUMERIC = sorted(name for name in KERNELS.keys() & (UNARY | BINARY) if "LOGICAL" not in name)
ON_INTEGERS = [
    *product(["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "NEG", "FLOOR_MOD"], ["INT32", "INT64"]),
    *product(["ABS", "DIV", "FLOOR_DIV", "POW", "SIGN", "SQUARED_DIFFERENCE"], ["INT32"]),
    *product(["FLOOR_DIV", "FLOOR_MOD", "MAXIMUM"], ["INT8", "INT16"]),
    *product(["ADD", "MUL"], ["INT16"]),
    *product(sorted(COMPARISONS), ["INT32", "INT64"]),
]


@pytest.mark.parametrize(("name", "dtype"), [*product(NUMERIC, ["FLOAT32"]), *ON_INTEGERS])
def test_elementwise(name, dtype):
    rtol = 1e-6 if name in APPROXIMATED and dtype == "FLOAT32" else 0
    assert_agrees(op(name), singles(dtype, 1 if name in UNARY else 2), rtol)


@pytest.mark.parametrize("activation", ["RELU6", "RELU_N1_TO_1"])
@pytest.mark.parametrize("dtype", ["FLOAT32", "INT32", "INT64"])
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL"])
def test_fused_activation(name, dtype, activation):
    assert_agrees(
        lambda *xs: op(name)(*xs, fused_activation_function=activation), singles(dtype, 2)
    )


@pytest.mark.parametrize(("source", "target"), [*product(["FLOAT32", "BOOL", *INTEGERS], repeat=2)])
def test_cast(source, target):
    assert_agrees(lambda x: op.CAST(x, out_data_type=target), singles(source, 1))


def rows(dtype):
    """Every pair of edges in a row of three, so that each row holds a tie."""
    return [[np.array([[a, b, a]])] for a, b in product(edges(dtype), repeat=2)]


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT8", "UINT8", "INT32", "BOOL"])
@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
def test_ties_of_arg_max(name, dtype):
    assert_agrees(lambda x: op(name)(x, 1, output_type="INT32"), rows(dtype))


@pytest.mark.parametrize("dtype", ["FLOAT32", "INT32", "INT64"])
@pytest.mark.parametrize("name", ["SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"])
def test_reductions(name, dtype):
    assert_agrees(lambda x: op(name)(x, [1]), rows(dtype), 1e-6 if dtype == "FLOAT32" else 0)


@pytest.mark.parametrize("scale", [1.0, 0.1, 1 / 127.5, 0.003])
@pytest.mark.parametrize(("dtype", "zero_point"), [("INT8", -3), ("UINT8", 128), ("INT16", 0)])
def test_ties_of_quantize(dtype, zero_point, scale):
    def quantize(x):
        return op.QUANTIZE(x).typed(TensorType(dtype, x.shape, quantization(scale, zero_point)))

    halves = np.float32(np.arange(-140, 140, 0.5) * np.float32(scale))
    numbers = [*halves, *np.nextafter(halves, np.float32(0)), *edges("FLOAT32")]
    assert_agrees(quantize, [[np.array([number])] for number in numbers])


@pytest.mark.parametrize(
    "numbers", [(0, 0.3, 0.1), (1, 0, -0.1), (0.5, 7.5, 0.7), (-(2**31) + 1, -(2**31) + 9, 3)]
)
def test_range(numbers):
    arrays = [
        np.array(n, np.float32 if isinstance(numbers[2], float) else np.int32) for n in numbers
    ]
    make = lambda *xs: op.RANGE(*xs).typed(TensorType(xs[0].type.dtype, (-1,)))  # noqa: E731
    np.testing.assert_array_equal(fold(make, arrays), interpret(make, arrays))


def test_floor_division_is_in_double_precision():
    assert fold(op.FLOOR_DIV, np.float32([[1, 2, 6], [0.1, 0.2, 0.3]])).tolist() == [9, 9, 19]
