"""Each legalisation on the cases that could break it, validated in the interpreter."""

import numpy as np
import pytest

from circlepass.ir import Buffer, TensorType, Value
from circlepass.ops.versions import version_of
from circlepass.rewrite import op
from circlepass.validate.compare import CompareSettings
from circlepass.validate.sources import read_samples
from tests.support import (
    as_model,
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i8,
    i32,
    op_counts,
    quantization,
    rewritten,
    scaled,
    tensor,
    weights,
)

RELU = {"fused_activation_function": "RELU"}


def x(*shape):
    return f32("x", *shape or (2, 3, 4))


def y(*shape):
    return f32("y", *shape or (2, 3, 4))


def q(*shape, name="x"):
    return i8(name, *shape or (2, 3, 4), zero_point=3)


def like_q(term):
    return scaled(term, 0.05, 3)


def mask(*shape, name="c"):
    return tensor("BOOL", name, *shape)


def int64(numbers):
    return Value.constant(np.array(numbers, np.int64))


def int8_weights(*shape, per_channel=True):
    scales = np.linspace(0.01, 0.02, shape[0]) if per_channel else 0.01
    stored = (weights(*shape) * 40).clip(-127, 127).astype(np.int8)
    return Value.constant(stored, quant=quantization(scales))


def fc(*operands, **options):
    return op.FULLY_CONNECTED(*operands, **options)


def island(name, *inputs):
    result = op(name)(*map(op.DEQUANTIZE, inputs))
    return op.QUANTIZE(result).typed(i8("", *result.shape, scale=0.2, zero_point=-9).type)


def deconvolution(bias):
    return op.TRANSPOSE_CONV(
        [1, 6, 8, 5], weights(5, 3, 2, 2), x(1, 3, 4, 2), *bias, stride_w=2, stride_h=2, **RELU
    )


