import numpy as np
import pytest

from circlepass.formats import model_bytes
from circlepass.ir import Value
from circlepass.rewrite import op
from tests.passes.fuse.layers import (
    KINDS,
    assert_default_declines,
    half,
    int8_conv,
    int8_weights,
    layer,
)
from tests.support import (
    as_model,
    assert_declines,
    assert_rewrites,
    f32,
    i8,
    op_counts,
    quantization,
    scaled,
    weights,
)

AFTER, BEFORE = "fuse_affine_after", "fuse_affine_before"
SIZES = [((4, 4, 4, 4), 4, (4, 4)), ((2, 7, 3, 4), 8, (5, 1))]


def image():
    return f32("x", 2, 5, 6, 4)


@pytest.mark.parametrize(("shape", "units", "kernel"), SIZES, ids=["equal", "different"])
@pytest.mark.parametrize("kind", KINDS)
def test_batch_norm_scales_the_bias_and_the_right_axis_of_any_kernel(kind, shape, units, kernel):
    y = layer(kind, f32("x", *shape), units, kernel)
    y = (y - weights(units, seed=1)) / weights(units, seed=2) * weights(1, 1, units)
    y = op.SUB(weights(units), y, fused_activation_function="RELU6")
    assert len(assert_rewrites(AFTER, y).main) == 1


@pytest.mark.parametrize(("shape", "units", "kernel"), SIZES, ids=["equal", "different"])
@pytest.mark.parametrize("kind", KINDS)
def test_before_any_layer(kind, shape, units, kernel):
    x = op.MUL(f32("x", *shape), weights(4))
    options = {"fused_activation_function": "RELU"}
    if kind != "transposed":
        x, options = (
            x + weights(4, seed=1),
            options | ({} if kind == "dense" else {"padding": "VALID"}),
        )
    assert len(assert_rewrites(BEFORE, layer(kind, x, units, kernel, **options)).main) == 1


@pytest.mark.parametrize("kind", ["conv", "depthwise", "transposed"])
def test_padding_does_not_get_the_addend(kind):
    assert_declines(BEFORE, layer(kind, op.ADD(image(), weights(4))), "pads")


@pytest.mark.parametrize("batch", [1, -1])
def test_through_a_permutation_that_is_not_its_own_inverse(batch):
    conv = layer("conv", f32("x", batch, 4, 4, 4))
    moved = op.RESHAPE(op.TRANSPOSE(conv, [0, 3, 1, 2]), [batch, 4, 16])
    assert_rewrites(AFTER, moved * weights(4, 1), ops=["CONV_2D", "TRANSPOSE", "RESHAPE"])
    assert_declines(AFTER, moved * weights(16), "for each channel")
    moved = op.TRANSPOSE(op.MUL(f32("x", batch, 4, 4, 4), weights(4, 1, 1)), [0, 2, 3, 1])
    assert_rewrites(BEFORE, layer("conv", moved), ops=["TRANSPOSE", "CONV_2D"])


def test_through_a_split_of_the_units_and_a_crop():
    heads = op.RESHAPE(layer("dense", f32("x", 5, 3), 6), [5, 2, 3])
    assert_rewrites(AFTER, heads + weights(2, 1), ops=["FULLY_CONNECTED", "RESHAPE"])
    conv = layer("conv", image())
    crop = op.SLICE(conv, [0, 1, 1, 0], [2, 3, 3, 4])
    assert_rewrites(AFTER, crop + weights(4), ops=["CONV_2D", "SLICE"])
    assert_declines(AFTER, op.SLICE(conv, [0, 0, 0, 1], [2, 5, 6, 2]) + weights(2), "layout")


def test_dense_layer_that_flattens_its_input():
    x = op.MUL(f32("x", 2, 3, 4), weights(4)) + weights(3, 1)
    assert_rewrites(BEFORE, op.FULLY_CONNECTED(x, weights(5, 12), None), ops=["FULLY_CONNECTED"])
    assert_declines(BEFORE, op.FULLY_CONNECTED(x, weights(5, 4), None), "for each channel")


def test_mul_that_widens_the_input():
    assert_declines(BEFORE, layer("dense", op.MUL(f32("x", 3, 1), weights(4))), "widens")


def test_addend_that_raises_the_rank():
    assert_declines(AFTER, layer("dense", f32("x", 3, 4), 2) + weights(1, 1, 2), "widens")


