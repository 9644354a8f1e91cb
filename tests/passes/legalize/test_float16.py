import numpy as np
import pytest

from circlepass.rewrite import op
from circlepass.validate.peaks import largest
from circlepass.validate.sources import read_samples
from circlepass.validate.trial import CompareSettings
from tests.support import as_model, assert_declines, assert_no_match, assert_rewrites, f32, weights

LOUD = CompareSettings(inputs=read_samples(weights(3, 4, 16) * 300))


def mean(x):
    return op.MEAN(x, [-1], keep_dims=True)


def peak(model, how):
    values = [value for node in model.main.nodes for value in node.outputs]
    return max(largest(model, how, values, op.ABS).values())


def dense(x, seed=0, gain=1):
    return op.FULLY_CONNECTED(x, weights(16, 16, seed=seed) * gain, weights(16))


def residual(x):
    stream = dense(x, gain=100)
    normed = stream * op.RSQRT(mean(op.SQUARE(stream)) + 1e-6)
    stream = stream + dense(normed, seed=1)
    return stream / op.SQRT(mean(stream * stream) + 1e-6)


OVERFLOWING = {
    "layer norm": lambda x: (
        (x - mean(x)) * op.RSQRT(mean(op.SQUARED_DIFFERENCE(x, mean(x))) + 1e-5)
    ),
    "rms norm": lambda x: x * op.RSQRT(mean(x * x) + 1e-5),
    "powers": lambda x: x / op.SQRT(op.SUM(op.POW(x, 2.0), [-1], keep_dims=True)),
    "product": lambda x: op.BATCH_MATMUL(x, op.TRANSPOSE(x, [1, 0])) / 4096.0,
    "large constant": lambda x: (x * 1e5 + 3e7) / 1e6,
    "residual stream": residual,
}


@pytest.mark.parametrize("make", OVERFLOWING.values(), ids=OVERFLOWING)
def test_what_overflows_on_the_samples_is_rescaled(make):
    model = as_model(make(f32("x", 4, 16)))
    result = assert_rewrites("fit_float16", model, comparison=LOUD)
    assert peak(model, LOUD) > 65504 and peak(result, LOUD) <= 2**14
    constants = [v.array for n in result.nodes() for v in n.operands if v.is_constant]
    assert max(np.abs(array).max() for array in constants) <= 65504


def test_what_fits_is_left_alone():
    assert_no_match("fit_float16", OVERFLOWING["rms norm"](f32("x", 4, 16)))


@pytest.mark.parametrize(
    ("make", "because"),
    [
        (lambda x: op.SIN(x * x), "no factor passes through SIN"),
        (lambda x: x * x, "an output is too large"),
        (lambda x: op.ADD(x * x, x, fused_activation_function="RELU6"), "clamps"),
    ],
)
def test_what_no_factor_passes_is_declined(make, because):
    assert_declines("fit_float16", make(f32("x", 4, 16)), because, comparison=LOUD)


@pytest.mark.parametrize("factor", [-1e9, float(np.finfo(np.float32).min)])
def test_the_factor_of_a_mask_keeps_zero_from_becoming_nan(factor):
    mask = op.CAST(op.GREATER(f32("m", 1, 16), 0.5), out_data_type="FLOAT32")
    result = assert_rewrites("fit_float16", op.SOFTMAX(f32("x", 4, 16) + mask * factor))
    factors = [float(node.input(1).array) for node in result.nodes() if node.op == "MUL"]
    assert max(map(abs, factors)) <= 65504 and np.prod(factors) == factor


def attention(hidden, rows):
    mask = np.where(np.tri(4, 16, rows - 4), 0, hidden).astype(np.float32)
    return op.SOFTMAX(op.TANH(f32("x", 4, 16)) + mask)


def test_a_row_that_is_hidden_whole_is_clamped():
    assert_rewrites(
        "fit_float16", attention(-1e9, rows=3), ops=["TANH", "ADD", "MAXIMUM", "SOFTMAX"]
    )
    assert_declines("fit_float16", attention(-1e5, rows=3), "a clamp would change the rows")
    assert_declines("fit_float16", attention(-np.inf, rows=4), "a mask")
