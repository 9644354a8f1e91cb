import numpy as np
import pytest

import circlepass
from circlepass.errors import UsageError
from circlepass.ir import Value
from circlepass.ops.quantization import grid_of
from circlepass.rewrite import build_graph, op
from circlepass.targets import find_target
from circlepass.targets.target import ANY, Limit, Target
from tests.quantize.models import computing_types, dense, normal, perceptron, quantized, snr
from tests.support import f32, i32, model_of, op_counts, outputs_of


def counting_loop():
    """An RNN that gives its last state."""

    def arguments():
        return [i32("t"), f32("h", 1, 16), f32("xs", 1, 6, 8)]

    (t, h, xs), tested = (given := arguments()), arguments()
    following = op.TANH(dense(op.GATHER(xs, t, axis=1), 16) + dense(h, 16))
    graphs = {
        "cond": build_graph(tested, [op.LESS(tested[0], 6)]),
        "body": build_graph(given, [t + 1, following, xs]),
    }
    loop = op.WHILE(np.int32(0), np.zeros((1, 16), np.float32), f32("x", 1, 6, 8), **graphs)
    return loop.typed(*(value.type for value in given)).results()[1]


def ran_there(report, target):
    runs = report.validation.runs
    return runs[0].is_good or not find_target(target).runtime.is_installed


def test_on_a_microcontroller_a_loop_stays_a_loop():
    result = quantized(counting_loop(), "int8", normal(6, 8), target="micro")
    assert op_counts(result.model._content)["WHILE"] == 1 and not result.report.refusals
    assert "FLOAT32" not in computing_types(result.model) and ran_there(result.report, "micro")


def test_an_npu_without_floats_gets_an_integer_interface():
    result = quantized(counting_loop(), "int8", normal(6, 8), target="ethos-u")
    ends = result.model.inputs + result.model.outputs
    assert {value.type.dtype for value in ends} == {"INT8"} and not result.report.refusals
    assert result.report.validation.snr > 20 and ran_there(result.report, "ethos-u")


def test_float_operators_are_first_written_in_those_that_have_integer_kernels():
    term = dense(op.NEG(op.SQUARE(dense(f32("x", 1, 64), 64))), 8)
    result = quantized(term, "int8", normal(64), target="micro")
    assert computing_types(result.model) <= {"INT8", "INT16"} and ran_there(result.report, "micro")


def test_it_widens_to_int16_where_there_are_no_floats():
    result = quantized(perceptron(), "int8", normal(64), target="ethos-u", min_snr=36)
    assert "INT16" in computing_types(result.model) and result.report.validation.snr > 36


def test_a_mode_that_the_target_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(UsageError, match=r"does not run --quantize dynamic; it runs: .*int8"):
        quantized(perceptron(), "dynamic", target="micro")


def test_a_form_that_a_limit_refuses_is_not_made():
    limit = Limit("TANH", lambda node: node.output.type.is_quantized, "it has no table")
    target = Target("the DSP", {ANY: ANY}, [limit])
    report = quantized(perceptron(), "int8", normal(64), target=target).report
    assert not report.refusals and "the DSP refuses this form in int8: 1 TANH" in str(report)


def test_an_npu_takes_pixels_without_the_cast():
    pixels = np.random.default_rng(0).integers(0, 256, (64, 1, 64)).astype(np.uint8)
    term = dense(op.CAST(Value.input("x", "UINT8", [1, 64]), out_data_type="FLOAT32") / 255, 32)
    result = quantized(term, "int8", pixels, target="ethos-u")
    assert not result.report.refusals and result.model.inputs[0].type.dtype == "UINT8"
    grid = grid_of(result.model.outputs[0].type)
    expected, stored = (
        np.array([outputs_of(model, each)[0] for each in pixels], float)
        for model in (circlepass.Model(model_of(term)), result.model)
    )
    assert snr(expected, (stored - grid.zero_point) * grid.step) > 20
