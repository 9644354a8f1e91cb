"""Validation rests on these decompositions, so they are checked against onert and NumPy."""

import numpy as np
import pytest

from circlepass.formats import model_bytes, write_model
from circlepass.rewrite import op
from circlepass.validate import litert
from tests.support import (
    ONERT,
    assert_declines,
    assert_rewrites,
    f32,
    i8,
    model_of,
    outputs_in,
    reloaded,
    rewritten,
    weights,
)

PASS = "decompose_circle_ops"
needs_onert = pytest.mark.skipif(not ONERT.is_installed, reason="onert is not installed")


def circle(term, like):
    return model_of(term.typed(like.type), format="circle")


@pytest.fixture
def decomposed(tmp_path):
    """What LiteRT computes from the decomposed model."""

    def run(model, *arrays):
        write_model(assert_rewrites(PASS, model, format="tflite"), tmp_path / "plain.tflite")
        calls = [(None, dict(enumerate(arrays)))]
        return next(litert.run(str(tmp_path / "plain.tflite"), calls, False))[0]

    return run


@pytest.fixture
def in_onert():
    def run(model, *arrays):
        return outputs_in(ONERT, model, *arrays)[0]

    return run


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@needs_onert
@pytest.mark.parametrize("shape", [(2, 3, 8), (2, 3, 5, 4), (4, 4, 4, 4)])
def test_rms_norm_is_what_onert_computes(shape, decomposed, in_onert):
    x = f32("x", *shape)
    model = circle(op.RMS_NORM(x, weights(shape[-1]), epsilon=0.25), x)
    assert_close(decomposed(model, weights(*shape)), in_onert(model, weights(*shape)))


@needs_onert
@pytest.mark.parametrize("table", [(1, 1, 1, 8), (1, 1, 5, 8)])
@pytest.mark.parametrize("is_constant", [True, False])
def test_rope_is_what_onert_computes(table, is_constant, decomposed, in_onert):
    x, tables = f32("a", 2, 3, 5, 8), [weights(*table, seed=seed) for seed in (1, 2)]
    operands = tables if is_constant else [f32("b", *table), f32("c", *table)]
    model = circle(op.ROPE(x, *operands), x)
    arrays = [weights(*x.shape), *([] if is_constant else tables)]
    assert_close(decomposed(model, *arrays), in_onert(model, *arrays))


def test_rope_warns_of_the_rows_that_it_ignores():
    x = f32("x", 1, 2, 5, 8)
    model = circle(op.ROPE(x, weights(1, 1, 5, 8), weights(1, 1, 5, 8, seed=1)), x)
    assert "only the first" in rewritten(PASS, model, validate=False)[1].warnings[0]


@pytest.mark.parametrize(
    ("shape", "channels", "parameters"),
    [((2, 3, 5, 4), 3, 4), ((3, 3, 3, 3), 3, 3), ((2, 3, 5, 4), 3, 1), ((4, 4, 4), 1, 4)],
)
def test_instance_norm_is_what_the_kernel_computes(shape, channels, parameters, decomposed):
    x, data = f32("x", *shape), weights(*shape)
    gamma, beta = weights(parameters, seed=1), weights(parameters, seed=2)
    term = op.INSTANCE_NORM(x, gamma, beta, epsilon=0.25, fused_activation_function="RELU")
    expected = np.empty_like(data)
    for batch, channel in np.ndindex(shape[0], shape[channels]):
        at = (batch, ..., channel) if channels == 3 else (batch, channel)
        plane, which = data[at], channel % parameters
        normal = (plane - plane.mean()) / np.sqrt(plane.var() + 0.25)
        expected[at] = np.maximum(normal * gamma[which] + beta[which], 0)
    assert_close(decomposed(circle(term, x), data), expected)


@pytest.mark.parametrize("has_bias", [True, False])
def test_gru_is_what_the_kernel_computes(has_bias, decomposed):
    data, first = weights(6, 1, 3), weights(1, 5)
    on_input, on_state = weights(15, 3), weights(15, 5)
    biases = [weights(15, seed=seed) * has_bias for seed in (1, 2)]
    given = biases if has_bias else [None, None]
    state = f32("y", 1, 5)
    term = op.GRU(f32("x", 6, 1, 3), on_input, given[0], on_state, given[1], state)
    h = first[0]
    for (row,) in data:
        a, b = np.split(on_input @ row + biases[0], 3), np.split(on_state @ h + biases[1], 3)
        z, r = (1 / (1 + np.exp(-a[gate] - b[gate])) for gate in (0, 1))
        h = z * h + (1 - z) * np.tanh(a[2] + r * b[2])
    assert_close(decomposed(circle(term, state), data, first), h[None])


def test_shuffled_weights_are_put_back_in_order(decomposed):
    plain, data = weights(32, 3), weights(2, 3)
    stored = [plain[16 * block + i, c] for block in range(2) for c in range(3) for i in range(16)]
    term = op.FULLY_CONNECTED(
        f32("x", 2, 3), np.reshape(stored, (32, 3)), None, weights_format="SHUFFLED16x1FLOAT32"
    )
    assert_close(decomposed(circle(term, f32("", 2, 32)), data), data @ plain.T)


def test_what_no_kernel_defines_is_declined():
    x, q, table = f32("x", 1, 2, 3, 4), i8("q", 1, 3, 4), weights(1, 1, 1, 4)
    assert_declines(PASS, circle(op.ROPE(x, table, table, mode="GPT_J"), x), "GPT_J")
    assert_declines(PASS, circle(op.RMS_NORM(q, weights(4)), q), "float32")
    state = f32("y", 2, 5)
    batched = op.GRU(f32("x", 6, 2, 3), weights(15, 3), None, weights(15, 5), None, state)
    assert_declines(PASS, circle(batched, state), "[T, 1, I]")


def test_a_version_that_tflite_never_had_is_raised():
    model = model_of(op.BROADCAST_TO(f32("x", 1, 3), [2, 3]), format="circle")
    model.main.nodes[0].version = 1
    model.edits += 1
    model = reloaded(model)
    assert model.main.nodes[0].version == 1
    result, report = rewritten(PASS, model, format="tflite")
    assert report.validation.equal
    assert reloaded(result).main.nodes[0].version == 2
    assert model_bytes(rewritten(PASS, model, validate=False)[0]) == model_bytes(model)
