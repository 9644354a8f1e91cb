import math

import pytest

from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, i8

PASS = "merge_views"


@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 3, 4), (-1, 3, 4), (-1, -1, 4)])
def test_two_three_cycles_make_the_third(shape):
    x = f32("x", *shape)
    graph = op.TRANSPOSE(op.TRANSPOSE(x, [1, 2, 0]), [1, 2, 0])
    assert_rewrites(PASS, graph, into=op.TRANSPOSE(x, [2, 0, 1]))


def test_chain_of_every_kind_of_link_cancels():
    x = f32("x", 2, 3, 4)
    chain = op.TRANSPOSE(op.PACK(op.TRANSPOSE(x, [2, 0, 1]), axis=1), [1, 2, 3, 0])
    chain = op.SUM(op.EXPAND_DIMS(op.GATHER(chain, 0, axis=0), 2), [2])
    assert_rewrites(PASS, op.TANH(chain), into=op.TANH(x))


def test_long_chain_cancels():
    x = chain = f32("x", 2, 3, 4)
    for _ in range(60):
        chain = op.TRANSPOSE(chain, [1, 2, 0])
    assert_rewrites(PASS, op.TANH(chain), into=op.TANH(x))


def test_transpose_of_unit_axes_becomes_a_reshape_with_its_scale():
    x = i8("x", 1, 6, 1, 2, zero_point=4)
    assert_rewrites(PASS, op.TRANSPOSE(x, [2, 0, 1, 3]), into=op.RESHAPE(x, [1, 1, 6, 2]))


@pytest.mark.parametrize("batch", [1, 2, -1])
def test_channel_shuffle_needs_no_rank_five(batch):
    grouped = op.RESHAPE(f32("x", batch, 4, 5, 6), [batch, 4, 5, 2, 3])
    graph = op.RESHAPE(op.TRANSPOSE(grouped, [0, 1, 2, 4, 3]), [batch, 4, 5, 6])
    result = assert_rewrites(PASS, graph, ops=["RESHAPE", "TRANSPOSE", "RESHAPE"])
    assert max(value.type.rank for value in result.main.values()) == 4
    # TFLite Micro takes an open dimension for 1, which must then give the size of one sample.
    assert {abs(math.prod(node.output.shape)) for node in result.main.nodes} == {abs(batch) * 120}


def test_shared_link_goes_once_all_its_users_skip_it():
    shared = op.TRANSPOSE(f32("x", 2, 3, 4), [1, 2, 0])
    users = [op.TRANSPOSE(shared, order) for order in ([1, 2, 0], [0, 2, 1])]
    assert_rewrites(PASS, users, ops=["TRANSPOSE", "TRANSPOSE"])


def test_same_shape_with_permuted_data_is_no_identity():
    x = f32("x", 2, 3)
    graph = op.TRANSPOSE(op.RESHAPE(op.TRANSPOSE(x, [1, 0]), [2, 3]), [1, 0])
    assert_declines(PASS, op.TANH(graph), "shorter")


def test_a_veto_keeps_its_reason():
    shared = op.SIN(f32("x", 4, 4)) * 3
    copied = op.TRANSPOSE(op.TRANSPOSE(op.RESHAPE(shared, [2, 8]), [1, 0]), [1, 0])
    assert_declines(PASS, [op.CUMSUM(copied * f32("y", 8), 1), op.COS(shared)], "overwrite")
