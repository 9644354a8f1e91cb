from circlepass.formats import model_bytes
from circlepass.ir import TensorType
from circlepass.rewrite import build_graph, op
from tests.support import (
    assert_declines,
    assert_no_match,
    assert_rewrites,
    f32,
    i32,
    model_of,
    op_counts,
    reloaded,
    weights,
)

X = f32("x", 3)


def without_last_output(*outputs):
    model = model_of(*outputs)
    model.main.set_outputs(model.main.outputs[:-1])
    return reloaded(model)


def loop(step):
    def variables():
        return i32("count"), f32("a", 3), f32("b", 3)

    count, a, b = variables()
    body = build_graph([count, a, b], [op.ADD(count, 1), *step(a, b)])
    count, a, b = variables()
    return op.WHILE(
        0, X, op.NEG(X), cond=build_graph([count, a, b], [op.LESS(count, 3)]), body=body
    )


def test_unread_operators_go_with_their_weights():
    model = without_last_output(op.TANH(X), op.NEG(op.MUL(X, weights(500, 3))))
    result = assert_rewrites("remove_dead_code", model, ops=["TANH"])
    assert len(model_bytes(result)) < 1000


def test_operator_with_effects_stays():
    drawn = op.RANDOM_UNIFORM([3]).typed(TensorType("FLOAT32", (3,)))
    assert_declines("remove_dead_code", without_last_output(op.TANH(X), drawn), "effects")


def test_loop_variable_that_only_feeds_itself_goes():
    result = assert_rewrites("remove_dead_code", loop(lambda a, b: (op.TANH(a), op.MUL(a, b)))[1])
    assert op_counts(result) == {"WHILE": 1, "LESS": 1, "ADD": 1, "TANH": 1}


def test_loop_variable_that_feeds_a_live_one_stays():
    assert_no_match("remove_dead_code", loop(lambda a, b: (op.MUL(a, b), op.TANH(b)))[1])


def test_subgraph_that_nothing_calls_goes():
    model, inner = model_of(op.TANH(X)), f32("inner", 3)
    model.entries.append(build_graph([inner], [op.NEG(inner)], "orphan"))
    model.edits += 1
    assert op_counts(assert_rewrites("remove_dead_code", reloaded(model))) == {"TANH": 1}
