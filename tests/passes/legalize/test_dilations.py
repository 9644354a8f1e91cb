import pytest

from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, weights


def convolution(*taps, **options):
    return op.CONV_2D(f32("x", 1, 9, 9, 2), weights(4, *taps, 2), weights(4), **options)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("taps", "rate"), [((1, 3), 3), ((3, 1), 2)])
def test_the_axis_with_one_tap_takes_the_other_dilation(taps, rate, padding):
    term = convolution(*taps, dilation_h_factor=2, dilation_w_factor=3, padding=padding)
    (node,) = assert_rewrites("match_dilations", term).main.nodes
    assert node.options["dilation_h_factor"] == node.options["dilation_w_factor"] == rate


def test_a_kernel_that_spans_both_axes_stays():
    assert_declines("match_dilations", convolution(3, 3, dilation_w_factor=2), "several taps")