# For each pass: the operators that must be gone afterwards, and the graphs.
REWRITES = {
    "expand_fp16_weights": (
        "DEQUANTIZE",
        [lambda: x() + op.DEQUANTIZE(weights(4).astype(np.float16))],
    ),
    "expand_quantized_weights": (
        "DEQUANTIZE",
        [lambda: fc(x(), op.DEQUANTIZE(int8_weights(5, 4)), None)],
    ),
    "decompose_gelu": ("GELU", [lambda: op.GELU(x()), lambda: op.GELU(x(), approximate=True)]),
    "decompose_hardswish": ("HARD_SWISH", [lambda: op.HARD_SWISH(op.MUL(x(), 3))]),
    "decompose_leaky_relu": (
        "LEAKY_RELU PRELU",
        [
            *(lambda a=a: op.LEAKY_RELU(x(), alpha=a) for a in (0.2, -0.5, 3.0)),
            lambda: op.PRELU(x(), weights(3, 1) * 2),
        ],
    ),
    "decompose_clamp": (
        "RELU_0_TO_1 RELU_N1_TO_1",
        [lambda: op.RELU_0_TO_1(x()), lambda: op.RELU_N1_TO_1(x())],
    ),
    "decompose_softmax": (
        "SOFTMAX LOG_SOFTMAX",
        [lambda: op.SOFTMAX(x(-1, 3, 3), beta=0.5), lambda: op.LOG_SOFTMAX(x())],
    ),
    "decompose_activation": (
        "",
        [
            lambda: deconvolution([weights(5)]),
            lambda: like_q(op.ADD(q(), q(name="y"), fused_activation_function="RELU6")),
        ],
    ),
    "decompose_squared_difference": (
        "SQUARED_DIFFERENCE",
        [lambda: op.SQUARED_DIFFERENCE(x(), y(3, 1))],
    ),
    "decompose_square": (
        "SQUARE POW",
        [lambda: op.SQUARE(x()), *(lambda e=e: op.POW(x(), e) for e in (3, 0.5, 1.5))],
    ),
    "decompose_add_n": ("ADD_N", [lambda: op.ADD_N(x(), y(), weights(2, 3, 4))]),
    "decompose_l2_norm": ("L2_NORMALIZATION", [lambda: op.L2_NORMALIZATION(x())]),
    "decompose_logical": (
        "REDUCE_ANY REDUCE_ALL LOGICAL_OR LOGICAL_NOT",
        [
            lambda: op.REDUCE_ANY(mask(9, 2), [-1], keep_dims=True),
            lambda: op.REDUCE_ALL(mask(2, 9), [0]),
            lambda: op.LOGICAL_OR(op.LOGICAL_NOT(mask(9, 2)), mask(2, name="d")),
        ],
    ),
    "decompose_reduction": (
        "REDUCE_MAX REDUCE_PROD",
        [lambda: op.REDUCE_MAX(i32("x", 7, 2), [0]), lambda: op.REDUCE_PROD(x(), [1, -1])],
    ),
    "decompose_one_hot": (
        "ONE_HOT",
        [lambda a=a: op.ONE_HOT(i32("i", 4, 4), 4, 2.0, -1.0, axis=a) for a in (-1, 0, 1)],
    ),
    "flatten_reduction": ("", [lambda: like_q(op.MEAN(q(2, 3, 4, 5), [-1], keep_dims=True))]),
    "select_to_v2": ("SELECT", [lambda: op.SELECT(mask(4), x(4, 4), y(4, 4))]),
    "decompose_select": (
        "SELECT SELECT_V2",
        [
            lambda: op.SELECT(mask(4), i32("x", 4, 4), i32("y", 4, 4)),
            lambda: op.SELECT_V2(mask(4), mask(4, 4, name="d"), mask(4, 1, name="e")),
            lambda: like_q(op.SELECT_V2(np.array([True, False, False, True]), q(), q(name="y"))),
        ],
    ),
    "equalize_ranks": (
        "",
        [lambda: op.ADD(x(4, 4, 4), y(4, 1), **RELU), lambda: op.MUL(x(-1, 3, 4), weights(4))],
    ),
    "explicit_broadcast": (
        "",
        [
            lambda: op.MUL(x(4, 1), y(1, 4)),
            lambda: op.SUB(weights(4, 1), x(3, 4, 4)),
            lambda: like_q(op.ADD(q(), q(4, name="y"))),
        ],
    ),
    "decompose_broadcast_to": ("BROADCAST_TO", [lambda: op.BROADCAST_TO(q(3, 1), [2, 3, 3])]),
    "decompose_tile": ("TILE", [lambda: op.TILE(q(), [2, 1, 67])]),
    "gather_to_slice": (
        "GATHER",
        [
            lambda: op.GATHER(x(-1, 3, 4), 2, axis=-1),
            lambda: op.GATHER(q(), [[1, 2], [0, 0]], axis=1),
            lambda: op.STRIDED_SLICE(x(), [0, -1], [2, 0], [1, 1], shrink_axis_mask=2),
            lambda: op.STRIDED_SLICE(q(), [0, 3], [0, 0], [1, -2], ellipsis_mask=1, end_mask=2),
            lambda: op.STRIDED_SLICE(x(), [0, 0, 1], [0, 2, 3], [1, 1, 1], new_axis_mask=1),
        ],
    ),
    "decompose_strided_slice": (
        "STRIDED_SLICE",
        [lambda: op.STRIDED_SLICE(q(), [1, 2, 0], [2, 0, 4], [1, -1, 3])],
    ),
    "decompose_reverse": ("REVERSE_V2", [lambda: op.REVERSE_V2(q(), [-2])]),
    "decompose_reverse_sequence": (
        "REVERSE_SEQUENCE",
        [
            lambda: op.REVERSE_SEQUENCE(x(3, 9, 2), i32("n", 3), seq_dim=1),
            lambda: op.REVERSE_SEQUENCE(x(9, 3, 2), i32("n", 3), batch_dim=1),
        ],
    ),
    "flatten_gather": ("", [lambda: op.GATHER(x(2, 9, 4), i32("i", 2, 3), axis=1)]),
    "decompose_gather_nd": (
        "GATHER_ND",
        [
            lambda: op.GATHER_ND(q(), [[[1, 2]], [[0, 1]]]),
            lambda: op.GATHER_ND(x(7, 2), [[1], [3], [5]]),
            lambda: op.GATHER_ND(x(7, 2), [[1], [3], [4]]),
            lambda: op.GATHER_ND(x(7, 2), [[3], [3]]),
            lambda: op.GATHER_ND(x(1, 3), [[[0, 0], [0, 1], [0, 2]]]),
            lambda: op.GATHER_ND(weights(20, 4), i32("ids", 2, 3, 1)),
        ],
    ),
    "split_to_slices": ("SPLIT", [lambda: op.SPLIT(-1, q(2, 6), num_splits=3).results()[1:]]),
    "slice_to_strided_slice": ("SLICE", [lambda: op.SLICE(x(-1, 3, 4), [0, 1, 1], [-1, 1, -1])]),
    "copy_input": ("", [lambda: op.SUB(*[x()] * 2, **RELU), lambda: like_q(op.RELU(q()))]),
    "decompose_stride": (
        "",
        [
            lambda: op.CONV_2D(
                x(-1, 5, 7, 4), weights(3, 1, 1, 4), weights(3), stride_w=3, stride_h=2, **RELU
            )
        ],
    ),
    "decompose_cropping": (
        "",
        [
            lambda: deconvolution([weights(5)]),
            lambda: op.TRANSPOSE_CONV([1, 8, 3, 5], weights(5, 1, 4, 2), x(1, 3, 3, 2), stride_h=3),
        ],
    ),
    "decompose_update_slice": (
        "DYNAMIC_UPDATE_SLICE",
        [lambda: op.DYNAMIC_UPDATE_SLICE(x(), y(2, 1, 2), [0, 1, 7])],
    ),
    "narrow_indices": ("", [lambda: op.SLICE(x(), int64([0, 1, 1]), int64([-1, 1, 2]))]),
    "view_to_reshape": (
        "SQUEEZE EXPAND_DIMS",
        [lambda: op.SQUEEZE(q(2, 1, 3)), lambda: op.EXPAND_DIMS(x(-1, 3), 1)],
    ),
    "decompose_pack": ("PACK", [lambda: like_q(op.PACK(q(3, 3), q(3, 3, name="y"), axis=-2))]),
    "decompose_concatenation": (
        "",
        [lambda: like_q(op.CONCATENATION(*(q(name=f"x{i}") for i in range(11)), axis=-2))],
    ),
    "unpack_to_split": ("UNPACK", [lambda: op.UNPACK(q(3, 3, 3), axis=1, num=3).results()[1:]]),
    "decompose_split_v": (
        "SPLIT_V",
        [lambda: op.SPLIT_V(q(2, 7), [1, -1, 2], -1, num_splits=3).results()],
    ),
    "decompose_space_to_depth": (
        "SPACE_TO_DEPTH DEPTH_TO_SPACE",
        [
            lambda: op.SPACE_TO_DEPTH(q(2, 4, 6, 3), block_size=2),
            lambda: op.DEPTH_TO_SPACE(x(2, 2, 3, 18), block_size=3),
        ],
    ),
    "decompose_space_to_batch": (
        "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
        [
            lambda: like_q(op.SPACE_TO_BATCH_ND(q(2, 3, 4, 2), [2, 3], [[1, 0], [0, 2]])),
            lambda: op.BATCH_TO_SPACE_ND(x(12, 2, 3, 2), [2, 3], [[1, 0], [0, 2]]),
            lambda: op.BATCH_TO_SPACE_ND(x(4, 3, 2), [2], [[0, 0]]),
        ],
    ),
    "raise_rank": (
        "",
        [
            lambda: op.SLICE(x(-1, 5), [0, 1], [-1, 3]),
            lambda: op.STRIDED_SLICE(q(5, 5), [4, 0], [0, 5], [-2, 1]),
            lambda: like_q(op.PAD(q(5), [[1, 2]])),
            lambda: op.SELECT(mask(4), x(4, 4), y(4, 4)),
            lambda: op.SUB(weights(3, 4), x(-1, 3, 4), **RELU),
            lambda: op.MUL(x(2, 3), op.DEQUANTIZE(weights(2, 3).astype(np.float16))),
            lambda: op.SOFTMAX(x(5)),
            lambda: op.CUMSUM(x(), -3).typed(x().type),
        ],
    ),
    "fc_to_rank2": (
        "",
        [
            lambda: fc(x(-1, 3, 4), weights(5, 4), weights(5), keep_num_dims=True, **RELU),
            lambda: like_q(fc(q(), int8_weights(5, 12), None)),
        ],
    ),
    "fc_to_conv": (
        "FULLY_CONNECTED",
        [
            lambda: fc(x(), weights(4, 4), weights(4), keep_num_dims=True, **RELU),
            lambda: fc(x(-1, 4), y(5, 4), None),
            lambda: like_q(fc(q(), int8_weights(5, 4), None, **RELU)),
        ],
    ),
    "add_zero_bias": (
        "",
        [lambda: fc(x(), weights(5, 4)), lambda: like_q(fc(q(), int8_weights(5, 4)))],
    ),
    "decompose_bias": (
        "",
        [
            lambda: deconvolution([weights(5)]),
            lambda: fc(x(), y(5, 4), f32("z", 5), **RELU),
            lambda: op.CONV_2D(x(1, 3, 4, 2), weights(5, 2, 2, 2), weights(5), **RELU),
        ],
    ),
    "decompose_grouped_conv": (
        "",
        [
            lambda: op.CONV_2D(x(1, 3, 4, 6), weights(9, 2, 2, 2), weights(9), **RELU),
            lambda: op.DEPTHWISE_CONV_2D(
                x(1, 3, 4, 2), weights(1, 2, 2, 6), weights(6), depth_multiplier=3
            ),
        ],
    ),
    "decompose_batch_matmul": (
        "BATCH_MATMUL",
        [
            lambda: op.BATCH_MATMUL(x(), y(4, 5)),
            lambda: op.BATCH_MATMUL(x(2, 1, 4, 4), y(3, 4, 4), adj_x=True, adj_y=True),
        ],
    ),
    "compute_in_float": (
        "",
        [lambda: like_q(op.GELU(q())), lambda: op.TRANSPOSE(mask(2, 3, 4), [1, 2, 0])],
    ),
    "compute_in_int8": (
        "QUANTIZE DEQUANTIZE",
        [
            *(lambda name=name: island(name, q()) for name in ("SQUARE", "NEG", "EXP", "GELU")),
            lambda: island("SUB", q(), q(4, name="y")),
        ],
    ),
}


