"""Comparing whole models: inputs, tolerances, verdicts and the command."""

import numpy as np
import pytest

from circlepass.formats import read_model, write_model
from circlepass.ir import TensorType
from circlepass.rewrite import op
from circlepass.validate import runnable
from circlepass.validate.compare import CompareSettings, compare_models
from circlepass.validate.entries import shared_entries
from circlepass.validate.inputs import Sizes, generate
from circlepass.validate.measure import Tolerance, measure
from circlepass.validate.runtimes import compare_in_full
from circlepass.validate.sandbox import RunError
from tests.support import ONERT, as_model, f32, i8, i32, model_of, tensor, weights
from tests.validate.subjects import dense, endless, vendor, with_signatures

X = f32("x", 2, 8)


def compare(a, b, **settings):
    return compare_models(as_model(a), as_model(b), CompareSettings(**settings))


def samples(subject, seed=0):
    model = as_model(subject)
    return generate(shared_entries(model, model)[0], Sizes(2, 11), seed)


def fresh(function, *shape):
    return model_of(function(f32("x", *shape or (2, 8))))


@pytest.mark.parametrize(
    ("expected", "actual", "output", "agrees"),
    [
        ([1000.0, 0.0], [1000.0, 0.05], X, True),
        ([1e-3, 0.0], [1e-3, 1e-6], X, False),
        ([0.0], [1e-9], X, True),
        ([0.0], [1e-3], X, False),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], X, True),
        ([np.inf, 1.0], [-np.inf, 1.0], X, False),
        ([1.0, 1.0], [np.nan, 1.0], X, False),
        ([1.0, 2.0], [[1.0, 2.0]], X, False),
        (np.float32([1]), np.float64([1]), X, False),
        (np.int8([127, 5]), np.int8([126, 6]), i8("y"), True),
        (np.int8([127, 5]), np.int8([-128, 5]), i8("y"), False),
        ([10**9], [10**9 + 1], i32("y"), False),
        ([b"a"], [b"ab"], tensor("STRING", "y"), False),
        (np.zeros((0, 3)), np.zeros((0, 3)), X, True),
    ],
)
def test_measure(expected, actual, output, agrees):
    difference = measure(np.asarray(expected), np.asarray(actual), output, Tolerance())
    assert (difference.severity <= 1) == agrees


