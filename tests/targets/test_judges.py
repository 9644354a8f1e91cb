"""The data of the targets, and what legalisation leaves, before the real consumers."""

from importlib.util import find_spec

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import op
from circlepass.targets import find_target
from scripts.judges import Judge, disagreement, sample_calls
from tests.support import as_model, f32, i8, rewritten, scaled, tensor, weights


def judge_fixture(kind, module):
    @pytest.fixture(scope="module")
    def fixture():
        if find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
        with Judge(kind) as judge:
            yield judge

    return fixture


litert = judge_fixture("litert", "ai_edge_litert")
micro = judge_fixture("micro", "tflite_micro")
vela = judge_fixture("ethos-u", "ethosu")


def x(*shape):
    return f32("x", *shape or (2, 3, 4))


def q(*shape):
    return i8("x", *shape or (1, 4, 6, 4), zero_point=3)


def like_q(term):
    return scaled(term, 0.05, 3)


def after_the_flatbuffer(array, quant=None):
    value = Value.constant(array, quant=quant)
    value.data.outside = True
    return value


REFUSED_BY_MICRO = {
    "constant outside": lambda: op.ADD(x(), after_the_flatbuffer(weights(4))),
    "one hot": lambda: op.ONE_HOT(tensor("INT32", "i", 2, 3), 9, 1.0, 0.0, axis=-1),
    "gelu": lambda: op.GELU(x()),
    "int8 gelu": lambda: like_q(op.GELU(q())),
    "fp16": lambda: x() + op.DEQUANTIZE(weights(4).astype(np.float16)),
    "tile": lambda: op.TILE(q(), [1, 2, 1, 23]),
    "11 inputs": lambda: op.CONCATENATION(*[x()] * 11, axis=1),
    "rank 6": lambda: op.TRANSPOSE(x(2, 3, 2, 2, 3, 2), [3, 1, 5, 0, 4, 2]),
    "ellipsis": lambda: op.STRIDED_SLICE(x(), [0, 1], [0, 3], [1, 1], ellipsis_mask=1),
    "select": lambda: op.SELECT(tensor("BOOL", "c", 4), x(4, 4), f32("y", 4, 4)),
    "mask": lambda: op.REDUCE_ANY(op.TRANSPOSE(tensor("BOOL", "c", 9, 2), [1, 0]), [0]),
    "open batch": lambda: op.TANH(op.RESHAPE(x(-1, 3, 4), [-1, 4])),
}


@pytest.mark.parametrize("name", REFUSED_BY_MICRO)
def test_micro_refuses_the_original_and_runs_the_result(name, litert, micro):
    original = as_model(REFUSED_BY_MICRO[name]())
    calls = sample_calls(original)
    expected = litert(original, calls).results
    assert not find_target("micro").takes(original)
    assert disagreement(original, expected, micro(original, calls))
    result, report = rewritten(None, original, target="micro", batch=1, validate=False)
    assert not report.refusals
    assert disagreement(original, expected, micro(result, calls)) == ""


LEFT_ON_THE_CPU = {
    "float island": lambda: op.QUANTIZE(op.SQUARE(op.DEQUANTIZE(q()))).typed(q().type),
    "gather": lambda: op.GATHER(q(), [3, 0, 1], axis=1),
    "reverse": lambda: op.REVERSE_V2(q(), [2]),
    "broadcast": lambda: op.BROADCAST_TO(q(1, 1, 6, 4), [1, 3, 6, 4]),
    "depth to space": lambda: op.DEPTH_TO_SPACE(q(), block_size=2),
    "resize": lambda: like_q(op.RESIZE_NEAREST_NEIGHBOR(q(), [12, 18])),
    "mean of a batch": lambda: like_q(op.MEAN(q(2, 4, 6, 4), [1, 2])),
    "mean of the depth": lambda: like_q(op.MEAN(q(), [3])),
    "backwards": lambda: op.STRIDED_SLICE(q(), [0, 3, 0, 0], [1, 0, 6, 4], [1, -1, 1, 1]),
}


@pytest.mark.parametrize("name", LEFT_ON_THE_CPU)
def test_vela_leaves_the_original_on_the_cpu_and_places_the_result(name, vela):
    original = as_model(LEFT_ON_THE_CPU[name]())
    assert not find_target("ethos-u").takes(original)
    assert vela(original).refusal.startswith("CPU operators")
    result, report = rewritten(None, original, target="ethos-u")
    assert report.validation.equal and not report.refusals
    assert vela(result).refusal == ""
