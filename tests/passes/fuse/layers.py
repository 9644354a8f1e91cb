"""What the tests of the fusions share."""

import numpy as np

from circlepass.formats import model_bytes
from circlepass.ir import Value
from circlepass.rewrite import op
from circlepass.validate import litert
from tests.support import as_model, quantization, rewritten, scaled, weights

KINDS = ("conv", "grouped", "depthwise", "transposed", "dense")


def layer(kind, x, units=4, kernel=(3, 2), **options):
    """A layer on an NHWC input, with a bias that is not 0."""
    channels, bias = x.shape[-1], weights(units, seed=9)
    if kind == "dense":
        return op.FULLY_CONNECTED(x, weights(units, channels), bias, keep_num_dims=True, **options)
    if kind == "depthwise":
        filters, more = weights(1, *kernel, units), units // channels
        return op.DEPTHWISE_CONV_2D(x, filters, bias, depth_multiplier=more, **options)
    if kind == "transposed":
        shape = [x.shape[0], 2 * x.shape[1], 2 * x.shape[2], units]
        filters = weights(units, *kernel, channels)
        return op.TRANSPOSE_CONV(shape, filters, x, bias, stride_h=2, stride_w=2, **options)
    depth = channels // 2 if kind == "grouped" else channels
    return op.CONV_2D(x, weights(units, *kernel, depth), bias, **options)


def half(array):
    return op.DEQUANTIZE(Value.constant(np.asarray(array, np.float16)))


def int8_weights(*shape, scale=0.004):
    stored = np.clip(weights(*shape) * 50, -127, 127).astype(np.int8)
    return Value.constant(stored, quant=quantization(scale))


def int8_conv(x, scale, zero_point=0, **options):
    bias_scale = x.type.quant.scale[0] * 0.004
    bias = Value.constant(np.int32([900, -700, 30, 0]), quant=quantization(bias_scale))
    conv = op.CONV_2D(x, int8_weights(4, 3, 3, x.shape[-1]), bias, **options)
    return scaled(conv, scale, zero_point)


def computed(subject, *inputs, delegated=False):
    """The first output, straight from the interpreter."""
    calls = [(None, dict(enumerate(inputs)))]
    return next(litert.run(model_bytes(as_model(subject)), calls, delegated))[0]


def assert_default_declines(name, subject, because):
    """The pass does not fire in the default pipeline, whatever the others do."""
    _, report = rewritten(None, subject, validate=False)
    assert name not in report.applied
    assert any(miss.pass_name == name and because in miss.reason for miss in report.near_misses)
