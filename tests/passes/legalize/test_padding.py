import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, quantization, weights


def pool(size, stride, **options):
    window = {"filter_height": size, "filter_width": 3, "stride_h": stride}
    return op.AVERAGE_POOL_2D(f32("x", 2, 7, 3, 3), **window, **options)


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (9, 1), (4, 3)])
def test_the_padding_is_left_out_of_the_average(size, stride):
    padded = pool(size, stride, fused_activation_function="RELU")
    assert_rewrites("pad_average_pool", padded, ops=["PAD", "AVERAGE_POOL_2D", "MUL"])


def enlarged(size, result, **options):
    operands = weights(4, size, size, 3), f32("x", 1, 5, 5, 3), weights(4)
    return op.TRANSPOSE_CONV([1, result, result, 4], *operands, stride_h=2, stride_w=2, **options)


@pytest.mark.parametrize(("size", "result"), [(2, 10), (3, 10), (4, 10), (3, 9), (5, 9)])
def test_a_transposed_convolution_is_cropped_afterwards(size, result):
    layer = enlarged(size, result, fused_activation_function="RELU")
    assert_rewrites("crop_transpose_conv", layer, ops=["TRANSPOSE_CONV", "SLICE"])


def test_what_has_no_padding_stays():
    assert_declines("pad_average_pool", pool(2, 1, padding="VALID"), "no padding")
    assert_declines("crop_transpose_conv", enlarged(3, 11, padding="VALID"), "no padding")


def test_channels_are_padded_with_zeros():
    layer = op.CONV_2D(f32("x", 1, 12, 9, 3), weights(4, 10, 4, 3), weights(4), stride_h=2)
    result = assert_rewrites("pad_channels", layer, ops=["PAD", "CONV_2D"])
    assert result.main.nodes[1].input(1).shape == (4, 10, 4, 8)


def test_dynamic_range_weights_stay_small():
    stored = Value.constant((weights(6, 13) * 30).astype(np.int8), quant=quantization(0.01))
    result = assert_rewrites("pad_channels", op.FULLY_CONNECTED(f32("x", 2, 13), stored, None))
    assert result.main.nodes[1].input(1).type.dtype == "INT8"


def test_channels_that_need_no_padding_or_cannot_have_it_stay():
    def dense(*shape):
        return op.FULLY_CONNECTED(f32("x", *shape), weights(3, 16), None)

    assert_declines("pad_channels", dense(2, 16), "a multiple of 8")
    assert_declines("pad_channels", dense(8, 2), "flattens")
