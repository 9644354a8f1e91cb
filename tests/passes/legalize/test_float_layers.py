import numpy as np

from circlepass.ir import Value
from circlepass.rewrite import op
from tests.support import (
    assert_declines,
    assert_rewrites,
    f32,
    quantization,
    scaled,
    tensor,
    weights,
)


def test_an_int16_layer_is_computed_in_float():
    x = tensor("INT16", "x", 1, 6, 6, 2, scale=1 / 8192)
    scales = quantization([0.01, 0.02], axis=3)
    stored = Value.constant((weights(1, 3, 3, 2) * 30).astype(np.int8), quant=scales)
    bias = Value.constant(
        np.int64([90_000, -400_000]), quant=quantization(np.float32([0.01, 0.02]) / 8192)
    )
    layer = scaled(
        op.DEPTHWISE_CONV_2D(x, stored, bias, fused_activation_function="RELU"), 1 / 2048
    )
    assert_rewrites(
        "compute_layer_in_float", layer, ops=["DEQUANTIZE", "DEPTHWISE_CONV_2D", "QUANTIZE"]
    )


def test_a_float_layer_stays():
    pool = op.MAX_POOL_2D(f32("x", 1, 4, 4, 2), filter_height=2, filter_width=2)
    assert_declines("compute_layer_in_float", pool, "not quantised")
