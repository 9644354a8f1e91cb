import numpy as np
import pytest

import circlepass
from circlepass import OutputsDifferError, op
from circlepass.surgery import variables
from tests.support import assert_declines, assert_rewrites, f32, op_counts, outputs_of, weights
from tests.surgery.stateful import accumulator


def test_a_resource_variable_goes_out_and_comes_back_in():
    result = circlepass.Model(assert_rewrites("variables_to_io", accumulator()._content))
    assert not {"VAR_HANDLE", "CALL_ONCE", "READ_VARIABLE"} & set(op_counts(result._content))
    found = outputs_of(result, x=np.float32([1, 2, 3]), state_0=np.float32([10, 10, 10]))
    assert {k: list(v) for k, v in found.items()} == {"y": [11] * 3, "next_state_0": [12, 14, 16]}


def test_another_first_value_than_zero_is_kept_and_named():
    result = circlepass.optimize(accumulator(start=5), ["variables_to_io", "default"])
    assert "initial_state_0" in result.report.warnings[0] and result.report.validation.equal
    assert list(np.frombuffer(result.model.metadata["initial_state_0"], np.float32)) == [5] * 3


def rnn(name, x):
    state = f32("state", 1, 2)
    state.is_variable = True
    operands = x, weights(2, 3), weights(2, 2), weights(2), state
    return op(name)(*operands, fused_activation_function="TANH").typed(
        f32("", *x.shape[:-1], 2).type
    )


def test_a_sequence_operator_is_written_out_around_its_state():
    result = assert_rewrites(
        "variables_to_io", rnn("UNIDIRECTIONAL_SEQUENCE_RNN", f32("x", 1, 4, 3))
    )
    assert [value.name for value in result.main.inputs] == ["x", "state_0"]
    assert not any(value.is_variable for value in result.main.values())


def test_an_operator_with_no_other_form_keeps_its_state():
    assert_declines("variables_to_io", rnn("RNN", f32("x", 1, 3)), "writes its state in place")


def test_a_state_that_is_not_passed_on_is_caught(monkeypatch):
    follow = variables._follow

    def forgetful(state, node, is_assigned):
        graph = node.graph
        follow(state, node, is_assigned)
        state.ends[graph] = (state.ends[graph][0],) * 2

    monkeypatch.setattr(variables, "_follow", forgetful)
    with pytest.raises(OutputsDifferError):
        circlepass.optimize(accumulator(), "variables_to_io")
