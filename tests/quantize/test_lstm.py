"""The builtin sequence LSTM, which keeps its state in variable tensors."""

import pytest

from circlepass.errors import UsageError
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ops.options import default_options
from circlepass.quantize.lstm import LSTM
from tests.quantize.models import computing_types, normal, quantized
from tests.support import f32, weights

X = normal(2, 6, 8)


def lstm(has_peepholes=False, **options):
    def constants(count, *shape, seed):
        return [Value.constant(weights(*shape, seed=seed + at) / 4) for at in range(count)]

    x, states = (
        f32("x", 2, 6, 8),
        [f32(name, 6 if options.get("time_major") else 2, 16) for name in "hc"],
    )
    for state in states:
        state.is_variable = True
    inputs = [x, *constants(4, 16, 8, seed=0), *constants(4, 16, 16, seed=4)]
    inputs += constants(3, 16, seed=8) if has_peepholes else [None] * 3
    inputs += [*constants(4, 16, seed=12), None, None, *states, *[None] * 4]
    options = default_options(LSTM) | {"fused_activation_function": "TANH"} | options
    graph = Graph([x], "main")
    graph.set_outputs(graph.add(Node(LSTM, inputs, [f32("y", 2, 6, 16)], options)).outputs)
    return Model([graph])


@pytest.mark.parametrize("options", [{"cell_clip": 10.0}, {"cell_clip": 0.5}, {"time_major": True}])
@pytest.mark.parametrize(("mode", "dtype"), [("int8", "INT8"), ("dynamic", "FLOAT32")])
def test_it_stays_one_operator_with_int8_weights(mode, dtype, options):
    result = quantized(lstm(**options), mode, X, min_snr=15)
    (node,) = (node for node in result.model.nodes if node.op == LSTM)
    assert node.inputs[1].type.dtype == "INT8" and computing_types(result.model) == {dtype}
    assert result.report.validation.equal


@pytest.mark.parametrize("target", ["micro", "ethos-u"])
def test_a_device_takes_it_in_integers(target):
    report = quantized(lstm(cell_clip=10.0), "int8", X, target=target, min_snr=15).report
    assert report.validation.equal and not report.refusals
    assert {layer.precision for layer in report.quantized.layers} == {"int8"}


def test_one_with_peepholes_stays_in_floats():
    with pytest.raises(UsageError, match="nothing in floats that int8 takes"):
        quantized(lstm(has_peepholes=True), "int8", X)


def test_an_unrolled_one_is_judged_from_a_zero_state():
    passes = ["unroll_sequence_ops", "default"]
    assert quantized(lstm(), "int16", X, passes=passes).report.validation.snr > 25
