from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, i8


def arg_max(x, axis):
    return op.ARG_MAX(x, axis, output_type="INT32")


def test_the_batch_joins_the_next_axis():
    into = op.RESHAPE(arg_max(op.RESHAPE(i8("x", 2, 3, 4, 5), [6, 4, 5]), 2), [2, 3, 4])
    assert_rewrites("flatten_arg_max", arg_max(i8("x", 2, 3, 4, 5), -1), into=into)


def test_other_forms_stay():
    assert_declines("flatten_arg_max", arg_max(i8("x", 2, 3, 4, 5), 1), "last axis")
    assert_declines("flatten_arg_max", arg_max(i8("x", 2, 3, 5), 2), "three axes")


def test_an_int64_result_is_cast():
    wide = op.ARG_MIN(i8("x", 4, 5), 1, output_type="INT64")
    assert_rewrites("narrow_arg_max", wide, ops=["ARG_MIN", "CAST"])
    assert_declines("narrow_arg_max", arg_max(i8("x", 4, 5), 1), "not int64")
