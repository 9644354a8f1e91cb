"""A size that the file fixes. Each result is compared with the same graph built at that size."""

import re

import numpy as np
import pytest

import circlepass
from circlepass import OutputsDifferError, UsageError, op
from circlepass.api.model import Model
from circlepass.surgery.resize import rows as batching
from circlepass.surgery.resize import sizes
from tests.support import MODELS, f32, i8, model_of, op_counts, outputs_of, scaled, weights


def conv(x, channels=4, stride=1, size=3, padding="SAME"):
    filters = weights(channels, size, size, x.shape[3]) / 4
    return op.CONV_2D(
        x, filters, weights(channels), padding=padding, stride_h=stride, stride_w=stride
    )


def pool(x, name="AVERAGE_POOL_2D", size=None):
    height, width = size or x.shape[1:3]
    sizes = {"filter_height": height, "filter_width": width, "stride_h": height, "stride_w": width}
    return op(name)(x, padding="VALID", **sizes)


def dense(x, units=3):
    return op.FULLY_CONNECTED(x, weights(units, x.shape[-1]), weights(units), keep_num_dims=True)


def unet(x):
    skip = conv(x)
    return skip + op.RESIZE_BILINEAR(conv(skip, stride=2), list(skip.shape[1:3]))


def deconvolved(x):
    small = conv(x, stride=2)
    shape = [*x.shape[:3], 2]
    return op.TRANSPOSE_CONV(shape, weights(2, 3, 3, 4), small, stride_h=2, stride_w=2)


