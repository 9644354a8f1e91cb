"""A user's edits: what they compute, what follows them, and that a wrong one leaves no trace."""

import re

import numpy as np
import pytest

import circlepass
from circlepass import CirclepassWarning, EditError, Model, Quantization, Value, op, real_values
from circlepass.ir import Graph, TensorType
from circlepass.ops.quantization import requantized
from circlepass.rewrite import build_graph
from tests.support import ROOT, f32, i8, i32, model_of, outputs_of, quantization, scaled, weights


def loaded(*outputs):
    return circlepass.load(Model(model_of(*outputs)).to_bytes())


def classifier():
    image = Value.input("image", "FLOAT32", [1, 4, 4, 3])
    features = op.MEAN(op.CONV_2D(image, weights(6, 3, 3, 3), weights(6)), [1, 2])
    scores = op.SOFTMAX(op.FULLY_CONNECTED(features, weights(5, 6), weights(5)))
    return circlepass.load(Model.from_terms({"scores": scores}).to_bytes())


def quantised_layer(per_channel=True):
    kernel = weights(5, 6)
    like = TensorType("INT8", (5, 6), quantization([1.0] * (5 if per_channel else 1)))
    stored = requantized(kernel, like)
    scales = 0.05 * np.array(stored.type.quant.scale)
    bias = Value.constant(np.int32(weights(5) / scales), quant=quantization(scales))
    layer = op.FULLY_CONNECTED(op.QUANTIZE(f32("x", 1, 6)).typed(i8("", 1, 6).type), stored, bias)
    return loaded(op.DEQUANTIZE(scaled(layer, 0.2)))


def node_of(model, operator):
    return [node for node in model.nodes if node.op == operator][-1]


def test_the_reference_example_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier().save("model.tflite")
    page = (ROOT / "docs" / "reference" / "graph.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    edited = circlepass.load("edited.tflite")
    assert [(v.name, v.type.dtype) for v in edited.inputs] == [("pixels", "UINT8")]
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8)
    found = outputs_of(edited, pixels=pixels)
    features = circlepass.extract("model.tflite", to=node_of(classifier(), "MEAN").output.name)
    (hidden,) = outputs_of(features.model, np.float32(pixels / 255))
    powers = np.exp(np.maximum(hidden @ weights(5, 6).T * 2 + weights(5), 0))
    np.testing.assert_allclose(found["scores"], powers / powers.sum(), rtol=1e-5)
    assert list(found["best"]) == [powers.argmax()]


def test_a_model_shows_its_parts():
    model = classifier()
    assert [node.op for node in model.nodes] == ["CONV_2D", "MEAN", "FULLY_CONNECTED", "SOFTMAX"]
    (signature,) = model.signatures.values()
    assert (
        signature.inputs == {"image": model.value("image")} and signature.graph is model.graphs[0]
    )
    assert model.metadata["min_runtime_version"].startswith(b"1.") and model.files == {}
    with pytest.raises(circlepass.UsageError, match="did you mean scores"):
        model.value("score")


def test_a_head_of_another_width_retypes_what_follows():
    model = classifier()
    head = node_of(model, "FULLY_CONNECTED")
    with model.edit() as edit:
        edit.replace(head.inputs[1], weights(9, 6))
        edit.set_outputs({"scores": model.outputs[0] * weights(9)})  # sees the new width already
        edit.replace(head.inputs[2], np.zeros(9))
    assert model.outputs[0].shape == (1, 9)
    assert outputs_of(model, weights(1, 4, 4, 3))[0].shape == (1, 9)


def test_a_term_may_read_the_value_that_it_replaces():
    model = loaded(op.TANH(op.SIN(f32("x", 4))))
    inner = model.nodes[0].output
    with model.edit() as edit:
        assert edit.replace(inner, op.CONCATENATION(inner, inner * 2, axis=0)) is inner
    x = weights(4)
    np.testing.assert_allclose(
        outputs_of(model, x)[0], np.tanh(np.r_[np.sin(x), 2 * np.sin(x)]), 1e-5
    )


