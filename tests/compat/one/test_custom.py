"""The stock interpreter runs no TensorFlow operator, so results are held to NumPy or TensorFlow."""

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.passes.legalize.custom import BUILTINS
from circlepass.rewrite import op
from tests.compat.one.builders import custom, outputs_of, type_of
from tests.support import (
    MODELS,
    assert_declines,
    assert_rewrites,
    corpus,
    f32,
    op_counts,
    rewritten,
    weights,
)

PASS = "resolve_custom_ops"


def resolved(subject):
    result = assert_rewrites(PASS, subject)
    assert "CUSTOM" not in op_counts(result)
    return result


def assert_computes(name, inputs, constants, expected, **attributes):
    values = [Value(type_of(array), f"x{i}") for i, array in enumerate(inputs)]
    indices = [np.array(each, np.int64) for each in constants]
    operands = [*values, *map(Value.constant, indices)]
    result = resolved(custom(name, operands, type_of(np.asarray(expected)), **attributes))
    (actual,) = outputs_of(result, *inputs)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    return result


@pytest.mark.parametrize("name", ["flex", "custom"])
def test_converted_models_give_tensorflows_results(name):
    arrays = list(np.load(MODELS / "one" / f"{name}.npz").values())
    actual = outputs_of(resolved(MODELS / "one" / f"{name}.tflite"), *arrays[:3])
    for ours, theirs in zip(actual, arrays[3:], strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


ELEMENTWISE = {
    "Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Exp": np.exp, "Floor": np.floor,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x), "Log": np.log, "Neg": np.negative,
    "Relu": lambda x: x.clip(0), "Relu6": lambda x: x.clip(0, 6), "Round": np.rint,
    "Rsqrt": lambda x: x**-0.5, "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Sin": np.sin,
    "Sqrt": np.sqrt, "Square": np.square, "Tanh": np.tanh, "Identity": np.copy,
    "StopGradient": np.copy, "Softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "Add": np.add, "AddV2": np.add, "BiasAdd": np.add, "Sub": np.subtract, "Mul": np.multiply,
    "Maximum": np.maximum, "Minimum": np.minimum, "RealDiv": np.divide, "Div": np.divide,
    "Pow": np.power, "SquaredDifference": lambda x, y: (x - y) ** 2, "FloorDiv": np.floor_divide,
    "FloorMod": np.mod, "Equal": np.equal, "NotEqual": np.not_equal, "Less": np.less,
    "LessEqual": np.less_equal, "Greater": np.greater, "GreaterEqual": np.greater_equal,
}  # fmt: skip
# Constant operands, attributes and the result, for an input of shape [2, 3, 4].
INDEXED = {
    "Sum": ([[1]], {"keep_dims": True}, lambda x: x.sum(1, x.dtype, keepdims=True)),
    "Max": ([[0, -1]], {}, lambda x: x.max((0, 2))),
    "Min": ([1], {}, lambda x: x.min(1)),
    "Mean": ([[1]], {}, lambda x: x.mean(1)),
    "Cumsum": ([1], {"reverse": True}, lambda x: x[:, ::-1].cumsum(1, x.dtype)[:, ::-1]),
    "Reshape": ([[4, -1]], {}, lambda x: x.reshape(4, 6)),
    "Transpose": ([[1, 2, 0]], {}, lambda x: x.transpose(1, 2, 0)),
    "BroadcastTo": ([[2, 2, 3, 4]], {}, lambda x: np.stack([x, x])),
    "Slice": ([[0, 1, 1], [-1, 2, 1]], {}, lambda x: x[:, 1:, 1:2]),
    "StridedSlice": (
        [[1, 0, 1], [2, 0, 2**62], [1, -1, 2]],
        {"shrink_axis_mask": 1, "begin_mask": 2, "end_mask": 2},
        lambda x: x[1, ::-1, 1::2],
    ),
    "Tile": ([[1, 2, 1]], {}, lambda x: np.tile(x, (1, 2, 1))),
    "ExpandDims": ([-2], {}, lambda x: x[:, :, None]),
    "Pad": ([[[0, 0], [1, 2], [0, 3]]], {}, lambda x: np.pad(x, [[0, 0], [1, 2], [0, 3]])),
}


def rows(table):
    return [(name, dtype.lower()) for name in table for dtype in BUILTINS[name].dtypes]


def numbers(shape, dtype, signed=True, seed=0):
    array = weights(*shape, seed=seed) * 3
    array += np.sign(array)  # no zero to divide by
    return (array if signed else abs(array)).astype(dtype)


@pytest.mark.parametrize(("name", "dtype"), rows(ELEMENTWISE))
def test_elementwise_operators_at_their_highest_rank(name, dtype):
    builtin = BUILTINS[name]
    shapes = [(2, 3, 2, 1, 3, 2)[: builtin.max_rank], (1, 3, 1, 2, 1, 2)[: builtin.max_rank]]
    signed = name not in ("Log", "Rsqrt", "Sqrt", "Pow")
    inputs = [numbers(shape, dtype, signed) for shape in shapes[: builtin.operands]]
    assert_computes(name, inputs, [], ELEMENTWISE[name](*inputs))


