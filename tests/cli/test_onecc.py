import json
import os
from pathlib import Path

import numpy as np
import pytest

from circlepass.formats import read_model, write_model
from circlepass.rewrite import op
from tests.quantize.models import dense, normal
from tests.support import f32, model_of, op_counts

FLOW = """\
[onecc]
one-pack=True
one-quantize=yes
one-optimize=TRUE   ; a comment
one-import-tflite=1
one-codegen=False
include=O1

[one-import-tflite]
input_path=m.tflite
output_path=a#1.circle

[one-optimize]
input_path=a#1.circle
output_path="b c.circle"

[one-quantize]
input_path=b c.circle
output_path=m.q16.circle  # the result
input_data=x.npy
quantized_dtype=INT16
granularity=channel
TF-style_maxpool=True
save_intermediate=False

[one-pack]
input_path=m.q16.circle
output_path=out
"""


@pytest.fixture
def onecc(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(model_of(dense(op.RELU(dense(f32("x", 1, 16), 16)), 4)), "m.tflite")
    np.save("x.npy", normal(16))

    def run(text, *flags, command="onecc"):
        Path("m.cfg").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return cli(command, "-C", "m.cfg", *flags)

    return run


def test_the_stages_run_in_ones_order_and_give_its_package(onecc):
    assert onecc(FLOW).status == 0
    packed = read_model("out/m.q16/m.q16.circle")
    assert op_counts(packed) == {"FULLY_CONNECTED": 2}
    assert {value.type.dtype for value in packed.main.values()} == {"INT16", "INT64"}
    manifest = json.loads(Path("out/m.q16/metadata/MANIFEST").read_text())
    assert (manifest["models"], manifest["model-types"]) == (["m.q16.circle"], ["circle"])


@pytest.mark.parametrize("command", ["onecc", "one-optimize"])
@pytest.mark.parametrize(
    ("include", "flags", "own", "is_fused"),
    [
        ("include=O1", [], "", True),
        ("", ["-O1"], "", True),
        ("", [], "", False),
        ("include=O1", [], "fuse_activation_function=False", False),
    ],
)
def test_o1_comes_from_either_place_and_yields_to_the_file(
    onecc, command, include, flags, own, is_fused
):
    paths = "input_path=m.tflite\noutput_path=m.circle"
    text = f"[onecc]\none-optimize=True\n{include}\n[one-optimize]\n{paths}\n{own}\n"
    assert onecc(text, *flags, command=command).status == 0
    assert ("RELU" not in op_counts(read_model("m.circle"))) == is_fused


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("one-codegen=False", "one-codegen=True\n[one-codegen]", "one-codegen is a tool of ONE's"),
        ("one-codegen=False", "one-quantise=True", "did you mean one-quantize"),
        ("one-pack=True", "one-pack=maybe", "write True or False"),
        ("[one-pack]", "[one-pak]", "no [one-pack] section"),
        ("include=O1", "include=O2", "the only set"),
        ("include=O1", "include=1", "names no set"),
        ("granularity=channel", "granularty=channel", "unknown key 'granularty'"),
        ("save_intermediate=False", "save_intermediate=True", "is not built"),
        (
            "output_path=out",
            "output_path=take #2/out",
            "takes the end of output_path for a comment",
        ),
        ("[onecc]", "[one-build]", "no [onecc] section"),
    ],
)
def test_a_fault_in_any_stage_is_found_before_the_first_writes(onecc, old, new, cause):
    status, _, err = onecc(FLOW.replace(old, new))
    assert (status, err.count("\n")) == (2, 1) and cause in err
    assert sorted(os.listdir()) == ["m.cfg", "m.tflite", "x.npy"]


@pytest.mark.skipif(os.name != "posix", reason="the stand-in is a shell script")
def test_another_stage_runs_ones_own_tool(onecc, tmp_path, monkeypatch):
    (tool := tmp_path / "one-codegen").write_text('#!/bin/sh\necho "$@" "$NPU" > called\nexit 7\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    text = "[onecc]\none-codegen=True\n[one-codegen]\n[Environment]\nNPU=on\n"
    assert onecc(text, "-b", "npu").status == 7
    assert Path("called").read_text() == "--config m.cfg --section one-codegen -b npu on\n"


def test_a_stage_also_runs_alone(onecc, cli):
    assert cli("onecc", "import", "tflite", "-i", "m.tflite", "-o", "m.bin").status == 0
    assert read_model("m.bin").format == "circle"
    assert "Circle already" in cli("one-import-tflite", "-i", "m.bin", "-o", "n.circle").err
    assert "its ending gives its type" in cli("onecc", "pack", "-i", "m.bin", "-o", "out").err