def test_sizes_that_the_graph_computes_are_no_longer_stated():
    x = f32("x", 2, 3)
    sine = op.SIN(x)
    model = loaded(op.TANH(op.FILL(op.SHAPE(sine), 1.0).typed(x.type)))
    with model.edit() as edit:
        edit.replace(model.nodes[0].output, op.TRANSPOSE(model.inputs[0], [1, 0]))
    assert model.outputs[0].shape == (-1, -1)
    assert outputs_of(model, weights(2, 3))[0].shape == (3, 2)


def test_dead_code_goes_when_the_edit_ends_and_not_before():
    model = classifier()
    features, scores = node_of(model, "MEAN").output, model.outputs[0]
    with model.edit() as edit:
        edit.set_outputs([node_of(model, "CONV_2D").output])
        edit.set_outputs({"features": features})
    assert [node.op for node in model.nodes] == ["CONV_2D", "MEAN"]
    assert list(model.signatures["serving_default"].outputs) == ["features"]
    with pytest.raises(EditError, match="an earlier edit removed it"), model.edit() as edit:
        edit.set_outputs([scores])


def test_a_new_input_takes_the_place_of_the_one_that_it_replaces():
    model = Model.from_terms(f32("a", 2) - f32("b", 2))
    with model.edit() as edit:
        whole = edit.add_input("whole", np.int32, [2])
        edit.replace(model.inputs[0], op.CAST(whole, out_data_type="FLOAT32"))
    assert [value.name for value in model.inputs] == ["whole", "b"]
    assert list(outputs_of(model, whole=np.int32([3, 4]), b=np.float32([1, 1]))["output_0"]) == [
        2,
        3,
    ]


def test_a_version_follows_a_new_option_and_the_runtime_follows_it():
    model = loaded(op.FULLY_CONNECTED(f32("x", 2, 3, 4), weights(5, 4), weights(5)))
    with model.edit() as edit:
        edit.set_options(model.nodes[0], keep_num_dims=True)
    (node,) = circlepass.load(model.to_bytes()).nodes
    assert (node.version, node.output.shape) == (5, (2, 3, 5))


def test_the_option_that_repeats_a_shape_follows_it():
    model = loaded(op.RESHAPE(f32("x", 6), [2, 3]))
    with model.edit() as edit:
        edit.replace(model.nodes[0].inputs[1], [3, 2])
    (node,) = circlepass.load(model.to_bytes()).nodes
    assert node.options["new_shape"] == node.output.shape == (3, 2)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("bias_first", [False, True])
def test_float_weights_are_quantised_and_the_bias_follows(per_channel, bias_first):
    model = quantised_layer(per_channel)
    layer, new = node_of(model, "FULLY_CONNECTED"), {1: 3 * weights(7, 6), 2: weights(7)}
    with model.edit() as edit:
        for position in sorted(new, reverse=bias_first):
            edit.replace(layer.inputs[position], new[position])
    assert [value.type.dtype for value in layer.inputs] == ["INT8", "INT8", "INT32"]
    np.testing.assert_allclose(real_values(layer.inputs[1]), new[1], atol=0.04)
    x = weights(1, 6)
    np.testing.assert_allclose(outputs_of(model, x)[0], x @ new[1].T + new[2], atol=0.5)


def test_an_old_bias_keeps_its_real_values_beside_new_weights():
    model = quantised_layer()
    layer = node_of(model, "FULLY_CONNECTED")
    with model.edit() as edit:
        edit.replace(layer.inputs[1], real_values(layer.inputs[1]) * 4)
    np.testing.assert_allclose(
        outputs_of(model, np.zeros((1, 6), "f"))[0][0], weights(5), atol=0.11
    )


