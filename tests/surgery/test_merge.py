import io
import zipfile

import numpy as np
import pytest

import circlepass
from circlepass import Model, OutputsDifferError, UsageError, op
from circlepass.surgery import merge as merging
from tests.support import f32, i8, i32, outputs_of, tensor, weights
from tests.surgery.stateful import accumulator


def front():
    return Model.from_terms(
        {"features": op.TANH(op.FULLY_CONNECTED(f32("x", 1, 6), weights(4, 6)))}
    )


def back():
    return Model.from_terms(
        {"scores": op.SOFTMAX(op.FULLY_CONNECTED(f32("x", 1, 4), weights(3, 4)))}
    )


def merged(a, b, **options):
    result = circlepass.merge(a, b, **options)
    assert result.report.validation.equal and "one after the other" in str(result.report)
    return circlepass.load(result.model.to_bytes())


def test_the_command_joins_two_files(cli, tmp_path):
    front().save(a := tmp_path / "a.tflite")
    back().save(b := tmp_path / "b.circle")
    done = cli("merge", a, b, "-o", out := tmp_path / "both.tflite")
    assert done.status == 0 and "output scores: float32[1,3]" in done.out
    x = weights(1, 6)
    (wanted,) = outputs_of(back(), *outputs_of(front(), x))
    np.testing.assert_array_equal(outputs_of(circlepass.load(out), x=x)["scores"], wanted)
    assert cli("merge", a, b, "-o", b).status == 2


TYPES = [f32("", 8), i8("", 8, scale=0.03), i8("", 8, scale=0.05, zero_point=7)]
TYPES += [tensor("UINT8", "", 8, scale=0.04, zero_point=120), tensor("INT16", "", 8, scale=0.001)]


@pytest.mark.parametrize("taken", TYPES, ids=lambda value: str(value.type))
@pytest.mark.parametrize("given", TYPES, ids=lambda value: str(value.type))
def test_the_real_numbers_pass_between_any_two_types(given, taken):
    sine = op.SIN(f32("x", 8))
    a = Model.from_terms(op.QUANTIZE(sine).typed(given.type) if given.type.quant else sine)
    y = circlepass.Value(taken.type, "y")
    b = Model.from_terms((op.DEQUANTIZE(y) if taken.type.quant else y) * 2)
    np.testing.assert_allclose(
        outputs_of(merged(a, b), weights(8))[0], 2 * np.sin(weights(8)), atol=0.1
    )


def test_what_is_not_connected_stays_in_the_interface():
    x = f32("x", 3)
    a = Model.from_terms({"sine": op.SIN(x), "cosine": op.COS(x)})
    b = Model.from_terms({"y": f32("x", 3) - f32("z", 3)})
    model = merged(a, b, connect={"cosine": "z"})
    found = outputs_of(model, x=weights(3), x_1=weights(3, seed=1))
    np.testing.assert_allclose(found["y"], weights(3, seed=1) - np.cos(weights(3)), atol=1e-6)
    np.testing.assert_allclose(found["sine"], np.sin(weights(3)), atol=1e-6)


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (f32("y", 1, 5), {}, r"is float32\[1,4\], and cannot feed the input 'y'"),
        (i32("y", 1, 4), {}, "cannot feed"),
        (f32("y", 1, 4), {"connect": {"feature": "y"}}, "did you mean features"),
        (f32("y", 1, 4), {"connect": [("features", "y")] * 2}, "connected twice"),
    ],
)
def test_what_does_not_fit_is_named(second, options, message):
    with pytest.raises(UsageError, match=message):
        circlepass.merge(front(), Model.from_terms(op.ABS(second)), **options)


def test_two_models_with_one_variable_name_keep_two_variables():
    model = merged(accumulator(), accumulator())
    assert (
        len({node.options["shared_name"] for node in model.nodes if node.op == "VAR_HANDLE"}) == 4
    )


def test_a_wrong_merge_is_caught(monkeypatch):
    monkeypatch.setattr(merging, "_separate_state", lambda *_: None)
    with pytest.raises(OutputsDifferError):
        circlepass.merge(accumulator(), accumulator())


def attached(model, **files):
    with zipfile.ZipFile(data := io.BytesIO(model.to_bytes()), "a") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def test_the_files_of_both_stay_attached():
    model = merged(attached(front(), vocabulary="a b"), attached(back(), labels="cat"))
    assert model.files == {"vocabulary": b"a b", "labels": b"cat"}
    with pytest.raises(UsageError, match="'labels' attached, and they differ"):
        circlepass.merge(attached(front(), labels="dog"), attached(back(), labels="cat"))


def test_a_fixed_size_reaches_a_second_model_whose_own_is_open():
    first, second = (Model.from_terms([op.TANH(f32("x", rows, 4))]) for rows in (2, -1))
    assert merged(first, second).outputs[0].shape == (2, 4)


def test_a_large_model_that_only_xnnpack_runs_is_merged():
    options = np.int32([1, 2, 2]).tobytes()
    image = f32("x", 1, 384, 384, 3)  # so large that the builtin kernels only prepare it
    larger = op.CUSTOM(
        op.CONV_2D(image, weights(64, 1, 1, 3) / 8, weights(64)),
        weights(1, 2, 2, 64) / 8,
        weights(1),
        custom_code="Convolution2DTransposeBias",
        custom_options=options,
    )
    merged(Model.from_terms([op.TANH(image)]), Model.from_terms([larger]))


def test_a_value_stands_for_its_name_and_nothing_else_does():
    first, second = front(), back()
    merged(first, second, connect={first.outputs[0]: second.inputs[0]})
    for wrong in ("features=x", {0: 0}, 5):
        with pytest.raises(UsageError, match=r"must be a dict|expected the name"):
            circlepass.merge(first, second, connect=wrong)
    with pytest.raises(UsageError, match="expected the name"):
        circlepass.extract(first, to=3)
    with pytest.raises(UsageError, match="does not fit"):
        circlepass.io(first, drop_input={"x": "text"})