def test_addend_for_each_row_after_a_scalar_one_before():
    model = layer("dense", op.ADD(f32("x", 2, 2), [0.5]), 2) + weights(2, 1)
    assert_rewrites([BEFORE, AFTER], model, ops=["FULLY_CONNECTED", "ADD"])


def test_result_with_a_second_user_or_that_is_an_output():
    conv = layer("conv", image())
    pool = op.MAX_POOL_2D(conv, filter_width=2, filter_height=2)
    assert_declines(AFTER, [conv * weights(4), pool], "another user")
    assert_declines(AFTER, [conv * weights(4), conv], "another user")
    step = op.MUL(image(), weights(4))
    assert_declines(BEFORE, [layer("conv", step), step], "another user")


def test_step_that_only_layers_read_goes_into_all():
    x = op.MUL(image(), weights(4)) + weights(4, seed=1)
    model = [layer("dense", x, 3), layer("conv", x, 5, (1, 1))]
    assert_rewrites(BEFORE, model, ops=["FULLY_CONNECTED", "CONV_2D"])


def test_only_a_positive_factor_passes_a_relu():
    conv = layer("conv", image(), fused_activation_function="RELU")
    assert_rewrites(AFTER, conv * abs(weights(4)), ops=["CONV_2D"])
    assert_declines(AFTER, conv * [1, 2, -1, 3], "fused RELU")
    assert_declines(AFTER, conv + 1, "fused RELU")
    assert_declines(AFTER, layer("conv", image(), fused_activation_function="RELU6") * 2, "RELU6")
    relu = op.MUL(image(), weights(4), fused_activation_function="RELU")
    assert_declines(BEFORE, layer("conv", relu), "fused RELU")


def test_absent_and_run_time_bias():
    x = f32("x", 2, 3)
    assert_rewrites(AFTER, op.FULLY_CONNECTED(x, weights(4, 3)) + 1, ops=["FULLY_CONNECTED"])
    assert_declines(AFTER, op.FULLY_CONNECTED(x, weights(4, 3), f32("b", 4)) * 2, "not constant")


@pytest.mark.parametrize("on_one_buffer", [False, True])
def test_shared_weights_are_neither_changed_nor_stored_twice(on_one_buffer):
    shared = Value.constant(weights(64, 64))
    other = shared.clone() if on_one_buffer else shared
    model = [
        op.FULLY_CONNECTED(f32("x", 2, 64), shared) * weights(64),
        op.FULLY_CONNECTED(f32("y", 2, 64), other),
    ]
    assert_rewrites(AFTER, model, ops=["FULLY_CONNECTED"] * 2)
    kept = assert_rewrites(None, [op.RELU(model[0]), model[1]])
    assert op_counts(kept)["MUL"] == 1


def test_float16_weights_take_an_addend_and_are_not_expanded():
    dense = op.FULLY_CONNECTED(f32("x", 2, 64), half(weights(32, 64)), half(weights(32)))
    model = as_model(dense + half(weights(32, seed=1)))
    result = assert_rewrites(AFTER, model, ops=["DEQUANTIZE", "FULLY_CONNECTED"])
    assert len(model_bytes(result)) < len(model_bytes(model))
    assert_declines(AFTER, dense * weights(32), "no plain float32")


def test_int8_weights_take_a_factor_in_their_scales():
    def dense(scale):
        return op.FULLY_CONNECTED(f32("x", 2, 8), op.DEQUANTIZE(int8_weights(4, 8, scale=scale)))

    ops = ["DEQUANTIZE", "FULLY_CONNECTED"]
    assert_rewrites(AFTER, dense([0.1, 0.2, 0.3, 0.4]) * [2, -3, 0.5, 1], ops=ops)
    assert_rewrites(AFTER, dense(0.1) * -3, ops=ops)
    assert_declines(AFTER, dense(0.1) * weights(4), "quantised anew")


def test_int8_arithmetic_stays():
    factor = Value.constant(np.int8([1, 50, -100, 127]), quant=quantization(0.02))
    model = scaled(int8_conv(i8("x", 1, 5, 5, 3), 0.05) * factor, 0.05)
    assert_declines(AFTER, model, "one step")


