import pytest

from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, model_of, weights

PASS = "absorb_views"


def dense(x, **options):
    return op.FULLY_CONNECTED(
        x, weights(5, 4), weights(5), fused_activation_function="RELU", **options
    )


@pytest.mark.parametrize("batch", [2, -1])
def test_reshapes_around_a_product_become_keep_num_dims(batch):
    x = f32("x", batch, 3, 4)
    graph = op.RESHAPE(dense(op.RESHAPE(x, [-1, 4])), [batch, 3, 5])
    assert_rewrites(PASS, graph, into=dense(x, keep_num_dims=True))


def test_circle_keeps_the_reshape_that_onert_needs():
    graph = op.RESHAPE(dense(f32("x", 2, 3, 4)), [2, 3, 5])
    assert_declines(PASS, model_of(graph, format="circle"), "gives that shape")


def test_reshape_before_goes_where_one_follows_anyway():
    rows = dense(op.RESHAPE(f32("x", 1, 6, 4), [6, 1, 4]), keep_num_dims=True)
    assert_rewrites(PASS, op.RESHAPE(rows, [3, 10]), ops=["FULLY_CONNECTED", "RESHAPE"])


def test_reshape_that_sets_the_leading_axes_stays():
    graph = dense(op.RESHAPE(f32("x", 6, 4), [2, 3, 4]), keep_num_dims=True)
    assert_declines(PASS, graph, "keeps the axes")


def test_keys_keep_their_last_axis():
    q, k = f32("q", 3, 3, 3, 3), f32("k", 3, 3, 3, 3)
    expected = op.BATCH_MATMUL(q, op.TRANSPOSE(k, [0, 2, 1, 3]), adj_y=True)
    assert_rewrites(PASS, op.BATCH_MATMUL(q, op.TRANSPOSE(k, [0, 2, 3, 1])), into=expected)


def tensordot(x, axes):
    shape = op.CONCATENATION(op.GATHER(op.SHAPE(x), axes, axis=0), [5], axis=0)
    return op.RESHAPE(dense(op.RESHAPE(x, [-1, 4])), shape).typed(x.type.with_shape([-1, -1, 5]))


def test_reshape_that_restores_two_open_sizes_becomes_keep_num_dims():
    x = f32("x", -1, -1, 4)
    assert_rewrites(PASS, tensordot(x, [0, 1]), into=dense(x, keep_num_dims=True))
    assert assert_rewrites(PASS, tensordot(x, [1, 0])).main.nodes[-1].op == "RESHAPE"
