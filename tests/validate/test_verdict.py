"""What each verdict rests on, and what the command then writes, prints and returns."""

import os
import subprocess
import sys

import numpy as np
import pytest

import circlepass
from circlepass.formats import model_bytes, write_model
from circlepass.ir import TensorType
from circlepass.pipeline.validation import VERDICTS
from circlepass.rewrite import op, rule
from circlepass.validate import runnable
from circlepass.validate.sandbox import RunKilledError, Sandbox
from circlepass.validate.sources import read_samples
from circlepass.validate.trial import CompareSettings
from circlepass.validate.verdict import Evidence
from tests.support import ROOT, f32, model_of, weights
from tests.validate.subjects import (
    double_negation,
    endless,
    quantized_dense,
    vendor,
    verdict,
    with_signatures,
)

X = f32("x", 2, 8)
WRONG = "from circlepass import *\n@rule(lambda x: op.TANH(x))\ndef wrong(x): return op.SIN(x)\n"


def twice(x):
    return op.NEG(op.NEG(x))


def nothing_of(x):
    where = op.WHERE(op.LESS(op.ABS(x), -1.0)).typed(TensorType("INT64", (-1, 2)))
    return op.GATHER_ND(x, where).typed(TensorType("FLOAT32", (-1,)))


@pytest.fixture
def saved(tmp_path):
    def save(*outputs):
        write_model(model_of(*outputs), tmp_path / "m.tflite")
        return tmp_path / "m.tflite"

    return save


