"""The arena in a run: it is stated, it does not grow, and `--max-ram` shrinks it."""

import json
import re
import struct

import pytest

import circlepass
from circlepass.formats import model_bytes, read_model
from circlepass.formats.metadata import OFFLINE_PLAN
from circlepass.formats.writer import bytes_with_metadata
from circlepass.ir import Graph, Model, Node, TensorType, Value
from circlepass.memory import strips
from circlepass.memory.arena import estimated_arena
from circlepass.memory.plan import fault_of, with_plan
from circlepass.pipeline import lean
from circlepass.pipeline.budget import parse_size
from circlepass.rewrite import op
from circlepass.targets import find_target
from circlepass.targets.micro.runner import RUNTIME, MicroRunner
from circlepass.validate.sandbox import RunError
from tests.support import MODELS, ROOT, as_model, f32, needs_micro, weights

EXAMPLES = ROOT / "docs" / "examples"
GRU = EXAMPLES / "gestures.tflite"


def cnn():
    """Its first result takes 128 KB."""
    wide = op.CONV_2D(f32("x", 1, 32, 32, 1), weights(32, 3, 3, 1), weights(32))
    narrow = op.CONV_2D(
        op.TANH(wide), weights(2, 3, 3, 32) / 16, weights(2), stride_h=2, stride_w=2
    )
    return model_bytes(as_model(op.FULLY_CONNECTED(op.RESHAPE(narrow, [1, 512]), weights(3, 512))))


def fitted(model, budget, **options):
    return circlepass.optimize(model, target="micro", max_ram=budget, **options)


def estimate(result):
    return estimated_arena(read_model(result.model.to_bytes()))


def loads(data, size):
    with MicroRunner(read_model(data)) as runner:
        feeds = [[weights(*value.shape) for value in runner.model.main.inputs]]
        request = "circlepass.targets.micro.runner:run", str(runner.path), size, 1, feeds, False
        try:
            return bool(runner.in_child(*request, seconds=600))
        except RunError:
            return False


@pytest.fixture
def no_wheel(monkeypatch):
    monkeypatch.setattr(RUNTIME.installation, "python", lambda: None)