@pytest.mark.parametrize(
    ("dtype", "step"), [("FLOAT16", 0.002), ("INT8", 0.02), ("UINT8", 0.02), ("INT4", 0.3)]
)
def test_weights_behind_a_dequantize_stay_as_small(dtype, step):
    like = TensorType(dtype, (4, 8), quantization(1.0, 3 * (dtype == "UINT8")))
    old = weights(4, 8)
    stored = Value.constant(np.float16(old)) if dtype == "FLOAT16" else requantized(old, like)
    model = loaded(op.FULLY_CONNECTED(f32("x", 1, 8), op.DEQUANTIZE(stored)))
    with model.edit() as edit:
        edit.replace(model.nodes[-1].inputs[1], weights(4, 8, seed=1))
    again = circlepass.load(model.to_bytes())
    assert [node.op for node in again.nodes] == ["DEQUANTIZE", "FULLY_CONNECTED"]
    assert again.nodes[0].inputs[0].type.dtype == dtype
    np.testing.assert_allclose(
        real_values(again.nodes[1].inputs[1]), weights(4, 8, seed=1), atol=step
    )


def test_weights_in_blocks_get_new_scales():
    fields = ("block_size", 4), ("scales", Value.constant(np.ones((3, 2), np.float16)))
    quant = circlepass.Quantization((), (), 0, ("BlockwiseQuantization", fields))
    real = weights(3, 8) * np.repeat([[1, 100]], 4, 1)
    error = np.abs(real_values(requantized(real, TensorType("INT4", (3, 8), quant))) - real)
    assert error[:, :4].max() < 0.2 and error[:, 4:].max() < 20


def test_a_float_term_for_a_quantised_tensor_is_quantised():
    model = loaded(op.DEQUANTIZE(i8("x", 3, scale=0.5)))
    with model.edit() as edit:
        edit.replace(model.inputs[0], edit.add_input("real", "FLOAT32", [3]) * 2)
    assert list(outputs_of(model, np.float32([1, 1.1, -3]))[0]) == [2, 2, -6]


def test_a_term_of_quantised_weights_gets_new_scales():
    model = quantised_layer()
    layer = node_of(model, "FULLY_CONNECTED")
    with model.edit() as edit:
        edit.replace(layer.inputs[1], op.DEQUANTIZE(layer.inputs[1]) * 2)
    assert layer.inputs[1].is_constant
    np.testing.assert_allclose(real_values(layer.inputs[1]), weights(5, 6) * 2, atol=0.05)


def test_a_shape_that_is_computed_from_constants_is_checked():
    model = loaded(op.RESHAPE(f32("x", 6), [2, 3]))
    shape = model.nodes[0].inputs[1]
    with pytest.raises(EditError, match="cannot be reshaped"), model.edit() as edit:
        edit.replace(shape, shape + 1)


def test_a_uint8_input_is_requantised_for_an_int8_layer():
    x = i8("x", 1, 4, scale=0.5)
    model = loaded(op.DEQUANTIZE(scaled(op.ADD(x, x), 1.0)))
    with model.edit() as edit:
        pixels = edit.add_input("pixels", "UINT8", [1, 4], Quantization(0.5, 128))
        edit.replace(model.inputs[0], pixels)
    assert outputs_of(model, np.uint8([[0, 128, 130, 255]]))[0].tolist() == [[-128, 0, 2, 127]]


WRONG_TERMS = {
    "the operands of ADD are x, y": lambda y: op.ADD(y, y, y),
    "the kernels of ADD apply": lambda y: op.ADD(y, y, fused_activation_function="TANH"),
    "LOGICAL_AND.*refuses": lambda y: op.LOGICAL_AND(y, y),
    "SELECT_V2.*refuses": lambda y: op.SELECT_V2(y, y, y),
    "GATHER.*out of bounds": lambda y: op.GATHER(y, [7], axis=1),
    "DIV.*refuses": lambda y: op.ARG_MAX(y, 1) / 0,
    "TANH gives float32.1,5., and not": lambda y: op.TANH(y).typed(y.type.with_shape([7])),
    "TOPK_V2 has no result 2": lambda y: op.TOPK_V2(y, 2)[2],
    "did you mean custom_options": lambda y: op.CUSTOM(y, custom_code="A", custom_option=b"1"),
    "needs a custom_code": lambda y: op.CUSTOM(y).typed(y.type),
}


