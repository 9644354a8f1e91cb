"""The table of Hexagon, and what legalisation leaves; before the emulator too, if it is there."""

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import op
from circlepass.targets import find_target
from circlepass.validate.sources import read_samples
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import Outcome
from scripts.sweep_operators import disagreements
from tests.support import (
    MODELS,
    as_model,
    f32,
    i32,
    op_counts,
    quantization,
    rewritten,
    run_as_it_is,
    tensor,
    weights,
)

TARGET = find_target("hexagon")
needs_hexagon = pytest.mark.skipif(not TARGET.runtime.is_installed, reason="it is not installed")


def dense(x, units):
    return op.FULLY_CONNECTED(x, weights(units, x.shape[-1]), weights(units))


def gates():
    state = f32("x", 1, 32)
    parts = op.SPLIT(1, op.LOGISTIC(f32("a", 1, 64) + dense(state, 64)), num_splits=2)
    return [parts[1] * dense(state, 32), parts[0] * state]


def int8_weights(*shape):
    return Value.constant((weights(*shape) * 30).astype(np.int8), quant=quantization(0.01))


def image(*shape):
    return f32("x", *shape or (1, 9, 9, 4))


REFUSED = {
    "wide first layer": lambda: op.CONV_2D(
        image(1, 49, 10, 1), weights(8, 10, 4, 1), weights(8), stride_h=2, stride_w=2
    ),
    "odd dynamic-range depth": lambda: op.FULLY_CONNECTED(image(1, 33), int8_weights(64, 33), None),
    "between reshapes": lambda: op.RESHAPE(dense(op.RESHAPE(image(1, 192), [12, 16]), 8), [1, 96]),
    "gates": gates,
    "unread part": lambda: op.TANH(op.SPLIT(1, image(1, 48), num_splits=3)[1]),
    "average": lambda: op.AVERAGE_POOL_2D(image(), filter_height=2, filter_width=2),
    "odd enlargement": lambda: op.TRANSPOSE_CONV(
        [1, 18, 18, 2], weights(2, 3, 3, 4), image(), stride_h=2, stride_w=2
    ),
    "pixels": lambda: op.CAST(tensor("UINT8", "x", 1, 4, 4, 3), out_data_type="FLOAT32"),
    "int64 classes": lambda: op.ARG_MAX(i32("x", 4, 9), 1, output_type="INT64"),
    "grid": lambda: op.GATHER_ND(image(9, 2, 8), np.arange(16).reshape(4, 4, 1) % 9),
    "rank 5": lambda: op.TANH(image(2, 3, 2, 2, 3)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused_is_legalised(name):
    model = as_model(REFUSED[name]())
    _, report = rewritten([], model, target="hexagon")
    assert not TARGET.takes(model) and report.validation.equal and not report.refusals


@pytest.mark.parametrize(
    "after", [op.TANH, lambda x: op.REDUCE_PROD(x, [1])], ids=["taken whole", "taken in part"]
)
def test_the_default_pipeline_does_not_make_the_split_that_it_miscomputes(after):
    def halves(width):
        gates = op.LOGISTIC(f32("a", 1, 2 * width) + f32("b", 1, 2 * width))
        parts = [op.SLICE(gates, [0, at], [1, width]) for at in (0, width)]
        return op_counts(rewritten(None, after(parts[0] * parts[1]))[0])

    assert "SPLIT" in halves(16) and "SPLIT" not in halves(32)


@needs_hexagon
@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused_fails_on_the_npu(name):
    assert run_as_it_is(TARGET.runtime, as_model(REFUSED[name]())).blames_the_model


@needs_hexagon
def test_a_recurrent_export_runs_in_one_partition():
    _, report = rewritten(
        None, MODELS / "recurrent" / "keras3_bigru.tflite", target="hexagon", batch=1
    )
    (run,) = report.validation.runs
    assert run.outcome is Outcome.AGREES and run.is_float16 and run.snr > 30


@needs_hexagon
def test_a_norm_of_large_numbers_is_right_only_when_rescaled():
    x, samples = f32("x", 8, 64), read_samples(weights(2, 8, 64) * 3000)
    model = as_model(x * op.RSQRT(op.MEAN(x * x, [1], keep_dims=True) + 1e-5))
    assert run_as_it_is(TARGET.runtime, model, inputs=samples).outcome is Outcome.DIFFERS
    _, report = rewritten(None, model, target="hexagon", comparison=CompareSettings(inputs=samples))
    assert report.applied["fit_float16"] and report.validation.runs[0].snr > 50


@needs_hexagon
def test_what_stays_on_the_cpu_is_named():
    model = as_model(op.REDUCE_PROD(op.TANH(f32("", 2, 3)), [0]))
    found = run_as_it_is(TARGET.runtime, model)
    assert (found.detail, found.tensors) == ("it leaves 1 REDUCE_PROD on the CPU", ("out0",))


@needs_hexagon
def test_the_table_agrees_with_the_npu():
    assert disagreements("hexagon", "^(CAST|AVERAGE_POOL_2D|GATHER) float32") == []
