import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from circlepass.formats import read_model, write_model
from circlepass.ops.constants import real_values
from circlepass.rewrite import op
from tests.quantize.models import dense, normal, perceptron, quantized
from tests.support import ONERT, f32, i32, model_of, op_counts, weights

X = normal(1, 6, 6, 3, count=40)


def network():
    x = f32("x", 1, 6, 6, 3)
    conv = op.CONV_2D(x, weights(8, 3, 3, 3) / 5, weights(8), fused_activation_function="RELU")
    model = model_of(op.SOFTMAX(dense(op.RESHAPE(conv, [1, 288]), 5)), format="circle")
    for node in model.main.nodes:
        node.output.name = node.op.lower()
    return model


@pytest.fixture
def one(cli, tmp_path, monkeypatch):
    """Runs one-quantize from m.circle to q.circle, in a folder that also holds x.h5."""
    monkeypatch.chdir(tmp_path)
    write_model(network(), "m.circle")
    with h5py.File("x.h5", "w") as file:
        for number, sample in enumerate(X):
            file[f"value/{number}/0"] = sample
    return lambda *flags, source="m.circle": cli(
        "one-quantize", "-i", source, "-o", "q.circle", *flags
    )


def result():
    return read_model("q.circle")


def tensor(name):
    return next(value.type for value in result().main.values() if value.name == name)


def layer(name):
    return next(node for node in result().main.nodes if node.op == name)


@pytest.mark.parametrize(
    ("dtype", "granularity", "bias", "scales"),
    [
        ("uint8", "layer", "INT32", 1),
        ("UInt8", "Channel", "INT32", 8),
        ("int16", "channel", "INT64", 8),
    ],
)
def test_each_scheme_has_ones_types_and_no_float(one, dtype, granularity, bias, scales):
    status, out, _ = one("-d", "x.h5", "--quantized_dtype", dtype, "--granularity", granularity)
    assert status == 0 and "\nvalidated: signal to noise" in out and "in simulation" in out
    assert not any(value.type.is_float for value in result().main.values())
    x, kernel, offsets = (value.type for value in layer("CONV_2D").operands)
    assert (x.dtype, kernel.dtype, offsets.dtype) == (dtype.upper(), dtype.upper(), bias)
    assert len(kernel.quant.scale) == scales and kernel.quant.is_symmetric == (dtype == "int16")
    most = 32767 if dtype == "int16" else 255
    assert tensor("softmax").quant.scale[0] == pytest.approx(1 / most)


@pytest.mark.skipif(not ONERT.is_installed, reason="it is not installed")
def test_onert_gives_what_the_simulation_does(one):
    assert "also in onert" in one("-d", "x.h5").out
    assert "does not take FULLY_CONNECTED" in one("-d", "x.h5", "--granularity", "channel").out


LOWS, HIGHS = X.min((1, 2, 3, 4)), X.max((1, 2, 3, 4))


@pytest.mark.parametrize(
    ("flags", "span"),
    [
        ([], np.percentile(HIGHS, 99) - np.percentile(LOWS, 1)),
        (["--min_percentile", "0", "--max_percentile", "50"], np.median(HIGHS) - LOWS.min()),
        (
            ["--mode", "moving_average", "--moving_avg_batch", "20", "--moving_avg_const", "0.25"],
            0.75 * np.ptp(X[:20]) + 0.25 * np.ptp(X[20:]),
        ),
    ],
)
def test_ranges_come_from_every_sample(one, flags, span):
    assert one("-d", "x.h5", "--min-snr", "10", *flags).status == 0
    assert tensor("x").quant.scale[0] == pytest.approx(span / 255, rel=1e-5)


def test_raw_files_in_a_folder_or_a_list_give_the_same(one):
    one("-d", "x.h5")
    expected = Path("q.circle").read_bytes()
    Path("raw").mkdir()
    for number, sample in enumerate(X):
        sample.tofile(f"raw/{number:02}.data")
    Path("files").write_text("".join(f"raw/{number:02}.data\r\n" for number in range(len(X))))
    for path, form in (("raw", "dir"), ("files", "list")):
        assert one("-d", path, "-f", form).status == 0 and Path("q.circle").read_bytes() == expected


def test_without_samples_the_accuracy_is_unknown(one):
    status, out, _ = one()
    assert status == 0 and "partly validated: calibrated on random numbers, so the acc" in out


def test_a_missed_budget_writes_nothing(one):
    status, _, err = one("-d", "x.h5", "--min-snr", "70")
    assert status == 1 and "in simulation" in err and not Path("q.circle").exists()


def test_an_open_batch_is_pinned(one):
    write_model(model_of(op.TANH(f32("x", -1, 4))), "open.circle")
    assert one(source="open.circle").status == 0 and tensor("x").shape == (1, 4)


def test_inputs_and_outputs_take_their_own_types(one):
    write_model(model_of(f32("a", 1, 4) * op.GATHER(f32("b", 3, 4), i32("c", 1))), "two.circle")
    flags = ["--input_type", "float32,int16,int32", "--output_type", "int16"]
    assert one(*flags, source="two.circle").status == 0
    ends = result().main.inputs + result().main.outputs
    assert [(v.name, v.type.dtype) for v in ends] == [
        ("a", "FLOAT32"), ("b", "INT16"), ("c", "INT32"), ("out0", "INT16"),
    ]  # fmt: skip
    assert layer("MUL").output.type.dtype == "UINT8"
    assert "2 types for 3 inputs" in one("--input_type", "uint8,int16", source="two.circle").err


