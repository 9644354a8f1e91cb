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
        "const", "load", "op", "optimize", "optional", "require", "rule",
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
