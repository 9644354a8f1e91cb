import json

import numpy as np
import pytest

import circlepass
from circlepass.errors import OutputsDifferError, UsageError
from circlepass.formats import model_bytes, write_model
from circlepass.ir import Model
from circlepass.quantize.precisions import MODES
from circlepass.rewrite import build_graph, op
from circlepass.surgery.interface import signature_for
from tests.quantize.models import computing_types, dense, normal, perceptron, quantized, snr
from tests.support import f32, i8, i32, interface, model_of, outputs_of, weights

X = normal(64)
SHARES = {"fp16": 0.6, "dynamic": 0.4, "int4": 0.3, "int8": 0.45, "int16": 0.5}


def on(model, samples):
    return [outputs_of(model, row[None])[0] for row in samples]


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_smaller_and_as_accurate_as_it_says(mode, format):
    original = model_of(perceptron(), format=format)
    result = quantized(original, mode, X, min_snr=10)
    verdict, unseen = result.report.validation, normal(64, count=32, seed=9)
    assert verdict.status == "validated" and result.model.format == format
    assert interface(result.model._content) == interface(original)
    assert len(result.model.to_bytes()) < SHARES[mode] * len(model_bytes(original))
    measured = snr(on(circlepass.Model(original), unseen), on(result.model, unseen))
    assert measured > 12 and abs(measured - verdict.snr) < 4


@pytest.mark.parametrize(("mode", "dtype"), [("int8", "INT8"), ("int16", "INT16")])
def test_static_modes_leave_floats_only_at_the_ends(mode, dtype):
    assert computing_types(quantized(perceptron(), mode, X).model) == {dtype}


@pytest.mark.parametrize("mode", ["fp16", "dynamic", "int4"])
def test_weights_alone_need_no_samples(mode):
    report = quantized(perceptron(), mode, min_snr=10).report
    assert "on generated inputs" in str(report) and report.quantized.calibrated_on == 0


def test_a_missed_budget_widens_only_the_harmful_layers():
    x = f32("x", 1, 64)
    both = dense(x, 64, 1) * 30.0 + op.TANH(dense(op.TANH(dense(x, 64, 2)), 64, 3))
    report = quantized(both, "int4", X, min_snr=30, passes=[]).report
    assert [layer.precision for layer in report.quantized.layers] == ["dynamic", "int4", "int4"]
    assert report.validation.snr >= 30 and "for accuracy: 1 FULLY_CONNECTED" in str(report)


def test_a_budget_that_only_floats_meet_writes_nothing(tmp_path, cli):
    write_model(model_of(perceptron()), tmp_path / "m.tflite")
    np.save(tmp_path / "x.npy", X)
    options = ["--quantize", "int8", "--inputs", tmp_path / "x.npy", "--min-snr", "90"]
    status, _, error = cli(tmp_path / "m.tflite", *options)
    assert status == 1 and not (tmp_path / "m.opt.tflite").exists()
    assert " dB on samples that calibration did not see" in error and "FULLY_CONNECTED" in error


def test_the_verdict_is_given_on_samples_that_set_no_range():
    """One sample is far larger than the rest. If it is held back, it is clipped and says so."""
    samples, outcomes = normal(64, count=8), set()
    samples[3] *= 1000
    for seed in range(8):
        try:
            quantized(dense(f32("x", 1, 64), 8), "int16", samples, seed=seed)
            outcomes.add("met")
        except OutputsDifferError:
            outcomes.add("missed")
    assert outcomes == {"met", "missed"}


def test_a_range_that_few_numbers_showed_gets_headroom():
    def reach(count):
        samples = np.sign(normal(64, count=count))
        conversion = quantized(perceptron(), "int8", samples, min_snr=None).model.nodes[0]
        return conversion.outputs[0].type.quant.scale[0] * 127.5

    assert reach(4) > 1.3 and reach(400) == pytest.approx(1)


@pytest.mark.parametrize(
    ("mode", "inputs", "cause"),
    [
        ("int8", None, "needs samples"),
        ("int8", X[:3], "3 samples are too few"),
        ("dynamic", X[:1], "1 sample is too few"),
        ("int16", np.where(X > 3, np.nan, X), "holds NaN"),
        ("int7", X, "must be one of"),
    ],
)
def test_what_it_cannot_work_with_is_named(mode, inputs, cause):
    with pytest.raises(UsageError, match=cause):
        quantized(perceptron(), mode, inputs)


def test_a_model_with_nothing_to_quantise_says_so():
    with pytest.raises(UsageError, match="nothing in floats"):
        quantized(op.RESHAPE(i8("x", 1, 64), [8, 8]), "int8", X)


