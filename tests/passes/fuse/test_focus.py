"""Space-to-depth rearrangements in any spelling, folded into the convolution after them."""

import numpy as np
import pytest

from circlepass.ir import Value
from circlepass.rewrite import op
from tests.support import (
    assert_declines,
    assert_rewrites,
    f32,
    i8,
    op_counts,
    quantization,
    rewritten,
    scaled,
    weights,
)

YOLO = [(0, 0), (1, 0), (0, 1), (1, 1)]


def sliced_focus(x, corners=YOLO):
    parts = [op.STRIDED_SLICE(x, [0, 0, *at], list(x.shape), [1, 1, 2, 2]) for at in corners]
    return op.TRANSPOSE(op.CONCATENATION(*parts, axis=1), [0, 2, 3, 1])


def gathered_focus(x):
    def every_other(image, axis, start):
        return op.GATHER(image, list(range(start, 8, 2)), axis=axis)

    parts = [every_other(every_other(x, 1, row), 2, column) for row, column in YOLO]
    return op.CONCATENATION(*parts, axis=3)


def unshuffled(x):
    blocks = op.TRANSPOSE(op.RESHAPE(x, [2, 2, 3, 3, 2, 3]), [0, 2, 4, 1, 3, 5])
    return op.RESHAPE(blocks, [2, 3, 2, 18])


def conv(image, size=3, kernel=lambda array: array, **options):
    return op.CONV_2D(image, kernel(weights(5, size, size, image.shape[3])), weights(5), **options)


def in_half(array):
    return op.DEQUANTIZE(array.astype(np.float16))


@pytest.mark.parametrize(
    ("graph", "ops"),
    [
        (lambda: conv(sliced_focus(f32("x", 1, 3, 8, 8))), "TRANSPOSE CONV_2D"),
        (lambda: conv(gathered_focus(f32("x", 1, 8, 8, 3)), padding="VALID"), "CONV_2D"),
        (lambda: conv(gathered_focus(f32("x", 1, 8, 8, 3)), stride_w=2), "PAD CONV_2D"),
        (lambda: conv(gathered_focus(f32("x", 1, 8, 8, 3)), 1, in_half), "DEQUANTIZE CONV_2D"),
        (lambda: conv(unshuffled(f32("x", 2, 2, 9, 6)), 1), "TRANSPOSE CONV_2D"),
    ],
)
def test_it_becomes_a_strided_convolution(graph, ops):
    assert_rewrites("fuse_focus", graph(), ops=ops.split())


def test_a_quantised_layer_gives_the_same_numbers_on_an_npu():
    kernel = Value.constant((weights(5, 3, 3, 12) * 30).astype(np.int8), quant=quantization(0.002))
    bias = Value.constant(np.arange(5, dtype=np.int32), quant=quantization(0.002 * 0.05))
    graph = scaled(op.CONV_2D(sliced_focus(i8("x", 1, 3, 8, 8, zero_point=7)), kernel, bias), 0.1)
    result, report = rewritten(None, graph, target="ethos-u")
    assert op_counts(result).keys() == {"TRANSPOSE", "CONV_2D"} and not report.refusals
    assert report.validation.worst.error == 0


def test_a_corner_that_is_taken_twice_is_no_such_layer():
    image = sliced_focus(f32("x", 1, 3, 8, 8), [*YOLO[:3], (0, 0)])
    assert_declines("fuse_focus", conv(image), "not from space to depth")
