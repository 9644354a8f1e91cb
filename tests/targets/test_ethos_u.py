"""The table of the Ethos-U, and what legalisation leaves, before Vela."""

import pytest

from circlepass.rewrite import op
from circlepass.targets import find_target
from circlepass.validate.verdict import Outcome
from scripts.sweep_operators import disagreements
from tests.support import as_model, i8, rewritten, run_as_it_is, scaled

TARGET = find_target("ethos-u")
pytestmark = pytest.mark.skipif(not TARGET.runtime.is_installed, reason="Vela is not installed")


def q(*shape):
    return i8("x", *shape or (1, 4, 6, 4), zero_point=3)


def like_q(term):
    return scaled(term, 0.05, 3)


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
    "batch of arg max": lambda: op.ARG_MAX(q(2, 4, 6, 4), 3, output_type="INT32"),
}


@pytest.mark.parametrize("name", LEFT_ON_THE_CPU)
def test_vela_refuses_the_original_and_places_the_result(name):
    original = as_model(LEFT_ON_THE_CPU[name]())
    assert not TARGET.takes(original)
    assert run_as_it_is(TARGET.runtime, original).outcome is Outcome.REFUSED
    _, report = rewritten(None, original, target="ethos-u")
    assert report.validation.equal and not report.refusals
    assert "vela compiles all of it for the NPU, but computes no values" in str(report.validation)


def test_what_stays_on_the_cpu_is_named():
    model = as_model(op.REVERSE_V2(like_q(op.ABS(q())), [2]))
    found = run_as_it_is(TARGET.runtime, model)
    assert (found.detail, found.tensors) == ("it leaves 1 REVERSE_V2 on the CPU", ("out0",))


def test_the_table_agrees_with_vela():
    assert disagreements("ethos-u", "^(ARG_MAX|MEAN) int8|^(ADD|TRANSPOSE) int32|scalar") == []
