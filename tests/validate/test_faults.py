"""Planted faults must be caught, and laid at the right door."""

import numpy as np
import pytest

from circlepass.formats import model_bytes
from circlepass.ir import Model, Value
from circlepass.rewrite import build_graph, graph_pass, op, rule
from circlepass.validate.sources import read_samples
from circlepass.validate.trial import CompareSettings
from scripts import faults
from scripts.faults import planted
from tests.support import as_model, f32, i8, model_of, scaled, tensor, weights
from tests.validate.subjects import (
    dense,
    double_negation,
    network,
    quantized_dense,
    vendor,
    verdict,
    with_signatures,
    wrong_tanh,
)

ENDINGS = {
    "plain": lambda y: y,
    "argmax": lambda y: op.ARG_MAX(y, 1, output_type="INT32"),
    "custom": vendor,
}


def assert_caught(fault, subject, where=Model.graphs, **settings):
    found = verdict(planted(fault, where), subject, **settings)
    assert found.status == "outputs differ", found
    assert found.fault.pass_name == fault.__name__
    return found


def gated(x):
    update, reset = op.SPLIT(1, dense(x, 16), num_splits=2).results()
    return op.LOGISTIC(update) * op.TANH(reset)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("arithmetic", ["float", "dynamic-range", "int8"])
def test_a_weight_that_is_5_percent_off(arithmetic, ending):
    found = assert_caught(faults.scaled_weight, ENDINGS[ending](network(arithmetic)))
    assert found.fault.operator == "FULLY_CONNECTED"


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("fault", "subject"),
    [
        (faults.swapped_gates, lambda: gated(f32("x", 2, 8))),
        (faults.dropped_activation, lambda: op.RELU6(op.ABS(f32("x", 2, 8)) + 9.0)),
        (
            faults.dropped_activation,
            lambda: dense(f32("x", 2, 8), 8, fused_activation_function="RELU"),
        ),
        (faults.wrong_axis, lambda: op.MEAN(f32("x", 4, 4, 4), [1])),
        (faults.changed_zero_point, lambda: network("int8")),
        (faults.leaked_state, lambda: network("float")),
    ],
)
def test_other_faults(fault, subject, ending):
    assert_caught(fault, ENDINGS[ending](subject()))


def test_a_layer_whose_depth_is_open_gets_real_work():
    x = vendor(f32("x", -1, -1))
    layer = op.FULLY_CONNECTED(x, weights(4, 50), fused_activation_function="RELU")
    assert_caught(faults.dropped_activation, layer.typed(f32("", -1, 4).type))


def test_a_region_that_gives_only_empty_tensors_is_not_checked():
    nothing = op.SLICE(vendor(f32("x", -1)), [0], [0]).typed(f32("", -1).type)

    @rule(lambda x: op.TANH(op.SLICE(x, ...)))
    def wrong(x, out):
        return op.COS(op.SLICE(x, [0], [0]).typed(out.type))

    assert "only empty tensors" in str(verdict(wrong, op.TANH(nothing)).coverage)


def test_a_zero_point_that_is_one_step_off():
    @rule(lambda x: op.QUANTIZE(x), quantized=True)
    def shift(x, out):
        if out.type.quant.zero_point != (0,):
            return out
        return op.RESHAPE(scaled(op.QUANTIZE(x).typed(out.type), 0.05, 1), [8, 64]).typed(out.type)

    stored = op.QUANTIZE(f32("x", 8, 64)).typed(i8("y", 8, 64).type)
    assert verdict(shift, stored).fault.problem == "it is off by 1 quantisation step"


def test_a_fault_in_the_second_signature():
    model = with_signatures(encode=lambda x: dense(x, 8), decode=lambda x: dense(x, 8, seed=1))
    found = assert_caught(faults.scaled_weight, model, lambda model: [model.signatures[1].graph])
    assert found.outputs["encode/y"].error == 0 and "decode/y" in found.reason


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_fault_in_a_branch(is_taken):
    x, a, b = (f32(name, 2, 8) for name in "xab")
    condition = tensor("BOOL", "c") if is_taken else op.LESS(op.SUM(x, [0, 1]), 1e9)
    branches = {"then_branch": build_graph([a], [op.ABS(a)])}
    branches["else_branch"] = build_graph([b], [dense(b, 8)])
    found = assert_caught(faults.scaled_weight, op.IF(condition, x, **branches).typed(x.type))
    assert ("each rewrite alone" in found.reason) != is_taken


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: op.SOFTMAX(y * 1e-9),
        lambda y: op.MINIMUM(y, -1e6),
        lambda y: op.TANH(op.ABS(y) * 1e6),
        lambda y: op.CONCATENATION(y, np.full((4, 1), -1e9), axis=1),
    ],
    ids=["softmax", "constant", "saturated", "faint"],
)
def test_outputs_that_say_little_bring_on_the_check_of_each_rewrite(hide):
    found = assert_caught(faults.scaled_weight, hide(network("float")))
    assert "each rewrite alone" in found.reason


def test_validate_each_finds_what_a_later_layer_cancels():
    normalized = op.L2_NORMALIZATION(op.FULLY_CONNECTED(f32("x", 2, 8), np.eye(8, dtype="f")))
    assert verdict(planted(faults.scaled_weight), normalized).equal
    assert_caught(faults.scaled_weight, normalized, validate_each=True)


