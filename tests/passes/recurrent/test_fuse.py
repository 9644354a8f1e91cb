from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from circlepass.passes.recurrent.contract import from_composite, is_layer
from circlepass.passes.recurrent.layer import GATES, Activation
from circlepass.rewrite import op
from tests.passes.recurrent.layers import assert_computes, computed, random_layer, simple
from tests.passes.recurrent.spellings import Speller, spelt
from tests.support import (
    MODELS,
    as_model,
    assert_declines,
    assert_rewrites,
    corpus,
    f32,
    i32,
    model_of,
    op_counts,
    rewritten,
    tensor,
    weights,
)

FOLDER = MODELS / "recurrent"
EXPORTS = sorted(FOLDER.glob("*.tflite"))
ALL = ["fuse_gru", "fuse_rnn", "fuse_lstm"]


def layers_of(model):
    return [from_composite(node) for node in model.main.nodes if is_layer(node)]


def pass_for(path):
    if "bigru" in path.name:
        return "fuse_bidirectional_gru"
    return next(name for name in ALL if name.removeprefix("fuse_") in path.name)


def computing_operators(model):
    return {node.op for node in model.main.nodes} & {"WHILE", "TANH", "LOGISTIC", "CUSTOM"}


@pytest.mark.parametrize("path", [p for p in EXPORTS if "flex" not in p.name], ids=lambda p: p.stem)
def test_each_exported_layer_becomes_one_composite(path):
    result = assert_rewrites(pass_for(path), path)
    layers = layers_of(result)
    assert len(layers) == (2 if "stack" in path.name else 1)
    assert {len(layer.directions) for layer in layers} == {
        1 + path.name.split("_")[1].startswith("bi")
    }
    assert not computing_operators(result)


@pytest.mark.parametrize(
    ("name", "merge", "output"),
    [
        ("bigru", "concat", "sequence"),
        ("bigru_average_last", "average", "last"),
        ("bigru_product_reset_before", "product", "sequence"),
        ("bigru_hard_sigmoid", "sum", "sequence"),
        ("bigru_apart_states", "none", "sequence"),
    ],
)
def test_the_merge_and_the_layout_go_into_the_composite(name, merge, output):
    path = FOLDER / f"keras3_{name}.tflite"
    result, _ = rewritten("TfBidirectionGruFusion", path, validate=False)
    assert [(layer.merge, layer.output) for layer in layers_of(result)] == [(merge, output)]
    assert len(result.main) == 1


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*flex*.tflite")), ids=lambda p: p.stem)
@pytest.mark.parametrize("passes", [ALL, None], ids=["named", "default"])
def test_the_flex_form_computes_what_keras_does(path, passes):
    """The .npz beside the model holds what the Keras model gave that it was converted from."""
    result, _ = rewritten(passes, path)
    assert not op_counts(result)["CUSTOM"]
    keras = np.load(path.with_suffix(".npz"))
    (found,) = computed(result, {result.main.inputs[0].name: keras["x"]})
    np.testing.assert_allclose(found, keras["y"], atol=1e-5)


@pytest.mark.parametrize(("name", "dtype"), [("bigru_float16", "FLOAT16"), ("gru_int8", "INT8")])
def test_small_weights_stay_small(name, dtype):
    result, _ = rewritten("fuse_gru", FOLDER / f"keras3_{name}.tflite", validate=False)
    (layer,) = layers_of(result)
    matrices = [m for d in layer.directions for m in (d.input_weights, d.state_weights)]
    assert {matrix.stored.type.dtype for matrix in matrices} == {dtype}


@pytest.mark.parametrize("name", ["keras3_gru_int8", "v1_bigru_lengths", "v1_bilstm_lengths"])
def test_the_default_pipeline_has_a_form_that_harms_no_device(name):
    _, report = rewritten(None, FOLDER / f"{name}.tflite")
    assert {"fuse_gru", "fuse_lstm", "fuse_bidirectional_gru"} & report.applied.keys(), report


@pytest.mark.parametrize("seed", range(40))
def test_any_spelling_of_a_loop_is_recognised(seed):
    layer, inputs = random_layer(seed, open_shapes=False)
    if layer.lengths is not None:  # the next test has the last position
        layer = replace(layer, output=layer.output.replace("last", "sequence"))
    result, report = rewritten(ALL, spelt(layer, seed), validate=False)
    assert not computing_operators(result), report.near_misses
    assert len(layers_of(result)) == 1 or layer.steps == 1
    assert_computes(result, layer, inputs)


