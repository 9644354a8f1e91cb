"""The table of TFLite Micro, and what legalisation leaves, before the runtime itself."""

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import op
from circlepass.targets import find_target
from scripts.sweep_operators import disagreements
from tests.support import as_model, f32, i8, rewritten, run_as_it_is, scaled, tensor, weights

TARGET = find_target("micro")
pytestmark = pytest.mark.skipif(not TARGET.runtime.is_installed, reason="it is not installed")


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
    "negative axis": lambda: op.TRANSPOSE(x(), [-1, 0, 1]),
    "open batch": lambda: op.TANH(op.RESHAPE(x(-1, 3, 4), [-1, 4])),
}


@pytest.mark.parametrize("name", REFUSED_BY_MICRO)
def test_micro_refuses_the_original_and_runs_the_result(name):
    original = as_model(REFUSED_BY_MICRO[name]())
    assert not TARGET.takes(original)
    assert run_as_it_is(TARGET.runtime, original).blames_the_model
    _, report = rewritten(None, original, target="micro", batch=1)
    assert not report.refusals and "also in micro" in str(report.validation)


def test_a_failure_is_given_in_the_words_of_the_runtime():
    assert "GELU" in run_as_it_is(TARGET.runtime, as_model(op.GELU(x()))).detail


def test_an_open_batch_runs_at_the_size_in_the_file():
    assert run_as_it_is(TARGET.runtime, as_model(op.TANH(x(-1, 3)))).is_good


def test_the_table_agrees_with_the_runtime():
    assert disagreements("micro", "^(ADD int32|QUANTIZE|L2_NORM|EMBED)|weights$|negative") == []
