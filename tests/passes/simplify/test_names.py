from circlepass.rewrite import op
from tests.support import assert_no_match, assert_rewrites, f32


def test_inner_names_shorten_and_clash_with_no_public_one():
    result = assert_rewrites("shorten_names", op.NEG(op.TANH(f32("t0", 3))))
    assert [value.name for value in result.main.values()] == ["t0", "t1", "out0"]


def test_public_names_stay():
    assert_no_match("shorten_names", op.TANH(f32("a_long_name", 3)))