def _wrong_edits():
    def head(model):
        return node_of(model, "FULLY_CONNECTED")

    def conv(model):
        return model.nodes[0]

    yield "FULLY_CONNECTED.*refuses it", lambda e, m: e.replace(head(m).inputs[1], weights(9, 6))
    yield "FULLY_CONNECTED.*do not fit", lambda e, m: e.replace(head(m).inputs[1], weights(5, 3))
    yield "CONV_2D.*refuses it", lambda e, m: e.replace(conv(m).inputs[1], weights(6, 3, 3, 2))
    yield (
        "CONV_2D.*int32",
        lambda e, m: e.replace(m.inputs[0], e.add_input("i", "INT32", [1, 4, 4, 3])),
    )
    yield "CONV_2D.*did you mean stride_", lambda e, m: e.set_options(conv(m), stride=2)
    yield "CONV_2D.*SAME, VALID", lambda e, m: e.set_options(conv(m), padding="same")
    yield "CONV_2D.*type int32", lambda e, m: e.set_options(conv(m), stride_w=1.5)
    yield "CONV_2D.*do not fit", lambda e, m: e.set_options(conv(m), stride_w=0)
    yield "kernels.*RELU6", lambda e, m: e.set_options(head(m), fused_activation_function="TANH")
    yield "computed from it", lambda e, m: e.replace(conv(m).output, op.SIN(m.outputs[0]))
    yield "do not broadcast", lambda e, m: e.replace(m.outputs[0], m.outputs[0] + weights(4))
    yield "TANH.*refuses", lambda e, m: e.set_outputs([op.TANH(op.ARG_MAX(m.outputs[0], 1))])
    yield "does not fit that type", lambda e, m: e.set_outputs([op.ARG_MAX(m.outputs[0], 1) * 0.5])
    yield "another graph", lambda e, m: e.replace(m.inputs[0], classifier().inputs[0])
    yield "another model", lambda e, m: e.replace(classifier().outputs[0], 1)
    yield "no array of numbers", lambda e, m: e.replace(head(m).inputs[2], "zeros")
    yield "no value of the graph", lambda e, m: e.replace("image", 1)
    yield "did you mean UINT8", lambda e, m: e.add_input("i", "UNIT8", [1])
    yield "two inputs or outputs", lambda e, m: e.add_input("scores", "UINT8", [1])
    yield (
        "CONV_2D.*larger than its input",
        lambda e, m: e.set_options(conv(m), padding="VALID", dilation_h_factor=4),
    )
    yield "complex numbers", lambda e, m: e.replace(head(m).inputs[2], weights(5) * 1j)
    yield "a shape is a list", lambda e, m: e.add_input("i", "INT8", [2**33])
    yield "a quantisation is", lambda e, m: e.add_input("i", "INT8", [2], Quantization(-0.1, 0))
    yield "a quantisation is", lambda e, m: e.add_input("i", "INT8", [2], ((0.1, 0.2), (0,)))
    for message, term in WRONG_TERMS.items():
        yield message, lambda e, m, term=term: e.set_outputs([term(m.outputs[0])])
    yield "at least one", lambda e, m: e.set_outputs({})


