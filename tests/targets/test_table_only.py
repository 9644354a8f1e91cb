import pytest

import circlepass
from circlepass.formats import model_bytes
from circlepass.rewrite import op
from circlepass.targets import find_target
from tests.quantize.models import dense, normal, quantized
from tests.support import f32, i8, i32, model_of, op_counts, rewritten, scaled, weights


def reasons(target, term):
    return [each.reason for each in find_target(target).refusals(model_of(term))]


def q(term):
    return scaled(term, 0.05)


@pytest.mark.parametrize(
    ("target", "term", "reason"),
    [
        ("edgetpu", op.TANH(f32("x", 1, 4)), "in float32"),
        ("edgetpu", q(op.RELU(i8("x", 2, 4, 4, 4))), "last three axes"),
        ("edgetpu", q(op.SOFTMAX(i8("x", 1, 3, 4))), "one row"),
        ("edgetpu", q(op.MEAN(i8("x", 1, 4, 4, 6), [3])), "multiple of 4"),
        ("edgetpu", q(op.PAD(i8("x", 1, 4), [[1, 0], [0, 0]])), "batch"),
        ("edgetpu", q(op.LEAKY_RELU(i8("x", 1, 4), alpha=0.1)), "no such operator"),
        ("exynos", op.SQUEEZE(f32("x", 1, 4), squeeze_dims=[0]), "no such operator"),
        ("exynos", op.SLICE(f32("x", 4), i32("at", 1), [2]), "run time"),
    ],
)
def test_what_the_table_lacks_is_refused(target, term, reason):
    (found,) = reasons(target, term)
    assert reason in found


def test_exynos_gets_only_its_operators_and_the_verdict_names_the_table():
    x = f32("x", 2, 4)
    term = op.PACK(op.SQUARE(x), op.PRELU(op.NEG(x), weights(4)), axis=0)
    result, report = rewritten(None, term, target="exynos")
    assert not report.refusals and {"PACK", "SQUARE", "PRELU", "NEG"}.isdisjoint(op_counts(result))
    assert "only a table of the Exynos NPU was consulted" in str(report.validation)


@pytest.mark.parametrize("target", ["edgetpu", "exynos"])
def test_check_names_the_table_too(target):
    data = model_bytes(model_of(q(op.RELU(i8("x", 1, 4)))))
    assert str(circlepass.check(data, target)).endswith("only a table was consulted")


def test_a_float_model_is_quantised_wholly_for_the_edge_tpu():
    term = dense(op.TANH(dense(f32("x", 1, 5, 64), 64, keep_num_dims=True)), 8, keep_num_dims=True)
    result = quantized(term, "int8", normal(5, 64), target="edgetpu")
    assert not result.report.refusals and "FULLY_CONNECTED" not in op_counts(result.model._content)
    assert "only a table of the Edge TPU was consulted" in str(result.report.validation)
