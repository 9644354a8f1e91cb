"""The checks that the engine makes for every rule."""

import numpy as np
import pytest

from circlepass.errors import InternalError, ModelError, PluginError
from circlepass.ir import Value
from circlepass.rewrite import (
    Declined,
    build_graph,
    const,
    graph_pass,
    narrow,
    op,
    optional,
    require,
    rule,
)
from tests.support import (
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i8,
    i32,
    interface,
    model_of,
    op_counts,
    rewritten,
    scaled,
    weights,
)


@rule(lambda x: op.NEG(op.NEG(x)))
def double_negation(x):
    return x


@rule(lambda x, y: x + op.NEG(y))
def subtract(x, y):
    return op.SUB(x, y)


@rule(lambda x: x * x)
def square(x):
    return op.SQUARE(x)


@rule(lambda x: x * 1)
def times_one(x):
    return x


def test_commutative_operators_match_both_ways():
    x, y = f32("x", 3), f32("y", 3)
    assert_rewrites(subtract, op.ADD(op.NEG(y), x), into=op.SUB(x, y))


def test_a_variable_used_twice_is_one_value():
    x, y = f32("x", 3), f32("y", 3)
    assert_rewrites(square, op.MUL(x, x), into=op.SQUARE(x))
    assert_no_match(square, op.MUL(x, y))


def test_the_matcher_backtracks_past_a_declined_alternative():
    @rule(lambda x, c: op.MAXIMUM(x, c))
    def relu(x, c):
        require(c.array is not None and not c.array.any(), "not zero")
        return op.RELU(x)

    assert_rewrites(relu, op.MAXIMUM(0.0, f32("x", 3)), ops=["RELU"])


def test_const_optional_and_option_variables():
    @rule(lambda x, w, b, keep: op.FULLY_CONNECTED(x, const(w), optional(b), keep_num_dims=keep))
    def add_bias(x, w, b, keep):
        require(b is None, "it has one")
        return op.FULLY_CONNECTED(x, w, np.zeros(w.shape[0]), keep_num_dims=keep)

    x = f32("x", 2, 5, 3)
    halves = op.DEQUANTIZE(weights(4, 3).astype(np.float16))
    result = assert_rewrites(add_bias, op.FULLY_CONNECTED(x, halves, keep_num_dims=True))
    assert result.main.nodes[-1].options["keep_num_dims"]
    assert_no_match(add_bias, op.FULLY_CONNECTED(x, f32("w", 4, 3)))


def test_unnamed_fused_activation_declines():
    graph = op.ADD(f32("x", 3), op.NEG(f32("y", 3)), fused_activation_function="RELU")
    assert_declines(subtract, graph, "fused RELU")


@pytest.mark.parametrize("second_use", [lambda inner: inner, op.TANH])
def test_inner_value_with_another_user_declines(second_use):
    inner = op.NEG(f32("y", 3))
    assert_declines(subtract, [f32("x", 3) + inner, second_use(inner)], "another user")


def test_quantised_operators_decline():
    x = i8("x", 3)
    assert_declines(square, scaled(op.MUL(x, x), 0.1), "quantised")


def test_variables_decline():
    state = f32("state", 3)
    state.is_variable = True
    assert_declines(subtract, op.ADD(state, op.NEG(f32("y", 3))), "variable")


def test_a_replacement_of_another_type_declines():
    assert_rewrites(times_one, op.TANH(op.MUL(f32("x", 2, 3), np.ones(3))), ops=["TANH"])
    assert_declines(times_one, op.TANH(op.MUL(f32("x", 3), np.ones((2, 3)))), "would be")


def test_an_output_never_becomes_an_input():
    model = model_of(op.NEG(op.NEG(f32("x", 2, 3))))
    result = assert_rewrites(double_negation, model, ops=["RESHAPE"])
    assert interface(result) == interface(model)


def test_two_outputs_never_become_one_tensor():
    inner = op.TANH(f32("x", -1, -1))
    model = model_of(inner, op.NEG(op.NEG(op.NEG(op.NEG(inner)))))
    result, _ = rewritten(double_negation, model)
    assert interface(result) == interface(model)