def misdescribed():
    rows = (("dense_size", 9),)
    sparsity = ("dim_metadata", (rows, rows)), ("traversal_order", (0, 1))
    return Value(TensorType("FLOAT32", (5, 4), sparsity=sparsity), data=Buffer(bytes(16)))


UNMATCHED = {
    "expand_sparse_weights": lambda: fc(x(), weights(5, 4), None),
    "approximate_gelu": lambda: op.GELU(x(), approximate=True),
    "embed_constants": lambda: op.ADD(x(), weights(4)),
    "select_to_v2": lambda: op.SELECT_V2(mask(4), x(), y()),
}
DECLINES = {
    "expand_fp16_weights": (lambda: op.DEQUANTIZE(q()), "no float16"),
    "expand_quantized_weights": (lambda: fc(x(), q(5, 4, name="w"), None), "no plain quantised"),
    "expand_sparse_weights": (lambda: fc(x(), misdescribed(), None), "unusable"),
    "decompose_gelu": (lambda: like_q(op.GELU(q())), "quantised"),
    "approximate_gelu": (lambda: like_q(op.GELU(q())), "quantised"),
    "decompose_hardswish": (lambda: like_q(op.HARD_SWISH(q())), "quantised"),
    "decompose_leaky_relu": (lambda: like_q(op.LEAKY_RELU(q(), alpha=0.1)), "quantised"),
    "decompose_clamp": (lambda: like_q(op.RELU_0_TO_1(q())), "quantised"),
    "decompose_softmax": (lambda: like_q(op.SOFTMAX(q())), "quantised"),
    "decompose_activation": (lambda: op.ADD(x(), y(), fused_activation_function="TANH"), "TANH"),
    "decompose_squared_difference": (
        lambda: like_q(op.SQUARED_DIFFERENCE(q(), q(name="y"))),
        "quantised",
    ),
    "decompose_square": (lambda: op.POW(x(), 99), "exponent is 99"),
    "decompose_add_n": (lambda: like_q(op.ADD_N(q(), q(name="y"))), "quantised"),
    "decompose_l2_norm": (lambda: like_q(op.L2_NORMALIZATION(q())), "quantised"),
    "decompose_logical": (lambda: op.REDUCE_ANY(mask(0, 2), [0]), "empty"),
    "decompose_one_hot": (lambda: op.ONE_HOT(i32("i", 2), i32("n"), 1.0, 0.0), "run time"),
    "decompose_reduction": (lambda: op.SUM(x(-1, 3), [0]), "open"),
    "flatten_reduction": (lambda: op.MEAN(x(), [0, 2]), "not neighbours"),
    "select_to_v2": (lambda: op.SELECT(mask(4), x(4, 4), y(4, 1)), "differ in shape"),
    "decompose_select": (lambda: op.SELECT_V2(mask(4), op.LOG(x()), y()), "NaN"),
    "equalize_ranks": (lambda: op.ADD(x(), 1), "one rank"),
    "explicit_broadcast": (lambda: op.ADD(x(-1, 4), y(4)), "open"),
    "decompose_broadcast_to": (lambda: op.BROADCAST_TO(x(), i32("s", 3)), "run time"),
    "decompose_tile": (lambda: op.TILE(x(), i32("s", 3)), "run time"),
    "gather_to_slice": (lambda: op.GATHER(x(), i32("i", 2)), "run time"),
    "decompose_strided_slice": (lambda: op.STRIDED_SLICE(x(-1), [1], [3], [1]), "open"),
    "decompose_reverse": (lambda: op.REVERSE_V2(x(-1, 3), [0]), "open"),
    "decompose_reverse_sequence": (
        lambda: op.REVERSE_SEQUENCE(x(), i32("n", 2), seq_dim=2),
        "first two",
    ),
    "flatten_gather": (lambda: op.GATHER(x(), i32("i", 2)), "a vector"),
    "decompose_gather_nd": (lambda: op.GATHER_ND(x(), [[0, 3]]), "out of range"),
    "decompose_update_slice": (
        lambda: op.DYNAMIC_UPDATE_SLICE(x(), y(1, 3, 4), i32("i", 3)),
        "run time",
    ),
    "narrow_indices": (lambda: op.GATHER(x(), int64([1 << 40])), "may not fit"),
    "view_to_reshape": (lambda: op.EXPAND_DIMS(x(-1, -1), 0), "open"),
    "decompose_pack": (lambda: op.PACK(x(-1, -1), y(-1, -1)), "open"),
    "decompose_concatenation": (lambda: op.CONCATENATION(x(), y()), "at most 10"),
    "unpack_to_split": (lambda: op.UNPACK(x(2, -1, -1), num=2).results(), "open"),
    "decompose_split_v": (lambda: op.SPLIT_V(x(-1), [1, -1], 0, num_splits=2).results(), "open"),
    "decompose_space_to_depth": (lambda: op.SPACE_TO_DEPTH(x(-1, 2, 2, 1), block_size=2), "open"),
    "decompose_space_to_batch": (lambda: op.BATCH_TO_SPACE_ND(x(-1, 3, 2), [2], [[0, 0]]), "open"),
    "reduce_rank": (lambda: op.ADD(x(2, 1, 2, 1, 2), y(1, 2, 1, 2, 1)), "too few"),
    "raise_rank": (lambda: op.TANH(x(1, 2, 3, 4)), "not below 4"),
    "copy_input": (lambda: op.TANH(f32("x")), "scalar"),
    "split_to_slices": (lambda: op.SPLIT(0, x(-1), num_splits=2).results(), "open"),
    "slice_to_strided_slice": (lambda: op.SLICE(x(4), i32("i", 1), [1]), "run time"),
    "decompose_stride": (
        lambda: op.CONV_2D(x(1, 5, 5, 4), weights(3, 2, 2, 4), weights(3), stride_w=2),
        "no 1x1 stride",
    ),
    "decompose_cropping": (
        lambda: op.TRANSPOSE_CONV(
            [1, 3, 3, 5], weights(5, 1, 1, 2), x(1, 3, 3, 2), padding="VALID"
        ),
        "is VALID",
    ),
    "fc_to_rank2": (lambda: fc(x(-1, -1, 4), weights(5, 4), None, keep_num_dims=True), "open"),
    "fc_to_conv": (lambda: fc(x(), int8_weights(5, 4), None), "differ in type"),
    "add_zero_bias": (lambda: fc(x(), weights(5, 4), weights(5)), "has a bias"),
    "decompose_bias": (lambda: deconvolution([]), "no bias"),
    "decompose_grouped_conv": (
        lambda: op.CONV_2D(x(1, 3, 4, 2), weights(5, 2, 2, 2), weights(5)),
        "one group",
    ),
    "decompose_batch_matmul": (lambda: op.BATCH_MATMUL(x(65, 2, 2), y(65, 2, 2)), "more than 64"),
    "compute_in_float": (lambda: like_q(op.BATCH_MATMUL(q(), int8_weights(4, 4))), "per channel"),
    "compute_in_int8": (
        lambda: op.QUANTIZE(op.DEQUANTIZE(q()) + y()).typed(q().type),
        "not dequantised",
    ),
    "lower_versions": (lambda: fc(x(), weights(5, 4), None, keep_num_dims=True), "needs version 5"),
}