@needs_micro
def test_the_stated_arena_holds_and_is_tight(cli):
    found = json.loads(cli("check", GRU, "--target", "micro", "--json").out)
    assert (found["arena_source"], found["flash"]) == ("measured", GRU.stat().st_size)
    assert loads(GRU.read_bytes(), found["arena"])
    assert not loads(GRU.read_bytes(), found["arena"] * 98 // 100)


def test_without_the_wheel_the_arena_is_an_estimate_and_says_so(no_wheel):
    assert "our estimate" in str(circlepass.check(cnn(), "micro"))
    result = fitted(cnn(), "64k")
    assert "our estimate" in str(result.report) and "only in LiteRT" in str(result.report)
    assert circlepass.check(EXAMPLES / "classifier.tflite", "micro").arena is None


@pytest.mark.parametrize("target", [None, "micro"])
@pytest.mark.parametrize("path", [GRU, MODELS / "recurrent" / "keras3_bigru_average_last.tflite"])
def test_a_recurrent_layer_stays_lean(path, target):
    result = circlepass.optimize(path, target=target)
    assert result.report.applied["inline_composites"] <= 2
    assert estimate(result) <= estimated_arena(read_model(path))


@pytest.mark.parametrize("target", [None, "micro"])
def test_a_shorter_sequence_takes_less_memory(target):
    result = circlepass.optimize(GRU, target=target, input_shapes={"motion": (1, 64, 6)})
    assert estimate(result) < estimated_arena(read_model(GRU))


def test_check_gives_the_arena_of_a_shorter_sequence():
    found = circlepass.check(GRU, "micro", input_shapes={"motion": (1, 64, 6)})
    assert found.accepted and found.arena < estimated_arena(read_model(GRU))


def test_another_batch_leaves_a_loop_lean():
    path = MODELS / "recurrent" / "keras3_lstm_relu_states.tflite"
    two, one = (circlepass.optimize(path, target="micro", batch=n) for n in (None, 1))
    assert estimate(one) <= estimate(two)


def test_the_fastest_form_can_be_asked_for():
    assert "--target tflite" in str(circlepass.optimize(GRU, validate=False).report)
    fast = circlepass.optimize(GRU, target="tflite", validate=False)
    assert estimate(fast) > 2 * estimated_arena(read_model(GRU)) and not fast.report.notes


def test_a_pass_that_spends_memory_is_left_out():
    """Computed only once, the wide tensor would stay live beside two others."""
    x, widen, narrow = f32("x", 64, 8), weights(64, 8), weights(8, 64)
    first = op.FULLY_CONNECTED(op.SOFTMAX(op.SOFTMAX(op.FULLY_CONNECTED(x, widen))), narrow)
    again = op.FULLY_CONNECTED(op.FULLY_CONNECTED(x, widen), -narrow)
    data, name = model_bytes(as_model([first, again])), "common_subexpression_elimination"
    assert name in circlepass.optimize(data, target="tflite").report.applied
    report = circlepass.optimize(data).report
    assert name not in report.applied and f"without {name}" in str(report)


def test_a_model_too_large_for_a_microcontroller_is_not_held_back(monkeypatch):
    monkeypatch.setattr(lean, "MAX_FLASH_BYTES", 1000)
    assert not circlepass.optimize(GRU, validate=False).report.notes


def test_a_model_that_came_with_a_plan_gets_a_new_one():
    data = model_bytes(with_plan(as_model(op.RELU(f32("x", 4, 64) + weights(64)))))
    result = circlepass.optimize(data)
    assert result.report.applied and not result.report.warnings
    assert fault_of(read_model(result.model.to_bytes())) == ""
    assert OFFLINE_PLAN not in circlepass.optimize(data, target="tflite").model.metadata


@pytest.mark.parametrize("command", [["--batch", "2"], ["io", "--add-signature", "key"]])
def test_surgery_renews_a_plan_without_a_warning(cli, tmp_path, command):
    path, out = tmp_path / "m.tflite", tmp_path / "out.tflite"
    path.write_bytes(model_bytes(with_plan(as_model(op.TANH(f32("x", 1, 64))))))
    outcome = cli(*command, path, "-o", out)
    assert (outcome.status, outcome.err) == (0, "") and fault_of(read_model(out)) == ""


@needs_micro
@pytest.mark.parametrize(
    ("budget", "steps"), [("1M", ""), ("160k", "planned"), ("96k", r"computed .* strips; planned")]
)
def test_only_the_steps_that_are_needed_are_taken(budget, steps):
    result = fitted(cnn(), budget)
    memory, notes = result.report.memory, "".join(result.report.notes)
    assert re.match(steps, notes) and bool(notes) == bool(steps)
    assert ("changed no bit" in str(result.report.validation)) == bool(steps)
    assert memory.after.arena <= parse_size(budget)
    assert loads(result.model.to_bytes(), memory.after.arena)
    assert memory.after.multiplications == memory.before.multiplications


def test_a_missed_budget_names_a_size_that_can_be_had(cli, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(cnn())
    status, _, err = cli(path, "--target", "micro", "--max-ram", "2k")
    assert status == 1 and "--quantize int8" in err and not (tmp_path / "m.opt.tflite").exists()
    least = re.search(r"least reached is ([\d,]*\d)", err)[1]
    assert cli(path, "--target", "micro", "--max-ram", least).status == 0
    with pytest.raises(circlepass.DoesNotFitError, match="one step a call"):
        fitted(GRU, 2000)
    with pytest.raises(circlepass.DoesNotFitError, match=r"now 96 bytes\)$"):  # it has no steps
        fitted(model_bytes(as_model(op.TANH(f32("x", 1, 4, 6)))), 16)


def test_a_model_that_micro_refuses_meets_no_budget():
    with pytest.raises(circlepass.DoesNotFitError, match="refuses it"):
        fitted(EXAMPLES / "classifier.tflite", "1M", batch=1, skip="decompose_gelu")


@pytest.mark.parametrize("has_wheel", [True, False])
def test_wrong_strips_are_not_written(has_wheel, monkeypatch, request):
    if not has_wheel:
        request.getfixturevalue("no_wheel")
    right = strips._Strips._slice
    monkeypatch.setattr(strips._Strips, "_slice", lambda s, x, _, *rest: right(s, x, 0, *rest))
    with pytest.raises(circlepass.OutputsDifferError):
        fitted(cnn(), "48k")


def test_the_report_plots_live_memory_and_names_the_peak():
    report = circlepass.optimize(cnn(), target="micro", validate=False).report
    after = json.loads(report.to_json())["memory"]["after"]
    assert max(after["live"]) == 2 * after["peak_tensors"][0]["bytes"] == 256 << 10
    assert after["peak_operator"].startswith("TANH") and 'class="plot"' in report.to_html()


@pytest.mark.skipif(not find_target("ethos-u").runtime.is_installed, reason="it needs Vela")
def test_for_the_ethos_u_the_budget_is_velas():
    edits = {"integer_input": True, "integer_output": True}
    model = circlepass.io(EXAMPLES / "quantized.tflite", **edits).model
    result = circlepass.optimize(model, target="ethos-u", batch=1, max_ram="64k")
    assert "compile it with: vela" in str(result.report) and "SRAM in Vela" in str(result.report)
    assert OFFLINE_PLAN not in result.model.metadata
    with pytest.raises(circlepass.DoesNotFitError, match="least reached"):
        circlepass.optimize(model, target="ethos-u", batch=1, max_ram=64)


@pytest.mark.parametrize("words", [[1, 0, 4, 0, 0, 0, 0], [1, 0, 1, 0], []])
def test_a_wrong_plan_from_elsewhere_is_not_shipped(words, tmp_path):
    x = f32("x", 1, 64)
    plan = struct.pack(f"<{len(words)}i", *words)
    data = bytes_with_metadata(as_model(op.TANH(x) + op.ABS(x)), OFFLINE_PLAN, plan)
    assert not circlepass.check(data, "micro").accepted
    with pytest.raises(circlepass.DoesNotFitError, match="plan is wrong"):
        circlepass.firmware(data, tmp_path / "m.cc")
    result = circlepass.optimize(data, target="micro")
    assert "plan is wrong" in result.report.warnings[0]
    assert circlepass.check(result.model.to_bytes(), "micro").accepted


def test_what_vela_compiled_cannot_be_edited():
    plain = model_bytes(as_model(op.TANH(f32("x", 4))))
    x, y = Value(TensorType("FLOAT32", (4,)), "x"), Value(TensorType("FLOAT32", (4,)), "y")
    graph = Graph([x])
    graph.add(Node("CUSTOM", [x], [y], {"custom_code": "ethos-u"}))
    graph.set_outputs([y])
    compiled = model_bytes(with_plan(Model([graph])))
    edited = circlepass.load(compiled)
    with edited.edit() as edit:
        edit.set_outputs({"z": op.ABS(edited.outputs[0])})
    for attempt in (
        lambda: circlepass.merge(compiled, plain, validate=False),
        lambda: circlepass.merge(plain, compiled, validate=False),
        lambda: circlepass.io(compiled, rename={"x": "z"}),
        edited.to_bytes,
    ):
        with pytest.raises(circlepass.UsageError, match="Vela has fixed its memory"):
            attempt()
    assert circlepass.optimize(compiled).model.to_bytes() == compiled


def test_sizes():
    given = ["64k", "1M", "1.5 KiB", "12,000", 300, ".5M", "64 bytes"]
    assert list(map(parse_size, given)) == [65536, 1 << 20, 1536, 12000, 300, 1 << 19, 64]
    for wrong in ("", "0", "-4k", "64q", "1,5k", "9" * 400, True):
        with pytest.raises(circlepass.UsageError, match="--max-ram must be a size"):
            parse_size(wrong)
    with pytest.raises(circlepass.UsageError, match="needs --target"):
        circlepass.optimize(GRU, max_ram="64k")
