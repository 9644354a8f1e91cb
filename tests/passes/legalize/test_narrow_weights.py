import ml_dtypes
import numpy as np
import pytest

from circlepass.ops.quantization import packed
from circlepass.rewrite import op
from tests.support import assert_declines, assert_rewrites, f32, i8, quantization, scaled

NUMBERS = np.random.default_rng(0).integers(-2, 2, (4, 8)).astype(np.int8)


def dense(x, dtype):
    weights = packed(NUMBERS.astype(dtype), quantization([0.1, 0.2, 0.15, 0.05]))
    layer = op.FULLY_CONNECTED(x, weights, None, fused_activation_function="RELU")
    return scaled(layer, 0.05) if x.type.quant else layer


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.int2])
def test_narrow_weights_become_int8(dtype):
    into = dense(i8("x", 2, 8), np.int8)
    assert_rewrites("widen_weights", dense(i8("x", 2, 8), dtype), into=into)


def test_other_layers_stay():
    assert_declines("widen_weights", dense(i8("x", 2, 8), np.int8), "8 bits or more")
    assert_declines("widen_weights", dense(f32("x", 2, 8), ml_dtypes.int4), "in float")


def test_int4_weights_of_a_float_layer_are_expanded():
    result = assert_rewrites("expand_quantized_weights", dense(f32("x", 2, 8), ml_dtypes.int4))
    assert result.main.nodes[0].input(1).type.dtype == "FLOAT32"
