"""The GPU's table and guards. With a Vulkan driver, the accelerator itself bears each case out."""

from functools import cache

import numpy as np
import pytest

from circlepass.ir import Signature, Value
from circlepass.rewrite import op
from circlepass.targets import find_target
from circlepass.targets.gpu.runner import GpuRunner
from circlepass.validate.compare import CompareSettings
from circlepass.validate.runtimes import breakage, run_on
from circlepass.validate.sandbox import RunTimeoutError
from circlepass.validate.verdict import Outcome
from tests.support import as_model, f32, i32, op_counts, quantization, reloaded, rewritten, weights

GPU = find_target("gpu")
RELU = {"fused_activation_function": "RELU"}


@cache
def has_gpu():
    return GPU.runtime.is_installed and not breakage(GPU.runtime)


def outcome(model):
    if not has_gpu():
        pytest.skip("no Vulkan driver")
    return run_on(GPU.runtime, model, model, CompareSettings()).outcome


def half(*shape):
    return op.DEQUANTIZE(weights(*shape).astype(np.float16))


def int8_weights(*shape):
    return Value.constant((weights(*shape) * 30).astype(np.int8), quant=quantization(0.01))


def deconvolution(size, **options):
    x, shape = f32("x", 1, size, size, 2), [1, 2 * size, 2 * size, 3]
    return op.TRANSPOSE_CONV(shape, weights(3, 3, 3, 2), x, stride_w=2, stride_h=2, **options)


def thirds():
    return op.SPLIT(1, op.TANH(f32("x", 1, 48)), num_splits=3).results()


def sum_of_parts():
    first, second, third = thirds()
    return [op.SIN(first) - third, op.COS(second)]


def product_and_sum():
    product = op.FULLY_CONNECTED(f32("x", 2, 4), weights(4, 4), None)
    return [product, product + weights(4)]


TAKEN = {
    "fp16 weights": lambda: op.FULLY_CONNECTED(f32("x", 3, 4), half(5, 4), half(5)),
    "a constant for each row and column": lambda: f32("x", 2, 3, 4) * weights(3, 4),
    "equal rows": lambda: f32("x", 3, 4) + np.tile(weights(4), (3, 1)),
    "a slice of a matrix": lambda: op.SLICE(f32("x", 3, 4), [1, 1], [2, 2]),
    "SAME padding at an even size": lambda: deconvolution(4),
}
MISCOMPUTED = {
    "flattening": lambda: op.FULLY_CONNECTED(f32("x", 1, 3, 4), weights(5, 12), None),
    "a constant matrix": lambda: f32("x", 3, 4) - weights(3, 4),
    "a constant for each batch entry": lambda: f32("x", 2, 3, 4) * half(2, 1, 4),
    "padding at rank 3": lambda: op.PAD(f32("x", 2, 3, 4), [[0, 0], [1, 1], [0, 0]]),
    "a softmax of a vector": lambda: op.SOFTMAX(f32("x", 5)),
    "a steep slope": lambda: op.LEAKY_RELU(f32("x", 2, 8), alpha=2.0),
    "SAME padding at an odd size": lambda: deconvolution(5),
    "a strided 1x1 of int8": lambda: op.CONV_2D(
        f32("x", 1, 6, 6, 4), int8_weights(3, 1, 1, 4), weights(3), stride_w=2
    ),
    "the largest of five": lambda: op.ARG_MAX(f32("x", 9, 5) - 2, 1, output_type="INT32"),
    "a fourth power": lambda: op.POW(f32("x", 2, 5), 4),
    "a table with one scale": lambda: op.EMBEDDING_LOOKUP(i32("x", 3), int8_weights(9, 4)).typed(
        f32("", 3, 4).type
    ),
    "swapped parts": lambda: op.CONCATENATION(*thirds()[::-1], axis=1),
    "an average that counts its padding": lambda: op.AVERAGE_POOL_2D(
        op.PAD(f32("x", 1, 6, 6, 4), [[0, 0], [1, 1], [1, 1], [0, 0]]),
        filter_width=3,
        filter_height=3,
        padding="VALID",
    ),
    "a product that is an output too": product_and_sum,
    "a sum of parts": sum_of_parts,
    "integers taken from a constant": lambda: op.SUB([[5, 3, 1]], i32("x", 1, 3)),
    "a mask from a length": lambda: op.LESS(
        [0, 1, 2, 3], op.CAST(f32("x", 1, 1) + 2, out_data_type="INT32")
    ),
}
REFUSED = {
    "a matrix of int8 behind a DEQUANTIZE": lambda: op.FULLY_CONNECTED(
        f32("x", 1, 4), op.DEQUANTIZE(int8_weights(5, 4)), None
    ),
    "a fused deconvolution": lambda: deconvolution(4, **RELU),
    "a constant left side": lambda: op.BATCH_MATMUL(weights(3, 4), f32("x", 2, 4, 5)),
    "a broadcast batch": lambda: op.BATCH_MATMUL(f32("x", 2, 3, 4), f32("y", 1, 4, 5)),
    "a negative stride": lambda: op.STRIDED_SLICE(f32("x", 2, 5), [0, 4], [2, 0], [1, -1]),
    "one tensor twice": lambda: op.SQUARED_DIFFERENCE(*[f32("x", 2, 3)] * 2) + f32("y", 3),
    "a computed scalar": lambda: f32("x", 2, 3) / f32("y"),
    "a slice of an open batch": lambda: op.SLICE(f32("x", -1, 4), [0, 1], [-1, 2]),
}
CASES = TAKEN | MISCOMPUTED | REFUSED