@pytest.mark.parametrize(("name", "dtype"), rows(INDEXED))
def test_operators_with_indices(name, dtype):
    constants, attributes, function = INDEXED[name]
    x = numbers((2, 3, 4), dtype)
    assert_computes(name, [x], constants, function(x), **attributes)


@pytest.mark.parametrize("flip_x", [False, True])
@pytest.mark.parametrize("flip_y", [False, True])
def test_matrix_products(flip_x, flip_y):
    x, y = weights(2, 3), weights(3, 4)
    inputs = [x.T.copy() if flip_x else x, y.T.copy() if flip_y else y]
    assert_computes("MatMul", inputs, [], x @ y, transpose_a=flip_x, transpose_b=flip_y)
    assert_computes("BatchMatMulV2", inputs, [], x @ y, adj_x=flip_x, adj_y=flip_y)


@pytest.mark.parametrize(
    "equation",
    [
        "ab,bc->ac", "ba,cb->ca", "abc,cde->abde", "abcd,aecd->aceb", "abc,abc->", "a,b->ba",
        "ab,ab->ab", "abc,dc->a", "...b,bc->...c", "...ab,...bc->c...a", "abc->ca", "abcd,cde->eab",
    ],
)  # fmt: skip
def test_einsum(equation):
    sizes = {"a": (2,), "b": (3,), "c": (4,), "d": (5,), "e": (3,)}
    inputs = [
        weights(
            *sum((sizes.get(c, ((2, 1), (3,))[i]) for c in each.replace("...", ".")), ()), seed=i
        )
        for i, each in enumerate(equation.split("->")[0].split(","))
    ]
    assert_computes("Einsum", inputs, [], np.einsum(equation, *inputs), equation=equation)


def test_einsum_with_an_open_batch_needs_no_reshape():
    x, y = f32("x", -1, -1, 4), f32("y", -1, 5, 4)
    term = custom("Einsum", [x, y], x.type.with_shape([-1, -1, 5]), equation="bij,bkj->bik")
    assert list(op_counts(resolved(term))) == ["BATCH_MATMUL"]


def test_a_pool_whose_indices_are_unused_is_a_plain_pool():
    x, pooled = f32("x", -1, 4, 6, 2), f32("y", -1, 2, 2, 2).type
    window = {"ksize": [1, 2, 3, 1], "strides": [1, 2, 3, 1], "padding": "VALID"}
    term = custom("MaxPoolWithArgmax", [x], pooled, pooled._replace(dtype="INT64"), **window)
    assert list(op_counts(resolved(term[0]))) == ["MAX_POOL_2D"]


def test_add_takes_over_the_broadcast():
    x = f32("x", 2, 3)
    wide = custom("BroadcastTo", [f32("y", 3), [2, 3]], x.type)
    result = assert_rewrites("resolve_customop_add", custom("AddV2", [x, wide], x.type))
    assert list(op_counts(result)) == ["ADD"]


X = f32("x", 3, 3)


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (custom("Lgamma", [X], X.type), "no builtin"),
        (custom("Sin", [X, X], X.type), "other operands"),
        (custom("Sin", [Value(X.type._replace(dtype="FLOAT64"), "x")], X.type), "float64"),
        (custom("Mul", [X, f32("y", 4)], X.type), "do not fit"),
        (custom("Sin", [X], f32("y", 9).type), "would be"),
        (custom("Einsum", [X], f32("y", 3).type, equation="aa->a"), "diagonal"),
        (custom("Einsum", [X], X.type), "do not fit"),
        (
            op.CUSTOM(X, custom_code="FlexSin", custom_options=b"\1\2").typed(X.type),
            "cannot be read",
        ),
    ],
)
def test_declines(term, reason):
    assert_declines(PASS, term, reason)


@pytest.mark.parametrize("path", corpus("*e_segmenter.tflite") + corpus("hair_segmentation.*"))
def test_mediapipes_transposed_convolution(path):
    assert op_counts(assert_rewrites(PASS, path))["TRANSPOSE_CONV"]


def test_mediapipes_transposed_convolution_pins_the_sizes():
    def model(size):
        operands = f32("x", 1, 4, 4, 3), weights(5, 2, 2, 3), weights(5)
        options = np.array([1, 2, 2], "<i4").tobytes()
        node = op.CUSTOM(
            *operands, custom_code="Convolution2DTransposeBias", custom_options=options
        )
        return node.typed(f32("y", 1, size, size, 5).type)

    result, report = rewritten(PASS, model(8), resizable=True)
    assert op_counts(result) == {"TRANSPOSE_CONV": 1} and report.validation.equal
    assert "pinned the input sizes" in report.warnings[0]
    assert_declines(PASS, model(1), "cannot give its size")
