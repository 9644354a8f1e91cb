"""Fused norms and rotations as Circle's operators."""

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import build_graph, composite, op
from tests.support import (
    assert_declines,
    assert_rewrites,
    f32,
    model_of,
    op_counts,
    weights,
)

LOWER = "lower_to_circle_ops"


def norm(name, shape, over, parameters, epsilon=0.25, **attributes):
    """A composite whose decomposition is the textbook formula."""
    x = Value(f32("x", *shape).type)
    is_centred = "rms" not in name
    constants = [weights(*parameters, seed=seed) for seed in range(1 + is_centred)]
    inner = [Value(Value.constant(each).type) for each in constants]
    spread = [
        dim if axis == attributes.get("channel_axis") else 1 for axis, dim in enumerate(shape)
    ]
    gamma, *beta = (op.RESHAPE(v, spread) if "instance" in name else v for v in inner)
    centred = op.SUB(x, op.MEAN(x, over, keep_dims=True)) if is_centred else x
    y = op.RSQRT(op.MEAN(op.SQUARE(centred), over, keep_dims=True) + epsilon) * centred * gamma
    body = build_graph([x, *inner], [y + beta[0] if beta else y])
    attributes |= {"epsilon": epsilon, "axes": over}
    term = composite(name, [f32("x", *shape), *constants], body, attributes).typed(x.type)
    return model_of(term, format="circle")


LAYER = {"num_groups": 1, "sub_type": 1, "channel_axis": 2}


@pytest.mark.parametrize(
    ("name", "shape", "over", "parameters", "attributes", "ops"),
    [
        ("odml.rms_norm", (2, 3, 4), [2], (4,), {}, "RMS_NORM"),
        ("odml.rms_norm", (-1, 4), [1], (4,), {}, "RESHAPE RMS_NORM RESHAPE"),
        ("circlepass.rms_norm", (3, 3, 3), [1, 2], (3, 1), {}, "RESHAPE RMS_NORM RESHAPE"),
        ("circlepass.rms_norm", (3, 3, 3), [2], (3, 1), {}, "RMS_NORM MUL"),
        ("odml.group_norm", (-1, -1, 4), [2], (4,), LAYER, "MEAN SUB RMS_NORM ADD"),
        (
            "circlepass.layer_norm",
            (3, 3, 3),
            [1],
            (3, 1),
            {},
            "RESHAPE INSTANCE_NORM RESHAPE MUL ADD",
        ),
        (
            "circlepass.instance_norm",
            (2, 3, 4, 5),
            [1, 2],
            (5,),
            {"channel_axis": 3},
            "INSTANCE_NORM",
        ),
        (
            "circlepass.instance_norm",
            (3, 3, 3, 3),
            [2, 3],
            (3,),
            {"channel_axis": 1},
            "TRANSPOSE INSTANCE_NORM TRANSPOSE",
        ),
        (
            "circlepass.instance_norm",
            (3, 3, 3),
            [1],
            (3,),
            {"channel_axis": 2},
            "RESHAPE INSTANCE_NORM RESHAPE",
        ),
    ],
)
def test_norms_are_lowered(name, shape, over, parameters, attributes, ops):
    assert_rewrites(LOWER, norm(name, shape, over, parameters, **attributes), ops=ops.split())


def test_norms_that_the_kernels_do_not_compute_are_left():
    assert_declines(LOWER, norm("circlepass.rms_norm", (3, 3, 3), [1], (3,)), "last axes")
    assert_declines(LOWER, norm("circlepass.layer_norm", (3, 3, 3), [0, 2], (3,)), "neighbours")
    assert_declines(LOWER, norm("odml.group_norm", (2, 3, 4), [2], (4,), num_groups=2), "group")
    assert_declines(LOWER, norm("odml.rms_norm", (2, 3, 4), [2], (4,), epsilon=0.0), "epsilon")
    assert_declines(LOWER, norm("odml.rms_norm", (2, 3, 4), [2], (4,)), ".circle", format="tflite")


def rope(shape, table, cut="split", negate=op.NEG, swap=False):
    x, half = f32("x", *shape), shape[-1] // 2
    if cut == "split":
        halves = op.SPLIT(-1, x, num_splits=2).results()
    else:
        outer = [0] * (len(shape) - 1)
        halves = [op.SLICE(x, [*outer, start], [*shape[:-1], half]) for start in (0, half)]
    low, high = halves[::-1] if swap else halves
    cos, sin = table if isinstance(table, list) else (weights(*table, seed=i) for i in (1, 2))
    rotated = op.CONCATENATION(negate(high), low, axis=-1)
    return model_of(op.MUL(x, cos) + rotated * sin, format="circle")


def test_rope_of_one_position_is_fused():
    assert_rewrites("fuse_rope", rope((2, 3, 1, 8), (1, 1, 1, 8)), ops=["ROPE"])
    repeated = [np.tile(weights(8, seed=seed), (5, 1)) for seed in (1, 2)]
    assert_rewrites(
        "fuse_rope", rope((2, 3, 5, 8), repeated, "slice", lambda v: v * -1), ops=["ROPE"]
    )
    given = [f32("cos", 1, 8), f32("sin", 1, 8)]
    assert op_counts(assert_rewrites("fuse_rope", rope((3, 8), given)))["ROPE"] == 1


def test_rope_that_the_kernels_would_get_wrong_is_left():
    assert_declines("fuse_rope", rope((2, 3, 5, 8), (5, 8)), "vary by position")
    assert_declines("fuse_rope", rope((2, 3, 1, 8), (8,), swap=True), "halves")
    assert_declines("fuse_rope", rope((2, 3, 1, 8), (8,)), ".circle", format="tflite")
