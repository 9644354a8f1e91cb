import itertools

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import op
from circlepass.rewrite.build import attributes_of
from tests.passes.fuse.layers import half
from tests.resizing import assert_same_resized, other_sizes
from tests.support import (
    as_model,
    assert_declines,
    assert_no_match,
    assert_rewrites,
    corpus,
    f32,
    op_counts,
    rewritten,
    weights,
)

LAYER, RMS, INSTANCE, L2 = (f"fuse_{kind}_norm" for kind in ("layer", "rms", "instance", "l2"))
COMPOSITE = "STABLEHLO_COMPOSITE"
EPSILON = 0.01


def mean(x, axes=-1):
    return op.MEAN(x, axes, keep_dims=True)


def plain(x, axes=-1):
    d = x - mean(x, axes)
    return d * op.RSQRT(mean(op.SQUARE(d), axes) + EPSILON)


def rms(x, axes=-1):
    return x * op.RSQRT(mean(op.MUL(x, x), axes) + EPSILON)


def only_composite(model):
    (node,) = (node for node in model.main.nodes if node.op == COMPOSITE)
    return node.options["name"], attributes_of(node), node


MEANS = [
    mean,
    lambda x: op.SUM(x, -1, keep_dims=True) / x.shape[-1],
    lambda x: op.EXPAND_DIMS(op.MEAN(x, x.type.rank - 1), -1),
]
VARIANCES = [
    lambda x, m, mean: mean(op.SQUARED_DIFFERENCE(m, x)),
    lambda x, m, mean: mean(op.POW(x - m, 2)),
    lambda x, m, mean: op.MAXIMUM(mean(op.MUL(x, x)) - m * m, 0),
    lambda x, m, mean: op.RELU(mean((x - m) * (x + -m)) - op.SQUARE(mean(x - m))),
]
SCALINGS = [
    lambda x, m, v, gamma, beta: (x - m) / op.SQRT(v) * gamma + beta,
    lambda x, m, v, gamma, beta: beta - gamma * (m - x) / op.POW(v, 0.5),
    lambda x, m, v, gamma, beta: x * (s := op.RSQRT(v) * gamma) + (beta - m * s),
    lambda x, m, v, gamma, beta: (x * (s := 1 / op.SQRT(v)) - s * m) * half(gamma) + half(beta),
]


@pytest.mark.parametrize(
    ("average", "variance", "scaling"), list(itertools.product(MEANS, VARIANCES, SCALINGS))
)
def test_every_spelling_is_one_composite(average, variance, scaling):
    x = f32("x", -1, 6, 6)
    m = average(x)
    model = scaling(x, m, variance(x, m, average) + 0.5, weights(6), weights(6, seed=1))
    _, attributes, _ = only_composite(assert_rewrites(LAYER, model, ops=[COMPOSITE]))
    assert attributes["epsilon"] == pytest.approx(0.5)


def test_contract_of_odml_group_norm_and_the_shortest_decomposition():
    name, attributes, node = only_composite(assert_rewrites(LAYER, plain(f32("x", 2, 3, 4))))
    assert (name, node.options["version"]) == ("odml.group_norm", 1)
    epsilon = pytest.approx(EPSILON)
    assert attributes == {"epsilon": epsilon, "num_groups": 1, "sub_type": 1, "channel_axis": 2}
    assert [value.array.tolist() for value in node.inputs[1:]] == [[1] * 4, [0] * 4]
    assert len(node.options["decomposition"]) == 7


@pytest.mark.parametrize(
    ("shape", "axes", "gamma"),
    [
        ((4, 4, 4), [1], (4, 1)),
        ((2, 3, 4), [1, 2], (3, 4)),
        ((2, 2, 2, 2, 3), [4], (3,)),
        ((2, -1), [1], ()),
    ],
)
def test_the_axes_decide_the_name(shape, axes, gamma):
    model = plain(f32("x", *shape), axes) * weights(*gamma, 1)[..., 0]
    name, attributes, _ = only_composite(assert_rewrites(LAYER, model, ops=[COMPOSITE]))
    assert (name, attributes["axes"]) == ("circlepass.layer_norm", axes)


def test_unbiased_variance_goes_into_gamma_and_epsilon():
    x = f32("x", 3, 5)
    d = x - mean(x)
    assert_rewrites(LAYER, d / op.SQRT(op.SUM(d * d, 1, keep_dims=True) / 4 + 0.3), ops=[COMPOSITE])


def test_gamma_that_only_broadcasts_stays_outside():
    assert_rewrites(LAYER, plain(f32("x", 4, 4)) * weights(4, 1), ops=[COMPOSITE, "MUL"])
    assert_rewrites(LAYER, plain(f32("x", 1, 4)) * weights(3, 4), ops=[COMPOSITE, "MUL"])
    assert_rewrites(LAYER, plain(f32("x", 4)) * weights(1, 4), ops=["RESHAPE", COMPOSITE])


