"""Quantised activations, int64 indices and dynamic-range weights keep their integers."""

import numpy as np
import pytest

from circlepass.formats import model_bytes
from circlepass.ir import Value
from circlepass.rewrite import op
from circlepass.targets.target import Target
from tests.compat.one.builders import outputs_of
from tests.support import (
    ONERT,
    assert_declines,
    assert_rewrites,
    f32,
    i8,
    model_of,
    op_counts,
    quantization,
    rewritten,
    run_as_it_is,
    scaled,
    tensor,
    weights,
)

NPU = Target("the NPU", {"INT8 INT16": "ADD MUL LOGISTIC MAXIMUM MINIMUM RESHAPE"})
ACTIVATIONS = {
    "gelu": op.GELU,
    "hard_swish": op.HARD_SWISH,
    "leaky": lambda x: op.LEAKY_RELU(x, alpha=0.1),
    "steep": lambda x: op.LEAKY_RELU(x, alpha=1.5),
    "negative": lambda x: op.LEAKY_RELU(x, alpha=-0.5),
}


def dtypes(model):
    return {value.type.dtype for graph in model.graphs() for value in graph.values()}


@pytest.mark.parametrize("scale", [0.005, 0.04, 0.3])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_int8_activations(name, scale):
    term = scaled(ACTIVATIONS[name](i8("x", 8, 64, scale=scale, zero_point=-9)), scale * 0.7, -70)
    result, report = rewritten(None, term, target=NPU)
    assert dtypes(result) == {"INT8"} and not report.refusals and report.validation.snr > 28


@pytest.mark.parametrize("name", ["gelu", "leaky"])
def test_int16_activations(name):
    term = scaled(ACTIVATIONS[name](tensor("INT16", "x", 8, 64, scale=2e-4)), 2e-4)
    _, report = rewritten("decompose_in_integers", term)
    assert report.applied and report.validation.snr > 60


def test_gelu_of_a_large_negative_number_is_zero():
    term = scaled(op.GELU(i8("x", 100, scale=0.2, zero_point=120)), 0.006, -100)
    result, _ = rewritten("decompose_in_integers", term, validate=False)
    assert set(outputs_of(result, np.arange(-128, 72, 2, np.int8))[0]) == {-100}


def test_only_a_target_that_shuns_floats_approximates():
    term = scaled(op.GELU(i8("x", 8, 64)), 0.03, -120)
    assert dtypes(rewritten(None, term, target="micro")[0]) == {"INT8"}
    assert "compute_in_float" in rewritten(None, term, target="onert")[1].applied
    assert_declines("decompose_in_integers", op.GELU(f32("x", 3)), "not int8")


def test_kernels_with_their_own_arithmetic_are_not_computed_in_float():
    x = i8("x", 2, 9, zero_point=10)
    assert_declines("compute_in_float", scaled(op.NEG(x), 0.1), "stored numbers")
    assert_declines("compute_in_float", scaled(op.REDUCE_PROD(x, [1]), 0.1), "each factor")


def wide(*numbers):
    return Value.constant(np.array(numbers, np.int64))


X, IDS = f32("x", 4, 6), tensor("INT64", "ids", 5)
BEST = op.ARG_MAX(X, 1, output_type="INT64")


def test_indices_that_are_computed_in_int64():
    pairs = op.PACK(wide(0, 1, 2, 3), op.FLOOR_MOD(BEST * 5 + 1, 6), axis=1)
    outputs = [op.GATHER_ND(X, pairs), op.CAST(BEST, out_data_type="FLOAT32")]
    assert "INT64" not in dtypes(assert_rewrites("narrow_indices", outputs))


def test_the_interface_keeps_int64():
    result = assert_rewrites("narrow_indices", op.RESHAPE(BEST + 1, [2, 2]))
    wides = [v for v in result.main.values() if v.type.dtype == "INT64"]
    assert wides == result.main.outputs


def test_an_input_is_assumed_to_fit_only_with_a_warning():
    _, report = rewritten("narrow_indices", op.GATHER(weights(9, 2), IDS + 1, axis=0))
    assert report.applied and not report.warnings
    _, report = rewritten("narrow_indices", op.GREATER(IDS, 0))
    assert report.applied and "must now fit" in report.warnings[0]


def test_a_float_is_assumed_to_fit_only_with_a_warning():
    counts = op.CAST(op.CAST(X, out_data_type="INT64") + 1, out_data_type="INT32")
    _, report = rewritten("narrow_indices", counts)
    assert report.applied and "a float that is cast" in report.warnings[0]


@pytest.mark.parametrize("term", [op.FLOOR_MOD(IDS * 1_000_003, 97), BEST * 2**30, BEST + 2**40])
def test_numbers_that_may_not_fit_stay(term):
    assert_declines("narrow_indices", term, "may not fit")


def packed(*shape, axis=0):
    scales = np.linspace(0.001, 0.01, shape[axis])
    numbers = (weights(*shape) * 40).clip(-127, 127).astype(np.int8)
    return Value.constant(numbers, quant=quantization(scales, axis=axis))


def dynamic_range():
    relu, x = {"fused_activation_function": "RELU"}, f32("x", 1, 6, 6, 32)
    x = op.CONV_2D(x, packed(64, 3, 3, 32), weights(64), **relu)
    x = op.DEPTHWISE_CONV_2D(x, packed(1, 5, 5, 64, axis=3), weights(64))
    options = {"asymmetric_quantize_inputs": True, "keep_num_dims": True}
    return model_of(op.FULLY_CONNECTED(x, packed(128, 64), None, **options, **relu))


@pytest.mark.parametrize("release", ["1.13", "1.15", "2.2", "2.14"])
def test_dynamic_range_weights_stay_small_for_an_old_runtime(release):
    result, report = rewritten(None, dynamic_range(), max_runtime=release)
    assert not report.refusals and "expand_quantized_weights" not in report.applied
    assert len(model_bytes(result)) < 1.1 * len(model_bytes(dynamic_range()))


def test_a_lowered_convolution_is_not_tried_with_more_channels():
    layer = op.CONV_2D(f32("x", 1, 6, 6, 16), packed(16, 3, 3, 16), weights(16))
    _, report = rewritten(None, layer, max_runtime="2.1")
    assert "lower_hybrids" in report.applied and report.validation.status == "validated"


def test_lower_hybrids():
    assert op_counts(assert_rewrites("lower_hybrids", dynamic_range()))["MUL"] == 3
    assert_declines("lower_hybrids", op.FULLY_CONNECTED(X, weights(2, 6), None), "dynamic-range")


def test_dequantize_weights():
    one_scale = Value.constant(packed(2, 6).array, quant=quantization(0.01))
    layer = op.FULLY_CONNECTED(X, one_scale, None)
    assert_rewrites("dequantize_weights", layer, ops=["DEQUANTIZE", "FULLY_CONNECTED"])
    assert_declines("dequantize_weights", op.FULLY_CONNECTED(X, packed(2, 6), None), "per channel")


@pytest.mark.skipif(not ONERT.is_installed, reason="it needs onert")
def test_onert_is_not_run_into_its_crash():
    states = [f32("", 1, 5) for _ in range(2)]
    for state in states:
        state.is_variable = True
    gates = [*[weights(5, 4)] * 4, *[weights(5, 5)] * 4, None, None, None, *[weights(5)] * 4]
    lstm = op.UNIDIRECTIONAL_SEQUENCE_LSTM(f32("x", 1, 3, 4), *gates, None, None, *states)
    assert "SEQUENCE_LSTM would crash" in run_as_it_is(ONERT, model_of(lstm)).detail