def test_a_wrong_epsilon_and_a_wrong_clamp_show_on_small_and_large_inputs():
    @rule(lambda x: op.RELU6(x))
    def unclamp(x):
        return op.RELU(x)

    @rule(lambda x: op.RSQRT(op.MEAN(op.SQUARE(x), ..., keep_dims=True) + 1e-5))
    def drop_epsilon(x):
        return op.RSQRT(op.MEAN(op.SQUARE(x), [0], keep_dims=True))

    x = f32("x", 64)
    assert verdict(unclamp, vendor(op.RELU6(x))).fault
    assert verdict(
        drop_epsilon, vendor(op.RSQRT(op.MEAN(op.SQUARE(x), [0], keep_dims=True) + 1e-5))
    ).fault


def test_the_first_wrong_rewrite_is_named_among_right_ones():
    model = model_of(op.ABS(op.TANH(op.NEG(op.NEG(op.SIN(f32("x", 8)))))))
    model.main.nodes[3].output.name = "squashed"
    fault = verdict([double_negation, wrong_tanh], model).fault
    assert (fault.pass_name, fault.operator, fault.tensor) == ("wrong_tanh", "TANH", "squashed")
    assert [node.op for node in fault.example.nodes()] == ["TANH"]


def test_a_direct_edit_is_found_by_bisection():
    @graph_pass()
    def rewire(graph, ctx):
        if (factor := graph.nodes[-1].input(1)).array != 3:
            ctx.edit.set_data(graph, factor, Value.constant(np.float32(3)).data)

    subject = op.NEG(op.NEG(op.SIN(f32("x", 8)))) * 2.0
    fault = verdict([double_negation, rewire, "remove_dead_code"], subject).fault
    assert (fault.pass_name, fault.example) == ("rewire", None)


def test_a_fault_of_the_writer_is_caught_where_no_pass_fired(monkeypatch):
    other = model_bytes(model_of(op.COS(f32("x", 8))))
    monkeypatch.setattr("circlepass.validate.runnable.model_pieces", lambda *_: [other])
    assert verdict(double_negation, op.SIN(f32("x", 8))).status == "outputs differ"


def test_a_fault_that_only_the_users_inputs_show_is_found_by_bisection():
    @rule(lambda x: op.ABS(x))
    def clamp(x):
        return op.MINIMUM(op.MAXIMUM(x, op.NEG(x)), 5e4)

    subject = as_model(op.ABS(op.NEG(op.NEG(f32("x", 8)))))
    passes = [double_negation, clamp]
    assert verdict(passes, subject).equal
    given = CompareSettings(inputs=read_samples(np.full(8, 1e5, np.float32)))
    fault = verdict(passes, subject, comparison=given).fault
    assert (fault.pass_name, fault.operator) == ("clamp", "ABS")


@rule(lambda x: op.SIN(x), approximate=True)
def small_angle(x):
    return op.MUL(x, 0.9)


def test_an_approximation_is_measured_on_every_output():
    x = f32("x", 8)
    subject = [op.SIN(x), op.ABS(op.SIN(op.MUL(x, 4.0)))]
    found = verdict(small_angle, subject, comparison=CompareSettings(min_snr=None))
    assert found.status == "partly validated" and "on purpose" in found.reason
    assert all(error.severity > 1 for error in found.outputs.values()) and len(found.outputs) == 2


def test_an_approximation_excuses_no_other_pass():
    found = verdict([small_angle, wrong_tanh], op.TANH(op.SIN(f32("x", 8))))
    assert found.fault.pass_name == "wrong_tanh"


def test_the_budget_of_an_approximation_is_no_tolerance_for_other_passes():
    @rule(lambda x: op.ABS(x))
    def clamp(x):
        return op.MINIMUM(op.MAXIMUM(x, op.NEG(x)), 5e4)

    x = f32("x", 64)
    given = CompareSettings(inputs=read_samples(np.linspace(0, 5.1e4, 64)), min_snr=10)
    found = verdict([small_angle, clamp], op.ABS(x) + op.SIN(op.TANH(x)), comparison=given)
    assert found.status == "outputs differ" and found.fault.pass_name == "clamp"


@pytest.mark.parametrize(
    ("guarded", "activation"),
    [
        (lambda y: op.SELECT_V2(op.LESS(y, 1e19), y, 0.0), "NONE"),
        (lambda y: op.SELECT_V2(op.LESS(y, 1e19), y, 0.0), "RELU"),
        (lambda y: op.SELECT_V2(op.EQUAL(y, y), y, 0.0), "NONE"),
        (lambda y: op.SELECT_V2(op.NOT_EQUAL(y, 65535.0), y, 0.0), "RELU"),
    ],
)
def test_a_layer_before_a_guard_does_not_excuse_dropping_it(guarded, activation):
    @rule(lambda y: op.SELECT_V2(op(["LESS", "EQUAL", "NOT_EQUAL"])(y, ...), y, 0))
    def unguard(y):
        return y

    layer = dense(f32("x", 2, 8), 8, fused_activation_function=activation)
    assert verdict(unguard, op.SIN(guarded(layer))).fault.pass_name == "unguard"


def test_one_step_that_grows_is_judged_where_it_arises():
    @rule(lambda x: op.QUANTIZE(x), quantized=True)
    def round_twice(x, out):
        if not x.type.is_float or out.type.dtype != "INT8":
            return out
        finer = tensor("INT16", "", 4, 32, scale=0.05 / 4).type
        return op.QUANTIZE(op.QUANTIZE(x).typed(finer)).typed(out.type)

    y = op.QUANTIZE(f32("x", 4, 32)).typed(i8("", 4, 32).type)
    found = verdict(round_twice, quantized_dense(y, 32, scale=0.008))
    assert found.equal and "differs from itself" in found.reason, found
    assert found.worst.error > 1 and found.coverage.worst.error == 1
