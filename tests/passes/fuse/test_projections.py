import pytest

from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, op_counts, weights

PASS = "fuse_attention_scale"


def heads(axis, batch=1):
    packed = op.FULLY_CONNECTED(
        f32("x", batch, 6, 4), weights(24, 4), weights(24), keep_num_dims=True
    )
    moved = op.TRANSPOSE(op.RESHAPE(packed, [batch, 6, 6, 4]), [0, 2, 1, 3])
    return op.SPLIT(axis, moved, num_splits=3).results()


@pytest.mark.parametrize("batch", [1, -1])
def test_scales_on_queries_keys_and_scores_go_into_their_rows(batch):
    q, k, v = heads(1, batch)
    scores = op.BATCH_MATMUL(q * 0.5, k * -3, adj_y=True) * 0.25
    assert "MUL" not in op_counts(assert_rewrites(PASS, op.BATCH_MATMUL(op.SOFTMAX(scores), v)))


def test_rows_that_reach_another_part_stay():
    first, second, _ = heads(2)
    assert_declines(PASS, first * 0.5 + second, "other users")


def test_part_with_a_second_user_stays():
    q, _, _ = heads(1)
    assert_declines(PASS, q * 0.5 + q, "alone")


def test_parts_that_are_whole_units_only_at_batch_one():
    packed = op.FULLY_CONNECTED(f32("x", -1, 4), weights(12, 4), None)
    first, *others = op.SPLIT(0, op.RESHAPE(packed, [3, -1]), num_splits=3).results()
    assert_declines(PASS, [first * 0.5, *others], "other users")


def test_parts_of_units_behind_several_open_sizes():
    packed = op.FULLY_CONNECTED(f32("x", -1, -1, 4), weights(12, 4), None, keep_num_dims=True)
    first, second = op.SPLIT_V(packed, [4, 8], 2, num_splits=2).results()
    inner, other = op.SPLIT(1, op.TRANSPOSE(second, [0, 2, 1]), num_splits=2).results()
    assert "MUL" not in op_counts(assert_rewrites(PASS, [first, inner, other * 0.5]))