@pytest.mark.parametrize(
    ("name", "number"),
    [(name, i) for name, (_, all_) in REWRITES.items() for i in range(len(all_))],
)
def test_rewrites(name, number):
    gone, graphs = REWRITES[name]
    result = assert_rewrites(name, graphs[number]())
    assert not op_counts(result).keys() & set(gone.split())


@pytest.mark.parametrize("name", DECLINES)
def test_declines(name):
    graph, because = DECLINES[name]
    assert_declines(name, graph(), because)


@pytest.mark.parametrize("name", UNMATCHED)
def test_does_not_match(name):
    assert_no_match(name, UNMATCHED[name]())


HIGH = (2, 3, 2, 4, 2)


@pytest.mark.parametrize(
    "graph",
    [
        lambda: op.ADD(x(*HIGH), y(3, 1, 1, 2), **RELU),
        lambda: op.TANH(x(-1, *HIGH[1:])),
        lambda: op.DEQUANTIZE(q(*HIGH)),
        lambda: op.SOFTMAX(x(*HIGH)),
        lambda: op.TRANSPOSE(q(*HIGH), [0, 3, 4, 1, 2]),
        lambda: op.TRANSPOSE(x(2, 2, 2, 2, 2, 2), [3, 1, 5, 0, 4, 2]),
        lambda: op.TRANSPOSE(x(1, 3, 1, 4, 2), [1, 2, 0, 3, 4]),
        lambda: like_q(op.MEAN(q(*HIGH), [1, 2], keep_dims=True)),
        lambda: op.CONCATENATION(x(*HIGH), y(2, 3, 1, 4, 2), axis=-3),
        lambda: op.SPLIT(3, q(*HIGH), num_splits=2).results(),
        lambda: op.REVERSE_V2(x(*HIGH), [1]),
        lambda: op.SLICE(x(*HIGH), [0, 0, 0, 1, 1], [-1, 3, 2, 2, 1]),
        lambda: op.STRIDED_SLICE(x(*HIGH), [0, 2], [2, 0], [1, -1]),
        lambda: op.PAD(x(*HIGH), [[0, 0], [1, 2], [0, 0], [0, 0], [0, 0]]),
        lambda: op.TILE(x(*HIGH), [1, 1, 2, 1, 1]),
        lambda: op.GATHER(x(*HIGH), [[1, 0], [2, 2]], axis=1),
        lambda: op.BATCH_MATMUL(x(*HIGH), y(2, 2, 5)),
    ],
)
def test_only_reshapes_keep_a_high_rank(graph):
    for node in assert_rewrites("reduce_rank", graph()).nodes():
        ranks = [value.type.rank for value in node.operands + node.outputs]
        assert node.op == "RESHAPE" or max(ranks) <= 4


