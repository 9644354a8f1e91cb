import math

import numpy as np
import pytest

from circlepass.rewrite import op
from tests.passes.fuse.layers import computed, half
from tests.support import assert_declines, assert_no_match, assert_rewrites, f32, weights

OTHER = "another function"
ROOT = math.sqrt(2 / math.pi)


def source():
    return op.SIN(f32("x", 2, 4, 4)) * 5


def fuses(name, spelling, *ops):
    return assert_rewrites(name, spelling(source()), ops=["SIN", "MUL", *ops])


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: 0.5 * x * (1 + op.TANH(ROOT * (x + 0.044715 * op.POW(x, 3)))),
        lambda x: x * (0.5 * op.TANH(x * (ROOT + ROOT * 0.044715 * x * x)) + 0.5),
        lambda x: op.LOGISTIC(2 * ROOT * (x + 0.044715 * op.SQUARE(x) * x)) * x,
    ],
)
def test_gelu_with_tanh(spelling):
    assert fuses("fuse_gelu", spelling, "GELU").main.nodes[-1].options["approximate"]


def test_gelu_with_erf_as_a_series():
    def erf(x):  # Abramowitz and Stegun 7.1.26
        t = 1 / (1 + 0.3275911 * op.ABS(x))
        series = 0
        for factor in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
            series = (series + factor) * t
        return op.SIGN(x) * (1 - series * op.EXP(-x * x))

    result = fuses("fuse_gelu", lambda x: x * 0.5 * (1 + erf(x / math.sqrt(2))), "GELU")
    assert not result.main.nodes[-1].options["approximate"]


def test_curves_that_only_resemble_gelu():
    x = source()
    assert_no_match("fuse_gelu", x * op.LOGISTIC(1.702 * x))
    assert_declines("fuse_gelu", 0.5 * x * (1 + op.TANH(ROOT * (x + 0.045 * x * x * x))), OTHER)
    assert_declines(
        "fuse_gelu",
        op.MUL(f32("y", 4), 0.5) * (1 + op.TANH(ROOT * (x + 0.044715 * x * x * x))),
        OTHER,
    )


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: x * op.RELU6(x + 3) / 6,
        lambda x: op.ADD(x, 3, fused_activation_function="RELU6") * (x * (1 / 6)),
        lambda x: x * op.MAXIMUM(op.MINIMUM(x / 6 + 0.5, 1), 0),
    ],
)
def test_hard_swish(spelling):
    fuses("fuse_hard_swish", spelling, "HARD_SWISH")


def test_hard_swish_keeps_a_rounded_factor():
    fuses("fuse_hard_swish", lambda x: x * op.RELU6(x + 3) * half(1 / 6), "HARD_SWISH", "MUL")


def test_curves_that_only_resemble_hard_swish():
    x = source()
    assert_declines("fuse_hard_swish", x * op.RELU(x + 3) / 6, OTHER)
    assert_declines("fuse_hard_swish", x * op.RELU_0_TO_1(x * 0.2 + 0.5), OTHER)
    gate = op.ADD(x, 3, fused_activation_function="RELU6")
    assert_declines("fuse_hard_swish", [x * gate, gate], "fewer")


SLOPED = [
    lambda x, a: op.RELU(x) + a * (x - op.ABS(x)) * 0.5,
    lambda x, a: op.RELU(x) - a * op.RELU(-x),
    lambda x, a: op.MAXIMUM(x, 0) + op.MINIMUM(x, 0) * a,
    lambda x, a: op.SELECT(op.GREATER(x, 0), x, x * a),
]


@pytest.mark.parametrize("spelling", SLOPED)
def test_prelu_and_leaky_relu(spelling):
    fuses("fuse_prelu", lambda x: spelling(x, weights(4, 1)), "PRELU")
    fuses("fuse_leaky_relu", lambda x: spelling(x, 0.2), "LEAKY_RELU")
    assert_declines("fuse_leaky_relu", spelling(source(), weights(4)), OTHER)


def test_maximum_is_leaky_only_below_slope_one():
    fuses("fuse_leaky_relu", lambda x: op.MAXIMUM(x, x * 0.1), "LEAKY_RELU")
    x = source()
    assert_declines("fuse_leaky_relu", op.MAXIMUM(x, x * 1.5), OTHER)
    assert_declines("fuse_prelu", op.MAXIMUM(x, x * [0.1, 0.2, 1.5, 0.3]), OTHER)


def test_a_distant_clamp_is_not_lost():
    fuses(
        "fuse_leaky_relu",
        lambda x: op.MINIMUM(op.MAXIMUM(x, x * 0.1), 6e4),
        "LEAKY_RELU",
        "MINIMUM",
    )


