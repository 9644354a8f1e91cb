import json

import numpy as np
import pytest

from circlepass.cli.main import main
from circlepass.formats import write_model
from circlepass.ir import Model
from circlepass.rewrite import op
from circlepass.surgery.interface import signature_for
from tests.support import f32, model_of


@pytest.fixture
def saved(tmp_path):
    def save(name, term):
        write_model(model_of(term), tmp_path / name)
        return str(tmp_path / name)

    return save


def test_two_models_are_compared(saved, capsys):
    a, b = saved("a.tflite", op.TANH(f32("x", 1, 3))), saved("b.tflite", op.NEG(f32("x", -1, -1)))
    assert main(["bench", a, b, "--seconds", "0", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    first, second = report["models"]
    assert (first["input_shapes"], second["input_shapes"]) == ([[1, 3]], [[1, 64]])
    assert report["speedup"] == pytest.approx(first["median_ms"] / second["median_ms"])
    assert main(["bench", a, b, "--seconds", "0"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"{b} is ")


def test_given_inputs_set_the_shape(saved, tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.ones((2, 7), np.float32))
    path = saved("a.tflite", op.TANH(f32("x", -1, -1)))
    assert main(["bench", path, "--seconds", "0", "--inputs", str(tmp_path / "x.npy")]) == 0
    assert "on [2,7]" in capsys.readouterr().out


def test_a_model_that_does_not_run_is_named(saved, capsys):
    x = f32("x", 3)
    path = saved("a.tflite", op.CUSTOM(x, custom_code="Unknown").typed(x.type))
    assert main(["bench", path]) == 2
    assert f"{path}: it does not run" in capsys.readouterr().err


def test_a_signature_is_timed_on_its_own_inputs(cli, tmp_path):
    graphs = [model_of(op.TANH(f32("x", size))).main for size in (2, 5)]
    for graph in graphs:
        graph.stored = None
    signatures = [signature_for(graph, key) for graph, key in zip(graphs, ["short", "long"])]
    write_model(Model(graphs, signatures=signatures), path := tmp_path / "m.tflite")
    done = cli("bench", path, "--signature", "long", "--seconds", "0", "--json")
    assert json.loads(done.out)["models"][0]["input_shapes"] == [[5]]
    assert "it has short, long" in cli("bench", path, "--signature", "lang").err