@pytest.mark.parametrize("earlier", ["fp16", "dynamic"])
def test_weights_that_are_narrow_already_become_integers_too(earlier):
    result = quantized(quantized(perceptron(), earlier).model._content, "int8", X)
    assert computing_types(result.model) == {"INT8"}


def test_fp16_is_judged_on_every_sample():
    assert quantized(perceptron(), "fp16", X[:2]).report.validation.samples == 2


def test_an_operator_without_an_integer_kernel_stays_in_floats_and_is_named():
    report = quantized(dense(op.SIN(dense(f32("x", 1, 64), 64)), 8), "int8", X).report
    assert "in float, since LiteRT has no int8 kernel: 1 SIN" in str(report)


def test_an_attention_mask_leaves_the_scores_their_steps():
    x, mask = f32("x", 8, 64), np.triu(np.full((8, 8), -1e9, np.float32), 1)
    scores = op.BATCH_MATMUL(dense(x, 16, 1), dense(x, 16, 2), adj_y=True) * 0.25
    result = quantized(op.SOFTMAX(scores + mask), "int8", normal(8, 64))
    assert computing_types(result.model) == {"INT8"} and result.report.validation.snr > 22


def test_outlying_channels_are_smoothed():
    sizes = np.where(np.arange(64) < 2, 100, 1).astype(np.float32)
    layer = op.FULLY_CONNECTED(f32("x", 1, 64), weights(64, 64) / sizes, None)
    report = quantized(layer, "dynamic", X * sizes, min_snr=None).report
    assert "smoothing" in report.quantized.techniques and report.validation.snr > 33


def test_rounding_makes_up_for_errors_where_inputs_correlate():
    samples = normal(6, count=256) @ weights(6, 64) + normal(64, count=256) / 20
    layer = dense(f32("x", 1, 64), 64)
    report = quantized(layer, "int4", samples, min_snr=None).report
    assert "compensation" in report.quantized.techniques and report.validation.snr > 27


def test_a_table_of_embeddings_still_takes_another_length():
    original = model_of(op.TANH(op.GATHER(weights(50, 32), i32("ids", 1, 6))))
    result = quantized(original, "dynamic", np.arange(48, dtype=np.int32).reshape(8, 6)).model
    assert len(result.to_bytes()) < len(model_bytes(original)) * 0.55
    ids = np.int32([[3, 1, 4], [1, 5, 9]])
    assert snr(outputs_of(circlepass.Model(original), ids), outputs_of(result, ids)) > 35


def two_signatures():
    matrix, graphs = weights(64, 64), []
    for name in "ab":
        x = f32(name, 1, 64)
        graphs.append(build_graph([x], [op.FULLY_CONNECTED(x, matrix, None)], name))
        graphs[-1].outputs[0].name = f"{name}_out"
    model = Model(graphs)
    model.signatures = [signature_for(graph, graph.name) for graph in graphs]
    return model


def test_signatures_share_their_weights_and_each_needs_samples():
    result = quantized(two_signatures(), "int8", {"a/a": X, "b/b": X * 9})
    layers = [node for node in result.model._content.nodes() if node.op == "FULLY_CONNECTED"]
    assert len({node.input(1).data for node in layers}) == 1 and result.report.validation.snr > 30
    with pytest.raises(UsageError, match="no sample for"):
        quantized(two_signatures(), "int8", {"a/a": X})


def test_the_report_gives_classes_sizes_and_errors(tmp_path):
    original = circlepass.Model(model_of(perceptron()))
    labels = np.argmax(on(original, X), -1).ravel()
    report = quantized(perceptron(), "int8", X, labels=labels).report
    data = json.loads(report.to_json())
    assert data["top_1"]["before"] == 1 and data["top_1"]["after"] == data["top_1"]["agreement"]
    first, *_, last = data["quantization"]["layers"]
    assert (first["bytes_before"], first["bytes_after"]) == (64 * 64 * 4, 64 * 64)
    assert first["snr"] > last["snr"] > 20
    assert f"{last['snr']:.1f} dB" in report.to_html()


def test_labels_work_without_the_quantiser_and_must_fit_the_samples():
    original = circlepass.Model(model_of(perceptron()))
    labels = np.argmax(on(original, X), -1).ravel()
    labels[:16] = (labels[:16] + 1) % 10
    report = circlepass.optimize(original, inputs=X, labels=labels).report
    assert "top-1 accuracy: 75.0% -> 75.0% on 64 samples" in str(report)
    with pytest.raises(UsageError, match="63 classes for 64 samples"):
        quantized(perceptron(), "int8", X, labels=labels[1:])