def test_inputs_follow_the_seed():
    first, again, other = (samples(fresh(op.ABS), seed)[0][0] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("guard", [lambda i: i, lambda i: op.FLOOR_MOD(op.ADD(i, 3), 3)])
def test_indices_are_in_range(guard):
    calls = samples(op.GATHER(weights(3, 4), guard(op.RESHAPE(i32("i", 50), [5, 10]))))
    assert {int(i) for call in calls for i in call[0]} == {0, 1, 2}


def test_strings_are_generated_and_compared():
    def pick(index):
        return op.GATHER(tensor("STRING", "s", 4), [index]).typed(TensorType("STRING", (1,)))

    assert compare(pick(0), pick(0)).equal and compare(pick(0), pick(1)).status == "outputs differ"


def test_an_open_dimension_runs_at_two_sizes():
    found = compare(fresh(op.ABS, -1, 4), fresh(lambda x: op.ABS(op.RESHAPE(x, [1, 4])), -1, 4))
    assert found.status == "outputs differ" and "only the original runs" in found.reason


def test_a_dimension_that_is_open_only_in_name_is_noted():
    model = fresh(lambda x: op.RESHAPE(x, [1, 4]), -1, 4)
    found = compare(model, model)
    assert found.equal and "only one size" in found.reason and found.weakness


def test_what_cannot_be_compared_is_never_a_pass():
    def nan(x):
        return op.LOG(op.ABS(x) * -1.0 - 1.0)

    for function in (nan, vendor):
        assert compare(fresh(function), fresh(function)).status == "not validated"
    model = with_signatures(good=op.ABS, bad=nan)
    assert str(compare(model, model)).startswith("partly validated: the original gives only NaN")


def test_random_outputs_are_not_a_difference():
    def noisy(x):
        return op.RANDOM_UNIFORM([2, 8]).typed(x.type) + x

    found = compare(fresh(noisy), fresh(lambda x: noisy(x) * 1.0))
    assert found.status == "not validated" and "other results each time" in found.reason


def test_an_original_that_the_builtin_kernels_get_wrong_is_judged_with_xnnpack():
    def model(view, factor=2.0):
        a = op.SIN(f32("x", 4, 4)) * 3.0
        return op.SUB(op.COS(view(a) * factor), a)

    original = model(lambda a: op.RESHAPE(a, [4, 4]))
    assert compare(original, model(lambda a: a)).equal
    assert compare(original, model(lambda a: a, 2.1)).status == "outputs differ"


def test_another_interface_differs():
    assert "input 'x'" in compare(fresh(op.ABS, 2, 8), fresh(op.ABS, 2, 9)).reason
    two = with_signatures(a=op.ABS, b=op.ABS)
    assert "signatures differ" in compare(two, with_signatures(a=op.ABS, c=op.ABS)).reason


def test_outputs_of_one_name_are_each_compared():
    def pair(first):
        x = f32("x", 8)
        model = model_of(first(x), op.COS(x))
        for value in model.main.outputs:
            model.main.rename(value, "same")
        return model

    assert compare(pair(op.SIN), pair(op.ABS)).status == "outputs differ"


def test_the_users_tolerance_holds_both_ways():
    a, b = fresh(op.SIN), fresh(lambda x: op.SIN(x) * 1.00001)
    c = fresh(lambda x: op.SIN(x) * 1.01)
    assert compare(a, b).equal and not compare(a, b, rtol=1e-7).equal
    assert compare(a, c, rtol=0.02).equal and compare(a, c, atol=0.02).equal
    assert not compare(a, c).equal


def test_rounding_that_the_original_magnifies_is_allowed_for():
    a = fresh(lambda x: op.SIN(op.MUL(x, 3.0) * 1000.1), 256)
    found = compare(a, fresh(lambda x: op.SIN(op.MUL(x, 3000.3)), 256))
    assert found.equal and found.worst.error > 1e-4
    assert not compare(a, fresh(lambda x: op.SIN(op.MUL(x, 3003.0)), 256)).equal


def test_a_large_unchanged_model_runs_from_its_own_file(tmp_path, monkeypatch):
    monkeypatch.setattr("circlepass.formats.files.MAP_ABOVE", 0)
    monkeypatch.setattr(runnable, "MAX_PIPED_BYTES", 0)
    write_model(fresh(op.SIN), tmp_path / "m.tflite")
    model = read_model(tmp_path / "m.tflite")
    with runnable.runnable(model) as form:
        assert (tmp_path / "m.tflite").samefile(form.source)
    assert compare(model, fresh(op.SIN)).equal and not compare(model, fresh(op.COS)).equal


def test_a_hang_of_the_result_is_a_difference():
    found = compare(fresh(op.ABS, 3), fresh(endless, 3), timeout=0.5)
    assert found.status == "outputs differ" and "did not finish" in found.reason


def test_a_hang_of_the_original_is_not_validated():
    model = fresh(endless, 3)
    assert "did not finish" in compare(model, model, timeout=0.3).reason


def layers(middle):
    model = fresh(lambda x: dense(middle(dense(x, 8)), 4))
    for node, name in zip(model.main.nodes, ["first", "middle", "last"]):
        model.main.rename(node.output, name)
    return model


def test_the_command_names_the_first_tensor_that_diverges(cli, tmp_path):
    paths = [tmp_path / f"{name}.tflite" for name in "abc"]
    for path, middle in zip(paths, [op.TANH, op.LOGISTIC, vendor]):
        write_model(layers(middle), path)
    status, out, _ = cli("compare", paths[0], paths[1])
    assert status == 1 and "diverges is 'middle', the result of TANH" in out
    assert cli("compare", paths[0], paths[0]).status == 0
    assert cli("compare", paths[2], paths[2]).status == 3


def test_divergence_is_found_in_a_second_signature():
    def model(inner):
        made = with_signatures(a=op.ABS, b=lambda x: op.COS(inner(x)))
        made.entries[1].rename(made.entries[1].nodes[0].output, "inner")
        return made

    assert (
        "'inner'" in compare_in_full(model(op.SIN), model(op.TANH), CompareSettings()).diverges_at
    )


@pytest.mark.skipif(not ONERT.is_installed, reason="onert is not installed")
def test_onert_is_a_second_judge():
    settings = CompareSettings(runtime=ONERT)
    assert "also in onert" in str(compare_in_full(layers(op.TANH), layers(op.TANH), settings))
    found = compare_in_full(layers(op.SIGN), layers(op.SIGN), settings)
    assert str(found).startswith("partly validated: onert does not run it")


def test_mix_up_of_two_open_axes_shows():
    def model(order):
        x = f32("x", 1, -1, -1)
        return op.RESHAPE(x, op.GATHER(op.SHAPE(x), order, axis=0)).typed(x.type)

    assert compare(model([0, 1, 2]), model([0, 2, 1])).status == "outputs differ"


def test_integers_that_are_only_numbers_are_negative_too():
    assert (
        compare(op.DIV(i32("x", 16), 3), op.FLOOR_DIV(i32("x", 16), 3)).status == "outputs differ"
    )
    assert all(call[0].min() > 0 for call in samples(op.DIV(3, i32("x", 16))))


def test_clamped_infinity_is_infinity_and_sets_no_scale():
    logarithm = op.LOG(op.RELU(X))
    assert compare(logarithm + 0, logarithm).equal
    largest = np.finfo(np.float32).max
    off = measure(np.float32([1, -largest]), np.float32([2, -largest]), X, Tolerance())
    assert off.severity > 1


def test_complaints_of_the_interpreter_are_cut_to_the_first():
    complaint = "quantized_dimension must be 0. Was 3.Tensor 33 has invalid parameters."
    with pytest.raises(RunError) as raised:
        runnable.interpreter.call("builtins:exec", f"raise OSError({complaint * 9!r})", seconds=30)
    assert str(raised.value) == complaint.replace("3.T", "3. T")