@pytest.mark.parametrize(("message", "wrong"), list(_wrong_edits()))
def test_a_wrong_edit_names_its_cause_and_leaves_no_trace(message, wrong):
    model = classifier()
    before, nodes = model.to_bytes(), model.nodes
    with pytest.raises(EditError, match=message), model.edit() as edit:
        edit.set_options(nodes[0], fused_activation_function="RELU")
        edit.replace(nodes[1].output, nodes[1].output * 2)
        edit.set_outputs({"scores": model.outputs[0], "more": op.ABS(nodes[0].output)})
        wrong(edit, model)
    assert model.to_bytes() == before and model.nodes == nodes


def test_the_callers_own_error_undoes_the_edit_and_a_swallowed_one_fails_it():
    model = classifier()
    before = model.to_bytes()
    with pytest.raises(ZeroDivisionError), model.edit() as edit:
        edit.replace(model.inputs[0], model.inputs[0] / 255)
        edit.replace(model.outputs[0], 1 / 0)
    with pytest.raises(EditError, match="no option"), model.edit() as edit:
        edit.replace(model.inputs[0], model.inputs[0] / 255)
        with pytest.raises(EditError):
            edit.set_options(model.nodes[0], strides=2)
    assert model.to_bytes() == before
    with pytest.raises(EditError, match="has ended"):
        edit.replace(model.outputs[0], 1)


def test_a_model_is_not_saved_in_the_middle_of_an_edit():
    model = classifier()
    with pytest.raises(circlepass.UsageError, match="has not ended"), model.edit():
        model.to_bytes()


def _loop():
    count, state = i32("count"), f32("state", 2)
    body = build_graph([count, state], [count + 1, state * np.float32([2, 3])], "body")
    count, state = i32("count"), f32("state", 2)
    cond = build_graph([count, state], [op.LESS(count, 2)], "cond")
    return loaded(op.WHILE(0, f32("x", 2), cond=cond, body=body)[1])


def test_a_loops_body_can_be_edited_but_keeps_its_types():
    model = _loop()
    factor = model.nodes[0].options["body"].nodes[1].inputs[1]
    with pytest.raises(EditError, match="other types"), model.edit() as edit:
        edit.replace(factor, weights(3, 2))
    with pytest.raises(EditError, match=r"WHILE.*cannot follow"), model.edit() as edit:
        edit.replace(model.inputs[0], edit.add_input("longer", "FLOAT32", [3]))
    with model.edit() as edit:
        edit.replace(factor, [1, 10])
    assert list(outputs_of(model, np.float32([1, 1]))[0]) == [1, 100]


def test_an_edit_visits_neither_the_whole_graph_nor_other_weights(monkeypatch):
    term = f32("x", 1, 4)
    for _ in range(50):
        term = op.FULLY_CONNECTED(term, weights(4, 4), weights(4))
    model = loaded(term)
    nodes = model.nodes
    buffers, name = [node.inputs[1].data for node in nodes], nodes[30].output.name
    model.value(name)
    monkeypatch.setattr(Graph, "_placed", lambda _: pytest.fail("it walked the graph"))
    with model.edit() as edit:
        edit.replace(nodes[20].inputs[1], weights(4, 4, seed=1))
        edit.set_options(nodes[10], fused_activation_function="RELU")
        edit.replace(model.value(name), op.TANH(model.value(name)))
    assert [at for at, node in enumerate(nodes) if node.inputs[1].data is not buffers[at]] == [20]


def test_labels_that_no_longer_fit_are_pointed_out():
    model = classifier()
    model._content.set_metadata("TFLITE_METADATA", b"\0" * 8)
    with pytest.warns(CirclepassWarning, match="label"), model.edit() as edit:
        edit.replace(model.outputs[0], op.SLICE(model.outputs[0], [0, 0], [1, 2]))


def test_a_model_from_terms_refuses_an_input_that_is_not_listed():
    a, b = f32("a", 2), f32("b", 2)
    assert [value.name for value in Model.from_terms(a - b, [b, a]).inputs] == ["b", "a"]
    with pytest.raises(EditError, match="'b', which is not an input"):
        Model.from_terms(a - b, [a])
