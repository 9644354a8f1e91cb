"""Layers in strips give the bits that they gave whole."""

import random

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.memory.kernels import multiplications
from circlepass.memory.order import with_operators
from circlepass.memory.plan import with_plan
from circlepass.memory.strips import Overlap, in_strips, strip_axis
from circlepass.rewrite import op
from circlepass.targets.micro.results import are_identical
from circlepass.validate.compare import compare_models
from circlepass.validate.trial import CompareSettings
from tests.support import as_model, f32, i8, needs_micro, quantization, scaled, tensor, weights


def convolved(x, size, seed=0, **options):
    return op.CONV_2D(x, weights(4, *size, x.type.shape[3], seed=seed) / 4, weights(4), **options)


def random_layer(x, rng):
    size = tuple(min(rng.randint(1, 5), dim) for dim in x.type.shape[1:3])
    stride = rng.choice([1, 1, 2, 3])
    moves = {"stride_h": stride, "stride_w": stride, "padding": rng.choice(["SAME", "VALID"])}
    pool = {"filter_height": size[0], "filter_width": size[1], **moves}
    channels, is_row = x.type.shape[3], x.type.shape[1] == 1
    margins = [[0, 0], [0, 0] if is_row else [rng.randint(0, 9), rng.randint(0, 9)], [2, 1], [0, 0]]
    return rng.choice(
        [
            lambda: convolved(x, size, **moves),
            lambda: convolved(x, size, dilation_h_factor=2, dilation_w_factor=3),
            lambda: op.DEPTHWISE_CONV_2D(
                x, weights(1, *size, channels), weights(channels), **moves
            ),
            lambda: op.AVERAGE_POOL_2D(x, **pool),
            lambda: op.MAX_POOL_2D(x, **pool),
            lambda: op.PAD(x, margins),
            lambda: op.CONCATENATION(x, convolved(x, size), axis=3),
            lambda: x + op.DEPTHWISE_CONV_2D(x, weights(1, *size, channels), weights(channels)),
            lambda: op.PRELU(x, weights(1, 1, channels)),
        ]
    )()


def random_model(seed):
    rng = random.Random(seed)
    shape = rng.choice([(1, rng.randint(30, 50), 9), (2, 37, 8), (1, 1, rng.randint(60, 90))])
    layers = [f32("x", *shape, rng.choice([3, 4]))]
    while len(layers) < 5:
        layer = random_layer(layers[-1], rng)
        layers += [layer] * (layer.type.shape[1 if shape[1] > 1 else 2] >= 4)
    return as_model([layers[-1], layers[2]] if seed % 3 == 0 else layers[-1])


def cut(model, count, overlap, upwards=False):
    graph = model.main
    assert len({strip_axis(node) or pytest.fail(str(node)) for node in graph.nodes}) == 1
    return with_operators(model, in_strips(graph.nodes, graph.outputs, count, overlap, upwards))


@needs_micro
@pytest.mark.parametrize("seed", range(24))
def test_random_layers_keep_their_bits(seed):
    model = random_model(seed)
    for overlap in Overlap:
        result = with_plan(cut(model, 2 + seed % 3, overlap, upwards=seed % 2 == 1))
        assert are_identical(model, result, seed, None) is True


@needs_micro
@pytest.mark.parametrize("overlap", Overlap)
def test_integers_are_padded_with_their_zero_point(overlap):
    x = i8("x", -1, 24, 8, 4, zero_point=-17)
    kernel = Value.constant((30 * weights(4, 3, 3, 4)).astype(np.int8), quant=quantization(0.01))
    bias = Value.constant(np.zeros(4, np.int32), quant=quantization(0.0005))
    model = as_model(scaled(op.CONV_2D(x, kernel, bias), 0.2, 5))
    result = cut(model, 12, overlap)  # more parts than one CONCATENATION takes
    assert are_identical(model, with_plan(result), 0, None) is True
    assert compare_models(model, result, CompareSettings(rtol=0, atol=0, fixed_sizes=True)).equal


def test_kept_rows_are_not_multiplied_again():
    model = as_model(convolved(convolved(f32("x", 1, 32, 8, 4), (3, 3)), (3, 3)))
    padded, kept, again = (multiplications(cut(model, 4, each).main.nodes) for each in Overlap)
    assert multiplications(model.main.nodes) == padded < kept < again


@pytest.mark.parametrize(
    "term",
    [
        op.MEAN(f32("x", 1, 8, 8, 4), [1], keep_dims=True),
        op.MIRROR_PAD(f32("x", 1, 8, 8, 4), [[0, 0], [1, 1], [1, 1], [0, 0]]),
        op.CONCATENATION(f32("x", 1, 8, 8, 4), f32("y", 1, 8, 8, 4), axis=1),
        op.CONV_2D(f32("x", 1, 8, 8, 4), f32("w", 4, 3, 3, 4), weights(4)),
        f32("x", 1, 8, 8, 4) + weights(8, 1, 4),
        op.TANH(f32("x", 1, -1, 8, 4)),
        op.DEQUANTIZE(tensor("UINT8", "x", 1, 8, 8, 4, scale=0.1)),
    ],
    ids=lambda term: term.op,
)
def test_what_cannot_be_cut_into_rows(term):
    assert strip_axis(as_model(term).main.nodes[0]) is None
