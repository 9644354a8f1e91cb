"""The onert data against onert itself."""

import numpy as np
import pytest

from circlepass.ir import TensorType, Value
from circlepass.rewrite import op
from circlepass.targets import find_target
from circlepass.validate.runtimes import run_on
from circlepass.validate.trial import CompareSettings
from tests.support import (
    MODELS,
    ONERT,
    as_model,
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
    tensor,
    weights,
)

pytestmark = pytest.mark.skipif(not ONERT.is_installed, reason="onert is not installed")


def dense(x, units=4):
    return op.FULLY_CONNECTED(x, weights(units, x.shape[-1]), weights(units), keep_num_dims=True)


def int8_dense():
    stored = Value.constant((weights(5, 4) * 30).astype(np.int8), quant=quantization(0.01))
    return scaled(op.FULLY_CONNECTED(i8("x", 3, 4), stored, None), 0.1)


# Each is built anew for its test, since a value belongs to one graph.
REFUSED = {
    "keep_num_dims at an output": lambda x: op.TANH(dense(x)),
    "keep_num_dims before a transpose": lambda x: op.TRANSPOSE(dense(x), [1, 0, 3, 2]),
    "no slot for a bias": lambda x: op.FULLY_CONNECTED(x, weights(5, 4)),
    "transposed convolution": lambda x: op.TRANSPOSE_CONV(
        [2, 6, 12, 5], weights(5, 3, 3, 4), x, weights(5), stride_w=2, stride_h=2
    ),
    "groups": lambda x: op.CONV_2D(x, weights(6, 3, 3, 2), weights(6)),
    "uneven split": lambda x: op.SPLIT_V(x, [1, 3], 3, num_splits=2)[1],
    "mean of an inner axis": lambda x: op.MEAN(x, [1]),
    "constant first": lambda x: op.BATCH_MATMUL(weights(3, 6), x),
    "short slice": lambda x: op.STRIDED_SLICE(x, [0, 1], [1, 3], [1, 1]),
    "slice of rank 5": lambda x: op.SLICE(
        f32("x", 2, 3, 2, 4, 3), [0, 1, 0, 0, 1], [1, 2, 2, 4, 2]
    ),
    "strides of rank 6": lambda x: op.STRIDED_SLICE(
        f32("x", 2, 3, 2, 4, 3, 5), [0] * 6, [2, 3, 2, 4, 3, 5], [1, 1, 1, 1, 1, 2]
    ),
    "floor division of rank 5": lambda x: op.FLOOR_DIV(
        f32("x", 2, 3, 2, 4, 3), weights(3, 1, 1, 1)
    ),
    "reshape to a scalar": lambda x: op.RESHAPE(f32("x", 1, 1), []),
    "hard swish": op.HARD_SWISH,
    "prelu": lambda x: op.PRELU(x, weights(4)),
    "nearest": lambda x: op.RESIZE_NEAREST_NEIGHBOR(x, [6, 12]),
    "least": lambda x: op.REDUCE_MIN(x, [3]),
    "quantise": lambda x: op.QUANTIZE(x).typed(TensorType("INT8", x.shape, quantization(0.05))),
    "int8 arg max": lambda x: op.ARG_MAX(i8("x", 5, 9), 1, output_type="INT32"),
    "int8 dense": lambda x: int8_dense(),
    "instance norm": lambda x: op.INSTANCE_NORM(x, weights(4), weights(4), epsilon=0.1).typed(
        x.type
    ),
    "output that is also read": lambda x: [y := op.TANH(x), op.NEG(op.RESHAPE(y, [-1]))],
}
TAKEN = {
    "keep_num_dims before a reshape": lambda x: op.RESHAPE(op.TANH(dense(x)), [6, 24]),
    "keep_num_dims before a residual": lambda x: dense(y := f32("x", 1, 3, 4)) + y,
    "uint8": lambda x: op.TRANSPOSE(tensor("UINT8", "x", 2, 3, scale=0.1, zero_point=9), [1, 0]),
    "scalar input": lambda x: op.MUL(x, f32("y")),
    "open batch": lambda x: op.TANH(f32("x", -1, 3)),
}


def built(make):
    terms = make(f32("x", 2, 3, 6, 4))
    return model_of(*(terms if isinstance(terms, list) else [terms]), format="circle")


def runs(model):
    return run_on(ONERT, model, model, CompareSettings()).is_good


def assert_legalised(model, **settings):
    result, report = rewritten(None, model, target="onert", **settings)
    assert not report.refusals and "also in onert" in str(report.validation), report
    return reloaded(result)


@pytest.mark.parametrize("make", REFUSED.values(), ids=REFUSED)
def test_what_onert_gets_wrong_is_refused_and_mended(make):
    model = built(make)
    assert not find_target("onert").takes(model) and not runs(model)
    assert_legalised(model)


@pytest.mark.parametrize("make", TAKEN.values(), ids=TAKEN)
def test_what_onert_runs_is_taken(make):
    model = built(make)
    assert find_target("onert").takes(model) and runs(model)


def test_a_failure_is_given_in_the_words_of_onert():
    model = built(op.HARD_SWISH)
    assert "HARD_SWISH" in run_on(ONERT, model, model, CompareSettings()).detail


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_constants_after_the_flatbuffer_are_embedded(format):
    model = model_of(op.MUL(f32("x", 4), weights(4)), format=format)
    model.main.nodes[0].input(1).data.outside = True
    model = reloaded(model)
    assert not find_target("onert").takes(model) and not runs(model)
    assert_legalised(model)
    assert_no_match("embed_constants", assert_rewrites("embed_constants", model))
    model.main.nodes[0].input(1).opaque, model.main.nodes[0].input(1).data = True, None
    assert_declines("embed_constants", model, "another file")


@pytest.mark.parametrize("activation", [lambda y: y, op.TANH])
def test_the_default_pipeline_keeps_the_reshape_that_onert_needs(activation):
    def make(x):
        return op.TRANSPOSE(op.RESHAPE(activation(dense(x)), list(x.shape)), [1, 0, 3, 2])

    model = built(make)
    assert runs(model) and runs(reloaded(rewritten(None, model)[0]))
    assert "RESHAPE" not in op_counts(rewritten(None, model, format="tflite")[0])


@pytest.mark.parametrize(
    "name",
    ["recurrent/keras3_bigru_masked", "recurrent/keras3_bigru_average_last", "fusions/norms"],
)
@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_exported_models_run(name, format):
    assert_legalised(as_model(MODELS / f"{name}.tflite"), batch=1, format=format)


def test_a_reversed_sequence_is_legalised():
    assert_legalised(model_of(op.REVERSE_SEQUENCE(f32("x", 2, 9, 3), i32("n", 2), seq_dim=1)))
