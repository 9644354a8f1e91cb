import struct

import numpy as np
import pytest

from circlepass.cli.circle2circle import FLAGS
from circlepass.formats import read_model, write_model
from circlepass.ops.sparse import densified
from circlepass.rewrite import op
from tests.compat.one.builders import conv, fc, tconv
from tests.compat.one.cases import (
    BETA,
    CASES,
    GAMMA,
    IMAGE,
    ROWS,
    TO_NCHW,
    TO_NHWC,
    f32,
)
from tests.support import ONERT, corpus, model_of, op_counts, outputs_in, text, weights

ALL = [f"--{flag}" for flag in FLAGS]
NETWORK = op.TANH(op.RELU(conv(IMAGE) * GAMMA + BETA))


@pytest.fixture
def saved(tmp_path):
    """Writes a model whose inner tensors are t0, t1... and whose constants are c0, c1..."""

    def save(subject, ending="circle"):
        model = model_of(*(subject if isinstance(subject, list) else [subject]), format=ending)
        outer = model.main.inputs + model.main.outputs
        for prefix, is_constant in (("t", False), ("c", True)):
            inner = [v for v in model.main.values() if v not in outer]
            for number, value in enumerate(v for v in inner if v.is_constant == is_constant):
                model.main.rename(value, f"{prefix}{number}")
        write_model(model, path := tmp_path / f"in.{ending}")
        return path

    return save


@pytest.fixture
def c2c(cli, saved, tmp_path):
    """Runs circle2circle, which must succeed. Gives the result and what was printed."""

    def run(subject, *flags, ending="circle", status="\nvalidated"):
        source = subject if hasattr(subject, "suffix") else saved(subject, ending)
        outcome = cli("circle2circle", *flags, source, out := tmp_path / f"out.{ending}")
        assert outcome.status == 0 and status in outcome.out, outcome
        return read_model(out), outcome

    return run


def ops(model):
    return " ".join(node.op for node in model.main.nodes)


@pytest.mark.parametrize("ending", ["circle", "tflite"])
def test_flags_are_a_set_that_runs_to_a_fixed_point(c2c, ending):
    flags = ["--fuse_activation_function", "--fuse_batchnorm_with_conv", "--fuse_gelu"]
    result, outcome = c2c(NETWORK, *flags, ending=ending)
    assert ops(result) == "CONV_2D TANH" and result.format == ending
    assert "fuse_gelu: changed nothing" in outcome.out
    assert text(c2c(NETWORK, *flags[::-1], ending=ending)[0]) == text(result)


@pytest.mark.parametrize("flag", CASES)
def test_each_flag_fires_in_the_command_and_all_flags_together_settle(c2c, flag):
    case = CASES[flag]
    _, outcome = c2c(case.fires, f"--{flag}", "--disable_validation", status="validation is off")
    assert "changed nothing" not in outcome.out
    c2c(case.fires, *ALL, "--min-snr=none", status="validated: ")


@pytest.mark.parametrize("path", corpus("tico_[cdr]*.circle") + corpus("test_onnx.circle"))
def test_all_flags_on_exported_models(c2c, path):
    c2c(path, *(flag for flag in ALL if not FLAGS[flag[2:]].approximate))


@pytest.mark.parametrize(
    "flag", ["fuse_instnorm", "fuse_rmsnorm", "fuse_rope", "shuffle_weight_to_16x1float32"]
)
def test_tflite_gets_no_circle_operator_and_is_told(c2c, saved, flag):
    source = saved(CASES[flag].fires, "tflite")
    result, outcome = c2c(source, f"--{flag}", ending="tflite")
    assert text(result) == text(read_model(source))
    assert "a .circle file" in outcome.out


def test_a_deliberate_change_is_reported_with_its_size(c2c):
    flag = "make_batchnorm_gamma_positive"
    said = f"{flag} changes results on purpose"
    _, outcome = c2c(CASES[flag].fires, f"--{flag}", "--min-snr=none", status=said)
    assert "worst error" in outcome.out and " dB" in outcome.out


def test_an_activation_leaves_transpose_conv_unless_that_is_disabled(c2c):
    fused = tconv(IMAGE, fused_activation_function="RELU6")
    assert ops(c2c(fused, "--fuse_activation_function")[0]) == "TRANSPOSE_CONV RELU6"
    flags = "--fuse_activation_function", "--exp_disable_sep_transposeconv_actfunc"
    assert ops(c2c(op.RELU(tconv(IMAGE)), *flags)[0]) == "TRANSPOSE_CONV"


