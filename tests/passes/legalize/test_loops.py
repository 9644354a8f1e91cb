import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.passes.legalize.loops import unroll_loops
from circlepass.rewrite import build_graph, op
from tests.passes.recurrent.layers import fused, simple
from tests.support import (
    assert_declines,
    assert_rewrites,
    corpus,
    f32,
    i32,
    op_counts,
    weights,
)


def loop(cond, body, *initial):
    """The results of a WHILE. `cond` and `body` are functions of its variables."""
    initial = [Value.constant(np.int32(x)) if isinstance(x, int) else x for x in initial]
    first, second = ([Value(x.type) for x in initial] for _ in range(2))
    graphs = {
        "cond": build_graph(first, [cond(*first)]),
        "body": build_graph(second, body(*second)),
    }
    return op.WHILE(*initial, **graphs).results()


def repeated(limit, start=0, stride=1):
    def body(i, bound, x):
        return op.ADD(i, stride), bound, op.TANH(op.FULLY_CONNECTED(x, weights(3, 3), weights(3)))

    return loop(lambda i, bound, _: op.LESS(i, bound), body, start, limit, f32("x", 2, 3))[2]


@pytest.mark.parametrize(("limit", "start", "stride", "steps"), [(4, 0, 1, 4), (9, 2, 3, 3)])
def test_steps_share_their_weights(limit, start, stride, steps):
    ops = ["FULLY_CONNECTED", "TANH"] * steps
    result = assert_rewrites(unroll_loops, repeated(limit, start, stride), ops=ops)
    assert len({node.inputs[1] for node in result.main.nodes[::2]}) == 1
    assert len(result.graphs()) == 1


def test_a_loop_that_never_runs_goes():
    assert_rewrites(unroll_loops, repeated(0), ops=["RESHAPE"])


def test_the_count_may_come_from_a_static_shape():
    assert_rewrites(unroll_loops, repeated(op.GATHER(op.SHAPE(f32("y", 2, 5)), 0)))


def test_a_count_from_an_input_is_declined():
    assert_declines(unroll_loops, repeated(i32("n")), because="only at run time")


def test_the_step_limit_holds_also_for_an_endless_loop():
    assert_declines("unroll_loops:max_steps=3", repeated(4), because="max_steps=3")
    assert_rewrites("unroll_loops:max_steps=4", repeated(4))
    assert_declines("unroll_loops:max_steps=50", repeated(4, stride=0), because="max_steps=50")


def test_an_inner_loop_may_depend_on_the_outer_counter():
    def outer(i, x):
        inner = loop(
            lambda j, n, _: op.LESS(j, n), lambda j, n, y: (op.ADD(j, 1), n, op.SIN(y)), 0, i, x
        )
        return op.ADD(i, 1), inner[2]

    nested = loop(lambda i, _: op.LESS(i, 4), outer, 0, f32("x", 3))[1]
    assert_rewrites(unroll_loops, nested, ops=["SIN"] * 6)


def test_updates_of_a_sequence_become_one_concatenation():
    def body(i, x, out):
        row = op.RESHAPE(op.TANH(op.GATHER(x, i)), [1, 2])
        return op.ADD(i, 1), x, op.DYNAMIC_UPDATE_SLICE(out, row, op.PACK(op.MUL(i, 2), 0))

    # Row 1 keeps its content, and the last start overruns.
    out = loop(lambda i, *_: op.LESS(i, 3), body, 0, f32("x", 3, 2), f32("y", 4, 2))[2]
    counts = op_counts(assert_rewrites(unroll_loops, out))
    assert set(counts) == {"SLICE", "RESHAPE", "TANH", "CONCATENATION"}
    assert counts["CONCATENATION"] == 1


def test_the_loop_of_a_fused_layer_unrolls():
    layer = simple(steps=70, both=True, own={"storage": "float16"})
    counts = op_counts(assert_rewrites(["inline_composites", "unroll_loops"], fused(layer)))
    assert not counts["WHILE"] and not counts["GATHER"] and counts["DEQUANTIZE"] <= 12


@pytest.mark.parametrize("path", corpus("tf2*_bigru.tflite") + corpus("*_bigru_masked.tflite"))
def test_exported_loops_get_static_shapes(path):
    result = assert_rewrites(unroll_loops, path)
    assert len(result.graphs()) == 1
    assert all(value.type.is_static for value in result.main.values())
