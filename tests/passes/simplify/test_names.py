from circlepass.rewrite import op
from tests.support import assert_declines, assert_no_match, assert_rewrites, f32


def test_inner_names_shorten_and_clash_with_no_public_one():
    result = assert_rewrites("shorten_names", op.NEG(op.TANH(f32("t0", 3))))
    assert [value.name for value in result.main.values()] == ["t0", "t1", "out0"]


def test_public_names_stay():
    assert_no_match("shorten_names", op.TANH(f32("a_long_name", 3)))


def test_a_variable_keeps_its_name():
    state = f32("a_long_name", 3)
    state.is_variable = True
    assert_declines("shorten_names", op.ADD(f32("x", 3), state), "by name")