def test_intermediate_is_not_taken_for_gamma_at_rank_1():
    x = f32("x", 4)
    assert_rewrites(LAYER, plain(x) * op.EXP(x), ops=[COMPOSITE, "EXP", "MUL"])


def test_intermediates_with_a_second_user_or_that_are_outputs():
    x = f32("x", 3, 4)
    d = x - mean(x)
    bare = d * op.RSQRT(mean(d * d) + EPSILON)
    result = assert_rewrites(LAYER, [bare * weights(4), bare, d])
    assert op_counts(result)[COMPOSITE] == 1 and len(result.main) == 4


def test_fused_activation_follows_the_composite():
    model = op.ADD(plain(f32("x", 3, 4)), weights(4), fused_activation_function="RELU6") * 2
    assert_rewrites(LAYER, model, ops=[COMPOSITE, "RELU6", "MUL"])


def test_wrapping_in_a_permutation_that_is_not_its_own_inverse():
    inner = plain(op.TRANSPOSE(f32("x", 3, 3, 3), [2, 0, 1]), 0)
    model = op.TRANSPOSE(inner, [1, 2, 0]) * weights(3)
    assert only_composite(assert_rewrites(LAYER, model, ops=[COMPOSITE]))[0] == "odml.group_norm"
    assert_rewrites(
        LAYER, op.TRANSPOSE(inner, [2, 0, 1]), ops=["TRANSPOSE", COMPOSITE, "TRANSPOSE"]
    )


def around(x, centre, average=mean, numerator=None):
    spread = average(op.SQUARED_DIFFERENCE(x, centre)) + EPSILON
    return op.SUB(numerator or x, centre) * op.RSQRT(spread)


def over(x, root):
    d = x - mean(x)
    return d / root(mean(d * d))


def without_keep_dims(x):
    return op.MEAN(x, 1)


def clipped_numerator(x):
    d = op.SUB(x, mean(x), fused_activation_function="RELU")
    return d * op.RSQRT(mean(op.SQUARED_DIFFERENCE(x, mean(x))) + EPSILON)


