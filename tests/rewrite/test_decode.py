"""TFLite Micro's DECODE gives a result that only the very next operator may read."""

from itertools import pairwise

import numpy as np
import pytest

from circlepass.ir import TensorType
from circlepass.ir.graph import DECODE, is_decode
from circlepass.rewrite import op
from tests.support import assert_declines, f32, model_of, reloaded, rewritten, weights

X = f32("x", 1, 8)


def decoded(seed):
    packed = np.full(16, seed, np.uint8), np.zeros(32, np.uint8)
    return op.CUSTOM(*packed, custom_code=DECODE).typed(TensorType("FLOAT32", (8, 8)))


def dense(seed):
    return op.FULLY_CONNECTED(X, decoded(seed), weights(8, seed=seed))


@pytest.mark.parametrize("passes", [None, "fuse_activation", "decompose_bias"])
def test_it_stays_right_before_its_reader(passes):
    first, second = dense(1), dense(2)
    # Both layers run before the RELU, in whose place the first one is built anew.
    model = model_of(first, second, op.RELU(first) * second)
    model.main.set_outputs(model.main.outputs[2:])
    result, report = rewritten(passes, model, validate=False)
    nodes = reloaded(result).main.nodes
    assert report.applied and sum(map(is_decode, nodes)) == 2
    assert all(node.output.users == [after] for node, after in pairwise(nodes) if is_decode(node))


def test_it_gets_no_second_reader():
    assert_declines("decompose_leaky_relu", op.LEAKY_RELU(decoded(1), alpha=0.2) + X, "DECODE")


def test_no_operator_reads_two():
    assert_declines("remove_negations", op.NEG(decoded(1)) + decoded(2), "DECODE")
