"""Small float models, and a run of the quantiser on seeded samples."""

import numpy as np

import circlepass
from circlepass.formats import model_bytes
from circlepass.rewrite import op
from tests.support import as_model, f32, weights


def dense(x, units, seed=0, **options):
    depth = x.shape[-1]
    matrix, bias = weights(units, depth, seed=seed) / depth**0.5, weights(units, seed=seed) / 4
    return op.FULLY_CONNECTED(x, matrix, bias, **options)


def perceptron(depth=64):
    hidden = dense(f32("x", 1, depth), 64, 1, fused_activation_function="RELU")
    return dense(op.TANH(dense(hidden, 64, 2)), 10, 3)


def normal(*shape, count=64, seed=5):
    return np.random.default_rng(seed).standard_normal((count, *shape)).astype(np.float32)


def quantized(subject, mode, inputs=None, **options):
    source = model_bytes(as_model(subject))
    return circlepass.optimize(source, quantize=mode, inputs=inputs, **options)


def computing_types(model):
    """Of the results of all operators but the conversions at the ends."""
    nodes = (node for node in model._content.nodes() if node.op != "DEQUANTIZE")
    return {value.type.dtype for node in nodes for value in node.outputs}


def snr(expected, actual):
    return 10 * np.log10(np.var(expected) / np.mean(np.square(np.subtract(expected, actual))))