def test_a_channel_shuffle_loses_rank_5_altogether():
    shuffled = op.TRANSPOSE(op.RESHAPE(x(1, 6, 4, 5), [1, 2, 3, 4, 5]), [0, 2, 1, 3, 4])
    result = assert_rewrites("reduce_rank", op.RESHAPE(shuffled, [1, 6, 4, 5]))
    assert max(value.type.rank for value in result.main.values()) == 4


def test_gelu_keeps_float32_precision_far_from_zero(tmp_path):
    points = np.concatenate([np.linspace(-9, 9, 990), np.geomspace(-1e3, -1e30, 10)])
    np.save(tmp_path / "x.npy", points.astype(np.float32))
    tight = CompareSettings(rtol=2e-7, inputs=read_samples(tmp_path / "x.npy"))
    assert_rewrites("decompose_gelu", op.GELU(x(len(points))), comparison=tight)


def test_an_approximation_reports_its_error():
    result, report = rewritten("approximate_gelu", op.GELU(x(99)), target="micro")
    assert len(result.main) == 6 and report.validation.worst.error > 1e-5
    assert "approximate_gelu" in str(report.validation)


def test_dynamic_range_weights_are_expanded_once_and_the_run_says_so():
    shared = int8_weights(8, 8)
    result, report = rewritten("expand_quantized_weights", fc(fc(x(3, 8), shared), shared))
    assert len({node.input(1) for node in result.nodes()}) == 1
    assert all(node.input(1).type.dtype == "FLOAT32" for node in result.nodes())
    assert "rounding" in report.warnings[0]
    assert 0 < report.validation.worst.error < 0.05


