"""How the samples are parted, and what the verdict says of those that show too little."""

import numpy as np
import pytest

from circlepass.errors import UsageError
from circlepass.ir import Model
from circlepass.quantize.dataset import Dataset
from circlepass.rewrite import build_graph, op
from circlepass.surgery.interface import signature_for
from circlepass.validate.sources import read_samples
from tests.quantize.models import dense, normal, perceptron, quantized
from tests.support import f32, model_of


def two_signatures():
    graphs = [build_graph([x], [dense(x, 64)], x.name) for x in (f32("a", 1, 64), f32("b", 1, 32))]
    for graph in graphs:
        graph.outputs[0].name = f"{graph.name}_out"
    return Model(graphs, signatures=[signature_for(graph, graph.name) for graph in graphs])


def parted(model, samples, seed=0):
    data = Dataset(model, read_samples(samples), lambda _: None)
    return data, data.part(seed)


@pytest.mark.parametrize("seed", range(4))
def test_each_signature_is_in_each_part(seed):
    data, _ = parted(two_signatures(), {"a": normal(64, count=200), "b": normal(32, count=4)}, seed)
    for part in (data.held, data.tuning, data.fitting):
        assert {case.key for case in data.cases(part)} == {"a", "b"}


def test_a_signature_with_too_few_samples_is_named():
    with pytest.raises(UsageError, match="1 sample for signature 'b' is too few"):
        quantized(two_signatures(), "int8", {"a": normal(64), "b": normal(32, count=1)})
    with pytest.raises(UsageError, match="no sample for signature 'b'"):
        quantized(two_signatures(), "fp16", {"a": normal(64)})


def test_no_copy_of_a_fitted_sample_is_held_back():
    data, (warning,) = parted(model_of(perceptron()), np.tile(normal(64, count=8), (5, 1)))
    assert sorted(data.held + data.tuning + data.fitting) == list(range(8))
    assert "32 of 40" in warning
    with pytest.raises(UsageError, match="3 different samples are too few"):
        parted(model_of(perceptron()), np.tile(normal(64, count=3), (5, 1)))


def test_samples_of_which_no_two_are_as_long_are_validated():
    term = op.TANH(f32("x", 1, -1, 8)) * 2.0
    samples = [[normal(5 + seed, 8, count=1, seed=seed)] for seed in range(16)]
    assert quantized(term, "int8", samples).report.validation.status == "validated"


def test_a_fixed_batch_takes_a_label_for_each_row():
    result = quantized(dense(f32("x", 4, 64), 10), "int8", normal(64), labels=np.arange(64) % 10)
    assert result.report.top_one.rows == 16


def test_only_a_mask_may_hold_minus_infinity():
    samples = {"x": normal(64), "y": np.where(np.arange(64) > normal(1) * 9 + 40, -np.inf, 0)}
    scores = dense(f32("x", 1, 64), 64) + f32("y", 1, 64)
    assert quantized(op.SOFTMAX(scores, beta=1.0), "dynamic", samples).report.validation.equal
    with pytest.raises(UsageError, match="NaN or infinity"):
        quantized(scores, "dynamic", samples)


def test_an_input_of_zeros_has_no_range():
    term = dense(f32("x", 1, 64), 16) + dense(f32("y", 1, 8), 16)
    report = quantized(term, "int8", {"x": normal(64), "y": 0 * normal(8)}).report
    assert report.validation.status == "partly validated" and "'y' is 0" in report.warnings[0]


def test_a_budget_that_may_be_missed_is_said_without_validation():
    report = quantized(perceptron(), "int8", normal(64), min_snr=90, validate=False).report
    assert report.warnings == ["it may miss the 90 dB of --min-snr"]