def test_the_last_position_is_not_the_last_step_of_a_short_row():
    layer = simple(batch=2, both=True, output="last", lengths=i32("lengths", 2))
    inputs = {"x": weights(2, 5, 3), "lengths": np.array([2, 5], np.int32)}
    result, _ = rewritten("fuse_gru", spelt(layer), validate=False)
    assert len(layers_of(result)) == 1
    np.testing.assert_allclose(computed(result, inputs), computed(spelt(layer), inputs), atol=1e-5)


@pytest.mark.parametrize("cell", ["gru", "rnn", "lstm"])
def test_masked_steps_are_rolled_up(cell):
    mask = tensor("BOOL", "mask", 2, 5)
    layer = simple(cell, batch=2, both=True, final_states=True, mask=mask, masked_output="carry")
    model, _ = rewritten(
        "common_subexpression_elimination", spelt(layer, unrolled=True), validate=False
    )
    result, report = rewritten(f"fuse_{cell}", model, validate=False)
    assert [(each.steps, len(each.directions)) for each in layers_of(result)] == [(5, 2)], report
    assert_computes(result, layer, {"x": weights(2, 5, 3), "mask": weights(2, 5) > 0})


@pytest.mark.parametrize("seed", range(110, 130))
@pytest.mark.parametrize("first", [[], ["fold_constants"]], ids=["whole", "folded"])
def test_any_spelling_of_unrolled_steps_is_recognised(seed, first):
    layer, inputs = random_layer(seed, open_shapes=False)
    shape = (4, layer.batch) if layer.time_major else (layer.batch, 4)
    x = f32("x", *shape, layer.x.shape[2])
    layer = replace(layer, x=x, mask=None, lengths=None)
    inputs = {k: v for k, v in inputs.items() if "state" in k} | {"x": weights(*x.shape)}
    result, report = rewritten(first + ALL, spelt(layer, seed, unrolled=True), validate=False)
    assert not computing_operators(result), report.near_misses
    assert [each.steps for each in layers_of(result)] == [4]
    assert_computes(result, layer, inputs)


@pytest.mark.parametrize("passes", [ALL, None, [*ALL, "unroll_recurrent"]], ids=str)
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_product_that_quantises_input_and_state_together_stays_whole(cell, passes):
    original = as_model(FOLDER / f"v1_bi{cell}_int8.tflite")
    result, _ = rewritten(passes, original, validate=False)
    buffers = {v.data: v.type for n in result.nodes() for v in n.operands if v.type.quant}
    assert {each.shape[1] for each in buffers.values()} == {24 + 32}
    assert sum(each.size for each in buffers.values()) == 2 * GATES[cell] * 32 * (24 + 32)
    assert op_counts(result)["WHILE"] < 2
    inputs = {"x": weights(2, 5, 24)}
    for found, wanted in zip(computed(result, inputs), computed(original, inputs)):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_hard_sigmoid_keeps_the_top_that_float16_gave_it():
    path = FOLDER / "keras3_bigru_hard_sigmoid_float16.tflite"
    (layer,) = layers_of(rewritten("fuse_gru", path, validate=False)[0])
    assert layer.directions[0].gate_activation.top == pytest.approx(6 * float(np.float16(1 / 6)))


@pytest.mark.parametrize("cell", ["gru", "rnn", "lstm"])
def test_the_default_pipeline_gives_one_reason_for_a_loop(cell):
    model = spelt(simple(cell, own={"activation": Activation("RELU")}))
    large = spelt(simple(cell, batch=64, units=128, output="none", final_states=True))
    for node in model.nodes():
        node.op = "SIN" if node.op == "RELU" else node.op
    for subject in (model, large):
        misses = rewritten(None, subject, validate=False)[1].near_misses
        names = [miss.pass_name for miss in misses if "WHILE" in miss.operator]
        assert names == [f"fuse_{cell}"]


