"""The outcomes of a run in a device's runtime, with LiteRT standing in for the device."""

import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from circlepass import targets
from circlepass.formats import write_model
from circlepass.rewrite import op
from circlepass.validate.file_runner import FileRunner
from circlepass.validate.installation import Installation
from circlepass.validate.runnable import runnable
from circlepass.validate.runner import Arithmetic, Runtime
from circlepass.validate.runtimes import run_in_each_mode
from circlepass.validate.sandbox import RunError
from circlepass.validate.sources import read_samples
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import Outcome
from tests.support import MODELS, as_model, f32, i8, rewritten, run_as_it_is, scaled, weights

PRESENT = Installation("mock", ["numpy"], also_needs="a driver")


def mock(distort=lambda y: y, refuses=(), seen=None, **traits):
    class Mock(FileRunner):
        def results(self, feeds, seconds, reset_state):
            for node in self.model.nodes():
                if node.op in refuses:
                    raise RunError(f"no {node.op}")
            if seen is not None:
                seen.extend(arrays[0].shape for arrays in feeds)
            with runnable(self.model) as cpu:
                found = cpu.run([(None, dict(enumerate(a))) for a in feeds], False, seconds, False)
            return [[distort(y).astype(y.dtype) for y in outputs.values()] for outputs in found]

    return Runtime("mock", PRESENT, Mock, **traits)


def half(y):
    return y.astype(np.float16)


def tanh(*shape):
    return as_model(op.TANH(f32("x", *shape or (4, 16))))


def test_a_refusal_blames_the_model_only_if_the_simplest_one_runs():
    assert str(run_as_it_is(mock(refuses=["TANH"]), tanh())) == "mock does not run it: no TANH"
    broken = run_as_it_is(mock(refuses=["TANH", "ADD"]), tanh())
    assert broken.outcome is Outcome.BROKEN and not broken.blames_the_model
    assert broken.detail == "no ADD (it needs a driver)"


@pytest.mark.parametrize("requirement", ["no-such-package", "numpy==1.0.0", "numpy>=999"])
def test_a_missing_runtime_says_how_to_install_it(requirement):
    found = run_as_it_is(replace(mock(), installation=Installation("mock", [requirement])), tanh())
    assert (found.outcome, found.detail) == (Outcome.MISSING, "circlepass install mock")


def test_only_a_runtime_of_16_bits_may_round_to_them():
    assert run_as_it_is(mock(half), tanh()).outcome is Outcome.DIFFERS
    found = run_as_it_is(mock(half, arithmetic=Arithmetic.FLOAT16), tanh())
    assert found.is_good and 70 < found.snr < 80
    assert str(found).startswith("also in mock with 16-bit floats, at 7")


@pytest.mark.parametrize(("min_snr", "is_good"), [(20, False), (10, True), (None, True)])
def test_the_budget_decides(min_snr, is_good):
    runtime = mock(lambda y: y * 1.2, arithmetic=Arithmetic.FLOAT16)
    found = run_as_it_is(runtime, tanh(), min_snr=min_snr)
    assert found.is_good == is_good and found.snr == pytest.approx(14, abs=0.5)


def test_the_last_bits_of_an_output_that_hardly_varies_are_no_fault():
    model = as_model(op.TANH(f32("x", 4, 16)) * 1e-3 + 1.0)
    found = run_as_it_is(mock(half, arithmetic=Arithmetic.FLOAT16), model)
    assert found.is_good and found.snr < 20


def test_a_score_that_stays_near_zero_settles_nothing():
    model = as_model(op.LOGISTIC(f32("x", 4) - 12.0))
    for error, outcome in [(1e-3, Outcome.UNKNOWN), (0.1, Outcome.DIFFERS)]:
        runtime = mock(partial(np.add, error), arithmetic=Arithmetic.FLOAT16)
        assert run_as_it_is(runtime, model).outcome is outcome


def test_a_few_flipped_comparisons_are_no_fault():
    model = as_model(op.GREATER(f32("x", 200), 9.0))
    for count, is_good in [(1, True), (10, False)]:
        runtime = mock(
            partial(np.logical_or, np.arange(200) < count), arithmetic=Arithmetic.FLOAT16
        )
        assert run_as_it_is(runtime, model).is_good == is_good


def test_an_overflow_is_a_fault_at_any_budget():
    runtime = mock(lambda y: np.where(y > 0.9, np.inf, y), arithmetic=Arithmetic.FLOAT16)
    assert "NaN or infinity" in run_as_it_is(runtime, tanh(), min_snr=None).detail


def test_other_rounding_excuses_only_a_quantised_model():
    runtime = mock(lambda y: y * 0.97, arithmetic=Arithmetic.OWN_ROUNDING)
    assert run_as_it_is(runtime, as_model(scaled(op.ABS(i8("x", 4, 16)), 0.05))).is_good
    assert run_as_it_is(runtime, tanh()).outcome is Outcome.DIFFERS


def test_a_slow_runtime_gets_few_calls_at_the_stated_size():
    seen = []
    runtime = mock(seen=seen, arithmetic=Arithmetic.FLOAT16, max_work=3 * 8 * 16)
    assert run_as_it_is(runtime, tanh(-1, 16), inputs=read_samples(weights(10, 16))).is_good
    assert seen == [(1, 16)] * 3


def test_other_modes_run_after_a_good_run():
    modes, model = [mock(half, arithmetic=Arithmetic.FLOAT16)], tanh()
    runs = run_in_each_mode(mock(other_modes=modes), model, model, CompareSettings())
    assert [(run.is_good, run.is_float16) for run in runs] == [(True, False), (True, True)]
    assert (
        len(run_in_each_mode(mock(half, other_modes=modes), model, model, CompareSettings())) == 1
    )


def test_the_report_names_what_ran(cli, tmp_path, monkeypatch):
    runtime = mock(half, arithmetic=Arithmetic.FLOAT16)
    monkeypatch.setattr(targets, "runtimes", lambda: {"mock": runtime})
    write_model(tanh(), model := tmp_path / "m.tflite")
    assert cli(model, "--runtime", "mock", "--report", tmp_path / "r.json").status == 0
    (run,) = json.loads((tmp_path / "r.json").read_text())["validation"]["runs"]
    assert (run["runtime"], run["outcome"], run["float16"]) == ("mock", "agrees", True)
    assert 70 < run["snr"] < 80


def dying():
    print("the cause", file=sys.stderr, flush=True)
    yield sys.modules["os"]._exit(3)


def test_what_a_runtime_prints_outlives_its_crash():
    class Dying(FileRunner):
        installation = PRESENT

    with Dying(tanh()) as device, pytest.raises(RunError, match=r"^the cause$"):
        device.in_child("tests.validate.test_runtimes:dying", seconds=120)


def test_a_device_gets_the_result_without_the_adapter_that_validation_needs():
    model = MODELS / "recurrent" / "keras3_bigru_stateful.tflite"
    how = CompareSettings(runtime=mock(refuses=["VAR_HANDLE"]))
    _, report = rewritten("variables_to_io", model, comparison=how)
    assert [run.outcome for run in report.validation.runs] == [Outcome.AGREES]