def test_a_config_gives_layers_other_types_however_it_was_saved(one):
    wide = {
        "names": ["gone"],
        "alternate": {"new": ["fully_connected"]},
        "dtype": "INT16",
        "granularity": "channel",
    }
    text = json.dumps({"default_granularity": "channel", "layers": [wide]}, indent=1)
    text = "// a comment\n" + text.replace(" ]\n}", " ,]\n}")
    Path("c.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert one("-d", "x.h5", "--quant_config", "c.json").status == 0
    assert layer("CONV_2D").input(1).type.has_many_scales and op_counts(result())["QUANTIZE"] == 2
    assert layer("FULLY_CONNECTED").input(1).type.dtype == "INT16"
    Path("c.json").write_text(json.dumps({"layers": [wide | {"alternate": {}}]}))
    assert "has no layer 'gone'" in one("--quant_config", "c.json").err


@pytest.mark.parametrize("flags", [["--min-snr", "36"], ["--ampq_qerror_ratio", "0.05"]])
def test_ampq_widens_until_the_budget_is_met(one, flags):
    assert one("-d", "x.h5", "--ampq", *flags).status == 0
    assert "INT16" in {value.type.dtype for value in result().main.values()}
    assert tensor("x").dtype == "UINT8"


def test_it_evaluates_on_the_test_data(one):
    out = one(
        "-d",
        "x.h5",
        "--evaluate_result",
        "--test_data",
        "x.h5",
        "--print_mae",
        "--print_top5_match",
    ).out
    assert "held back" in out  # since these test data also calibrate
    assert "Mean Top-5 match ratio for softmax is 1\n" in out
    assert 0 < float(out.split("MAE for softmax is ")[1].split()[0]) < 0.02


def test_a_fake_quantised_model_is_in_floats(one):
    one("-d", "x.h5")
    Path("q.circle").rename("u8.circle")
    assert one("--fake_quantize", source="u8.circle").status == 0
    assert tensor("x").dtype == layer("CONV_2D").input(1).type.dtype == "FLOAT32"
    assert op_counts(result())["QUANTIZE"] == op_counts(result())["DEQUANTIZE"] == 5


def test_scales_are_forced_and_copied(one):
    one("-d", "x.h5")
    Path("q.circle").rename("u8.circle")
    force = ["--force_quantparam", "--tensor_name", "x", "--scale", "2.5", "--zero_point", "45"]
    status, out, _ = one(*force, source="u8.circle")
    assert status == 0 and "partly validated" in out and tensor("x").quant[:2] == ((2.5,), (45,))
    copy = ["--copy_quantparam", "--src_tensor_name", "conv_2d", "--dst_tensor_name", "x"]
    assert (
        one(*copy, source="u8.circle").status == 0 and tensor("x").quant == tensor("conv_2d").quant
    )
    assert "is not quantised" in one(*force).err


def test_int8_becomes_uint8_with_the_same_numbers(one):
    signed = quantized(perceptron(), "int8", normal(64)).model
    signed.save("s8.circle")
    flags = ["--requantize", "--input_model_dtype", "int8", "--quantized_dtype", "uint8"]
    status, out, _ = one(*flags, source="s8.circle")
    assert status == 0 and "worst error 0" in out
    before, after = signed._content.main.nodes[1].input(1), result().main.nodes[1].input(1)
    assert after.type.dtype == "UINT8" and np.array_equal(real_values(before), real_values(after))


@pytest.mark.parametrize("dtype", ["int4", "int8", "int16"])
def test_only_weights_are_quantised(one, dtype):
    assert one("--quantize_weights", "--quantized_dtype", dtype, "--min-snr", "5").status == 0
    assert [value.type.dtype for value in layer("CONV_2D").operands] == [
        "FLOAT32",
        dtype.upper(),
        "FLOAT32",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--save_min_max", "--save_min_max is not built"),
        ("--ampq --ampq_algorithm pattern", "must be bisection"),
        ("--ampq", "needs --input_data"),
        ("--quantized_dtype int16", "there is no int16 by layer"),
        ("--mode median", "must be percentile or moving_average"),
        ("--min_percentile 101", "a number from 0 to 100"),
        ("--print_mae", "no effect without --evaluate_result"),
        ("--fake_quantize --mode percentile", "no effect with --fake_quantize"),
        ("--force_quantparam --tensor_name x", "needs as many of each"),
        ("--requantize", "needs input_model_dtype=int8"),
        ("--input_type int8", "takes uint8 or int16 or float32"),
        ("-o q.tflite", "only Circle"),
    ],
)
def test_what_would_not_be_acted_on_is_refused(one, flags, cause):
    status, _, err = one(*flags.split())
    assert (status, err.count("\n")) == (2, 1) and cause in err and not Path("q.circle").exists()


@pytest.mark.parametrize(
    "flags", [["--moving_avg_batch", "4"], ["--mode", "moving_average", "--min_percentile", "4"]]
)
def test_an_option_of_the_other_mode_is_refused(one, flags):
    status, _, error = one("-d", "x.h5", *flags)
    assert status == 2 and "has no effect with --mode" in error
