"""The repair loop, against runtimes that are LiteRT with a fault that no table knows."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from circlepass.ir.copy import copy_model
from circlepass.passes.legalize.shaping import before_views
from circlepass.pipeline.locate import operators_at_fault
from circlepass.rewrite import Context, op
from circlepass.rewrite.inline import altered
from circlepass.targets.target import Target
from circlepass.validate.compare import CompareSettings
from circlepass.validate.installation import Installation
from circlepass.validate.runnable import runnable
from circlepass.validate.runner import Arithmetic, LeftOnCpuError, Runtime
from circlepass.validate.sandbox import RunError
from circlepass.validate.verdict import DeviceRun, Outcome
from tests.support import as_model, f32, op_counts, rewritten, weights


def runtime(wrong=lambda _: False, refuses=lambda _: False, names=False, needs=(), **more):
    """It negates the results of the `wrong` operators."""

    @contextmanager
    def load(model):
        def compile(seconds):
            refused = [node.output.name for node in model.nodes() if refuses(node)]
            if refused:
                raise LeftOnCpuError("no kernel", refused) if names else RunError("no kernel")

        ctx = Context(copy_model(model))
        for node in list(filter(wrong, ctx.model.main.nodes)):
            ctx.replace(node, {node.output: -altered(node)})
        with runnable(ctx.model) as inner:
            yield SimpleNamespace(compile=compile, run=inner.run)

    return Runtime("mock", Installation("mock", needs), load, **more)


def device(**how):
    return Target("the mock", runtime=runtime(**how))


def is_op(*names):
    return lambda node: node.op in names


def chain(middle=op.HARD_SWISH, width=4):
    hidden = op.FULLY_CONNECTED(op.TANH(f32("x", 2, 3)), weights(width, 3), weights(width))
    return op.SIN(op.COS(middle(hidden)) + hidden * middle(op.SIN(hidden)))


def test_a_runtime_that_agrees_is_named_and_changes_nothing():
    result, report = rewritten(None, chain(), target=device())
    assert "also in mock" in str(report.validation) and not report.warnings
    assert "HARD_SWISH" in op_counts(result)


@pytest.mark.parametrize("fault", ["wrong", "refuses"])
def test_the_first_operator_at_fault_is_found(fault):
    model = as_model(op.SIN(op.EXP(op.COS(op.EXP(op.TANH(f32("x", 2, 3)))))))
    failed, mock = DeviceRun("mock", Outcome.DIFFERS), runtime(**{fault: is_op("EXP")})
    ((node, found),) = operators_at_fault(mock, model, failed, CompareSettings())
    assert node is model.main.nodes[1] and found.blames_the_model


@pytest.mark.parametrize(
    "how",
    [
        {"wrong": is_op("HARD_SWISH")},
        {"refuses": is_op("HARD_SWISH")},
        {"refuses": is_op("HARD_SWISH"), "names": True},
    ],
)
def test_another_form_is_tried_until_the_runtime_agrees(how):
    result, report = rewritten(None, chain(), target=device(**how))
    assert "HARD_SWISH" not in op_counts(result) and not report.refusals
    assert report.validation.equal and "also in mock" in str(report.validation)
    assert report.warnings[0].startswith("worked around HARD_SWISH: mock ")


def test_the_cheapest_form_that_works_is_kept():
    target = device(wrong=lambda node: node.op == "HARD_SWISH" and node.output.type.rank == 2)
    result, report = rewritten(None, chain(), target=target)
    assert op_counts(result)["HARD_SWISH"] == 2 and "raise_rank" in report.applied
    assert report.validation.equal


def test_a_fusion_that_the_runtime_gets_wrong_is_not_made():
    target = device(wrong=lambda node: node.activation == "RELU")
    result, report = rewritten(None, op.RELU(f32("x", 2, 3) + f32("y", 2, 3)), target=target)
    assert [node.op for node in result.nodes()] == ["ADD", "RELU"] and report.validation.equal


def test_operators_that_the_runtime_fuses_wrongly_are_kept_apart():
    target = device(wrong=lambda n: n.op == "SIN" and before_views(n.input(0)).made_by("COS"))
    result, report = rewritten(None, op.SIN(op.COS(f32("x", 2, 3))), target=target)
    assert "TILE" in op_counts(result) and report.validation.equal


def test_what_has_no_right_form_is_named_and_left_as_it_was():
    result, report = rewritten(None, chain(op.EXP), target=device(wrong=is_op("EXP")))
    (line,) = report.refusals
    assert line.startswith("EXP") and "mock miscomputes it" in line
    assert not report.validation.equal and "RESHAPE" not in op_counts(result)


def test_a_broken_installation_blames_no_model():
    _, report = rewritten(None, chain(), target=device(refuses=lambda _: True))
    assert "installation is broken" in str(report.validation)
    assert report.validation.equal and not report.refusals


def test_without_the_runtime_the_verdict_says_how_to_get_it():
    _, report = rewritten(None, chain(), target=device(needs=["circlepass-mock-runtime"]))
    assert report.validation.equal and "only the table was consulted" in str(report.validation)
    assert "circlepass install mock" in str(report.validation)


def test_a_fault_with_16_bit_floats_alone_is_a_warning():
    half = runtime(wrong=is_op("HARD_SWISH"), arithmetic=Arithmetic.FLOAT16)
    result, report = rewritten(None, chain(), target=device(other_modes=[half]))
    assert "HARD_SWISH" in op_counts(result) and not report.refusals
    assert not report.validation.equal and "compute in float32" in report.warnings[0]