def test_constants_that_are_not_finite():
    assert_declines(AFTER, layer("conv", image()) + np.float32([0, -np.inf, 0, 0]), "finite")
    assert_declines(AFTER, layer("conv", image()) / [1, 0, 1, 1], "other than 0")


@pytest.mark.parametrize(
    ("chain", "ops"),
    [
        (lambda x: op.MUL(x, 2) * weights(4) / 3, ["MUL"]),
        (lambda x: op.ADD(x, 2) - weights(6, 1), ["ADD"]),
        (lambda x: 1 - op.ADD(x, weights(4)), ["SUB"]),
        (lambda x: op.SUB(x, weights(4)) * weights(4, seed=1) + 3, ["MUL", "ADD"]),
        (lambda x: ((op.MUL(x, 2) + 1) * weights(4) - 5) / 7, ["MUL", "ADD"]),
        (lambda x: op.RESHAPE(op.MUL(x, 2), [-1, 4]) * weights(4), ["MUL", "RESHAPE"]),
        (lambda x: op.EXP(op.MUL(x, 2) * 0.5), ["EXP"]),
        (lambda x: op.MUL(op.MUL(x, 2), 0.5, fused_activation_function="RELU"), ["MUL"]),
    ],
)
def test_chains(chain, ops):
    assert_rewrites("merge_affine", chain(image()), ops=ops)


@pytest.mark.parametrize(
    ("chain", "because"),
    [
        (lambda x: op.ADD(x, 1) * 2, "already"),
        (lambda x: op.ADD(x, 1, fused_activation_function="RELU") + 2, "fused RELU"),
        (lambda x: op.ADD(x, 12582912) - 12582912, "too large"),  # this rounds to integers
        (lambda x: op.FLOOR(op.DIV(x, 3) * 9), "rounded next"),
        (lambda x: op.MUL(x, weights(4)) * weights(6, 1), "grow"),
        (lambda x: op.SUB(1, x) + 1e-9, "rounded away"),
        (lambda x: op.SUB(1, x) + 1e-7, "rounded away"),  # it would be 1.2e-7
        (lambda x: op.SUB(1, x) + np.float32([1, 1e-9, 2, 3]), "rounded away"),
        (lambda x: op.MUL(x, 1e-25) * 1e-25, "underflow"),
        (lambda x: op.MUL(x, 1e25) * 1e25, "finite"),
        (lambda x: op.MUL(x, 1e20) * 1e-20, "too large to cancel"),
        (lambda x: op.DIV(2, x) * 3, "divide"),
    ],
)
def test_chains_that_stay(chain, because):
    assert_declines("merge_affine", chain(image()), because)


def test_two_sides_of_a_difference_keep_rounding_alike():
    seconds, start = f32("a", 4) / 1000, f32("b", 4) / 1000 / 60
    assert_declines("merge_affine", [seconds / 60 - start, seconds], "rounds alike")
    assert_declines("merge_affine", [seconds / 60 / 24 - start / 24, seconds], "rounds alike")
    assert_rewrites("merge_affine", seconds / 24 - start, ops=["MUL", "MUL", "SUB"])


def test_addend_across_a_sum():
    dense, y = layer("dense", f32("x", 4, 4)), f32("y", 2, 4, 4)
    ops = ["FULLY_CONNECTED", "ADD"]
    assert_rewrites(AFTER, op.ADD(weights(4), y + dense, fused_activation_function="RELU"), ops=ops)
    assert_rewrites(AFTER, op.ADD(y, weights(4)) + dense, ops=ops)
    assert_declines(AFTER, y + dense + weights(4, 1), "for each channel")
    assert_declines(AFTER, dense + op.EXP(dense) + weights(4), "another user")


@pytest.mark.parametrize("pool", ["MAX_POOL_2D", "AVERAGE_POOL_2D"])
def test_batch_norm_through_pools(pool):
    def model(scale):
        x = op.MUL(op.SIN(f32("x", 2, 5, 5, 5)), scale) + weights(5)
        pooled = op(pool)(x, filter_width=2, filter_height=2, stride_w=2, stride_h=2)
        return layer("dense", op.MEAN(pooled, [1, -2]))

    assert_rewrites(BEFORE, model(abs(weights(5))), ops=["SIN", pool, "MEAN", "FULLY_CONNECTED"])
    assert op_counts(assert_rewrites(BEFORE, model(abs(weights(5, 1)))))["MUL"] == 1
    signed = assert_rewrites(BEFORE, model([1, -1, 2, 3, 4]))
    assert op_counts(signed)["MUL"] == (pool == "MAX_POOL_2D")