def test_one_direction_is_not_bidirectional():
    assert_declines("fuse_bidirectional_gru", spelt(simple()), because="no opposite direction")


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("fuse_gru", "lstm", "z * h"),
        ("fuse_lstm", "gru", "f * c"),
        ("fuse_rnn", "gru", "W x + U h"),
    ],
)
def test_another_cell_is_declined(name, cell, reason):
    assert_declines(name, spelt(simple(cell)), because=reason)


def steps_of(layer, count, next_input):
    """Each step's output, where `next_input` makes the next x from the last output."""
    speller, states, x, outputs = Speller(layer), [f32("h", 1, 4)], f32("x", 1, 4), []
    for step in range(count):
        states = speller.step(layer.directions[0], x, states)
        outputs.append(states[0])
        x = next_input(step, states[0])
    return outputs


def test_steps_with_inputs_and_users_of_their_own_are_rolled_up():
    outputs = steps_of(simple(features=4), 3, lambda step, _: f32(f"x{step}", 1, 4))
    result = assert_rewrites("fuse_gru", [op.SIN(outputs[0]), outputs[1], outputs[2]])
    assert [layer.steps for layer in layers_of(result)] == [3]


def test_a_decoder_that_feeds_on_its_output_is_declined():
    outputs = steps_of(simple(features=4), 3, lambda _, h: op.SOFTMAX(h))
    assert_declines("fuse_gru", outputs[-1], because="depends on its own output")


def test_a_gate_with_another_user_is_declined():
    model = model_of(steps_of(simple(features=4), 2, lambda step, _: f32(f"x{step}", 1, 4))[-1])
    gate = next(node.output for node in model.main.nodes if node.op == "LOGISTIC")
    model.main.set_outputs([*model.main.outputs, gate])
    assert_declines("fuse_gru", model, because="another user")


def test_a_direction_that_starts_from_the_other_stays_apart():
    layer = simple(both=True, time_major=True)
    speller, (forward, backward) = Speller(layer), layer.directions
    first, states = speller.loop(forward, layer.x, None, [f32("h", 1, 4)])
    second, _ = speller.loop(backward, op.REVERSE_V2(layer.x, [0]), None, states)
    result = assert_rewrites("fuse_gru", first + op.REVERSE_V2(second, [0]))
    assert [len(each.directions) for each in layers_of(result)] == [1, 1]


CORPUS_LAYERS = {
    "hey_mycroft.tflite": 1,
    "dp_net.tflite": 4,
    "gtcrn_micro_float16.a49d38e.tflite": 14,
    "model_1.3d37fdf.tflite": 2,
    "model_2.tflite": 2,
    "model_quant_1.tflite": 2,
}


def is_recurrent_export(path):
    return path.parent.name == "exports" and any(
        cell in path.name for cell in ("gru", "rnn", "lstm")
    )


@pytest.mark.parametrize(
    "path", [p for p in corpus() if p.id in CORPUS_LAYERS or is_recurrent_export(p.values[0])]
)
def test_each_recurrent_model_of_the_corpus_fuses(path):
    original = as_model(path)
    if op_counts(original)["UNIDIRECTIONAL_SEQUENCE_LSTM"]:
        assert_declines(ALL, original, because="builtin operator")
        return
    result, report = rewritten(ALL, original)
    stacked = 2 if "stacked" in path.name or "bidir2" in path.name else 1
    assert len(layers_of(result)) == CORPUS_LAYERS.get(path.name, stacked)
    assert not Counter(node.op for node in result.main.nodes)["WHILE"]
    assert report.validation.status == "validated"


@pytest.mark.parametrize("units", [5, 7, 8, 11])
@pytest.mark.parametrize("shuffles", [0, 2])
def test_no_count_of_units_is_taken_for_the_open_batch(units, shuffles):
    """Two such shuffles undo each other only where the batch is as large as the state."""
    h = f32("h", -1, units)
    for step in range(3):
        for _ in range(shuffles):
            h = op.TRANSPOSE(op.RESHAPE(h, [units, -1]), [1, 0])
        given = op.FULLY_CONNECTED(f32(f"x{step}", -1, 3), weights(units, 3), None)
        h = op.TANH(given + op.FULLY_CONNECTED(h, weights(units, units), None))
    _, report = rewritten("fuse_rnn", h)
    assert bool(report.applied) == (not shuffles)
