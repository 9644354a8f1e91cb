"""What stands in for the operators, types and spellings that onert lacks."""

import itertools

import numpy as np
import pytest

from circlepass.ir import TensorType, Value
from circlepass.rewrite import op
from tests.support import (
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i8,
    i32,
    model_of,
    op_counts,
    quantization,
    reloaded,
    rewritten,
    scaled,
    weights,
)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_transpose_conv_of_every_kernel_stride_and_result_size(padding):
    x, terms = f32("x", 2, 3, 4, 2), []
    for kernel, down, across, extra in itertools.product((1, 2, 3, 5), (1, 2, 3), (1, 2), (0, 1)):
        size = [
            n * s - min(extra, s - 1) if padding == "SAME" else (n - 1) * s + k + min(extra, s - 1)
            for n, k, s in ((3, kernel, down), (4, 3, across))
        ]
        options = {"stride_h": down, "stride_w": across, "fused_activation_function": "RELU"}
        operands = [2, *size, 3], weights(3, kernel, 3, 2), x, weights(3)
        terms.append(op.TRANSPOSE_CONV(*operands, padding=padding, **options))
    assert "TRANSPOSE_CONV" not in op_counts(assert_rewrites("decompose_transpose_conv", terms))


def test_transpose_conv_in_int8_with_a_scale_per_channel():
    stored = (weights(3, 3, 3, 2) * 40).astype(np.int8)
    kernel = Value.constant(stored, quant=quantization([0.01, 0.02, 0.005]))
    x = i8("x", 1, 3, 4, 2, zero_point=9)
    term = scaled(op.TRANSPOSE_CONV([1, 6, 8, 3], kernel, x, stride_w=2, stride_h=2), 0.1, -4)
    assert_rewrites("decompose_transpose_conv", term, ops=["PAD", "CONV_2D", "DEPTH_TO_SPACE"])


def test_transpose_conv_to_a_computed_size_is_left():
    term = op.TRANSPOSE_CONV(i32("size", 4), weights(3, 3, 3, 2), f32("x", 1, 3, 4, 2))
    assert_declines("decompose_transpose_conv", term, "run time")


def test_int8_operators_run_in_uint8_exactly():
    x = i8("x", 1, 4, 4, 3, zero_point=-7)
    pool = op.MAX_POOL_2D(x, filter_width=2, filter_height=2, fused_activation_function="RELU")
    terms = [
        op.TRANSPOSE(scaled(pool, 0.05, -7), [0, 2, 3, 1]),
        op.ARG_MAX(x, 3, output_type="INT32"),
        op.QUANTIZE(f32("y", 9)).typed(TensorType("INT8", (9,), quantization(0.01, 5))),
    ]
    result, report = rewritten("compute_in_uint8", terms)
    assert report.validation.equal and report.validation.worst.error == 0
    others = [node for node in result.nodes() if node.op != "QUANTIZE"]
    assert [node.input(0).type.dtype for node in others] == ["UINT8"] * 3
    assert_declines("compute_in_uint8", reloaded(result), "only shifts")


@pytest.mark.parametrize("option", [None, "align_corners", "half_pixel_centers"])
def test_resizing_picks_the_pixels_that_the_kernel_picks(option):
    x, options = f32("x", 1, 5, 6, 2), {option: True} if option else {}
    sizes = [[1, 12], [10, 4], [9, 11], [15, 9], [3, 14]]
    terms = [op.RESIZE_NEAREST_NEIGHBOR(x, size, **options) for size in sizes]
    assert op_counts(assert_rewrites("lower_to_gather", terms)) == {"GATHER": 10}


def test_mirrors_and_lookups_become_gathers():
    x, amounts = f32("x", 2, 4, 5), [[0, 0], [1, 3], [2, 0]]
    terms = [op.MIRROR_PAD(x, amounts, mode=mode) for mode in ("REFLECT", "SYMMETRIC")]
    terms.append(op.EMBEDDING_LOOKUP(i32("ids", 3), weights(7, 2)))
    assert op_counts(assert_rewrites("lower_to_gather", terms)) == {"GATHER": 5}
    assert_declines("lower_to_gather", op.MIRROR_PAD(f32("x", -1), [[1, 1]]), "open")


def test_negation_swaps_least_and_greatest():
    x = f32("x", 3, 4)
    result = assert_rewrites("lower_by_negation", [op.REDUCE_MIN(x, [1]), op.CEIL(x)])
    assert op_counts(result) == {"NEG": 4, "REDUCE_MAX": 1, "FLOOR": 1}
    assert_declines("lower_by_negation", op.REDUCE_MIN(i32("x", 3), [0]), "no negative")


def test_plain_forms():
    x = f32("x", 2, 3, 4, 5)
    forms = {
        "MEAN RESHAPE": op.MEAN(x, [1]),
        "FULLY_CONNECTED": op.FULLY_CONNECTED(x, weights(2, 5)),
        "TRANSPOSE": op.TRANSPOSE(x, [0, -1, 1, 2]),
        "RESHAPE": op.RESHAPE(x, new_shape=[6, 20]).typed(f32("", 6, 20).type),
        "BATCH_MATMUL TRANSPOSE": op.BATCH_MATMUL(weights(4, 7), x, adj_x=True),
    }
    for ops, term in forms.items():
        result = assert_rewrites("use_plain_forms", term, ops=ops.split())
        assert_declines("use_plain_forms", result, "plain form already")


def test_missing_options_are_written_out():
    model = model_of(op.GELU(f32("x", 3)))
    for field in ("builtin_options", "builtin_options_type"):
        del model.main.nodes[0].stored.table[field]
    result = assert_rewrites("use_plain_forms", reloaded(model))
    assert "builtin_options" in result.main.nodes[0].stored.table


def test_an_output_that_is_also_read_gets_a_copy():
    y = op.TANH(f32("x", 3))
    result = assert_rewrites("copy_shared_results", [y, op.NEG(y)])
    assert all(len(value.uses) == 1 for value in result.main.outputs)
    assert_no_match("copy_shared_results", result)
    model = model_of(y, op.NEG(y))
    model.main.nodes[0].pinned = True
    assert_declines("copy_shared_results", model, "says more about TANH")


def test_neg_is_a_product():
    x = f32("x", 3)
    assert_rewrites("decompose_neg", op.NEG(x), into=x * -1.0)
    assert_declines("decompose_neg", op.NEG(i32("x", 3)), "float")
