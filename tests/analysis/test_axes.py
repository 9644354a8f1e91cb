import numpy as np
import pytest

from circlepass.analysis.tracing.axes import carried_axes
from circlepass.analysis.tracing.elements import Tracer
from circlepass.rewrite import op
from tests.support import f32, i32, model_of, weights

X = f32("x", 2, 1, 3, 4)
COPIES = [
    (op.TRANSPOSE(X, [2, 0, -1, 1]), {0: 1, 1: 3, 2: 0, 3: 2}),
    (op.RESHAPE(X, [1, 2, 3, 4, 1]), {0: 1, 2: 2, 3: 3}),
    (op.RESHAPE(X, [2, 4, 3]), {}),
    (op.SQUEEZE(X, squeeze_dims=[1]), {0: 0, 2: 1, 3: 2}),
    (op.EXPAND_DIMS(X, -2), {0: 0, 1: 1, 2: 2, 3: 4}),
    (op.SLICE(X, [0, 0, 1, 0], [-1, 1, 2, 4]), {0: 0, 1: 1, 3: 3}),
    (
        op.STRIDED_SLICE(
            X, [1, 0, 0, 1], [2, 0, 1, 3], [1] * 4, shrink_axis_mask=1, new_axis_mask=2
        ),
        {1: 1, 3: 3},
    ),
    (op.GATHER(X, np.int32([[2, 0]]), axis=2), {0: 0, 1: 1, 3: 4}),
    (op.REVERSE_V2(X, [-1]), {0: 0, 1: 1, 2: 2}),
    (op.PACK(X, axis=1), {0: 0, 1: 2, 2: 3, 3: 4}),
    (op.UNPACK(X, axis=0, num=2)[1], {1: 0, 2: 1, 3: 2}),
    (op.SPLIT_V(X, [1, 2], 2, num_splits=2)[1], {0: 0, 1: 1, 3: 3}),
]


def result_of(term):
    return model_of(term).main.outputs[0]


@pytest.mark.parametrize(("term", "carried"), COPIES)
def test_a_carried_axis_is_where_the_kernel_puts_it(term, carried):
    result, tracer = result_of(term), Tracer()
    assert carried_axes(result.producer) == carried
    came_from = np.unravel_index(tracer.origin(tracer.whole(result)).index.ravel(), X.shape)
    for axis, at in carried.items():
        assert np.array_equal(came_from[axis], np.indices(result.shape)[at].ravel())


@pytest.mark.parametrize(
    ("term", "position", "carried"),
    [
        (X + weights(3, 1), 1, {0: 2, 1: 3}),
        (op.MEAN(X, [0, -2]), 0, {1: 0, 3: 1}),
        (op.SUM(X, [2], keep_dims=True), 0, {0: 0, 1: 1, 3: 3}),
        (op.SOFTMAX(X), 0, {0: 0, 1: 1, 2: 2}),
        (op.CONCATENATION(X, X, axis=-1), 1, {0: 0, 1: 1, 2: 2}),
        (op.SPLIT(3, X, num_splits=2)[0], 1, {0: 0, 1: 1, 2: 2}),
        (op.GATHER(X, i32("y", 5, 6), axis=2), 1, {0: 2, 1: 3}),
        (op.RESHAPE(f32("x", -1, 1, 3), [-1, 3]), 0, {0: 0, 2: 1}),
        (op.CUMSUM(X, 0), 0, {}),
    ],
)
def test_axes_that_an_operator_works_along_are_left_out(term, position, carried):
    assert carried_axes(result_of(term).producer, position) == carried


def test_two_open_sizes_are_carried_only_by_a_reshape_to_their_own_shape():
    x, y = f32("x", -1, -1), f32("y", -1, -1)
    for source, carried in ((x, {0: 0, 1: 1}), (y, {})):
        assert carried_axes(result_of(op.RESHAPE(x, op.SHAPE(source))).producer) == carried
