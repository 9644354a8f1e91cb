import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.ops.infer import infer, infer_node
from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, model_of, weights

X = f32("x", 1, 4, 6, 3)


def custom(code, numbers, operands, *shapes):
    options = np.array(numbers, "<i4").tobytes()
    term = op.CUSTOM(*operands, custom_code=code, custom_options=options)
    return term.typed(*(f32("", *shape).type for shape in shapes))


def convolution(padding, height, width):
    operands = X, weights(5, 3, 3, 3), weights(5)
    return custom("Convolution2DTransposeBias", [padding, 2, 2], operands, (1, height, width, 5))


def pool(numbers=(1, 2, 2, 2, 2, 0, 0, 0, 0, 0)):
    return custom("MaxPoolingWithArgmax2D", numbers, [X], (1, 2, 3, 3), (1, 2, 3, 3))


@pytest.mark.parametrize(
    ("padding", "height", "width"), [(1, 8, 12), (1, 7, 12), (2, 9, 13), (2, 9, 14)]
)
def test_a_transposed_convolution_keeps_its_stated_overhang_at_any_size(padding, height, width):
    term = convolution(padding, height, width)
    (node,) = model_of(term).main.nodes
    assert infer_node(node) == [node.output.type]
    larger = Value(X.type.with_shape((2, 9, -1, 3)))
    (found,) = infer("CUSTOM", [larger, *node.inputs[1:]], node.options)
    assert found.shape == (2, height + 10, -1, 5)
    assert_rewrites("resolve_custom_ops", term, ops=["TRANSPOSE_CONV"])


def test_unpooling_undoes_the_size_of_a_pool():
    term = custom("MaxUnpooling2D", [2, 2, 2, 2, 2, 0], pool().results(), X.shape)
    for node in model_of(term).main.nodes:
        assert infer_node(node) == [value.type for value in node.outputs]


def test_a_pool_whose_indices_are_unused_is_a_builtin():
    assert_rewrites("resolve_custom_ops", pool(), ops=["MAX_POOL_2D"], status="not validated")


@pytest.mark.parametrize("numbers", [[1, 2], [3, 2, 2, 2, 2, 0], [1, 0, 2, 2, 2, 0]])
def test_damaged_options_say_nothing(numbers):
    assert infer_node(model_of(pool(numbers)).main.nodes[0]) is None
    assert_declines("resolve_custom_ops", pool(numbers), "attributes")