def detector(x):
    levels = [conv(x, 8, 2), conv(conv(conv(x, 8, 2), 8, 2), 8, 2)]
    boxes = [
        op.RESHAPE(each, [x.shape[0], each.type.size // x.shape[0] // 4, 4]) for each in levels
    ]
    return op.CONCATENATION(*boxes, axis=1)


def tokens(x):
    batch, height, width, depth = x.shape
    flat = op.RESHAPE(x, [batch, height * width, depth])
    attended = op.BATCH_MATMUL(op.SOFTMAX(op.BATCH_MATMUL(flat, flat, adj_y=True)), flat)
    return conv(op.RESHAPE(attended, list(x.shape)))


def flat(x):
    return op.RESHAPE(x, [x.shape[0], x.shape[1] * x.shape[2], x.shape[3]])


def gram(x):
    return op.BATCH_MATMUL(flat(x), flat(x), adj_x=True)


def spread(x):
    return x * op.RESIZE_NEAREST_NEIGHBOR(pool(conv(x, 3)), list(x.shape[1:3]))


def cropped(x):
    batch, height, width, depth = x.shape
    inner = op.SLICE(x, [0, 1, 0, 0], [batch, height - 2, width, depth])
    return op.STRIDED_SLICE(inner, [0, 0, 1], [batch, height - 2, width], [1, 2, 2])


def atrous(x):
    extra = [dim % 2 for dim in x.shape[1:3]]
    parts = op.SPACE_TO_BATCH_ND(x, [2, 2], [[2, 2 + more] for more in extra])
    return op.BATCH_TO_SPACE_ND(conv(parts, padding="VALID"), [2, 2], [[0, more] for more in extra])


# Each builds its constants from the shape of x, as an exporter does.
EXPORTS = {
    "unet": unet,
    "deconvolved": deconvolved,
    "detector": detector,
    "tokens": tokens,
    "spread": spread,
    "tiled": lambda x: op.CONCATENATION(x, op.TILE(pool(x), [1, *x.shape[1:3], 1]), axis=3),
    "gram": lambda x: gram(x) / (x.shape[1] * x.shape[2]),
    "resized first": lambda x: dense(op.RESHAPE(op.RESIZE_BILINEAR(x / 2, [5, 5]), [-1, 75])),
    "cropped": cropped,
    "atrous": atrous,
    "doubled": lambda x: op.RESIZE_BILINEAR(x, [2 * dim for dim in x.shape[1:3]]),
    "classifier": lambda x: dense(op.RESHAPE(pool(conv(x)), [x.shape[0], 4])),
    "largest": lambda x: pool(conv(x), "MAX_POOL_2D"),
    "mean": lambda x: dense(op.SUM(x, [1, 2]) * (1 / (x.shape[1] * x.shape[2]))),
    "last row": lambda x: op.GATHER(x, x.shape[1] - 1, axis=1),
    "zeros": lambda x: op.MAXIMUM(x, np.zeros(x.shape, np.float32)),
    "rows": lambda x: op.RESHAPE(dense(op.RESHAPE(x, [x.type.size // 3, 3])), list(x.shape)),
}


def resized(model, passes=None, **options):
    result = circlepass.optimize(Model(model), passes, **options)
    is_guessed = any(each.startswith("check ") for each in result.report.warnings)
    assert result.report.validation.status == "partly " * is_guessed + "validated", result.report
    return result


def assert_computes(result, wanted):
    assert [v.type for v in result.model.inputs] == [v.type for v in wanted.main.inputs]
    assert [v.type for v in result.model.outputs] == [v.type for v in wanted.main.outputs]
    comparison = circlepass.compare(Model(wanted), result.model, fixed_sizes=True)
    assert comparison.equal, comparison


@pytest.mark.parametrize("new", [(1, 13, 20, 3), (3, 8, 8, 3), (2, 16, 11, 3)], ids=str)
@pytest.mark.parametrize("name", EXPORTS)
def test_a_new_size_computes_what_an_export_at_that_size_does(name, new):
    build = EXPORTS[name]
    result = resized(model_of(build(f32("x", 1, 8, 8, 3))), input_shapes={"x": new})
    assert_computes(result, model_of(build(f32("x", *new))))
    assert not {"SHAPE", "PACK"} & set(op_counts(result.model._content))
    reason = result.report.validation.reason
    assert ("row by row" in reason, "old size" in reason) == (new[0] > 1, new[1:3] != (8, 8))


@pytest.mark.parametrize("batch", [1, 3, 6])
@pytest.mark.parametrize("name", ["unet", "deconvolved", "detector", "tokens", "cropped", "rows"])
def test_a_larger_batch_can_change_too(name, batch):
    build = EXPORTS[name]
    result = resized(model_of(build(f32("x", 2, 8, 8, 3))), batch=batch)
    assert_computes(result, model_of(build(f32("x", batch, 8, 8, 3))))


def test_a_layer_that_was_exported_for_one_token_takes_several():
    result = resized(model_of(dense(f32("x", 1, 1, 6))), input_shapes={"x": (1, 5, 6)})
    assert_computes(result, model_of(dense(f32("x", 1, 5, 6))))


def test_a_batch_that_the_shape_overrules_is_pointed_out():
    model = model_of(conv(f32("x", 1, 8, 8, 3)))
    (warning,) = resized(model, input_shapes={"x": (1, 6, 6, 3)}, batch=3).report.warnings
    assert "the batch is not 3" in warning
    result = resized(model, input_shapes={"x": (-1, 6, 6, 3)}, batch=3)
    assert result.model.inputs[0].shape == (3, 6, 6, 3) and not result.report.warnings


def test_an_open_batch_stays_open():
    def build(x):
        return op.RESHAPE(conv(x, 8, 2), [-1, x.shape[1] * x.shape[2] // 2, 4])

    result = resized(model_of(build(f32("x", -1, 8, 8, 3))), input_shapes={"x": (-1, 4, 12, 3)})
    assert_computes(result, model_of(build(f32("x", -1, 4, 12, 3))))


def test_a_pool_that_covers_a_small_image_by_chance_stays_as_it_is():
    def build(x):
        return pool(pool(x, "MAX_POOL_2D", (2, 2)), "MAX_POOL_2D", (2, 2))

    result = resized(model_of(build(f32("x", 1, 4, 4, 3))), input_shapes={"x": (1, 8, 8, 3)})
    assert_computes(result, model_of(build(f32("x", 1, 8, 8, 3))))


def test_a_kernel_behind_a_pool_shows_that_it_covers_the_image_by_chance():
    def build(x):
        return conv(pool(conv(x, stride=4), "MAX_POOL_2D", (2, 2)))

    result = resized(model_of(build(f32("x", 1, 8, 8, 3))), input_shapes={"x": (1, 16, 24, 3)})
    assert_computes(result, model_of(build(f32("x", 1, 16, 24, 3))))


def test_the_pools_of_a_pyramid_keep_their_bins():
    def build(x):
        height, width = x.shape[1:3]
        levels = (pool(x, size=(height // bins, width // bins)) for bins in (1, 2))
        return op.CONCATENATION(*(op.RESIZE_BILINEAR(v, [height, width]) for v in levels), axis=3)

    model = model_of(build(f32("x", 1, 8, 8, 3)))
    result = resized(model, input_shapes={"x": (1, 12, 20, 3)})
    assert_computes(result, model_of(build(f32("x", 1, 12, 20, 3))))
    with pytest.raises(UsageError, match="its 2 bins do not divide 13"):
        resized(model, input_shapes={"x": (1, 13, 20, 3)})


@pytest.mark.parametrize("factor", [[48, 32, 48, 32], 1 / 32])
def test_boxes_that_are_scaled_by_the_size_of_the_image_are_refused(factor):
    model = model_of(conv(f32("x", 1, 32, 48, 3), stride=4) * factor)
    with pytest.raises(UsageError, match=r"MUL.*may be the image's size"):
        resized(model, input_shapes={"x": (1, 64, 64, 3)})


DOUBTED = {
    "MUL.*still scales by 16": lambda x: conv(x, stride=2) * 16,
    "PAD.*multiple of 8": lambda x: op.PAD(
        conv(x, padding="VALID"), [[0, 0], *[[0, 2]] * 2, [0, 0]]
    ),
    "AVERAGE_POOL_2D.*bins": lambda x: pool(conv(x), size=(16, 16)),
    "SLICE.*same margins": lambda x: op.SLICE(x, [0, 2, 2, 0], [1, 28, 28, 3]),
    "RESIZE_BILINEAR.*to .20, 20": lambda x: op.RESIZE_BILINEAR(x, [20, 20]),
    "RESIZE_BILINEAR.*2 times": lambda x: op.RESIZE_BILINEAR(x, [64, 64]),
}


@pytest.mark.parametrize("message", DOUBTED)
def test_a_number_that_may_follow_from_the_size_is_pointed_out(message):
    model = model_of(DOUBTED[message](f32("x", 1, 32, 32, 3)))
    (warning,) = resized(model, input_shapes={"x": (1, 32, 44, 3)}).report.warnings
    assert re.match(f"check {message}", warning)


def test_a_normalisation_and_a_mean_over_channels_are_not_taken_for_sizes():
    features = conv((f32("x", 1, 32, 32, 3) - 32) / 32, channels=32)
    result = resized(model_of(op.SUM(features, [3]) / 32), input_shapes={"x": (1, 20, 20, 3)})
    assert not result.report.warnings


def test_a_quantised_pool_stays_a_pool():
    def build(x):
        return scaled(op.LOGISTIC(op.RESHAPE(pool(x), [1, 3])), 1 / 256, -128)

    result = resized(model_of(build(i8("x", 1, 7, 7, 3))), input_shapes={"x": (1, 5, 9, 3)})
    assert_computes(result, model_of(build(i8("x", 1, 5, 9, 3))))


def test_a_recurrent_layer_takes_more_steps_and_more_rows():
    path = MODELS / "recurrent" / "keras3_gru_backwards_no_bias.tflite"
    (x,) = circlepass.load(path).inputs
    result = circlepass.optimize(
        path, input_shapes={x.name: (x.shape[0], 9, x.shape[2])}, batch=None
    )
    assert result.report.validation.equal and result.model.inputs[0].shape[1] == 9
    result = circlepass.optimize(path, batch=5)
    assert result.report.validation.equal and not result.report.warnings


REFUSED = {
    "FULLY_CONNECTED.*weights depend": lambda x: dense(op.RESHAPE(x, [1, 192])),
    "CONV_2D.*covers the whole image": lambda x: conv(x, size=8, padding="VALID"),
    "ADD.*table": lambda x: x + weights(8, 8, 3),
    "GATHER.*table of indices": lambda x: op.GATHER(x, [0, 0, 1, 1], axis=1),
    "RESHAPE.*either piece": lambda x: op.RESHAPE(x, [1, 4, 2, 8, 3]),
    "SLICE.*either end": lambda x: op.SLICE(x, [0, 0, 0, 0], [1, 4, 8, 3]),
    "UNPACK.*fixed sizes": lambda x: op.UNPACK(x, axis=1, num=8)[0],
    "RESIZE_BILINEAR.*nothing shows": lambda x: op.RESIZE_BILINEAR(conv(x), [5, 5]),
    "RESIZE_BILINEAR.*be 1/2 of the input": lambda x: op.RESIZE_BILINEAR(x / 255, [4, 4]),
    "FLOOR_MOD.*takes an index apart": lambda x: op.FLOOR_MOD(op.ARG_MAX(flat(x), 1), 8),
    "BATCH_MATMUL.*mean of the old size": lambda x: gram(x) / (64 * 3),
    "SUM.*mean of the old size": lambda x: dense(op.SUM(x, [1, 2])),
    "SPACE_TO_DEPTH.*do not divide": lambda x: op.SPACE_TO_DEPTH(x, block_size=8),
    "CUSTOM.*cannot tell": lambda x: op.CUSTOM(x, custom_code="vendor").typed(x.type),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_depends_on_the_size_is_named(message):
    model = Model(model_of(REFUSED[message](f32("x", 1, 8, 8, 3))))
    with pytest.raises(UsageError, match=r"cannot take \[1, 12, 12, 3\]: " + message):
        circlepass.optimize(model, input_shapes={"x": (1, 12, 12, 3)})


def test_weights_on_a_flattened_image_refuse_its_transposed_size():
    model = Model(model_of(dense(op.RESHAPE(f32("x", 1, 4, 8, 3), [1, 96]))))
    with pytest.raises(UsageError, match="trade sizes"):
        circlepass.optimize(model, input_shapes={"x": (1, 8, 4, 3)})


def test_an_axis_of_one_that_a_reshape_may_have_moved_is_refused():
    model = Model(model_of(op.SIN(op.RESHAPE(f32("x", 1, 1, 1, 3), [1, 3, 1, 1]))))
    with pytest.raises(UsageError, match="where that axis goes"):
        circlepass.optimize(model, input_shapes={"x": (1, 2, 2, 3)})


def test_a_wrong_formula_is_caught_at_the_old_size(monkeypatch):
    monkeypatch.setattr(sizes.Size, "shifted_to", lambda self, _: self.term - 1)
    model = Model(model_of(op.SLICE(f32("x", 1, 16, 3), [0, 0, 0], [1, 14, 3])))
    with pytest.raises(OutputsDifferError):
        circlepass.optimize(model, input_shapes={"x": (1, 20, 3)})


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (1, 12, 12, 3)])
def test_samples_may_have_either_size(shape):
    model = model_of(unet(f32("x", 1, 8, 8, 3)))
    result = resized(model, input_shapes={"x": (1, 12, 12, 3)}, inputs=weights(2, *shape))
    assert result.report.validation.samples == 2


# A batch of 1 hides in each of these: no export at another batch would look the same.
ROWS = {
    "time major": lambda x: op.CUMSUM(op.RESHAPE(x, [4, 1, 6]), 0),
    "squeezed": lambda x: op.SOFTMAX(op.MEAN(op.SQUEEZE(x, squeeze_dims=[0]), [0])),
    "scalar": lambda x: x / op.SUM(op.ABS(x), [0, 1, 2]),
    "class token": lambda x: op.CONCATENATION(weights(1, 1, 6), x, axis=1),
    "gram": lambda x: op.BATCH_MATMUL(flat := op.RESHAPE(x, [4, 6]), flat, adj_x=True),
    "own weights": lambda x: op.FULLY_CONNECTED(x, op.RESHAPE(x, [4, 6])),
    "table": lambda x: op.RESHAPE(x, [4, 6]) * weights(4, 6),
    "left matrix": lambda x: op.BATCH_MATMUL(weights(2, 5, 4), x),
    "reversed": lambda x: op.STRIDED_SLICE(op.RESHAPE(x, [4, 6]), [3], [0], [-1], end_mask=1),
    "packed": lambda x: op.PACK(x, op.SIN(x), axis=0),
    "padded": lambda x: op.PAD(x, [[1, 0], [0, 1], [0, 0]]),
    "turned": lambda x: op.TRANSPOSE(op.RESHAPE(x, [2, 2, 6]), [2, 0, 1]),
    "picked": lambda x: op.GATHER(weights(6, 2), op.ARG_MAX(op.RESHAPE(x, [24]), 0) / 4),
}


def assert_row_by_row(model, result, rows):
    fed = [
        np.random.default_rng(0).standard_normal((rows, *v.shape[1:])) for v in model.main.inputs
    ]
    fed = [array.astype(v.type.dtype.lower()) for array, v in zip(fed, model.main.inputs)]
    together = outputs_of(result.model, *fed)
    for row in range(rows):
        for alone, batch in zip(outputs_of(Model(model), *(x[[row]] for x in fed)), together):
            found = batch.reshape(rows, -1)[row] if batch.size > alone.size else batch.ravel()
            np.testing.assert_allclose(found, alone.ravel(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ROWS)
def test_each_row_of_a_new_batch_gives_what_it_gives_alone(name):
    model = model_of(ROWS[name](f32("x", 1, 4, 6)))
    result = resized(model, batch=3)
    assert_row_by_row(model, result, 3)
    assert bool(result.report.warnings) == (name in ("own weights", "picked"))


def test_a_vector_becomes_a_row_and_another_input_is_shared():
    model = model_of(op.RESHAPE(f32("x", 1, 6), [6]) * f32("y", 6))
    result = resized(model, batch=9).model
    assert [v.shape for v in result.inputs + result.outputs] == [(9, 6), (6,), (9, 6)]


def test_rows_that_mix_are_caught(monkeypatch):
    monkeypatch.setattr(batching.Batch, "_stays", lambda *_: True)
    with pytest.raises(OutputsDifferError, match="row"):
        circlepass.optimize(Model(model_of(op.CUMSUM(f32("x", 1, 4), 0))), batch=3)


def test_samples_of_one_row_fill_the_batch():
    model = model_of(op.TANH(f32("x", 1, 4)))
    for samples, calls in [(weights(1, 4), 1), (weights(7, 4), 3), (weights(7, 1, 4), 3)]:
        assert resized(model, batch=3, inputs=samples).report.validation.samples == calls


def test_a_first_axis_that_is_no_batch():
    model = Model(model_of(op.MEAN(f32("x", 4, 3), [0])))
    with pytest.raises(UsageError, match=r"batch of 2: MEAN.*mixes the rows"):
        circlepass.optimize(model, batch=2)
    result = circlepass.optimize(model, batch=1)
    assert "the batch stays 4" in result.report.warnings[0]
    assert result.model.inputs[0].shape == (4, 3)


def test_state_and_unknown_operators_refuse_a_batch():
    state = f32("state", 1, 2)
    state.is_variable = True
    rnn = op.RNN(f32("x", 1, 3), weights(2, 3), weights(2, 2), weights(2), state).typed(state.type)
    custom = op.CUSTOM(f32("x", 1, 3), custom_code="vendor").typed(state.type)
    for term, message in [(rnn, "RNN.*keeps state"), (custom, r"CUSTOM\(vendor\).*no state")]:
        with pytest.raises(UsageError, match=message):
            circlepass.optimize(Model(model_of(term)), batch=2)
