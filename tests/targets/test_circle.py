import pytest

from circlepass.formats import read_model
from circlepass.rewrite import op
from tests.passes.recurrent.layers import fused, simple
from tests.support import MODELS, f32, op_counts, reloaded, rewritten


def for_circle(subject):
    result, report = rewritten(None, subject, target="circle")
    assert report.validation.equal and not report.refusals and result.format == "circle", report
    return reloaded(result)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("norms", {"RMS_NORM", "INSTANCE_NORM"}),
        ("layer_norm_any_length", {"RMS_NORM"}),
        ("layer_norm_two_axes", {"RMS_NORM"}),
        ("layer_norm_middle_axis", {"INSTANCE_NORM"}),
    ],
)
def test_exported_norms_become_circle_operators_and_come_back(name, operators):
    result = for_circle(MODELS / "fusions" / f"{name}.tflite")
    assert operators <= op_counts(result).keys() and "RSQRT" not in op_counts(result)
    back, report = rewritten(None, result, format="tflite")
    assert report.validation.equal and operators.isdisjoint(op_counts(reloaded(back)))


def test_a_quantised_norm_keeps_its_operators():
    counts = op_counts(for_circle(MODELS / "fusions" / "layer_norm_int8.tflite"))
    assert counts.keys().isdisjoint({"RMS_NORM", "STABLEHLO_COMPOSITE"})


def test_only_a_gru_that_returns_its_last_state_becomes_circles_gru():
    assert op_counts(for_circle(fused(simple(output="last"))))["GRU"] == 1
    assert "GRU" not in op_counts(for_circle(fused(simple())))


def test_run_time_weights_become_a_batch_matmul():
    term = op.FULLY_CONNECTED(f32("x", 2, 3), f32("y", 4, 3), None)
    assert op_counts(for_circle(term)) == {"BATCH_MATMUL": 1}


def test_the_command_writes_a_circle_file(cli, tmp_path):
    source = tmp_path / "m.tflite"
    source.write_bytes((MODELS / "fusions" / "norms.tflite").read_bytes())
    assert cli(source, "--target", "circle").status == 0
    assert read_model((tmp_path / "m.opt.circle").read_bytes()).format == "circle"
