"""What the one case for each flag in cases.py does not reach."""

import itertools
import math

import numpy as np
import pytest

from circlepass.errors import OutputsDifferError
from circlepass.rewrite import op
from tests.compat.one.builders import conv, fc, outputs_of, tconv
from tests.compat.one.cases import (
    BETA,
    CASES,
    CUBE,
    GAMMA,
    IMAGE,
    ROWS,
    TO_NCHW,
    TO_NHWC,
    bcq_outputs,
    f32,
    i32,
    with_relu,
)  # fmt: skip
from tests.support import (
    assert_declines,
    assert_rewrites,
    model_of,
    op_counts,
    rewritten,
    weights,
)

TABLE = weights(5, 3)


@pytest.mark.parametrize(
    ("term", "matrix", "is_left", "ops"),
    [
        (fc(CUBE, 5, keep_num_dims=True, fused_activation_function="RELU"), weights(5, 4), True,
         "RESHAPE TRANSPOSE BCQ_FULLY_CONNECTED TRANSPOSE RESHAPE"),
        (op.FULLY_CONNECTED(TABLE, ROWS), TABLE, True, "TRANSPOSE BCQ_FULLY_CONNECTED"),
        (op.GATHER(TABLE, i32("i", 2, 4)), TABLE, True, "BCQ_GATHER"),
        (op.GATHER(TABLE, i32("i", 2, 4)), TABLE, False, "BCQ_GATHER TRANSPOSE"),
        (op.GATHER(TABLE, i32("i", 2, 4), axis=1), TABLE, False, "BCQ_GATHER TRANSPOSE"),
    ],
)  # fmt: skip
def test_bcq_forms(term, matrix, is_left, ops):
    original = model_of(*bcq_outputs([term], matrix, is_left), format="circle")
    result = assert_rewrites("fuse_bcq", original, ops=ops.split())
    assert [value.name for value in result.main.outputs] == ["out1"]


def test_bcq_reports_how_far_the_code_is_from_the_weights():
    outputs = bcq_outputs([fc(ROWS)], weights(4, 3), True, decoded=[np.sign(weights(4, 3))])
    with pytest.raises(OutputsDifferError, match=r"fuse_bcq .* signal to noise \d.* --min-snr"):
        assert_rewrites("fuse_bcq", model_of(*outputs, format="circle"))


def test_bcq_needs_circle():
    assert_declines("fuse_bcq", CASES["fuse_bcq"].fires, "write a .circle file")


def test_shuffled_weights_lie_sixteen_rows_at_a_time_and_stay_shared():
    matrix = fc(ROWS, 32).inputs[1]
    layers = [op.FULLY_CONNECTED(x, matrix) for x in (ROWS, f32("y", 1, 3))]
    result = assert_rewrites("shuffle_weight_to_16x1float32", model_of(*layers, format="circle"))
    first, second = (node.input(1) for node in result.main.nodes)
    order = itertools.product((0, 16), range(3), range(16))
    assert first is second
    assert first.array.ravel().tolist() == [matrix.array[b + i, c] for b, c, i in order]


def test_gelu_between_layers_computes_the_erf_form():
    x, flag = weights(2, 3), "replace_with_fc_gelu_fc"
    front = x @ weights(4, 3).T + weights(4)
    expected = front * (1 + np.vectorize(math.erf)(front / 2**0.5)) @ weights(5, 4).T + weights(5)
    (actual,) = outputs_of(rewritten(flag, CASES[flag].fires, validate=False)[0], x)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_preactivation_batchnorm_in_a_residual_block():
    residual = conv(IMAGE) + f32("y", 1, 5, 6, 4)
    rectified = with_relu(residual * np.float32([1e-10, 1, 2, 3]), BETA)
    pooled = op.MAX_POOL_2D(rectified, filter_height=2, filter_width=2)
    result = assert_rewrites(
        "fuse_preactivation_batchnorm", [conv(rectified), conv(pooled), residual]
    )
    assert "MUL" not in op_counts(result)


def test_preactivation_batchnorm_keeps_the_factor_for_other_users():
    rectified = with_relu(conv(IMAGE) * abs(GAMMA), BETA)
    ops = ["CONV_2D", "MUL", "CONV_2D", "TANH"]
    assert_rewrites("fuse_preactivation_batchnorm", [conv(rectified), op.TANH(rectified)], ops=ops)


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_a_slice_of_channels_goes_into_any_transpose_conv(padding):
    shape = [1, 10, 12, 4] if padding == "SAME" else [1, 12, 13, 4]
    full = op.TRANSPOSE_CONV(
        shape, *tconv(IMAGE).operands[1:], **tconv(IMAGE, padding=padding).options
    )
    assert_rewrites(
        "fuse_slice_with_tconv", op.SLICE(full, [0, 0, 0, 1], [-1] * 4), ops=["TRANSPOSE_CONV"]
    )


def test_nchw_operators_move_between_the_convolutions():
    x = op.TRANSPOSE(conv(IMAGE), TO_NCHW)
    left, right = op.SPLIT_V(x * weights(4, 1, 1) - weights(6), [1, 3], 1, num_splits=2).results()
    joined = op.CONCATENATION(right, op.LOGISTIC(left), axis=-3)
    centred = joined - op.MEAN(joined, [2, 3], keep_dims=True)
    padded = op.PAD(
        op.SLICE(centred, [0, 1, 0, 2], [1, 3, 4, -1]), [[0, 0], [1, 0], [2, 3], [0, 4]]
    )
    outputs = [conv(op.TRANSPOSE(padded, TO_NHWC)), op.REDUCE_MAX(joined, [-1, -2])]
    assert "TRANSPOSE" not in op_counts(assert_rewrites("convert_nchw_to_nhwc", outputs))


def test_operators_with_no_convolution_near_are_taken_for_nchw():
    result = assert_rewrites("convert_nchw_to_nhwc", op.RELU(IMAGE + 1))
    assert [node.op for node in result.main.nodes] == ["TRANSPOSE", "ADD", "RELU", "TRANSPOSE"]
    assert result.main.nodes[1].output.shape == (1, 6, 3, 5)


def test_a_constant_is_not_expanded_to_a_scalar():
    assert_declines("expand_broadcast_const", op.ADD(f32("x"), weights(1)), "last axis")
