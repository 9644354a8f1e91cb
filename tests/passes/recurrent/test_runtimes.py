"""The loops that we write, in the runtimes that are particular about loops."""

import numpy as np
import pytest

from circlepass.formats import model_bytes
from circlepass.passes.recurrent.schedule import paired, tuned
from tests.passes.recurrent.layers import reference, simple
from tests.support import ONERT, model_of, op_counts, outputs_in, rewritten, weights


@pytest.fixture(params=[(tuned, 67), (paired, 131), (paired, 1201)])
def case(request):
    """Prime lengths, so that steps are left after the loop; the longest has a loop in a loop."""
    form, steps = request.param
    layer, x = simple(steps=steps, units=32, both=True, final_states=True), weights(1, steps, 3)
    model = model_of(*form(layer))
    assert op_counts(model)["WHILE"] > (steps > 1000)
    return model, x, reference(layer, {"x": x})


def test_tflite_micro_computes_the_layer(case):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    model, x, wanted = case
    interpreter = runtime.Interpreter.from_bytes(model_bytes(model), arena_size=1 << 24)
    interpreter.set_input(x, 0)
    interpreter.invoke()
    for position, array in enumerate(wanted):
        np.testing.assert_allclose(interpreter.get_output(position), array, atol=1e-5)


def test_onert_computes_the_layer(case):
    pytest.importorskip("onert")
    model, x, wanted = case
    found = outputs_in(ONERT, model, x)
    for position, array in enumerate(wanted):
        np.testing.assert_allclose(found[position].reshape(array.shape), array, atol=1e-5)


def test_the_default_pipeline_keeps_a_loop_running_in_onert():
    pytest.importorskip("onert")
    layer, x = simple(steps=131, units=32, both=True, output="last"), weights(1, 131, 3)
    model, _ = rewritten(None, model_of(*tuned(layer)), validate=False)
    found = outputs_in(ONERT, model, x)
    np.testing.assert_allclose(found[0], reference(layer, {"x": x})[0], atol=1e-5)