LOOKALIKES = {
    "square input, mean without keep_dims": (lambda x: around(x, op.MEAN(x, 1)), "another axis"),
    "square input, variance without keep_dims": (
        lambda x: around(x, mean(x), without_keep_dims),
        "another axis",
    ),
    "other axes": (lambda x: around(x, mean(x, 0)), "different axes"),
    "mean of another value": (lambda x: around(x, mean(f32("y", 4, 4))), "second input"),
    "not quite the mean": (lambda x: around(x, mean(x) * 0.99), "mean square"),
    "weighted correction": (
        lambda x: around(x, (m := mean(x)), mean, x - m - mean((x - m) * weights(4))),
        "unevenly",
    ),
    "transposed": (lambda x: around(x, mean(x), mean, op.TRANSPOSE(x, [1, 0])), "another axis"),
    "epsilon outside": (lambda x: over(x, lambda v: op.SQRT(v) + EPSILON), "outside the root"),
    "epsilons": (lambda x: over(x, lambda v: op.SQRT(v + abs(weights(4, 1)))), "unevenly"),
    "floor": (lambda x: over(x, lambda v: op.SQRT(op.MAXIMUM(v, 0.5))), "clamped"),
    "activation inside": (clipped_numerator, "RELU"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_resembles_a_layer_norm(name):
    spelling, because = LOOKALIKES[name]
    assert_declines(LAYER, spelling(f32("x", 4, 4)), because)


def test_the_default_pipeline_respells_only_for_a_gain():
    x = f32("x", 3, 8)
    assert LAYER not in rewritten(None, plain(x) * weights(8), validate=False)[1].applied
    m = mean(x)
    s = op.RSQRT(mean(op.SQUARED_DIFFERENCE(x, m)) + EPSILON) * half(weights(8))
    result = assert_rewrites(None, x * s + (half(weights(8, seed=1)) - m * s))
    assert len(result.main) == 11 and op_counts(result)["DEQUANTIZE"] == 2


def keras_norm(x, gamma, beta):
    m = mean(x)
    s = op.RSQRT(op.RELU(mean(op.SQUARE(x)) - m * m) + EPSILON) * gamma
    return as_model(x * s + (beta - m * s))


def test_gamma_along_an_open_axis_is_shortened_for_every_size():
    model = keras_norm(f32("x", 2, 3, 8), weights(8), weights(8, seed=1))
    result, _ = rewritten(None, model, resizable=True)
    assert len(result.main) == 9
    assert_same_resized(model, result, [(2, 3, 1), (5, 1, 8)])
    assert_declines(LAYER, keras_norm(f32("x", 2, -1), weights(8), weights(8)), "stretch")


@pytest.mark.parametrize("beta", [np.zeros(8, np.float32), weights(8), weights(3, 1)])
@pytest.mark.parametrize("gamma", [np.ones(8, np.float32), weights(8), weights(3, 1)])
def test_constants_still_stretch_an_axis_of_size_one(gamma, beta):
    model = keras_norm(f32("x", 2, 3, 8), gamma, beta)
    result, _ = rewritten(None, model, resizable=True, validate=False)
    assert_same_resized(model, result, other_sizes((2, 3, 8)), must_run=False)


def test_rms_norm():
    model = rms(f32("x", -1, 3, 4)) * weights(1, 1, 4) + 1
    name, attributes, node = only_composite(assert_rewrites(RMS, model, ops=[COMPOSITE, "ADD"]))
    assert (name, node.options["version"], list(attributes)) == ("odml.rms_norm", 0, ["epsilon"])
    assert node.input(1).shape == (4,)
    assert only_composite(assert_rewrites(RMS, rms(f32("x", 4, 4), 0)))[0] == "circlepass.rms_norm"


def test_rms_norm_in_circle():
    assert_rewrites(RMS, rms(f32("x", 2, 3, 4)) * weights(4), ops=["RMS_NORM"], format="circle")
    assert_rewrites(
        RMS, rms(f32("x", 3, 4)), ops=["RESHAPE", "RMS_NORM", "RESHAPE"], format="circle"
    )


def test_each_pass_takes_only_its_kind():
    x = f32("x", 2, 3, 4)
    assert_no_match([RMS, INSTANCE, L2], plain(x) * weights(4))
    assert_no_match([LAYER, INSTANCE, L2], rms(x))
    assert_declines(LAYER, plain(x, 1) * weights(4), "instance norm")


@pytest.mark.parametrize(
    ("shape", "axes", "channel"),
    [
        ((4, 4, 4, 4), [1, 2], 3),
        ((4, 4, 4, 4), [2, 3], 1),
        ((1, 4, 4), [2], 1),
        ((-1, 5, 4), [1], 2),
    ],
)
def test_two_instance_norms_that_share_beta(shape, axes, channel):
    along = (4,) + (1,) * (len(shape) - 1 - channel)
    beta = Value.constant(np.zeros(along, np.float32))
    first = plain(f32("x", *shape), axes) * weights(*along) + beta
    result = assert_rewrites(INSTANCE, plain(op.EXP(first), axes) * weights(*along, seed=1) + beta)
    for node in result.main.nodes[::2]:
        assert node.options["name"] == "circlepass.instance_norm"
        assert attributes_of(node)["channel_axis"] == channel
        assert node.input(1).shape == node.input(2).shape == (4,)


def test_an_instance_norm_with_a_clamped_variance_declines():
    x = f32("x", 2, 5, 4)
    d = x - mean(x, 1)
    norm = d * op.RSQRT(op.MAXIMUM(mean(op.SQUARE(d), 1), 0.5))
    assert_declines(INSTANCE, norm * weights(4), "clamped")


def test_l2_norm():
    def model(floor, axis=-1):
        x = f32("x", 4, 4)
        return x * op.RSQRT(op.MAXIMUM(op.SUM(op.SQUARE(x), axis, keep_dims=True), floor))

    assert_rewrites(L2, model(1e-12), ops=["L2_NORMALIZATION"])
    assert_declines(L2, model(1e-3), "epsilon")
    assert_declines(L2, model(1e-12, axis=0), "last axis")


PATTERNS = ("t*_ln_*", "*_layernorm*", "*_encoder.*", "*_encoder_int8*", "dp_net*", "model_2.*")


@pytest.mark.parametrize("path", [each for pattern in PATTERNS for each in corpus(pattern)])
def test_every_layer_norm_of_the_corpus(path):
    result, _ = rewritten(LAYER, path, validate=False)
    assert all(node.op != "MEAN" for node in result.main.nodes)


@pytest.mark.parametrize("path", corpus("*notln*"))
def test_mixed_axes_of_the_corpus(path):
    assert_declines(LAYER, path, "different axes")


@pytest.mark.parametrize(
    "square", [lambda x: op.POW(op.ABS(x), 2), lambda x: op.ABS(x) * op.ABS(x)]
)
def test_length_written_as_a_p_norm(square):
    x = f32("x", 3, 4)
    length = op.POW(op.SUM(square(x), -1, keep_dims=True), 0.5)
    assert_rewrites(L2, x / op.MAXIMUM(length, 1e-6), ops=["L2_NORMALIZATION"])


def test_signed_square_is_no_square():
    x = f32("x", 3, 4)
    assert_declines(RMS, x * op.RSQRT(mean(x * op.ABS(x)) + 9), "ABS is no part")


def test_l2_norm_stays_where_short_vectors_would_change():
    x = f32("x", 3, 4)
    squares = op.SUM(op.SQUARE(x), -1, keep_dims=True)
    assert_declines(L2, x / op.MAXIMUM(op.SQRT(squares), 1e-12), "short vectors")
    assert_declines(L2, x * op.RSQRT(squares + 1e-12), "short vectors")


def test_constants_after_a_norm_are_taken_in_only_if_none_is_lost():
    normal = plain(f32("x", 3, 4))
    assert_rewrites(LAYER, normal + 1 + 1e-9, ops=["STABLEHLO_COMPOSITE", "ADD"])
    assert_declines(LAYER, normal + 12582912 - 12582912, "magnifies")
