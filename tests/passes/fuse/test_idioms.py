import numpy as np
import pytest

from circlepass.rewrite import op
from tests.passes.fuse.layers import assert_default_declines, computed
from tests.support import assert_declines, assert_no_match, assert_rewrites, f32, weights


@pytest.mark.parametrize("spelling", [lambda x: 1 / op.SQRT(x), lambda x: op.POW(x, -0.5)])
def test_rsqrt(spelling):
    assert_rewrites("fuse_rsqrt", spelling(op.EXP(f32("x", 3, 4))), ops=["EXP", "RSQRT"])


def test_the_default_pipeline_makes_no_rsqrt_of_zero():
    x = op.ABS(f32("x", 3))
    assert_default_declines("fuse_rsqrt", 1 / op.SQRT(x), "being 0")
    assert_default_declines("fuse_rsqrt", 1 / op.SQRT(op.ADD(f32("x", 3), 0.1)), "being 0")
    assert_rewrites(None, 1 / op.SQRT(x + 0.1), ops=["ABS", "ADD", "RSQRT"])


def test_infinity_that_is_clamped_does_not_become_nan():
    root = op.SQRT(f32("x", 3))
    assert_declines("fuse_rsqrt", op.MINIMUM(1 / root, 9), "being 0")
    assert_declines("transform_sqrt_div_to_rsqrt_mul", op.TANH(2 / root), "being 0")


def test_other_quotients_are_no_rsqrt():
    assert_no_match("fuse_rsqrt", 2 / op.SQRT(f32("x", 3)))
    assert_declines("fuse_rsqrt", [1, 1] / op.SQRT(f32("x", 3, 1)), "widens")


def softmax(x, axis=-1, factor=None, keep_dims=True):
    shifted = x - op.REDUCE_MAX(x, axis, keep_dims=True)
    powers = op.EXP(shifted if factor is None else shifted * factor)
    return powers / op.SUM(powers, axis, keep_dims=keep_dims)


def test_softmax():
    assert_rewrites("fuse_softmax", softmax(f32("x", -1, 3, 4)), ops=["SOFTMAX"])


def test_temperature_stays_behind_the_maximum():
    """Ahead of it, a row that is masked with the least float would overflow, and give NaN."""
    model = softmax(f32("x", 2, 4), factor=1 / 0.7)
    result = assert_rewrites("fuse_softmax", model, ops=["REDUCE_MAX", "SUB", "MUL", "SOFTMAX"])
    masked = np.full((2, 4), np.finfo(np.float32).min)
    for delegated in (False, True):
        np.testing.assert_allclose(computed(result, masked, delegated=delegated), 0.25, 1e-6)


def test_softmax_with_reshaped_reductions():
    x = f32("x", 4, 4)
    powers = op.EXP(x - op.RESHAPE(op.REDUCE_MAX(x, 1), [4, 1]))
    model = powers * (1 / op.RESHAPE(op.SUM(powers, 1), [4, 1]))
    assert_rewrites("fuse_softmax", model, ops=["SOFTMAX"])


def test_sum_over_or_broadcast_along_another_axis():
    assert_declines("fuse_softmax", softmax(f32("x", 4, 4), axis=0), "last axis")
    assert_declines("fuse_softmax", softmax(f32("x", 4, 4), keep_dims=False), "last axis")


def test_add_n():
    a, b, c, d = (f32(name, 2, 3) for name in "abcd")
    assert_rewrites("fuse_add_n", d + (c + op.ADD(a, b)), into=op.ADD_N(a, b, c, d))
    result = assert_rewrites("fuse_add_n", op.ADD(a, b) + op.ADD(c, d) + a, ops=["ADD", "ADD_N"])
    cancelling = [np.full((2, 3), number, np.float32) for number in (1, 2, 1e20, -1e20)]
    assert (computed(result, *cancelling) == 4).all()
    assert_declines("fuse_add_n", op.ADD(a, b) + weights(3), "broadcasts")
    assert_declines("fuse_add_n", op.ADD(a, b, fused_activation_function="RELU") + c, "RELU")


def test_softmax_as_jax_writes_it():
    def spread(reduced, shape=(4, 1)):
        return op.BROADCAST_TO(op.RESHAPE(reduced, list(shape)), [4, 4])

    x = f32("x", 4, 4)
    powers = op.EXP(x - spread(op.MAXIMUM(op.REDUCE_MAX(x, 1), float("-inf"))))
    assert_rewrites("fuse_softmax", powers / spread(op.SUM(powers, 1)), ops=["SOFTMAX"])
    assert_declines("fuse_softmax", powers / spread(op.SUM(powers, 1), (1, 4)), "last axis")
