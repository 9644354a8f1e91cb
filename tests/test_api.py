import json

import numpy as np
import pytest

import circlepass
from circlepass.validate.litert import open_interpreter
from tests.support import ROOT

EXAMPLE = ROOT / "docs" / "examples" / "attention.tflite"


def test_public_names():
    """Scripts rely on these for ever. Add one only on purpose, and never remove one."""
    assert set(circlepass.__all__) == {
        "CirclepassError", "CirclepassWarning", "Model", "ModelError", "Node", "NotValidatedError",
        "OutputsDifferError", "Result", "Term", "UsageError", "Value", "__version__", "compare",
        "const", "load", "op", "optimize", "optional", "require", "rule", "Check", "Comparison",
        "Edit", "EditError", "Graph", "Limit", "PluginError", "Quantization", "Report", "Signature",
        "Target", "TensorType", "check", "extract", "io", "merge", "real_values", "firmware",
        "DoesNotFitError",
    }  # fmt: skip
    assert all(getattr(circlepass, name) is not None for name in circlepass.__all__)


def test_optimize_leaves_the_model_as_it_was(tmp_path):
    model = circlepass.load(EXAMPLE)
    before = model.to_bytes()
    result = circlepass.optimize(model, passes=["fc_to_bmm"])
    assert model.to_bytes() == before != result.model.to_bytes()
    assert "validated" in str(result.report)
    result.model.save(tmp_path / "out.circle")
    assert circlepass.load(tmp_path / "out.circle").format == "circle"
    assert circlepass.compare(EXAMPLE, tmp_path / "out.circle").equal


def test_a_users_rule_is_validated():
    @circlepass.rule(lambda x: circlepass.op.SOFTMAX(x))
    def forget_softmax(x):
        return x

    with pytest.raises(circlepass.OutputsDifferError):
        circlepass.optimize(EXAMPLE, passes=[forget_softmax])


@pytest.mark.parametrize("source", [b"", "missing.tflite", 3])
def test_errors_share_a_base(source):
    with pytest.raises(circlepass.CirclepassError):
        circlepass.load(source)


def test_keras_to_converter_to_circlepass_agrees_with_keras():
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    tokens = keras.Input((6, 8), batch_size=1)
    hidden = keras.layers.LayerNormalization()(keras.layers.Dense(8, "relu")(tokens))
    rows = keras.ops.reshape(hidden, (6, 8))
    scores = keras.ops.matmul(rows, keras.ops.transpose(keras.layers.Dense(8)(rows)))
    model = keras.Model(tokens, scores)
    exported = tf.lite.TFLiteConverter.from_keras_model(model).convert()

    result = circlepass.optimize(exported, ["fc_to_bmm", "default"], strict=True)
    assert result.report.applied["fc_to_bmm"] == 1

    sample = np.random.default_rng(0).standard_normal((1, 6, 8), np.float32)
    interpreter = open_interpreter(result.model.to_bytes(), delegated=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample)
    interpreter.invoke()
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(actual, model(sample).numpy(), rtol=1e-4, atol=1e-5)


def test_extract_and_io_are_functions_that_also_take_a_model_made_here():
    x = circlepass.Value.input("x", "FLOAT32", [1, 3])
    model = circlepass.Model.from_terms({"y": circlepass.op.SIN(x) * 2, "z": -x})
    part = circlepass.extract(model, to="y", seed=1)
    assert [node.op for node in part.model.nodes] == ["SIN", "MUL"] and part.report.validation.equal
    edited = circlepass.io(model, rename={"x": "angle"}, drop_output="z").model
    assert [value.name for value in edited.inputs + edited.outputs] == ["angle", "y"]
    assert len(model.outputs) == 2


def test_the_report_is_json_and_a_page_with_the_target_and_the_options():
    report = circlepass.optimize(EXAMPLE, target="tflite", batch=1, skip="fuse_pad").report
    data = json.loads(report.to_json())
    assert (data["version"], data["target"], data["model"]) == (1, "tflite", str(EXAMPLE))
    assert (data["options"]["batch"], data["options"]["skip"]) == (1, ["fuse_pad"])
    assert "<td>target</td><td>tflite</td>" in report.to_html()
