from circlepass.rewrite import op
from tests.support import assert_declines, assert_no_match, assert_rewrites, f32

X, COLUMN = f32("x", 3, 3), f32("y", 3, 1)


def test_arithmetic_broadcasts_by_itself():
    for spread in (op.BROADCAST_TO(COLUMN, [3, 3]), op.TILE(COLUMN, [1, 3])):
        graph = op.SUB(spread, X, fused_activation_function="RELU")
        expected = op.SUB(COLUMN, X, fused_activation_function="RELU")
        assert_rewrites("remove_broadcasts", graph, into=expected)
    assert_rewrites("remove_broadcasts", op.MAXIMUM(X, op.FILL([3, 3], f32("y"))), ops=["MAXIMUM"])


def test_broadcast_that_gives_the_shape_or_repeats_rows_stays():
    assert_declines("remove_broadcasts", op.BROADCAST_TO(COLUMN, [2, 3, 3]) * X, "shape")
    assert_declines("remove_broadcasts", op.TILE(COLUMN, [2, 1]) * f32("x", 6, 3), "rows")


def test_negation_turns_add_into_sub_and_back():
    assert_rewrites("remove_negations", op.NEG(COLUMN) + X, into=op.SUB(X, COLUMN))
    assert_rewrites("remove_negations", X - op.NEG(COLUMN), into=op.ADD(X, COLUMN))


def test_negated_minuend_stays():
    assert_no_match("remove_negations", op.NEG(COLUMN) - X)


def test_negation_with_another_user_stays():
    negated = op.NEG(COLUMN)
    assert_declines("remove_negations", [X - negated, negated], "another user")