@pytest.fixture
def wrong(tmp_path):
    (tmp_path / "rules.py").write_text(WRONG)
    return "--plugin", tmp_path / "rules.py"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_manual_holds_the_table():
    page = (ROOT / "docs" / "reference" / "validation.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.count("|") == 5 and "*" in line]
    cells = [tuple(cell.strip(" *") for cell in row.split("|")[2:5]) for row in rows]
    assert [tuple(c.removesuffix(" rewrite by rewrite") for c in row) for row in cells] == [
        VERDICTS[evidence] for evidence in Evidence
    ]


def test_a_part_that_cannot_be_compared_is_never_made_good_by_the_rewrites():
    model = with_signatures(good=lambda x: op.SIN(twice(x)), bad=lambda x: op.LOG(-1.0 - op.ABS(x)))
    found = verdict(double_negation, model)
    assert found.status == "partly validated" and not found.coverage.unchecked


@pytest.mark.parametrize(
    ("silent", "what"),
    [(nothing_of, "empty tensors"), (lambda x: op.RELU(-op.ABS(x)), "constants")],
)
def test_an_output_that_says_nothing_validates_nothing(silent, what):
    alone, beside = (model_bytes(model_of(silent(X), *more)) for more in ([], [op.SIN(X)]))
    found = circlepass.compare(alone, alone)
    assert found.status == "not validated" and f"gives only {what}" in found.reason
    assert circlepass.compare(beside, beside).status == "partly validated"
    assert verdict(double_negation, silent(twice(X))).by_rewrite


def test_a_model_that_only_another_runtime_takes_is_judged_by_its_rewrites():
    refused = op.FULLY_CONNECTED(twice(X), weights(4, 8), fused_activation_function="TANH")
    assert verdict(double_negation, refused).status == "partly validated"
    assert verdict("fuse_activation", refused).status == "not validated"


def test_an_output_below_the_absolute_tolerance_validates_nothing():
    a, b = (model_bytes(model_of(f(X) * 1e-9)) for f in (op.TANH, op.LOGISTIC))
    assert (
        "numbers near zero" in str(circlepass.compare(a, b)) and not circlepass.compare(a, b).equal
    )


def test_only_an_output_behind_rounding_gets_its_tolerance():
    def model(rounded, exact):
        return model_bytes(model_of(quantized_dense(X, 8) * rounded, op.SIN(X) * exact))

    assert circlepass.compare(model(1.0, 1.0), model(1.005, 1.0)).equal
    assert circlepass.compare(model(1.0, 1.0), model(1.0, 1.005)).status == "outputs differ"


def test_a_run_that_is_cut_short_is_not_made_good_by_the_rewrites():
    hurried = CompareSettings(timeout=0.3)
    found = verdict(double_negation, endless(twice(f32("x", 3))), comparison=hurried)
    assert found.status == "not validated" and not found.coverage.unchecked


def test_an_output_that_no_input_reaches_is_no_gap():
    model = model_bytes(model_of(op.SIN(X), op.SHAPE(X)))
    assert circlepass.compare(model, model).equal


def test_no_noise_in_the_inputs_excuses_an_error_on_the_users_samples():
    centre, matrix = np.float32([37.7749, -122.4194]), weights(4, 2)

    @rule(lambda x: op.FULLY_CONNECTED(op.SUB(x, ...), ...))
    def cancel(x):
        return op.FULLY_CONNECTED(x, matrix, -matrix @ centre)

    subject = model_of(op.FULLY_CONNECTED(op.SUB(f32("x", 1, 2), centre), matrix))
    assert verdict(cancel, subject).equal
    samples = read_samples(np.float32([centre + 1e-3, centre - 1e-3, [0, 0]]))
    found = verdict(cancel, subject, comparison=CompareSettings(inputs=samples))
    assert found.status == "outputs differ" and found.fault.pass_name == "cancel"


def test_sound_rewrites_excuse_no_error_on_the_users_samples():
    @rule(lambda x: op.MUL(x, 0.1) * 10.0)
    def cancel(x):
        return x

    subject = op.FLOOR(op.FULLY_CONNECTED(op.MUL(f32("x", 256, 1), 0.1) * 10.0, [[1.0]]))
    whole = np.nextafter(np.arange(256, dtype=np.float32), np.float32(0))[:, None]
    found = verdict(cancel, subject, comparison=CompareSettings(inputs=read_samples(whole)))
    assert found.status == "outputs differ" and not found.coverage.unchecked


def test_a_changed_model_of_which_nothing_was_checked_is_not_written(cli, saved, tmp_path):
    # XNNPACK has MediaPipe's pool only for windows that do not overlap.
    options = np.array([2, 1, 1, 2, 2, 0, 0, 0, 0, 0], "<i4").tobytes()
    pool = op.CUSTOM(
        f32("x", 1, 4, 4, 2), custom_code="MaxPoolingWithArgmax2D", custom_options=options
    )
    model = saved(pool[0])
    status, _, err = cli(model, "--pass", "resolve_custom_ops", "-q")
    assert status == 3 and "lacks the custom operator MaxPool" in err and "--no-validate" in err
    assert list(files(tmp_path)) == ["m.tflite"]
    status, out, err = cli(model, "--pass", "resolve_custom_ops", "-q", "--no-validate")
    assert (status, out, err) == (0, "", "circlepass: not validated: validation is off\n")


@pytest.mark.parametrize("error", [MemoryError(), RunKilledError("it ran out of memory")])
def test_a_validator_without_memory_writes_nothing(cli, saved, wrong, monkeypatch, error):
    def call(*_, **__):
        raise error

    monkeypatch.setattr(runnable.interpreter, "call", call)
    model = saved(op.TANH(X))
    status, _, err = cli(model, *wrong, "-q")
    assert status == 3 and "memory" in err and not model.with_name("m.opt.tflite").exists()


def test_the_childs_lack_of_memory_is_not_blamed_on_the_model():
    box = Sandbox()
    with pytest.raises(RunKilledError, match="out of memory"):
        box.call("numpy:ones", 1 << 57, seconds=30)
    box.stop()


def test_too_little_memory_in_a_pass_is_no_bug(cli, saved, tmp_path):
    (tmp_path / "rules.py").write_text(WRONG.replace("op.SIN(x)", "bytes(1 << 60)"))
    status, _, err = cli(saved(op.TANH(X)), "--plugin", tmp_path / "rules.py")
    assert (status, err) == (2, "circlepass: there is too little memory for this model\n")


def outlier_before_dynamic_range(size):
    """One large channel, with weights of zero, leaves the others no steps."""
    layer = quantized_dense(op.MUL(f32("x", 4, 16), [size] + [1.0] * 15), 8)
    stored = layer.operands[1].array.copy()
    stored[:, 0] = 0
    matrix = circlepass.Value.constant(stored, quant=layer.operands[1].type.quant)
    return op.FULLY_CONNECTED(layer.operands[0], matrix).typed(layer.type)


def test_an_approximation_is_held_to_the_budget(cli, saved, tmp_path):
    model = saved(outlier_before_dynamic_range(1000.0))
    status, _, err = cli(model, "--target", "micro")
    assert status == 1 and "below the 20 dB of --min-snr" in err and len(files(tmp_path)) == 1
    assert "partly validated: expand" in cli(model, "--target", "micro", "--min-snr", "None").out
    model = saved(outlier_before_dynamic_range(1.0))
    status, out, _ = cli(model, "--target", "micro", "--strict")
    assert status == 0 and "\nvalidated: expand_quantized_weights" in out and " dB" in out
    assert cli(model, "--target", "micro", "--min-snr", "70").status == 1


def test_signal_to_noise_is_measured_on_the_users_samples():
    @rule(lambda x: op.SIN(x), approximate=True)
    def small_angle(x):
        return op.MUL(x, 1.0)

    x = np.linspace(-0.3, 0.5, 16, dtype=np.float32).reshape(2, 8)
    model = model_bytes(model_of(op.SIN(f32("x", 1, 8))))
    found = circlepass.optimize(model, [small_angle], inputs=x).report.validation
    right = 10 * np.log10(np.sin(x).var() / np.mean((np.sin(x) - x) ** 2))
    assert found.equal and found.snr == pytest.approx(right, abs=0.01)
    with pytest.raises(circlepass.OutputsDifferError, match="--min-snr"):
        circlepass.optimize(model, [small_angle])


def test_a_budget_that_cannot_be_measured_is_not_met():
    model = model_bytes(model_of(vendor(quantized_dense(X, 8))))
    with pytest.raises(circlepass.NotValidatedError, match="cannot be held to --min-snr"):
        circlepass.optimize(model, "expand_quantized_weights")


def test_a_pinned_shape_that_only_the_runtime_refuses_is_bad_usage(cli, saved, tmp_path):
    x = f32("x", -1, 4)
    model = saved(op.GATHER(x, [2]).typed(f32("", 1, 4).type))
    status, _, err = cli(model, "--batch", "1")
    assert status == 2 and "pinned" in err and len(files(tmp_path)) == 1


@pytest.mark.parametrize("option", ["-o", "--report"])
def test_no_sample_file_is_overwritten(cli, saved, tmp_path, option):
    model, folder = saved(op.TANH(X)), tmp_path / "samples"
    folder.mkdir()
    weights(2, 8).tofile(folder / "first.html")
    status, _, err = cli(model, "--inputs", folder, option, folder / "." / "first.html")
    assert status == 2 and "will not overwrite" in err
    assert files(folder) == {"first.html": weights(2, 8).tobytes()}


def test_a_run_that_fails_leaves_its_input(cli, saved, tmp_path):
    model = saved(vendor(op.RESHAPE(op.SIN(X), [2, 8])))
    before = files(tmp_path)
    status, _, err = cli(model, "-o", model, "--target", "micro")
    assert status == 1 and "left as it was" in err and files(tmp_path) == before


def command(*arguments, stdout):
    words = [sys.executable, "-m", "circlepass", *map(str, arguments)]
    return subprocess.run(words, stdout=stdout, stderr=stdout, cwd=ROOT).returncode


def test_a_closed_pipe_keeps_the_exit_status(saved, wrong):
    reader, writer = os.pipe()
    os.close(reader)
    model = saved(vendor(op.TANH(X)))
    assert command("check", model, "--target", "micro", "--json", stdout=writer) == 1
    assert command(model, *wrong, stdout=writer) == 1
    assert command(model, stdout=writer) == 0 and model.with_name("m.opt.tflite").exists()
    os.close(writer)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_a_summary_that_cannot_be_printed_leaves_the_input(saved, tmp_path):
    model = saved(op.RESHAPE(op.SIN(twice(X)), [2, 8]))
    before = files(tmp_path)
    with open("/dev/full", "w") as full:
        assert command(model, "-o", model, "--batch", "2", stdout=full) == 2
    assert files(tmp_path) == before


def test_the_child_loads_its_libraries_before_it_starts_a_thread(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(
        "import sys, threading\n"
        "seen = 'numpy' in sys.modules, threading.active_count()\n"
        "def at_start(): return seen\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    box = Sandbox("probe:at_start")
    assert box.call("probe:at_start", seconds=30) == (True, 1)
    box.stop()
