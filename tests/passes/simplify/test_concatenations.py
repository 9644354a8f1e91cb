from functools import reduce

from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, rewritten

PASS = "merge_concatenations"
X, Y, Z = (f32(name, 2, 2, 2) for name in "xyz")


def join(*parts, axis=1):
    return op.CONCATENATION(*parts, axis=axis)


def test_nested_concatenations_merge():
    assert_rewrites(PASS, join(X, join(Y, Z, axis=-2)), into=join(X, Y, Z))


def test_other_axis_or_second_user_stays():
    assert_declines(PASS, join(join(X, Y, axis=0), join(Y, Z, axis=0)), "no input is")
    inner = join(Y, Z)
    assert_declines(PASS, [join(X, inner), inner], "no input is")


def test_default_pipeline_stays_within_what_runtimes_take():
    result, _ = rewritten(None, reduce(join, [f32(f"x{i}", 2, 2) for i in range(14)]))
    assert max(len(node.inputs) for node in result.main.nodes) == 5


def test_split_and_concatenation_cancel_both_ways():
    parts = op.SPLIT(1, X, num_splits=2).results()
    assert_rewrites(PASS, join(Y, *parts), into=join(Y, X))
    first, second = op.SPLIT(1, join(X, Y), num_splits=2).results()
    assert_rewrites(PASS, second - first, into=op.SUB(Y, X))


def test_parts_in_another_order_or_on_another_axis_stay():
    first, second = op.SPLIT(1, X, num_splits=2).results()
    assert_declines(PASS, op.TANH(join(second, first)), "no input is")
    assert_declines(PASS, op.TANH(join(first, second, axis=0)), "no input is")
    assert_declines(
        PASS, op.TANH(join(*op.UNPACK(X, axis=1, num=2).results(), axis=0)), "no input is"
    )


def test_unpack_then_pack_is_a_transpose():
    parts = op.UNPACK(X, axis=0, num=2).results()
    assert_rewrites(PASS, op.PACK(*parts, axis=2), into=op.TRANSPOSE(X, [1, 2, 0]))
    assert_rewrites(PASS, op.TANH(op.PACK(*parts, axis=0)), into=op.TANH(X))


def test_one_part_is_taken_straight_from_before_the_pack():
    assert_rewrites(PASS, op.GATHER(op.PACK(X, Y, axis=1), 1, axis=1) - X, into=op.SUB(Y, X))
