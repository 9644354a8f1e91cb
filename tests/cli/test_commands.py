import json
import shutil
import subprocess
import sys

import pytest

import circlepass
from circlepass.rewrite import op
from tests.support import ROOT, f32, model_bytes, model_of

EXAMPLE = ROOT / "docs" / "examples" / "attention.tflite"
PLUGIN = ROOT / "docs" / "examples" / "rules.py"


@pytest.fixture
def model(tmp_path):
    return shutil.copy(EXAMPLE, tmp_path / "model.tflite")


def saved(path, *outputs):
    path.write_bytes(model_bytes(model_of(*outputs)))
    return path


def test_the_main_command_as_a_process(model):
    command = [sys.executable, "-m", "circlepass", "--pass", "fc_to_bmm", model]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    lines = done.stdout.splitlines()
    assert (lines[0], done.stderr) == ("fc_to_bmm: 1 rewrite", "")
    assert any(line.startswith("validated: ") for line in lines)
    assert circlepass.compare(model, model.with_name("model.opt.tflite")).equal


def test_same_input_gives_the_same_bytes(cli, model, tmp_path):
    outputs = [tmp_path / f"{seed}.tflite" for seed in "12"]
    for output in outputs:  # in two processes, so that no order can depend on hashes or addresses
        command = [sys.executable, "-m", "circlepass", model, "-o", output, "--no-validate"]
        subprocess.run([*command, "--pass", "fc_to_bmm,default"], cwd=ROOT, check=True)
    assert outputs[0].read_bytes() == outputs[1].read_bytes()