def sparse_diagonal(size):
    dense = (("dense_size", size), ("format", "DENSE"))
    compressed = (
        ("array_indices", (("values", tuple(range(size))),)),
        ("array_indices_type", "Int32Vector"),
        ("array_segments", (("values", tuple(range(size + 1))),)),
        ("array_segments_type", "Int32Vector"),
        ("format", "SPARSE_CSR"),
    )
    value = Value.constant(weights(size))
    layout = (("dim_metadata", (dense, compressed)), ("traversal_order", (0, 1)))
    value.type = value.type._replace(shape=(size, size), sparsity=layout)
    return value


@pytest.mark.parametrize("unpack", [op.DENSIFY, lambda value: value])
def test_sparse_weights_are_expanded(unpack):
    graph = fc(x(3, 4), unpack(sparse_diagonal(4)), weights(4, seed=1))
    result = assert_rewrites("expand_sparse_weights", graph, ops=["FULLY_CONNECTED"])
    assert np.array_equal(result.main.nodes[0].input(1).array, np.diag(weights(4)))


def test_constants_after_the_flatbuffer_move_into_it():
    addend = Value.constant(weights(4))
    addend.data.outside = True
    model = as_model(op.ADD(x(), addend))
    assert model.main.nodes[0].input(1).data.outside
    assert not assert_rewrites("embed_constants", model).main.nodes[0].input(1).data.outside


def test_a_version_falls_only_where_the_operator_qualifies():
    model = as_model(fc(fc(x(), weights(4, 4), None, keep_num_dims=True), weights(5, 4), None))
    model.main.nodes[1].version = 5
    assert [*map(version_of, assert_rewrites("lower_versions", model).nodes())] == [5, 1]
    model.main.nodes[1].version = 99
    assert_declines("lower_versions", model, "unknown")
