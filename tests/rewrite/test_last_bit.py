"""No rewrite changes a last bit that a later operator makes much of."""

import numpy as np
import pytest

from circlepass.ir import TensorType
from circlepass.rewrite import build_graph, const, op, rule
from tests.passes.fuse.layers import assert_default_declines, computed, layer
from tests.support import (
    assert_declines,
    assert_rewrites,
    f32,
    i32,
    quantization,
    rewritten,
    weights,
)

X = f32("x", 4, 4)
STEPS = {
    "FLOOR": op.FLOOR,
    "CEIL": op.CEIL,
    "ROUND": op.ROUND,
    "SIGN": op.SIGN,
    "CAST": lambda y: op.CAST(y, out_data_type="INT32"),
    "GREATER": lambda y: op.GREATER(y, 0.5),
    "FLOOR_DIV": lambda y: op.FLOOR_DIV(y, 3),
    "FLOOR_MOD": lambda y: op.FLOOR_MOD(y, 3),
}


def chain(x=X):
    return op.DIV(x, 49) * 7


@rule(lambda x, divisor: op.DIV(x, const(divisor)))
def plugin(x, divisor):
    """Multiply by the reciprocal."""
    return op.MUL(x, 1 / divisor.array)


@rule(lambda x, shift, scale: (x + const(shift)) * const(scale))
def distribute(x, shift, scale):
    """As many operations as before, on other constants."""
    return op.MUL(x, scale) + shift.array * scale.array


@pytest.mark.parametrize("step", STEPS)
def test_every_step(step):
    assert_declines("fuse_affine_after", STEPS[step](layer("dense", X) * 255), f"by {step}")


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("merge_affine", chain()),
        ("fuse_affine_before", layer("dense", op.MUL(X, 0.3))),
        ("fuse_hard_swish", op.RELU6(op.ADD(X, 3)) * X / 6),
        ("fuse_rsqrt", 1 / op.SQRT(op.ABS(X) + 1)),
        ("fuse_mul_with_div", op.MUL(X, 7) / 49),
        ("transform_sqrt_div_to_rsqrt_mul", X / op.SQRT(op.ABS(X) + 1)),
        ("decompose_hardswish", op.HARD_SWISH(X)),
        ("decompose_bias", layer("dense", X)),
        ("fold_constants", X + op.LOG(np.float32([8]))),
        (plugin, op.DIV(X, 49)),
        (distribute, op.ADD(X, 3) * 0.1),
    ],
)
def test_every_kind_of_pass(name, term):
    assert rewritten(name, term, validate=False)[1].applied
    assert_declines(name, op.FLOOR(term), "rounded next")


def called(y, body):
    inputs = {key: f32("inner", 4, 4) for key in ("then_branch", "else_branch")}
    branches = {key: build_graph([inner], [body(inner)]) for key, inner in inputs.items()}
    return op.IF(op.CAST(f32("flag", 1), out_data_type="BOOL"), y, **branches).typed(y.type)


@pytest.mark.parametrize(
    "floored",
    [
        lambda: op.FLOOR(op.CONCATENATION(X, chain(), axis=1)),
        lambda: op.FLOOR(op.PAD(op.GATHER(chain(), [1, 0]), [[1, 1], [0, 0]])),
        lambda: op.FLOOR(op.SPLIT(1, chain(), num_splits=2)[1]),
        lambda: op.FLOOR(op.RELU(chain()) + f32("y", 4)),
        lambda: called(chain(), op.FLOOR),
        lambda: op.FLOOR(called(X, chain)),
    ],
)
def test_step_behind_other_operators(floored):
    assert_declines("merge_affine", floored(), "rounded next")


def test_pixels_come_back_as_they_were_computed():
    def restored(name):
        return ((op.DIV(f32(name, 256), 127.5) - 1) * 0.5 + 0.5) * 255

    model = op.FLOOR(op.CONCATENATION(restored("a"), restored("b")))
    result, _ = rewritten(None, model, validate=False)
    pixels = [np.arange(256, dtype=np.float32)] * 2
    np.testing.assert_array_equal(computed(result, *pixels), computed(model, *pixels))


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("fuse_activation", op.RELU(layer("dense", X))),
        ("remove_identities", op.MUL(op.EXP(X), 1)),
        ("remove_negations", X + op.NEG(op.EXP(X))),
        ("common_subexpression_elimination", op.EXP(X) + op.EXP(X)),
        ("fold_constants", X + op.DIV(weights(4), 3.0)),
        ("decompose_squared_difference", op.SQUARED_DIFFERENCE(X, 3)),
        ("fuse_leaky_relu", op.MAXIMUM(X, op.MUL(X, 0.2))),
        ("fc_to_conv", layer("dense", X)),
        ("merge_affine", layer("dense", chain())),
    ],
)
def test_what_keeps_the_operations_or_lies_behind_a_layer_is_done(name, term):
    assert rewritten(name, op.FLOOR(term), validate=False)[1].applied