@pytest.mark.parametrize("name", ["ReplaceNonConstFCWithBatchMatMul", "FC-to-BMM", "FcToBmmPass"])
def test_pass_names_ignore_spelling(cli, model, name):
    assert "fc_to_bmm: 1 rewrite" in cli(model, "--pass", name, "--dry-run").out
    assert not model.with_name("model.opt.tflite").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--pass", "fc_to_bnm"], "did you mean fc_to_bmm"),
        (["--pass", "fc_to_bmm:speed=3"], "no option speed"),
        (["--pass", "fold_constants:max_growth=many"], "not a valid int"),
        (["--skip", "nothing_like_it"], "no pass is named"),
        (["--rtol", "-1"], "--rtol"),
        (["--frobnicate"], "--frobnicate"),
        (["--plugin", "missing.py"], "missing.py"),
    ],
)
def test_bad_usage_gets_one_line(cli, model, arguments, said):
    status, out, err = cli(model, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and said in err


def test_a_mistyped_command_gets_the_nearest(cli, model):
    assert "did you mean convert" in cli("convrt", model).err


def test_an_idle_pass_says_why(cli, model):
    cli(model, "--pass", "fc_to_bmm", "-o", model)
    out = cli(model, "--pass", "fc_to_bmm", "--explain", "--dry-run").out
    assert "fc_to_bmm: changed nothing: its weights are constant" in out
    assert out.count("fc_to_bmm declined FULLY_CONNECTED") == 3


def test_the_ending_picks_the_format_and_the_identifier_tells_it(cli, model, tmp_path):
    assert cli(model, "-o", tmp_path / "a.circle", "-q") == (0, "", "")
    misnamed = (tmp_path / "a.circle").rename(tmp_path / "b.tflite")
    assert cli("convert", misnamed, tmp_path / "c.bin").status == 0
    assert (tmp_path / "c.bin").read_bytes()[4:8] == b"CIR0"
    assert cli("compare", model, tmp_path / "c.bin").status == 0


def test_the_documented_plugin(cli, tmp_path):
    path = saved(tmp_path / "m.tflite", op.DIV(f32("x", 2, 3), [2, 4, 8]))
    status, out, _ = cli(path, "--plugin", PLUGIN, "--pass", "divide_by_multiplying")
    assert status == 0 and "divide_by_multiplying: 1 rewrite" in out
    assert (
        "MUL(%0, float32[3](0.5,0.25,0.125))" in cli("show", "--ops", tmp_path / "m.opt.tflite").out
    )


def test_a_plugin_runs_when_no_pass_is_named(cli, tmp_path):
    path = saved(tmp_path / "m.tflite", op.DIV(f32("x", 2, 3), [2, 4, 8]))
    assert "divide_by_multiplying: 1 rewrite" in cli(path, "--plugin", PLUGIN).out


def plugin(tmp_path, result):
    path = tmp_path / "plugin.py"
    path.write_text(
        f"from circlepass import *\n@rule(lambda x: op.TANH(x))\ndef mine(x): return {result}\n"
    )
    return "--plugin", path, "--pass", "mine"


def test_a_wrong_rule_writes_no_model(cli, tmp_path):
    path = saved(tmp_path / "m.tflite", op.TANH(f32("x", 2, 3)))
    status, _, err = cli(path, *plugin(tmp_path, "op.LOGISTIC(x)"))
    assert status == 1 and "differ" in err
    assert not (tmp_path / "m.opt.tflite").exists()


def test_a_bug_exits_70_and_says_what_to_report(cli, model, monkeypatch):
    monkeypatch.setattr("circlepass.rewrite.driver.try_rule", lambda *_: 1 / 0)
    status, _, err = cli(model, "--pass", "fc_to_bmm")
    assert (status, err.count("\n")) == (70, 1) and "in pass fc_to_bmm" in err and "report" in err


def test_strict_needs_validation(cli, model):
    assert cli(model, "--pass", "fc_to_bmm", "--strict", "--no-validate").status == 3
    assert not model.with_name("model.opt.tflite").exists()


def test_compare_exit_status(cli, tmp_path):
    x = f32("x", 2, 3)
    a, b = saved(tmp_path / "a.tflite", op.TANH(x)), saved(tmp_path / "b.tflite", op.ABS(x))
    custom = saved(tmp_path / "c.tflite", op.CUSTOM(x, custom_code="Vendor").typed(x.type))
    assert [cli("compare", *pair).status for pair in ((a, a), (a, b), (custom, custom))] == [
        0,
        1,
        3,
    ]


def test_show(cli, model):
    facts = json.loads(cli("show", model, "--json").out)
    assert facts["inputs"][0]["shape"] == [8, 16]
    assert facts["signatures"][0]["inputs"][0]["name"] == "tokens"
    assert sum(row["count"] for row in facts["operators"] if row["name"] == "FULLY_CONNECTED") == 4


def test_names_from_a_model_cannot_drive_the_terminal(cli, tmp_path):
    path = saved(tmp_path / "m.tflite", op.TANH(f32("x\x1b[2J\nforged\u202e", 2)))
    out = cli("show", "--ops", path).out
    assert r"x\x1b[2J\nforged\u202e" in out and "\x1b" not in out


def test_passes(cli):
    listed = {each["name"]: each for each in json.loads(cli("passes", "--json").out)}
    assert listed["remove_unnecessary_reshape"]["default"] and not listed["fc_to_bmm"]["default"]
    assert all(each["summary"] for each in listed.values())
    assert "adjoint" in cli("passes", "ReplaceNonConstFCWithBatchMatMul").out


@pytest.mark.parametrize("shape", [[2, 3], [3, 2]], ids=["rewritten", "unchanged"])
def test_a_model_that_gives_only_nan_is_never_a_pass(cli, tmp_path, shape):
    nan = op.SQRT(-1 - op.ABS(op.RESHAPE(f32("x", 2, 3), shape)))
    path = saved(tmp_path / "m.tflite", nan)
    status, _, err = cli(path, "--pass", "remove_unnecessary_reshape", "--strict")
    assert status == 3 and "not validated: the original gives only NaN" in err


def test_json_is_all_that_is_printed(cli, tmp_path):
    a = saved(tmp_path / "a.tflite", op.RELU(op.ADD(f32("x", 2, 3), f32("y", 2, 3))))
    b = saved(tmp_path / "b.tflite", op.ADD(f32("x", 2, 3), f32("y", 2, 3)))
    report = json.loads(cli(a, "--json", "--explain", "-v").out)
    assert (
        report["output"].endswith("a.opt.tflite") and report["validation"]["status"] == "validated"
    )
    status, out, _ = cli("compare", a, b, "--json", "-v")
    assert (status, json.loads(out)["status"]) == (1, "outputs differ")
    status, out, _ = cli(a, "--json", *plugin(tmp_path, "x"), "--strict", "--no-validate")
    assert status == 3 and json.loads(out)["output"] is None
