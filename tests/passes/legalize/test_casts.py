import pytest

from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, tensor


def cast(source, result):
    return op.CAST(tensor(source, "x", 2, 3), out_data_type=result)


def test_small_integers_go_by_way_of_int32():
    into = op.CAST(cast("UINT8", "INT32"), out_data_type="FLOAT32")
    assert_rewrites("decompose_cast", cast("UINT8", "FLOAT32"), into=into)


@pytest.mark.parametrize("source", ["FLOAT32", "INT32"])
def test_a_cast_to_bool_is_a_comparison(source):
    assert_rewrites("decompose_cast", cast(source, "BOOL"), ops=["NOT_EQUAL"])


def test_other_casts_stay():
    assert_declines("decompose_cast", cast("INT64", "FLOAT32"), "does not hold")
    assert_declines("decompose_cast", cast("UINT8", "INT32"), "one step")
