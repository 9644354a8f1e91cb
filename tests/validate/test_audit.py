"""Right rewrites pass alone, and the report says exactly which were covered."""

import numpy as np
import pytest

from circlepass.errors import NotValidatedError, OutputsDifferError
from circlepass.ir import Value
from circlepass.rewrite import graph_pass, op, require, rule
from circlepass.validate import traits
from tests.support import corpus, f32, model_of, rewritten, tensor, weights
from tests.validate.subjects import dense, double_negation, vendor, verdict, wrong_tanh


def twice(x):
    return op.NEG(op.NEG(x))


def test_a_model_with_a_vendor_operator_is_validated_rewrite_by_rewrite():
    subject = op.ABS(twice(vendor(op.SIN(twice(f32("x", 2, 3))))))
    found = rewritten(double_negation, subject, strict=True)[1].validation
    assert str(found).startswith("validated rewrite by rewrite: the original does not run")
    assert "custom operator vendor" in found.reason
    assert (found.coverage.checked, found.coverage.cases) == ({"double_negation": 2}, 1)


def test_other_weights_make_another_case():
    x = f32("x", 2, 8)
    layers = [op.RELU(dense(x, 8, seed)) for seed in (0, 0, 1)]
    coverage = verdict("fuse_activation", list(map(vendor, layers))).coverage
    assert (coverage.checked.total(), coverage.cases) == (3, 2)


def test_a_model_that_no_pass_changed_passes_strict():
    found = rewritten(double_negation, vendor(f32("x", 3)), strict=True)[1].validation
    assert str(found).startswith("validated rewrite by rewrite: no pass changed it")


def test_a_model_that_is_too_big_is_never_run_whole(monkeypatch):
    monkeypatch.setattr(traits, "memory_bytes", lambda: 100)
    subject = op.TANH(twice(dense(f32("x", 2, 8), 8)))
    found = verdict(double_negation, subject)
    assert found.equal and found.by_rewrite and "too big" in found.reason and not found.outputs
    assert verdict(wrong_tanh, subject).fault


def test_where_only_the_original_cannot_run_the_result_is_run():
    @graph_pass()
    def resolve(graph, ctx):
        for node in graph.nodes:
            if node.op == "CUSTOM":
                ctx.replace(node, {node.output: op.ABS(node.input(0))}, erase=[node])

    subject = model_of(op.SIN(twice(vendor(f32("x", 3)))))
    found = verdict(resolve, subject)
    assert found.status == "not validated" and "the result runs" in found.reason
    found = verdict([resolve, double_negation], subject)
    assert found.status == "partly validated"
    assert "1 of 2 rewrites checked alone, but not resolve" in str(found)
    with pytest.raises(NotValidatedError):
        rewritten([resolve, double_negation], subject, strict=True)


def test_a_direct_edit_is_not_covered_even_beside_a_rewrite():
    @graph_pass()
    def mixed(graph, ctx):
        first, second, *_ = graph.nodes
        if first.op == "ADD":
            ctx.edit.set_data(graph, second.input(1), Value.constant(np.float32(3)).data)
            ctx.replace(first, {first.output: op.SUB(first.input(0), -1.0)})

    found = verdict(mixed, vendor((op.ADD(f32("x", 3), 1.0)) * 2.0))
    assert found.status == "partly validated"
    assert found.coverage.unchecked == {("mixed", "it changes a constant"): 1}


def test_bookkeeping_is_covered():
    x = f32("x", 3)
    model = model_of(vendor(op.MUL(op.ADD(x, weights(3)), weights(3))), op.SIN(x))
    model.main.set_outputs(model.main.outputs[:1])
    found = verdict(["remove_dead_code", "remove_duplicate_const"], model)
    assert found.equal and set(found.coverage.checked) == {
        "remove_dead_code",
        "remove_duplicate_const",
    }


def test_a_rule_may_rely_on_what_feeds_its_match():
    @rule(lambda x: op.RELU(x))
    def drop_relu(x):
        require(x.made_by("ABS") is not None, "it may be negative")
        return x

    assert verdict(drop_relu, vendor(op.RELU(op.ABS(f32("x", 8))))).equal


def test_an_inner_value_with_another_user_is_part_of_the_region():
    @rule(lambda x: op.NEG(op.NEG(x)), shared=True)
    def shared_negation(x):
        return x

    once = op.NEG(vendor(f32("x", 8)))
    assert verdict(shared_negation, [op.SIN(op.NEG(once)), op.COS(once)]).equal


def test_shape_operands_are_real():
    @rule(lambda x, shape: op.RESHAPE(op.ABS(x), shape))
    def sink(x, shape, out):
        return op.ABS(op.RESHAPE(x, shape).typed(out.type))

    x = vendor(f32("x", -1, 6))
    shape = op.CONCATENATION(op.SLICE(op.SHAPE(x), [0], [1]), [2, 3], axis=0)
    assert verdict(sink, op.RESHAPE(op.ABS(x), shape).typed(f32("", -1, 2, 3).type)).equal


def test_a_tensor_of_unknown_rank_may_be_a_scalar():
    unranked = tensor("INT32", "").type._replace(ranked=False)
    n = op.CUSTOM(f32("x", 3), custom_code="vendor").typed(unranked)
    pairs = [op.PACK(n, 1, axis=0).typed(tensor("INT32", "", 2).type) for _ in range(2)]
    assert verdict("common_subexpression_elimination", op.ADD(*pairs)).coverage.cases == 1


def test_a_pass_that_does_not_repeat_itself_is_not_called_covered():
    turns = iter([True])

    @rule(lambda x: op.NEG(op.NEG(x)))
    def once(x):
        require(next(turns, False), "it has had its turn")
        return x

    found = verdict(once, op.LOG(op.ABS(twice(f32("x", 3))) * -1.0))
    assert found.status == "not validated" and "a second run" in str(found)


@pytest.mark.parametrize(
    "path", [*corpus("*edgetpu*"), *corpus("planestrike*"), *corpus("dummy_sp_text*")]
)
def test_public_models_that_cannot_run_pass_strict(path):
    found = rewritten(None, path, strict=True)[1].validation
    assert found.equal and "the original does not run" in found.reason


def test_clamp_that_ordinary_inputs_do_not_reach_is_checked():
    @rule(lambda x: op.RELU6(x))
    def unclamp(x):
        return op.RELU(x)

    with pytest.raises(OutputsDifferError, match="unclamp is at fault"):
        rewritten(unclamp, op.SIN(op.RELU6(f32("x", 4, 16))) + f32("y", 4, 16))


def test_side_of_a_threshold_that_is_never_taken_is_checked():
    x = f32("x", 4, 16)
    with pytest.raises(OutputsDifferError, match="wrong_tanh is at fault"):
        rewritten(wrong_tanh, op.SELECT_V2(op.GREATER(x, 20), op.TANH(x), op.SIN(x)))


def test_constant_that_is_given_another_shape_is_not_called_checked():
    @graph_pass()
    def turn_constants(graph, ctx):
        for value in graph.values():
            if value.is_constant and value.shape == (3, 1):
                ctx.edit.retype(graph, value, value.type.with_shape((1, 3)))

    subject = vendor(op.MUL(f32("x", 3, 3), weights(3, 1)))
    assert "it retypes a tensor" in str(verdict(turn_constants, subject))
