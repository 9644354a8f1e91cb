"""A user's own rules and targets."""

import json
from textwrap import dedent

import pytest

import circlepass
from circlepass import Limit, Model, OutputsDifferError, PluginError, Target, op, rule
from tests.support import f32

SUBJECT = op.TANH(op.SIN(f32("x", 2, 3)) * 2)


@pytest.fixture
def run(cli, tmp_path):
    def with_plugin(source, *arguments, command=()):
        Model.from_terms(SUBJECT).save(model := tmp_path / "m.tflite")
        (plugin := tmp_path / "mine.py").write_text("from circlepass import *\n" + dedent(source))
        return cli(*command, model, "--plugin", plugin, *arguments)

    return with_plugin


RULE = "@rule(lambda x: op.SIN(x))\ndef mine(x):\n    "


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        (RULE + "return 1 / 0", 70, "line 4: in the rule mine: ZeroDivisionError"),
        (RULE + "return op.TRANSPOSE(x, [0, 0])", 70, "line 2: in the rule mine: an ill-typed"),
        ("\nop.TAHN", 2, "line 3: cannot load the plugin: AttributeError: no operator TAHN"),
        ("def f(:", 2, "line 2"),
        ("dsp = Target('it', limits=[Limit('SIN', lambda n: n.typo, '')])", 70, "line 2: Attrib"),
    ],
)
def test_an_error_in_a_plugin_shows_its_file_and_line(run, source, status, message):
    done = run(source, *["--target", "dsp"] * source.startswith("dsp"))
    assert (done.status, done.err.count("\n")) == (status, 1)
    assert (
        "mine.py" in done.err
        and message in done.err
        and "report" not in done.err.split("mine.py")[-1]
    )


def test_in_python_it_is_a_plugin_error_with_its_cause():
    @rule(lambda x: op.SIN(x))
    def broken(x):
        return x.typo

    with pytest.raises(PluginError, match=r"test_plugins\.py, line \d+") as caught:
        circlepass.optimize(Model.from_terms(SUBJECT), broken)
    assert isinstance(caught.value.__cause__, AttributeError)


def fused(reference):
    @rule(lambda x: op.TANH(x * 2))
    def call_kernel(x):
        return op.CUSTOM(x, custom_code="Tanh2").computes(reference(x))

    return circlepass.optimize(Model.from_terms(SUBJECT), call_kernel, validate_each=True)


def test_a_custom_operator_is_validated_by_its_reference():
    result = fused(lambda x: op.LOGISTIC(x * 4) * 2 - 1)
    assert result.report.validation.equal
    assert "CUSTOM(Tanh2) ran as its reference" in result.report.validation.reason
    assert [node.op for node in circlepass.load(result.model.to_bytes()).nodes] == ["SIN", "CUSTOM"]
    with pytest.raises(OutputsDifferError, match="call_kernel is at fault"):
        fused(op.TANH)


def test_a_reference_reads_only_the_operators_operands():
    with pytest.raises(PluginError, match="which its operator does not"):
        fused(lambda x: op.TANH(x.producer.inputs[0]))


def test_a_rule_that_approximates_is_held_to_the_budget():
    @rule(lambda x: op.TANH(x), approximate=True)
    def scaled_tanh(x):
        return (op.LOGISTIC(x * 2) * 2 - 1) * 1.01

    model = Model.from_terms(SUBJECT)
    assert 39 < circlepass.optimize(model, scaled_tanh).report.validation.snr < 41
    with pytest.raises(OutputsDifferError, match="below the 50 dB"):
        circlepass.optimize(model, scaled_tanh, min_snr=50)


TARGET = """
    @rule(lambda x: op("SIN")(x) | op.TANH(x))
    def by_cosine(x):
        return op.COS(x - 1.5707963267948966)

    my_dsp = Target("the DSP", limits=[Limit("SIN", lambda node: True, "it is slow", "by_cosine")])
"""


def test_a_plugins_target_is_checked_and_legalised_by_its_rule_alone(run):
    done = run(TARGET, "--target", "my-dsp", command=["check"])
    assert done.status == 1 and "SIN (1x): it is slow; mended by by_cosine" in done.out
    report = json.loads(run(TARGET, "--target", "my-dsp", "--json").out)
    assert report["after"]["operators"].keys() >= {"COS", "TANH"} and not report["refusals"]
    assert "my-dsp, circle" in run(TARGET, "--target", "dsp").err


def test_a_target_from_python_gets_the_shared_legalisations():
    target = Target("the DSP", limits=[Limit("SIN", lambda node: True, "it has none")])
    found = circlepass.check(Model.from_terms(SUBJECT), target)
    assert not found.accepted and [each.operator for each in found.refusals] == ["SIN"]
    result = circlepass.optimize(
        Model.from_terms(op.SQUARE(f32("x", 3))), target=Target("it", {"FLOAT32": "MUL RESHAPE"})
    )
    assert [node.op for node in result.model.nodes] == ["MUL"] and not result.report.refusals


WRONG_TARGETS = {
    "did you mean SIN": {"limits": [Limit("SINE", bool, "it has none")]},
    "did you mean FLOAT32": {"operators": {"float32": "SIN"}},
    "a dict of text": {"operators": ["SIN"]},
    "a list of Limit": {"limits": Limit("SIN", bool, "it has none")},
    "a Limit takes": {"limits": [Limit(["SIN"], bool, "it has none")]},
    "its formats": {"formats": "circle"},
}


@pytest.mark.parametrize("message", WRONG_TARGETS)
def test_a_mistake_in_a_target_is_named(message):
    with pytest.raises(circlepass.UsageError, match=message):
        circlepass.check(Model.from_terms(SUBJECT), Target("it", **WRONG_TARGETS[message]))


def test_a_mistake_in_a_plugins_target_names_the_file(run):
    done = run(
        TARGET.replace('Limit("SIN"', 'Limit("SINE"'), "--target", "my-dsp", command=["check"]
    )
    assert done.status == 2 and ".py: the target my-dsp cannot be right" in done.err
