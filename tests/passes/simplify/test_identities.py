import numpy as np
import pytest

from circlepass.rewrite import op
from tests.support import assert_declines, assert_no_match, assert_rewrites, f32, i8, scaled

X = f32("x", 1, 3, 3, 3)
POOL = {"filter_width": 1, "filter_height": 1}

IDENTITIES = {
    "reshape": op.RESHAPE(X, [1, 3, -1, 3]),
    "transpose": op.TRANSPOSE(X, [0, 1, 2, 3]),
    "slice": op.SLICE(X, [0] * 4, [1, -1, 3, 3]),
    "strided": op.STRIDED_SLICE(X, [0, 2], [1, 9], [1, 1], begin_mask=2),
    "pad": op.PAD(X, [[0, 0]] * 4),
    "tile": op.TILE(X, [1] * 4),
    "broadcast": op.BROADCAST_TO(X, [1, 3, 3, 3]),
    "gather": op.GATHER(X, [0, 1, 2], axis=2),
    "mean": op.MEAN(X, [0], keep_dims=True),
    "pool": op.MAX_POOL_2D(X, **POOL),
    "resize": op.RESIZE_BILINEAR(X, [3, 3]),
    "concatenation": op.CONCATENATION(X, axis=1),
    "split": op.SPLIT(1, X, num_splits=1),
    "add": op.ADD(np.zeros(3), X),
    "mul": op.MUL(X, 1),
    "select": op.SELECT_V2(np.array(False), 2.0, X),
    "cast": op.CAST(X, out_data_type="FLOAT32"),
    "wider and back": op.CAST(op.CAST(X, out_data_type="FLOAT64"), out_data_type="FLOAT32"),
    "neg": op.NEG(op.NEG(X)),
}
# Each keeps the shape, or nearly the form, of an identity.
LOOKALIKES = {
    "transpose": op.TRANSPOSE(X, [0, 2, 3, 1]),
    "reversing slice": op.STRIDED_SLICE(X, [0, 0], [0, 0], [1, -1], begin_mask=3, end_mask=3),
    "gather": op.GATHER(X, [0, 2, 1], axis=2),
    "pool": op.MAX_POOL_2D(X, **POOL, stride_w=2),
    "zero minus": op.SUB(0, X),
    "one over": op.DIV(1, X),
    "widening add": op.ADD(X, np.zeros((2, 1, 1, 1))),
    "higher rank": op.MUL(X, np.ones((1,) * 5)),
    "narrower and back": op.CAST(op.CAST(X, out_data_type="INT32"), out_data_type="FLOAT32"),
    "tighter activation": op.RELU6(op.RELU(X)),
    "open dimension": op.SLICE(f32("x", -1, 3), [0, 0], [1, 3]),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_identity_goes(name):
    assert_rewrites("remove_identities", op.TANH(IDENTITIES[name]), into=op.TANH(X))


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_stays(name):
    assert_no_match("remove_identities", op.TANH(LOOKALIKES[name]))


def test_fused_activation_outlives_its_operator():
    graph = op.ADD(X, 0, fused_activation_function="RELU6")
    assert_rewrites("remove_identities", graph, into=op.RELU6(X))


def test_activation_that_is_already_met_goes():
    clipped = op.MUL(X, X, fused_activation_function="RELU6")
    assert_rewrites("remove_identities", op.RELU(clipped), into=clipped)


def test_identity_that_rescales_stays():
    graph = scaled(op.MEAN(i8("x", 1, 3), [0], keep_dims=True), 0.2)
    assert_declines("remove_identities", scaled(op.RELU(graph), 0.2), "quantisation")


def test_reshape_to_its_own_open_shape_goes():
    x, y = f32("x", -1, -1, 4), f32("y", -1, -1, 4)

    def shaped_like(other):
        return op.TANH(op.RESHAPE(op.EXP(x), op.SHAPE(other)).typed(x.type))

    assert_rewrites("remove_identities", shaped_like(x), ops=["EXP", "TANH"])
    assert_no_match("remove_identities", shaped_like(y))


def test_zero_that_is_added_to_clear_a_sign_stays():
    assert_declines("remove_identities", op.ATAN2(op.NEG(X) + 0, X), "sign of a zero")
