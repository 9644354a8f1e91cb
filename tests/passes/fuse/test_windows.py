import itertools

import numpy as np
import pytest

from circlepass.ops.windows import Window
from circlepass.passes.fuse.windows import pads_like_same
from circlepass.rewrite import op
from tests.passes.fuse.layers import int8_conv, layer
from tests.support import assert_declines, assert_no_match, assert_rewrites, f32, i8, weights


def pad(x, *amounts):
    return op.PAD(x, [(0, 0), *amounts, (0, 0)])


def test_same_padding_is_recognised_exactly():
    def windows(before, count, window):
        return [start - before for start in range(0, count * window.stride, window.stride)]

    ranges = range(1, 8), range(1, 6), range(1, 4), range(4), range(4)
    for size, extent, stride, before, after in itertools.product(*ranges):
        window, count = Window(extent, stride), -(-size // stride)
        same = windows(max(0, (count - 1) * stride + extent - size) // 2, count, window)
        valid = windows(before, (size + before + after - extent) // stride + 1, window)
        assert pads_like_same(window, size, (before, after)) == (same == valid)


@pytest.mark.parametrize("kind", ["conv", "depthwise"])
def test_four_different_pad_amounts(kind):
    def model(*amounts):
        return layer(kind, pad(f32("x", 1, 7, 9, 4), *amounts), kernel=(2, 6), padding="VALID")

    assert len(assert_rewrites("fuse_pad", model((0, 1), (2, 3))).main) == 1
    for amounts in [((1, 0), (2, 3)), ((0, 1), (3, 2)), ((2, 3), (0, 1))]:
        assert_declines("fuse_pad", model(*amounts), "not those of SAME")


def test_with_a_stride_the_size_decides():
    def model(size):
        x = pad(f32("x", 1, size, size, 4), (1, 1), (1, 1))
        return layer("conv", x, kernel=(3, 3), padding="VALID", stride_h=2, stride_w=2)

    assert_rewrites("fuse_pad", model(7), ops=["CONV_2D"])
    assert_declines("fuse_pad", model(8), "not those of SAME")
    assert_declines("fuse_pad", model(-1), "not those of SAME")


def test_pad_before_a_dilated_1d_convolution():
    x = op.EXPAND_DIMS(pad(f32("x", -1, 9, 4), (2, 2)), 1)
    model = layer("conv", x, kernel=(1, 3), padding="VALID", dilation_w_factor=2)
    assert_rewrites("fuse_pad", model, ops=["RESHAPE", "CONV_2D"])


def test_int8_pads_with_the_zero_point():
    x = pad(i8("x", 1, 5, 5, 3, zero_point=-20), (1, 1), (1, 1))
    assert_rewrites("fuse_pad", int8_conv(x, 0.05, padding="VALID"), ops=["CONV_2D"])


def test_other_fills_and_padded_channels():
    x, amounts = f32("x", 1, 5, 5, 4), [(0, 0), (1, 1), (1, 1), (0, 0)]
    for padded, because in [
        (op.PADV2(x, amounts, 1.0), "zeros"),
        (op.PAD(x, [*amounts[:3], (0, 1)]), "channels"),
    ]:
        assert_declines("fuse_pad", layer("conv", padded, kernel=(3, 3), padding="VALID"), because)


def test_zeros_are_not_the_minus_infinity_of_a_pool():
    def pool(x, name="MAX_POOL_2D"):
        return op(name)(x, filter_width=3, filter_height=3, padding="VALID")

    x = -op.ABS(f32("x", 1, 5, 5, 2))
    assert_declines("fuse_pad", pool(pad(x, (1, 1), (1, 1))), "maximum of a window")
    lowest = op.PADV2(x, [(0, 0), (1, 1), (1, 1), (0, 0)], -np.inf)
    assert_rewrites("fuse_pad", pool(lowest), ops=["ABS", "NEG", "MAX_POOL_2D"])
    assert_rewrites("fuse_pad", pool(pad(op.ABS(x), (1, 1), (1, 1))))
    assert_declines("fuse_pad", pool(pad(op.SQRT(x), (1, 1), (1, 1))), "maximum of a window")
    positive = pad(op.RELU(f32("x", 1, 5, 5, 2)), (1, 1), (1, 1))
    assert_rewrites("fuse_pad", pool(positive), ops=["RELU", "MAX_POOL_2D"])
    assert_no_match("fuse_pad", pool(positive, "AVERAGE_POOL_2D"))


def test_crop_after_a_transposed_convolution():
    operands = [1, 12, 11, 2], weights(2, 4, 5, 3), f32("x", 1, 5, 4, 3), weights(2)
    full = op.TRANSPOSE_CONV(*operands, padding="VALID", stride_h=2, stride_w=2)
    assert_rewrites("fuse_pad", op.SLICE(full, [0, 1, 1, 0], [1, 10, 8, 2]), ops=["TRANSPOSE_CONV"])
    assert_declines("fuse_pad", op.SLICE(full, [0, 1, 2, 0], [1, 10, 8, 2]), "SAME")


@pytest.mark.parametrize("kind", ["conv", "depthwise"])
@pytest.mark.parametrize(
    ("pads", "crops", "before"),
    [
        ([(2, 3), (3, 4)], [(0, 1), (0, 1)], []),
        ([(0, 1), (0, 1)], [(0, 1), (0, 1)], []),
        ([(4, 1), (1, 3)], [(1, 0), (0, 2)], ["PAD"]),
    ],
    ids=["same", "valid", "other"],
)
def test_dilation(kind, pads, crops, before):
    spread = op.SPACE_TO_BATCH_ND(f32("x", 2, 7, 8, 4), [2, 3], pads)
    conv = layer(kind, spread, kernel=(3, 3), padding="VALID", fused_activation_function="RELU")
    model = op.BATCH_TO_SPACE_ND(conv, [2, 3], crops)
    assert_rewrites("fuse_dilation", model, ops=[*before, conv.op])


def test_dilation_in_one_dimension_with_an_open_batch():
    spread = op.EXPAND_DIMS(op.SPACE_TO_BATCH_ND(f32("x", -1, 12, 4), [2], [(0, 0)]), -3)
    conv = op.RESHAPE(layer("conv", spread, kernel=(1, 3), padding="VALID"), [-1, 4, 4])
    model = op.BATCH_TO_SPACE_ND(conv, [2], [(0, 0)])
    assert_rewrites("fuse_dilation", model, ops=["RESHAPE", "CONV_2D", "RESHAPE"])


def test_int8_dilation():
    spread = op.SPACE_TO_BATCH_ND(i8("x", 1, 8, 8, 3, zero_point=9), [2, 2], [(2, 2), (2, 2)])
    model = op.BATCH_TO_SPACE_ND(int8_conv(spread, 0.05, padding="VALID"), [2, 2], [(0, 0)] * 2)
    assert_rewrites("fuse_dilation", model, ops=["CONV_2D"])


def test_wrappers_that_are_no_dilation():
    def model(block, **options):
        spread = op.SPACE_TO_BATCH_ND(f32("x", 1, 12, 12, 4), [2, 3], [(0, 0)] * 2)
        return op.BATCH_TO_SPACE_ND(layer("conv", spread, **options), block, [(0, 0)] * 2)

    assert_declines("fuse_dilation", model([3, 2], padding="VALID"), "blocks differ")
    assert_declines("fuse_dilation", model([2, 3]), "pads")
    assert_declines("fuse_dilation", model([2, 3], padding="VALID", stride_h=2), "strides")


@pytest.mark.parametrize("is_cropped", [True, False])
def test_dilation_with_computed_amounts(is_cropped):
    x = f32("x", 1, -1, 6, 4)
    extra = op.FLOOR_MOD(op.SLICE(op.SHAPE(x), [1], [1]), 2)

    def amounts(before, after):
        return op.RESHAPE(op.CONCATENATION([before], after, [0, 0], axis=0), [2, 2])

    spread = op.SPACE_TO_BATCH_ND(x, [2, 1], amounts(2, extra + 2))
    spread = spread.typed(x.type.with_shape([2, -1, 6, 4]))
    conv = layer("conv", spread, kernel=(3, 1), padding="VALID")
    crops = amounts(0, extra if is_cropped else extra * 0)
    model = op.BATCH_TO_SPACE_ND(conv, [2, 1], crops).typed(x.type)
    if is_cropped:
        assert_rewrites("fuse_dilation", model, ops=["CONV_2D"])
    else:
        assert_declines("fuse_dilation", model, "computed apart")