@pytest.mark.parametrize("sides", [[], ["input"], ["output"], ["input", "output"]])
def test_nchw_to_nhwc_changes_the_interface_on_request(c2c, sides):
    x = op.TRANSPOSE(f32("x", 1, 3, 5, 6) * weights(3, 1, 1), TO_NHWC)
    network = op.LOGISTIC(op.TRANSPOSE(conv(x), TO_NCHW))
    flags = [f"--nchw_to_nhwc_{side}_shape" for side in sides]
    result, _ = c2c(network, "--convert_nchw_to_nhwc", *flags)
    (x,), (out,) = result.main.inputs, result.main.outputs
    assert (x.name, x.shape) == ("x", (1, 5, 6, 3) if "input" in sides else (1, 3, 5, 6))
    assert (out.name, out.shape) == ("out0", (1, 5, 6, 4) if "output" in sides else (1, 4, 5, 6))
    assert op_counts(result)["TRANSPOSE"] == 2 - len(sides)


def test_change_outputs_keeps_those_tensors_through_fusions(c2c):
    result, _ = c2c(NETWORK, "--change_outputs", "t3,t1", "--fuse_batchnorm_with_conv")
    assert [value.name for value in result.main.outputs] == ["t3", "t1"]
    assert ops(result) == "CONV_2D ADD RELU"


def test_change_outputs_goes_with_a_new_layout(c2c):
    flags = "--change_outputs", "t0", "--convert_nchw_to_nhwc", "--nchw_to_nhwc_output_shape"
    result, _ = c2c(op.TANH(op.ABS(IMAGE)), *flags)
    assert [(value.name, value.shape) for value in result.main.outputs] == [("t0", (1, 6, 3, 5))]


def test_a_modifier_without_its_flag_is_pointed_out_unless_muted(c2c):
    assert "no effect without" in c2c(NETWORK, "--nchw_to_nhwc_input_shape")[1].err
    flags = "--nchw_to_nhwc_input_shape", "--remove_gather_guard", "--mute_warnings"
    assert not c2c(CASES["remove_gather_guard"].fires, *flags)[1].err


MATRIX = weights(8, 12) * np.kron(weights(4, 3) > 0, weights(2, 4) > -1)


@pytest.mark.parametrize("ending", ["circle", "tflite"])
@pytest.mark.parametrize(
    "options",
    [
        "--sparsify_block_size=2,4",
        "--sparsify_block_size=4,2 --sparsify_format=s,s --sparsify_traversal_order=1,0,3,2",
        "--sparsify_block_size=4 --sparsify_block_map=1 --sparsify_traversal_order=0,1,2",
        "--sparsify_block_size= --sparsify_block_map= --sparsify_traversal_order=1,0"
        " --sparsify_format=s,d",
    ],
)
def test_sparsify(c2c, ending, options):
    layer = op.FULLY_CONNECTED(f32("x", 2, 12), MATRIX)
    result, _ = c2c(layer, "--sparsify_tensor", "c0", *options.split(), ending=ending)
    assert ops(result) == ("FULLY_CONNECTED" if ending == "circle" else "DENSIFY FULLY_CONNECTED")
    (stored,) = (value for value in result.main.values() if value.name == "c0")
    assert stored.type.sparsity and len(stored.data) < MATRIX.nbytes
    np.testing.assert_array_equal(densified(stored), MATRIX)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--fuse_gleu", "did you mean --fuse_gelu"),
        ("--change_outputs nowhere", "no tensor is named 'nowhere'"),
        ("--sparsify_tensor c0", "needs --sparsify_block_size"),
        ("--sparsify_tensor c00 --sparsify_block_size 1,1", "did you mean c0"),
        ("--sparsify_tensor c0 --sparsify_block_size 2,2", "must divide"),
        ("--sparsify_tensor c0 --sparsify_block_size 2x2", "not of the form"),
        ("--sparsify_tensor c0 --sparsify_block_size 2", "--sparsify_block_map needs"),
        ("--sparsify_tensor c1 --sparsify_block_size 1,1", "--sparsify_format needs"),
        (
            "--sparsify_tensor c0 --sparsify_block_size 1,1 --sparsify_traversal_order 0,2,1,3",
            "order needs",
        ),
    ],
)
def test_bad_usage_gets_one_line(cli, saved, tmp_path, options, cause):
    outcome = cli("circle2circle", *options.split(), saved(fc(ROWS)), out := tmp_path / "out")
    assert outcome.status == 2 and cause in outcome.err and outcome.err.count("\n") == 1
    assert not out.exists()


def source_names(model):
    """For each operator the names of its sources, read from the two tables."""
    stored, names = bytes(model.find_metadata("ONE_source_table").view), {}
    at = 4
    for _ in range(*struct.unpack_from("<I", stored)):
        source, length = struct.unpack_from("<II", stored, at)
        at += 8 + length
        names[source] = stored[at - length : at].decode().removesuffix("\0")
    assert at == len(stored)
    return [[names[source] for source in node.origins] for node in model.main.nodes]


