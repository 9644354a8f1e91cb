from circlepass.formats import model_bytes
from circlepass.ir import TensorType
from circlepass.rewrite import op
from tests.support import (
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i8,
    model_of,
    scaled,
    weights,
)

CSE = "common_subexpression_elimination"
X, Y = f32("x", 2, 3), f32("y", 2, 3)


def test_equal_chains_merge_through_equal_constants():
    graph = op.TANH(op.MUL(X, weights(3))) - op.TANH(op.MUL(weights(3), X))
    assert_rewrites(CSE, graph, ops=["MUL", "TANH", "SUB"])


def test_operand_order_options_and_scales_tell_operators_apart():
    assert_no_match(CSE, op.SUB(X, Y) * op.SUB(Y, X))
    assert_no_match(CSE, op.ADD(X, Y) * op.ADD(X, Y, fused_activation_function="RELU"))
    x = i8("x", 3)
    assert_no_match(CSE, scaled(scaled(op.RELU(x), 0.1) + scaled(op.RELU(x), 0.2), 0.3))


def test_random_numbers_are_drawn_twice():
    first, second = (op.RANDOM_UNIFORM([3]).typed(TensorType("FLOAT32", (3,))) for _ in "ab")
    assert_no_match(CSE, first - second)


def test_two_outputs_keep_two_tensors():
    assert_declines(CSE, [op.TANH(X), op.TANH(X)], "output")


def test_equal_constants_are_stored_once_whatever_their_shape():
    x, large = f32("x", 20, 20), weights(20, 20)
    model = model_of(op.MUL(x, large) + large - large.reshape(1, 20, 20))
    result = assert_rewrites("remove_duplicate_const", model)
    assert len(model_bytes(model)) - len(model_bytes(result)) >= 2 * large.nbytes


def test_constants_that_differ_only_in_the_middle_stay_apart():
    other = weights(20, 20)
    other[10, 10] += 1
    assert_no_match("remove_duplicate_const", op.MUL(f32("x", 20), weights(20, 20)) + other)


def test_an_operator_that_is_not_understood_keeps_its_constant():
    model = model_of(op.MUL(f32("x", 20), weights(20)) + weights(20))
    model.main.nodes[1].pinned = True
    assert_declines("remove_duplicate_const", model, "says more about ADD")