def test_slope_that_widens_the_input():
    assert_no_match("fuse_prelu", SLOPED[1](op.SIN(f32("x", 4, 1)), np.float32([0.1, 0.2])))


def test_select_that_picks_whole_rows():
    x = f32("x", 4, 4)
    below = x - op.RELU(x)
    rows = np.array([True, False, True, True])
    assert_declines("fuse_prelu", op.RELU(x) + op.SELECT(rows, below, below * 0.2), OTHER)


def test_zeros_that_are_made_at_run_time():
    def leaky(x):
        return op.MAXIMUM(x, op.ZEROS_LIKE(x)) + 0.1 * op.MINIMUM(x, op.ZEROS_LIKE(x))

    fuses("fuse_leaky_relu", leaky, "LEAKY_RELU")


ALL = ["fuse_gelu", "fuse_hard_swish", "fuse_leaky_relu", "fuse_prelu"]


def tanh_gelu(x):
    return 0.5 * x * (1 + op.TANH(ROOT * (x + 0.044715 * x * x * x)))


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: op.RELU(op.SELECT_V2(op.LESS(op.ABS(x - 5), 1e-4), 0.0, x)),
        lambda x: op.RELU(op.SELECT_V2(op.LESS(x, 1e19), x, 0.0)),
        lambda x: op.SELECT_V2(op.LESS(x, 1e-12), 1e-12, x),
        lambda x: op.SELECT_V2(op.LESS(x, 1e-12), 0.0, x),
        lambda x: op.RELU(x) + ((x - op.ABS(x)) * 0.1 + 1e-12),
        lambda x: x * op.RELU6(op.SELECT_V2(op.GREATER(x, 1e12), -3.0, x) + 3) / 6,
        lambda x: 0.5 * x * (1 + op.TANH(ROOT * (x + 0.044715 * x * x * x - 1e-30 * op.POW(x, 5)))),
    ],
)
def test_what_differs_on_a_narrow_or_distant_interval_stays(spelling):
    assert_declines(ALL, spelling(source()), OTHER)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: op.RELU(op.SELECT_V2(op.LESS(op.ABS(x - 65535), 0.5), 0.0, x)),
        lambda x: op.RELU(x + 1e8 - 1e8) + op.MINIMUM(x, 0) * 0.2,
        lambda x: op.RELU(x) * (1 - op.EXP(op.SQUARE(x - 1.234) * -1e9)) + op.MINIMUM(x, 0) * 0.2,
    ],
)
def test_what_hides_behind_a_large_constant_stays(spelling):
    assert_declines(ALL, spelling(source()), "too large")


@pytest.mark.parametrize(
    ("spelling", "because"),
    [
        (lambda x: op.SELECT_V2(op.GREATER(x, 0), x, 0.0), "a number of nan"),
        (lambda x: op.RELU(x) * op.ABS(op.SIGN(x - 5)), "a value of its own at 5"),
        (lambda x: op.RELU(x) + 1 - op.ABS(op.SIGN(x)), "a value of its own at 0"),
    ],
)
def test_what_differs_at_one_number_stays(spelling, because):
    assert_declines(ALL, spelling(source()), because)


def test_select_that_passes_nan_on_is_a_relu():
    fuses("fuse_leaky_relu", lambda x: op.SELECT_V2(op.LESS(x, 0), 0.0, x), "RELU")


def test_fill_around_a_gelu_stays():
    def filled(x):
        return op.SELECT_V2(op.LESS(x, 1e19), tanh_gelu(x), 0.0)

    fuses("fuse_gelu", filled, "LESS", "GELU", "SELECT_V2")


def test_sigmoid_spelled_with_exp():
    fuses("fuse_gelu", lambda x: x / (1 + op.EXP(-2 * ROOT * (x + 0.044715 * x * x * x))), "GELU")


def test_maximum_that_drops_the_nan_of_a_logarithm_stays():
    x = op.LOG(f32("x", 4))
    assert_declines("fuse_relu6", op.MAXIMUM(x, 0), "NaN")
    assert_declines(ALL, op.MAXIMUM(x, 0) + op.MINIMUM(x, 0) * 0.2, "a number of nan")


def test_hard_swish_is_decomposed_without_overflow():
    result = assert_rewrites("decompose_hardswish", op.HARD_SWISH(f32("x", 1)))
    np.testing.assert_allclose(computed(result, np.float32([3e38]), delegated=True), 3e38, 1e-6)
