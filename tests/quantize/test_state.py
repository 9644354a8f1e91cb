"""Loops, branches, variables, and state that the application carries."""

import numpy as np
import pytest

import circlepass
from circlepass.quantize.running import Call, run
from circlepass.rewrite import build_graph, op
from tests.quantize.models import computing_types, dense, normal, quantized, snr
from tests.support import MODELS, as_model, f32, model_of, op_counts, outputs_of
from tests.surgery.stateful import accumulator


@pytest.mark.parametrize("mode", ["int8", "int16"])
def test_a_loop_is_quantised_inside(mode):
    original = as_model(MODELS / "recurrent" / "keras3_gru_backwards_no_bias.tflite")
    result = quantized(original, mode, normal(2, 5, 3, count=32), passes=[])
    assert op_counts(result.model._content)["WHILE"] == 1
    assert "FLOAT32" not in computing_types(result.model)


@pytest.mark.parametrize("mode", ["int8", "int16"])
def test_a_first_state_of_zeros_gets_a_scale_that_its_readers_can_use(mode):
    original = as_model(MODELS / "recurrent" / "keras3_gru_backwards_no_bias.tflite")
    result = quantized(original, mode, normal(5, 3, count=200), passes=[], batch=1, min_snr=None)
    assert result.report.validation.snr > 25


def branching():
    x, a, b = (f32(name, 1, 64) for name in "xab")
    branches = {
        "then_branch": build_graph([a], [dense(a, 64, 1)]),
        "else_branch": build_graph([b], [dense(b, 64, 2) * 3.0]),
    }
    return op.IF(op.LESS(op.SUM(f32("y", 1), [0]), 0), x, **branches).typed(x.type)


def test_both_branches_give_one_scale():
    result = quantized(branching(), "int8", {"x": normal(64), "y": normal()})
    choice = next(node for node in result.model.nodes if node.op == "IF")
    assert choice.outputs[0].type.dtype == "INT8" and result.report.validation.snr > 28


def test_a_branch_that_no_sample_takes_stays_in_floats():
    report = quantized(branching(), "int8", {"x": normal(64), "y": np.abs(normal())}).report
    layers = [each for each in report.quantized.layers if each.operator == "FULLY_CONNECTED"]
    assert sorted(layer.precision for layer in layers) == ["float", "int8"]
    assert "no sample reached it" in str(report)


def test_integers_after_a_branch_that_no_sample_takes_are_only_partly_validated():
    samples = {"x": normal(64), "y": np.abs(normal())}
    report = quantized(dense(branching(), 64, 3), "int8", samples).report
    assert report.validation.status == "partly validated"
    assert any("no sample takes one branch" in each for each in report.warnings)


def test_a_variable_spans_the_whole_stream_and_says_that_it_still_grows():
    original, frames = accumulator(), np.abs(normal(3, count=200))
    result = quantized(original._content, "int8", frames)
    assert result.report.validation.status == "partly validated"
    assert any("'total' still grows" in each for each in result.report.warnings)
    calls = [Call(0, [frame]) for frame in frames]
    both = ([y for _, y in run(m._content, calls, False)] for m in (original, result.model))
    assert snr(*both) > 25


def test_a_small_loop_is_not_unrolled_into_a_larger_file():
    original = as_model(MODELS / "recurrent" / "keras3_gru_backwards_no_bias.tflite")
    result = quantized(original, "int8", normal(2, 5, 3), min_snr=None)
    assert op_counts(result.model._content)["WHILE"] == 1


@pytest.mark.parametrize("target", [None, "micro"])
def test_a_variable_is_held_in_integers(target):
    result = quantized(accumulator()._content, "int8", normal(3), target=target, min_snr=None)
    reads = [node for node in result.model._content.nodes() if node.op == "READ_VARIABLE"]
    assert reads and all(node.output.type.is_quantized for node in reads)


def lstm_step():
    x, h, c = f32("a_x", 1, 8), f32("b_h", 1, 16), f32("c_c", 1, 16)
    i, f, g, o = (dense(x, 16, seed) + dense(h, 16, seed + 4) for seed in range(4))
    cell = op.LOGISTIC(f + 3.0) * c + op.LOGISTIC(i) * op.TANH(g)
    return model_of(cell, op.LOGISTIC(o) * op.TANH(cell))


def streamed(model, frames, zeros):
    c, h, found = *zeros, []
    for frame in frames:
        c, h = outputs_of(model, frame, h, c)
        found.append(h)
    return found


def test_a_carried_state_has_one_scale_and_is_calibrated_along_the_stream():
    zeros = np.zeros((200, 16), np.float32)
    result = quantized(
        lstm_step(), "int8", {"a_x": normal(8, count=200), "b_h": zeros, "c_c": zeros}
    )
    assert sum("previous sample" in each for each in result.report.warnings) == 2
    stripped = circlepass.io(result.model, integer_input=True, integer_output=True).model._content
    (_, h, c), (next_c, next_h) = stripped.main.inputs, stripped.main.outputs
    assert (h.type, c.type) == (next_h.type, next_c.type) and h.type != c.type
    frames, start = normal(1, 8, count=40, seed=8), [zeros[:1]] * 2
    both = (streamed(each, frames, start) for each in (circlepass.Model(lstm_step()), result.model))
    assert snr(*both) > 22


def test_error_that_builds_up_in_a_carried_state_is_in_the_verdict():
    """Each step adds less than half a step of the state, which then never moves."""
    state = f32("b_state", 1, 16)
    term = op.MAXIMUM(state + dense(f32("a_x", 1, 8), 16) * 1e-3 + 0.01, -1.0)
    samples = {"a_x": normal(8, count=2000), "b_state": np.zeros((2000, 16), np.float32)}
    verdict = quantized(term, "int8", samples, passes=[]).report.validation
    assert verdict.snr > 30 and verdict.status == "partly validated"
    assert "over 256 steps on its own state" in verdict.reason


def test_ends_that_are_alike_by_chance_keep_their_own_scales():
    term = op.TANH(f32("a", 1, 16) * 0.01 + dense(f32("b", 1, 8), 16))
    result = quantized(term, "int8", {"a": normal(16) * 100, "b": normal(8)})
    assert computing_types(result.model) == {"INT8"} and result.report.validation.snr > 28