@pytest.mark.parametrize(
    "small_step",
    [
        lambda y: op.ARG_MAX(y, 1, output_type="INT32"),
        lambda y: op.QUANTIZE(y).typed(TensorType("INT8", y.shape, quantization(0.1))),
    ],
)
def test_small_steps_hold_back_only_the_default_pipeline(small_step):
    assert_default_declines("merge_affine", small_step(chain()), "rounded next")
    assert rewritten("merge_affine", small_step(chain()), validate=False)[1].applied


@pytest.mark.parametrize(
    ("term", "because"),
    [
        (op.SQRT(1 - op.RELU(chain())), "SQRT follows a sum"),
        (op.LOG(op.ADD(X, 0.3) + 0.4), "LOG follows a sum"),
        (op.LOG(op.MAXIMUM(op.ADD(X, 0.3) + 0.4, 1e-7)), "LOG follows a sum"),
        (op.RELU(chain()) + 12582912, "magnifies"),
        (op.RELU(op.ADD(X, 3.5) + 3) * 1e6, "magnifies"),
        (op.ADD(X, 0.1) - 0.1 - X, "magnifies"),
    ],
)
def test_cancellation(term, because):
    assert_declines("merge_affine", term, because)


def test_epsilon_does_not_become_a_bias():
    """XNNPACK starts its sum from the bias, so products that cancel would take it with them."""
    dense = op.FULLY_CONNECTED(X, weights(4, 4), None)
    assert_declines("fuse_affine_after", op.LOG(dense + 1e-9), "added last")
    assert_declines("fuse_affine_after", op.LOG(dense + 1e-3), "LOG follows a sum")


def test_what_cannot_cancel_is_merged():
    assert_rewrites("merge_affine", op.LOG(chain(op.EXP(X))), ops=["EXP", "MUL", "LOG"])
    mask = np.float32([0, 0, -1e9, -1e9])
    assert_rewrites("merge_affine", op.RELU(chain()) + mask, ops=["MUL", "RELU", "ADD"])


BLENDS = {
    "MEAN": lambda y: op.MEAN(y, [1]),
    "SUM": lambda y: op.SUM(y, [1]),
    "AVERAGE_POOL_2D": lambda y: op.AVERAGE_POOL_2D(y, filter_width=2, filter_height=2),
    "RESIZE_BILINEAR": lambda y: op.RESIZE_BILINEAR(y, [8, 8]),
}


@pytest.mark.parametrize("blend", BLENDS)
def test_a_flat_region_carries_the_last_bit_through_an_average(blend):
    assert_declines("merge_affine", op.FLOOR(BLENDS[blend](chain(f32("x", 1, 4, 4, 2)))), "FLOOR")


def test_a_variance_does_not_carry_it():
    centred = op.SQUARE(op.ADD(X, 0.5) * 2 + 1)
    assert_rewrites("merge_affine", op.RSQRT(op.MEAN(centred, [1]) + 1e-6))


def test_the_last_bit_of_an_angle_counts():
    assert_declines("merge_affine", op.SIN(X / 3600 / 24), "large angle")


@pytest.mark.parametrize(
    ("before", "because"),
    [
        (1 - op.LOGISTIC(X), "exactly 0"),
        (1 - op.ABS(X) * op.COS(X), "exactly 0"),
        (X - np.float32([6.5, 3.4, 0, 0]), "would cancel"),
        (op.MEAN(X * (1 / 255), [0], keep_dims=True), "could overflow"),
    ],
)
def test_what_is_exact_before_a_layer_stays_there(before, because):
    assert_declines("fuse_affine_before", op.FULLY_CONNECTED(before, weights(3, 4)), because)


def test_an_epsilon_is_not_moved_ahead_of_a_sum_that_may_cancel():
    residual = op.FULLY_CONNECTED(X, weights(4, 4)) + f32("y", 4, 4) + 1e-9
    assert_declines("fuse_affine_after", op.ABS(residual), "added last")


def test_a_maximum_that_scrubs_nan_behind_a_reduction_stays():
    assert_declines("fuse_relu6", op.MAXIMUM(op.MEAN(op.LOG(X), [1]), 0), "NaN")


def test_the_sign_of_a_zero_is_followed_through_views():
    angle = op.ATAN2(op.RESHAPE(X + 0, [16]), f32("y", 16))
    assert_declines("remove_identities", angle, "sign of a zero")


def test_a_packed_shape_is_as_long_as_its_parts_are_many():
    count = op.CUSTOM(op.CAST(X, out_data_type="INT32"), custom_code="Count").typed(i32("").type)
    flat = op.RESHAPE(X, op.PACK(count).typed(i32("", 1).type))
    result, _ = rewritten("fold_shapes", flat, resizable=True, validate=False)
    assert "PACK" not in {node.op for node in result.nodes()}


def test_a_shape_of_unknown_length_gives_an_unknown_rank():
    x = f32("x", 1, 6)
    flat = op.RESHAPE(op.TANH(x), op.SHAPE(op.SQUEEZE(x))).typed(f32("", 6).type)
    result, report = rewritten(None, op.SOFTMAX(flat), resizable=True)
    assert report.validation.equal and "SHAPE" in {node.op for node in result.nodes()}