def test_profile_tables_are_written_on_request_and_follow_later_runs(c2c, tmp_path):
    assert c2c(NETWORK)[0].find_metadata("ONE_op_table") is None
    result, _ = c2c(NETWORK, "--generate_profile_data", "--fuse_mul_with_conv")
    assert source_names(result) == [["t0", "t1"], ["t2"], ["t3"], ["out0"]]
    table = np.frombuffer(result.find_metadata("ONE_op_table").view, "<u4")
    assert table.tolist() == [4, 0, 2, 0, 1, 1, 1, 2, 2, 1, 3, 3, 1, 4]
    write_model(result, again := tmp_path / "again.circle")
    for flags in ([], ["--generate_profile_data"]):
        result, _ = c2c(again, "--fuse_add_with_conv", "--fuse_activation_function", *flags)
        assert source_names(result) == [["t0", "t1", "t2", "t3"], ["out0"]]


@pytest.fixture
def one_optimize(cli, saved, tmp_path):
    def run(lines, *arguments):
        paths = f"input_path={saved(NETWORK)}\noutput_path={tmp_path / 'out.circle'}"
        (config := tmp_path / "a.cfg").write_text(f"[one-optimize]\n{paths}\n{lines}\n")
        return cli("one-optimize", "-C", config, *arguments)

    return run


@pytest.mark.parametrize(
    ("value", "is_on"),
    [(v, True) for v in ("True", "true", "1", "YES", "enabled", '"True"')]
    + [(v, False) for v in ("False", "FALSE", "0", "N", "")],
)
def test_values_are_read_as_in_one(one_optimize, tmp_path, value, is_on):
    outcome = one_optimize(f"fuse_mul_with_conv={value}", "--no-validate")
    assert (outcome.status, outcome.err) == (0, "")
    assert ("MUL" not in op_counts(read_model(tmp_path / "out.circle"))) == is_on


@pytest.mark.parametrize("key", ["remove_fakequant", "mute_warnings", "disable_validation", "O1"])
@pytest.mark.parametrize("value", ["no", "Off", "none", "disabled", '"False"', "0.0", "False#x"])
def test_a_value_that_looks_off_and_is_on_in_one_is_refused(one_optimize, tmp_path, key, value):
    status, _, err = one_optimize(f"{key}={value}", "--mute_warnings")
    assert (status, err.count("\n")) == (2, 1)
    assert f"a.cfg: {key}={value}" in err and "ONE reads it as on" in err
    assert not (tmp_path / "out.circle").exists()


def test_the_command_line_wins_over_the_file(one_optimize, tmp_path):
    other = tmp_path / "other.circle"
    lines = "fuse_mul_with_conv=False\nchange_outputs=t2\ngenerate_profile_data=True"
    assert one_optimize(lines, "--output_path", other, "--fuse_mul_with_conv").status == 0
    assert source_names(read_model(other)) == [["t0", "t1"], ["t2"]]
    assert not (tmp_path / "out.circle").exists()


@pytest.mark.parametrize(("line", "arguments"), [("", ["-O1"]), ("O1=True", []), ("", ["--O1"])])
def test_o1(one_optimize, tmp_path, line, arguments):
    outcome = one_optimize(line, *arguments)
    assert ops(read_model(tmp_path / "out.circle")) == "CONV_2D TANH"
    assert "changed nothing" not in outcome.out


def test_skip_takes_a_flag_out_of_o1(one_optimize, tmp_path):
    assert one_optimize("", "-O1", "--skip", "fuse_activation_function").status == 0
    assert ops(read_model(tmp_path / "out.circle")) == "CONV_2D RELU TANH"


def test_one_optimize_names_what_is_wrong(one_optimize, cli):
    assert "a.cfg: [one-optimize] has the unknown key 'Fuse_Gelu'; did you mean fuse_gelu" in (
        one_optimize("Fuse_Gelu=True").err
    )
    assert "the only set is -O1" in one_optimize("", "-O2").err
    assert "give --output_path" in cli("one-optimize", "-i", "a.circle").err
    assert "missing.cfg: cannot read it" in cli("one-optimize", "-C", "missing.cfg").err


def test_onert_reads_the_sparse_weights(c2c, tmp_path):
    pytest.importorskip("onert")
    matrix = weights(32, 12) * np.kron(weights(2, 12) > 0, np.ones((16, 1), np.float32))
    x, bias = weights(1, 12), weights(32)
    layer = op.FULLY_CONNECTED(f32("x", 1, 12), matrix, bias)
    c2c(layer, "--sparsify_tensor=c0", "--sparsify_block_size=16,1")
    (actual,) = outputs_in(ONERT, read_model(tmp_path / "out.circle"), x)
    np.testing.assert_allclose(actual, x @ matrix.T + bias, atol=1e-5)


@pytest.mark.parametrize(("shape", "left"), [((2, 3, 4), 0), ((3, 2, 4), 3)])
def test_reshapes_that_undo_each_other_around_arithmetic(c2c, shape, left):
    x, y = op.RESHAPE(f32("x", 2, 3, 4), [6, 4]), op.RESHAPE(f32("y", *shape), [6, 4])
    gated = op.ADD(x * op.LOGISTIC(y), x, fused_activation_function="RELU")
    result, _ = c2c(op.RESHAPE(gated, [2, 3, 4]), "--remove_unnecessary_reshape")
    assert ops(result).count("RESHAPE") == left