def test_only_what_the_rewrite_left_dead_goes():
    model = model_of(op.TANH(op.NEG(op.NEG(f32("x", 3)))), op.ABS(f32("y", 3)))
    model.main.set_outputs(model.main.outputs[:1])
    assert op_counts(assert_rewrites(double_negation, model)) == {"TANH": 1, "ABS": 1}


def test_rules_work_inside_subgraphs():
    i, x, j, y = i32("i"), f32("x", 3), i32("j"), f32("y", 3)
    cond = build_graph([i, x], [op.LESS(i, 3)])
    body = build_graph([j, y], [op.ADD(j, 1), op.TANH(op.NEG(op.NEG(y)))])
    loop = op.WHILE(0, f32("start", 3), cond=cond, body=body)
    assert op_counts(assert_rewrites(double_negation, loop[1]))["NEG"] == 0


def test_rules_that_undo_each_other_are_named():
    @rule(lambda x: op.SQUARE(x))
    def multiply(x):
        return op.MUL(x, x)

    with pytest.raises(PluginError, match="undoing each other") as caught:
        rewritten([square, multiply], op.SQUARE(f32("x", 3)), stages=[[square, multiply]])
    assert "square" in str(caught.value) and "multiply" in str(caught.value)


def test_a_rule_that_raises_is_named():
    @rule(lambda x: op.NEG(x))
    def broken(x):
        return x.no_such_thing

    with pytest.raises(PluginError, match="in the rule broken: AttributeError"):
        rewritten(broken, op.NEG(f32("x", 3)))


def test_a_guard_vetoes_without_a_trace():
    def refuse(rewrite):
        raise Declined(f"no {rewrite.added[0].op}")

    graph = op.ADD(f32("x", 3), op.NEG(f32("y", 3)))
    picky = narrow("picky", "", subtract, guard=refuse)
    assert_declines(picky, graph, "no SUB")
    assert not rewritten(picky, graph)[0].edited


def test_new_nodes_come_before_their_earliest_user():
    @graph_pass()
    def split_siblings(graph, ctx):
        slices = [node for node in graph.nodes if node.op == "SLICE"]
        if slices:
            parts = op.SPLIT(0, slices[0].input(0), num_splits=2)
            ctx.replace(
                slices[-1], {n.output: parts[int(n.input(1).array[0]) // 2] for n in slices}
            )

    x = f32("x", 4)
    graph = op.TANH(op.SLICE(x, [2], [2])) - op.SLICE(x, [0], [2])
    assert_rewrites(split_siblings, graph, ops=["SPLIT", "TANH", "SUB"])


def test_a_constant_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        Value.constant(weights(3)).array[0] = 1


def test_deep_terms_need_no_recursion():
    term = f32("x", 3)
    for _ in range(4000):
        term = op.NEG(term)
    assert_rewrites(double_negation, op.TANH(term), ops=["TANH"])


def test_a_misspelt_operator_or_option_gets_the_nearest():
    with pytest.raises(AttributeError, match="RESHAPE"):
        op.RESHAP(1)
    with pytest.raises(InternalError, match="keep_dims"):
        model_of(op.MEAN(f32("x", 3), [0], keepdims=True))


def test_a_rule_that_trips_over_a_damaged_operator_blames_the_file():
    @rule(lambda x, order: op.TRANSPOSE(x, order))
    def trusting(x, order):
        return op.RESHAPE(x, [x.shape[axis] for axis in order.array])

    x = f32("x", 1, 3)
    with pytest.raises(ModelError, match=r"damaged.*TRANSPOSE"):
        rewritten(trusting, op.TRANSPOSE(x, [0, 7]).typed(x.type))


def test_a_list_in_a_pattern_matches_a_stored_vector():
    @rule(lambda x: op.SQUEEZE(x, squeeze_dims=[0]))
    def as_reshape(x, out):
        return op.RESHAPE(x, list(out.shape))

    assert_rewrites(as_reshape, op.SQUEEZE(f32("x", 1, 3), squeeze_dims=[0]), ops=["RESHAPE"])
