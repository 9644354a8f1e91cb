from dataclasses import replace

import numpy as np
import pytest

from circlepass.passes.recurrent.contract import to_composite
from circlepass.passes.recurrent.sequence_ops import to_sequence_ops
from circlepass.rewrite import op
from circlepass.surgery.streaming import make_streaming
from tests.passes.recurrent.layers import computed, fused, reference, simple
from tests.support import MODELS, assert_declines, assert_rewrites, f32, i32, tensor, weights


def output_of(layer, x=None):
    return to_composite(layer if x is None else replace(layer, x=x))[0]


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize("cell", ["gru", "rnn", "lstm"])
def test_calls_in_a_row_give_the_sequence(cell):
    layer, x = simple(cell, batch=2), weights(2, 5, 3)
    result = assert_rewrites(make_streaming, fused(layer))
    states = ["state_0", "state_1"][: 1 + (cell == "lstm")]
    assert names(result.main.inputs) == ["x", *states]
    assert names(result.main.outputs) == ["out0", *(f"next_{name}" for name in states)]
    held = [np.zeros((2, 4), np.float32)] * len(states)
    for time, wanted in enumerate(reference(layer, {"x": x})[0].swapaxes(0, 1)):
        y, *held = computed(result, {"x": x[:, time : time + 1], **dict(zip(states, held))})
        np.testing.assert_allclose(y[:, 0], wanted, atol=1e-5)


def test_the_operators_around_the_layers_take_one_step_too():
    embedded = op.GATHER(weights(9, 3), i32("tokens", 2, 5))
    first = output_of(simple("gru", 2, time_major=True), op.TRANSPOSE(embedded, [1, 0, 2]))
    second = output_of(simple("lstm", 2, features=4), op.TRANSPOSE(first, [1, 0, 2]))
    scores = op.RESHAPE(op.FULLY_CONNECTED(second, weights(7, 4), None), [2, 5, 7])
    last = op.TANH(op.SLICE(second, [0, 4, 0], [2, 1, 4]))
    result = assert_rewrites(make_streaming, [op.SOFTMAX(scores + weights(7)), last])
    assert [value.shape for value in result.main.outputs[:2]] == [(2, 1, 7), (2, 1, 4)]


def test_features_may_be_unpacked_and_packed():
    parts = op.UNPACK(output_of(simple()), axis=2, num=4).results()
    assert_rewrites(make_streaming, op.PACK(*parts[::-1], axis=0))


@pytest.mark.parametrize("masked_output", ["zero", "carry"])
def test_a_mask_is_streamed(masked_output):
    layer = simple(batch=2, mask=tensor("BOOL", "mask", 2, 5), masked_output=masked_output)
    assert_rewrites(make_streaming, fused(layer))


def test_a_state_that_is_an_input_stays_that_input():
    result = assert_rewrites(make_streaming, fused(simple(own={"initial": (f32("h", 1, 4),)})))
    assert names(result.main.inputs) == ["h", "x"] and len(result.main.outputs) == 2


def test_a_sequence_operator_is_streamed():
    assert len(assert_rewrites(make_streaming, to_sequence_ops(simple("lstm"))).main.inputs) == 3


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda y: op.MEAN(y, [1]), "MEAN mixes the steps"),
        (lambda y: y + weights(5, 4), "differs from step to step"),
        (lambda y: op.PACK(y, weights(1, 5, 4), axis=0), "differs from step to step"),
        (lambda y: op.REVERSE_V2(y, [1]), "mixes the steps"),
        (lambda y: op.SLICE(y, [0, 1, 0], [1, 1, 4]), "picks among"),
        (lambda y: y * op.SLICE(y, [0, 4, 0], [1, 1, 4]), "last step's result"),
        (lambda y: op.FULLY_CONNECTED(y, weights(2, 20), None), "mixes the steps"),
        (lambda y: op.SOFTMAX(op.TRANSPOSE(y, [0, 2, 1])), "mixes the steps"),
    ],
)
def test_what_looks_at_other_steps_is_declined(after, reason):
    assert_declines(make_streaming, after(output_of(simple())), because=reason)


def test_layers_that_cannot_stream_are_declined():
    assert_declines(make_streaming, fused(simple(both=True)), because="backwards")
    assert_declines(make_streaming, fused(simple(steps=-1)), because="--input-shape")
    assert_declines(make_streaming, op.TANH(f32("x", 1, 5, 3)), because="no recurrent layer")


@pytest.mark.parametrize("name", ["keras3_gru_masked", "keras3_gru_int8", "keras3_lstm_unrolled"])
def test_exported_models_stream(name):
    result = assert_rewrites(make_streaming, MODELS / "recurrent" / f"{name}.tflite")
    assert "state_0" in dict(result.signatures[0].inputs) and len(result.graphs()) == 1