@pytest.mark.parametrize("name", CASES)
def test_the_table_tells_the_three_kinds_apart(name):
    silent = [each.is_silent for each in GPU.refusals(as_model(CASES[name]()))]
    assert silent == ([] if name in TAKEN else [name in MISCOMPUTED])


@pytest.mark.parametrize("name", CASES)
def test_the_accelerator_does_as_the_table_says(name):
    wrong = Outcome.DIFFERS if name in MISCOMPUTED else Outcome.REFUSED
    assert outcome(as_model(CASES[name]())) is (Outcome.AGREES if name in TAKEN else wrong)


@pytest.mark.parametrize("name", CASES)
def test_each_is_legalised_with_no_repair(name):
    result, report = rewritten(None, CASES[name](), target="gpu")
    assert report.validation.equal and not report.refusals and not report.warnings
    assert GPU.takes(reloaded(result))
    assert [run.is_good for run in report.validation.runs] == ([True] * 2 if has_gpu() else [False])


def test_fp16_weights_stay_small():
    result, _ = rewritten(None, TAKEN["fp16 weights"](), target="gpu", validate=False)
    assert op_counts(result)["DEQUANTIZE"] == 2


def classifier():
    image = op.CONV_2D(f32("x", 1, 4, 4, 2), weights(3, 3, 3, 2), weights(3), **RELU)
    return op.FULLY_CONNECTED(op.RESHAPE(image, [1, 48]), weights(5, 48), weights(5))


def gates():
    x = op.TANH(f32("x", 1, 32))
    first, second = (op.SLICE(x, [0, start], [1, 16]) for start in (0, 16))
    return op.LOGISTIC(first) - second


@pytest.mark.parametrize("graph", [classifier, gates, lambda: op.RELU(deconvolution(4))])
def test_the_default_pipeline_keeps_a_model_right(graph):
    result, report = rewritten(None, graph())
    assert GPU.takes(result) and "the GPU delegate would" in "".join(report.explanation())


def test_a_model_that_it_takes_in_part_gains_no_fault_either():
    result, _ = rewritten(None, op.L2_NORMALIZATION(classifier()))
    assert [each.node.op for each in GPU.refusals(result)] == ["L2_NORMALIZATION"]


def test_another_target_is_not_held_back():
    assert "RESHAPE" not in op_counts(rewritten(None, classifier(), target="tflite")[0])


def test_signatures_may_order_their_tensors_otherwise():
    x, y = f32("x", 1, 4), f32("y", 1, 4)
    model = as_model([x - y, op.TANH(y)])
    inputs, outputs = (list(zip("ba", side)) for side in (model.main.inputs, model.main.outputs))
    model.signatures.append(Signature("serve", model.main, inputs[::-1], outputs[::-1]))
    model.main.edits += 1
    assert outcome(reloaded(model)) is Outcome.AGREES


def test_a_slow_driver_blames_no_model(monkeypatch):
    def too_slow(*_, **__):
        raise RunTimeoutError("it did not finish")

    if not GPU.runtime.is_installed:
        pytest.skip("LiteRT is too old")
    monkeypatch.setattr(GpuRunner, "in_child", too_slow)
    model = as_model(op.TANH(f32("x", 2)))
    assert run_on(GPU.runtime, model, model, CompareSettings()).outcome is Outcome.UNKNOWN


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        ("ERROR: x: Failed to initialize WebGPU environment: INTERNAL: No adapters", "No adapters"),
        ("ERROR: not supported by GPU delegate:\nDEQUANTIZE: \nTILE: no\n1 operation", "TILE: no"),
        ("INFO: nothing is amiss", ""),
    ],
)
def test_the_cause_is_picked_from_the_log(printed, cause):
    assert GpuRunner(as_model(op.TANH(f32("x", 2)))).cause(printed) == cause
