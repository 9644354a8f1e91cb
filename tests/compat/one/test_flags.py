import re

import pytest

from circlepass.cli.circle2circle import FLAGS
from circlepass.compat.one.flags import O1
from circlepass.pipeline.registry import Registry
from circlepass.validate.trial import CompareSettings
from tests.compat.one.cases import CASES, UNMATCHED
from tests.support import (
    ROOT,
    assert_declines,
    assert_no_match,
    assert_rewrites,
    model_of,
    rewritten,
)


def circle(subject):
    return model_of(*(subject if isinstance(subject, list) else [subject]), format="circle")


@pytest.mark.parametrize("flag", CASES)
def test_fires(flag):
    case = CASES[flag]
    original = circle(case.fires)
    ops, any_error = case.ops.split() or None, CompareSettings(min_snr=None)
    result = assert_rewrites(flag, original, ops=ops, status=case.status, comparison=any_error)
    if not case.ops:  # it becomes many operators
        assert original.main.nodes[0].op not in {node.op for node in result.nodes()}


@pytest.mark.parametrize("flag", CASES)
def test_declines(flag):
    case = CASES[flag]
    if case.because is None:
        assert_no_match(flag, circle(case.declines))
    else:
        assert_declines(flag, circle(case.declines), case.because)


@pytest.mark.parametrize("flag", UNMATCHED)
def test_does_not_match(flag):
    assert_no_match(flag, circle(UNMATCHED[flag]))


def functions(each):
    return [step.function for step in each.steps]


def test_every_flag_is_a_pass_with_a_case_and_a_row_in_the_manual():
    assert len(FLAGS) == 83 and set(CASES) == set(FLAGS)
    rows = re.findall(
        r"^\| `(\w+)` \| (\S*) \| (.*?) \|", (ROOT / "docs/reference/one.md").read_text(), re.M
    )
    assert [flag for flag, _, _ in rows] == sorted(FLAGS)
    assert {flag for flag, mark, _ in rows if mark == "yes"} == set(O1)
    registry = Registry()
    for flag, _, passes in rows:
        assert registry.find(flag) is FLAGS[flag]
        named = [registry.find(name) for name in re.findall(r"`(\w+)`", passes)]
        assert named or passes == "the same name", flag
        # Folds and fuse_instnorm call into the general pass; the others hold its very steps.
        if named and not flag.startswith(("fold_", "fuse_instnorm")):
            assert functions(FLAGS[flag]) == functions(named[0]), flag


def test_a_flag_pins_the_sizes_as_the_lowering_that_it_narrows_does():
    flag = "unroll_unidirseqlstm"
    _, report = rewritten(flag, circle(CASES[flag].fires), resizable=True)
    assert report.applied[flag] and any("pinned the input sizes" in w for w in report.warnings)
