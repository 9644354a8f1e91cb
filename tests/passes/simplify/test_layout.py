import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import op
from tests.support import (
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i8,
    op_counts,
    quantization,
    scaled,
    weights,
)

PASS = "propagate_layout"


def nchw(x):
    return op.TRANSPOSE(x, [0, 3, 1, 2])


def nhwc(x):
    return op.TRANSPOSE(x, [0, 2, 3, 1])


def halves_swapped(x):
    first, second = op.SPLIT(1, x, num_splits=2).results()
    return op.CONCATENATION(op.NEG(second), first, axis=-3)


BETWEEN = {
    "unary": op.TANH,
    "per channel": lambda x: op.MUL(x, weights(4, 1, 1), fused_activation_function="RELU"),
    "per column": lambda x: op.SUB(weights(x.shape[3]), x),
    "reduction": lambda x: x - op.MEAN(x, [2, -1], keep_dims=True),
    "pad": lambda x: op.PAD(x, [[0, 0], [0, 1], [2, 3], [4, 0]]),
    "mirror": lambda x: op.MIRROR_PAD(x, [[0, 0], [0, 0], [1, 2], [0, 1]], mode="REFLECT"),
    "slice": lambda x: op.SLICE(x, [0, 1, 2, 0], [-1, 2, -1, 3]),
    "strided": lambda x: op.STRIDED_SLICE(x, [0, 3, 0], [0, 0, 3], [1, -1, 2], end_mask=3),
    "split": halves_swapped,
    "select": lambda x: op.SELECT(op.GREATER(x, 0), op.EXP(x), op.ZEROS_LIKE(x)),
    "split_v": lambda x: op.SPLIT_V(x, [1, -1], 1, num_splits=2)[1],
    "gather": lambda x: op.GATHER(x, [2, 0, 1], axis=1),
    "tile": lambda x: op.TILE(x, [1, 2, 1, 3]),
    "reverse": lambda x: op.REVERSE_V2(x, [1]),
}


@pytest.mark.parametrize("shape", [(4, 4, 4, 4), (-1, 3, 5, 4)])
@pytest.mark.parametrize("name", BETWEEN)
def test_transposes_cancel_through(name, shape):
    result = assert_rewrites(PASS, nhwc(BETWEEN[name](nchw(f32("x", *shape)))))
    assert "TRANSPOSE" not in op_counts(result)


def test_reshapes_cancel_and_a_constant_of_higher_rank_follows():
    x = f32("x", 2, 3, 4)
    graph = op.RESHAPE(op.MUL(op.RESHAPE(x, [1, 2, 3, 4]), weights(1, 1, 1, 1)), [2, 3, 4])
    assert_rewrites(PASS, graph, ops=["MUL"])


def test_transpose_and_reshape_cancel_together():
    x = f32("x", 1, 1, 5, 4)
    flat = op.ADD(op.RESHAPE(nchw(x), [1, 4, 5]), weights(4, 1))
    assert_rewrites(PASS, nhwc(op.RESHAPE(flat, [1, 4, 1, 5])), ops=["ADD"])


def test_reshapes_cancel_through_softmax_and_matrix_products():
    q, k = (op.RESHAPE(f32(name, 2, 3, 4, 4), [6, 4, 4]) for name in "qk")
    scores = op.FULLY_CONNECTED(
        op.SOFTMAX(op.BATCH_MATMUL(q, k)), weights(5, 4), keep_num_dims=True
    )
    graph = op.RESHAPE(scores, [2, 3, 4, 5])
    assert_rewrites(PASS, graph, ops=["BATCH_MATMUL", "SOFTMAX", "FULLY_CONNECTED"])


def test_reduction_that_drops_axes_takes_the_transpose_in():
    assert_rewrites(PASS, op.MEAN(nchw(f32("x", 2, 3, 3, 3)), [2, 3]), ops=["MEAN"])


def test_constant_with_another_user_is_not_changed_for_it():
    shared = Value.constant(weights(3, 1, 1))
    moved = nhwc(op.MUL(nchw(f32("x", 1, 3, 3, 3)), shared))
    assert_rewrites(PASS, [moved, op.ADD(f32("y", 3, 3, 3), shared)], ops=["MUL", "ADD"])


def test_intermediate_that_is_an_output_keeps_its_layout():
    inner = op.TANH(nchw(f32("x", 1, 3, 3, 3)))
    assert op_counts(assert_rewrites(PASS, [inner, nhwc(op.NEG(inner))]))["TRANSPOSE"] == 1


def test_int8_keeps_its_scales():
    stored = Value.constant(np.int8([[[9]], [[-50]], [[70]]]), quant=quantization(0.02, 1))
    graph = nhwc(scaled(op.ADD(nchw(i8("x", 1, 3, 3, 3)), stored), 0.07, -4))
    assert_rewrites(PASS, graph, ops=["ADD"])


def test_fp16_constant_stays_fp16():
    packed = op.DEQUANTIZE(weights(3, 3, 3).astype(np.float16))
    graph = nhwc(op.ADD(nchw(f32("x", 1, 3, 3, 3)), packed))
    assert_rewrites(PASS, graph, ops=["DEQUANTIZE", "ADD"])


def test_move_without_a_gain_is_not_made():
    assert_declines(PASS, op.TANH(nchw(f32("x", 1, 3, 3, 3))), "fewer views")


def test_transpose_is_not_moved_onto_a_larger_tensor():
    small = [nchw(f32(name, *shape)) for name, shape in (("x", (1, 9, 1, 2)), ("y", (1, 1, 9, 2)))]
    assert_declines(PASS, op.ADD(*small), "fewer views")


def test_softmax_keeps_its_axis():
    assert_no_match(PASS, nhwc(op.SOFTMAX(nchw(f32("x", 3, 3, 3, 3)))))


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: op.SLICE(x, [0, 0, 1, 2], [-1, -1, 1, -1]),
        lambda x: op.STRIDED_SLICE(x, [0, 0, 1, -3], [0, 0, -1, 0], [1, 1, 2, 1], end_mask=11),
    ],
)
def test_slices_of_open_axes_move(cut):
    result = assert_rewrites(PASS, nhwc(cut(nchw(f32("x", -1, -1, -1, 4)))))
    assert len(result.main.nodes) == 1


@pytest.mark.parametrize("axis", [1, -1])
def test_arg_max_moves(axis):
    best = op.ARG_MAX(nchw(f32("x", 2, 4, 4, 4)), axis, output_type="INT32")
    assert assert_rewrites(PASS, best).main.nodes[0].op == "ARG_MAX"


def test_select_of_whole_rows_stays():
    x, rows = f32("x", 4, 4, 4, 4), op.GREATER(f32("y", 4), 0)
    moved = op.TRANSPOSE(x, [1, 0, 2, 3])
    assert_no_match(PASS, op.TRANSPOSE(op.SELECT(rows, moved, weights(4, 4, 4, 4)), [1, 0, 2, 3]))