def test_chain_that_is_clamped_and_then_truncated_stays():
    pixels = op.MINIMUM(op.DIV(f32("x", 4, 4), 49) * 7, 255)
    assert_declines("merge_affine", op.FLOOR(op.RESHAPE(pixels, [16])), "rounded")


def test_offset_that_later_factors_magnify_stays():
    """As where a latitude is normalised: the digits that matter lie far below the offset."""
    centred = op.SUB(f32("x", 4, 4), 48.1)
    dense = op.FULLY_CONNECTED(centred, weights(3, 4) * 500, None)
    assert_declines("fuse_affine_before", dense, "too large")
    assert_declines("merge_affine", centred * 500 + 1, "too large")


@pytest.mark.parametrize("size", [5, 0.01])
def test_offset_of_coordinates_stays_whatever_the_weights(size):
    centred = op.SUB(f32("x", 1, 2), [37.7749, -122.4194])
    assert_declines(BEFORE, op.FULLY_CONNECTED(centred, weights(4, 2) * size, None), "too large")


def test_epsilon_does_not_vanish_in_a_bias():
    dense = op.FULLY_CONNECTED(f32("x", 1, 2), -np.eye(2, dtype=np.float32), [1.0, 1.0])
    assert_declines(AFTER, dense + 1e-8, "rounded away")
    assert_declines(AFTER, dense + f32("y", 1, 2) + 1e-8, "rounded away")
    shifted = op.SUB(op.EXP(f32("x", 1, 2)), 1)
    assert_declines(BEFORE, op.FULLY_CONNECTED(shifted, weights(2, 2), [1e-9] * 2), "rounded away")


def test_large_bias_is_neither_magnified_nor_cancelled():
    dense = op.FULLY_CONNECTED(f32("x", 1, 2), np.eye(2, dtype=np.float32), [-37.77, 122.42])
    assert_declines(AFTER, dense * 1000, "too large")
    assert_declines(AFTER, dense - 65535, "too large")
    rounding = op.FULLY_CONNECTED(f32("x", 1, 2), weights(2, 2), [12582912.0] * 2)
    assert_declines(AFTER, rounding - 12582912, "too large")


def test_weights_do_not_underflow_but_in_a_dead_channel():
    x = f32("x", 2, 4)
    assert_declines(AFTER, op.FULLY_CONNECTED(x, weights(3, 4) * 1e-20, None) * 1e-20, "underflow")
    dead = weights(3, 4) * np.float32([[1], [1e-36], [1]])
    assert_rewrites(AFTER, op.FULLY_CONNECTED(x, dead, None) * 1e-3, ops=["FULLY_CONNECTED"])


@pytest.mark.parametrize(
    "normalised",
    [
        lambda x: op.SUB(x, 127.5) / 127.5,
        lambda x: op.DIV(x, 127.5) - 1,
        lambda x: op.SUB(x, [123.68, 116.78, 103.94]) * [1 / 58.4, 1 / 57.1, 1 / 57.4],
        lambda x: (op.DIV(x, 255) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    ],
)
def test_image_normalisation_goes_into_the_first_layer(normalised):
    conv = layer("conv", normalised(f32("x", 1, 8, 8, 3)), padding="VALID")
    assert_rewrites(None, conv, ops=["CONV_2D"])


@pytest.mark.parametrize("seed", range(5))
def test_wide_batch_norm_with_trained_statistics_fuses(seed):
    mean, spread, gamma, beta = weights(4, 1024, seed=seed)
    y = (layer("dense", f32("x", 2, 8), 1024) - 3 * mean) / np.exp(spread / 2) * gamma + beta / 5
    assert_rewrites(None, y * op.LOGISTIC(y), ops=["FULLY_CONNECTED", "LOGISTIC", "MUL"])


def test_small_layer_is_not_lost_in_its_sibling():
    x = f32("x", 2, 4)
    large, small = (op.FULLY_CONNECTED(x, weights(3, 4) * size, None) for size in (1, 1e-9))
    assert_default_declines("fuse_sibling_fc", large + small, "rounded away")
