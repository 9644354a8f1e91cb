"""What is wrong with a rule shows when it is written, and not as a rule that never fires."""

import numpy as np
import pytest

from circlepass import UsageError, const, op, optional, rule
from tests.support import assert_rewrites, f32


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (lambda x: op.TANH(op.MEAN(x, ..., keepdims=True)), "did you mean keep_dims"),
        (lambda x: op.ADD(x, x, fused_activation_function="relu"), "did you mean RELU"),
        (lambda x: op.ABS(x) | op.TRANSPOSE(x), r"takes the operands \(x, permutation\), not 1"),
        (lambda x: op.ABS(const(x @ op.TANH(x, x, ...))), "TANH takes"),
        (lambda x: op(["ABS", "NEG"])(x, axis=1), "ABS has no option axis"),
    ],
)
def test_a_pattern_that_cannot_match_is_refused(pattern, cause):
    with pytest.raises(UsageError, match=f"the pattern of mine cannot match: .*{cause}"):

        @rule(pattern)
        def mine(x):
            return x


def test_a_family_needs_an_option_in_only_one_member():
    @rule(lambda x, b: op(["ABS", "FULLY_CONNECTED"])(x, x, optional(b), keep_num_dims=True))
    def mine(x):
        return x

    assert mine.steps[0].pattern.ops == {"ABS", "FULLY_CONNECTED"}


def test_a_body_builds_terms_as_a_pattern_does():
    @rule(lambda x, y: (x + y) / 2)
    def spread(x, y):
        return x * 0.5 - np.float32([0.5, 0.5]) * -y

    x, y = f32("x", 2), f32("y", 2)
    assert_rewrites(spread, (x + y) / 2, ops=["MUL", "NEG", "MUL", "SUB"])
