import numpy as np

from circlepass.ir import Value
from circlepass.ops.quantization import balanced
from circlepass.rewrite import op
from tests.support import (
    assert_declines,
    assert_rewrites,
    f32,
    op_counts,
    quantization,
    rewritten,
    scaled,
    tensor,
    weights,
)


def u8(name, *shape, scale=0.02, zero_point=100):
    return tensor("UINT8", name, *shape, scale=scale, zero_point=zero_point)


def layer(name, x, *shape, zero_point=90, **options):
    steps = np.clip(weights(*shape) * 45 + zero_point, 0, 255).astype(np.uint8)
    units = shape[3 * (name == "DEPTHWISE_CONV_2D")]
    bias = Value.constant((weights(units) * 900).astype(np.int32), quant=quantization(0.02 * 0.004))
    kernel = Value.constant(steps, quant=quantization(0.004, zero_point))
    return scaled(op(name)(x, kernel, bias, **options), 0.02, 100)


def classifier():
    x = layer("CONV_2D", u8("x", 1, 6, 6, 3), 4, 3, 3, 3, fused_activation_function="RELU6")
    x = layer("DEPTHWISE_CONV_2D", x, 1, 3, 3, 4, depth_multiplier=1)
    pooled = op.MAX_POOL_2D(x, filter_width=2, filter_height=2, stride_w=1, stride_h=1)
    return layer("FULLY_CONNECTED", op.RESHAPE(pooled, [36, 4]), 5, 4)


def test_a_shift_by_128_is_exact():
    result = assert_rewrites(
        "uint8_to_int8", scaled(op.MAXIMUM(u8("x", 2, 3), u8("y", 2, 3)), 0.02, 100)
    )
    (node,) = (node for node in result.main.nodes if node.op == "MAXIMUM")
    assert node.output.type.quant.zero_point == (-28,)


def test_layers_get_symmetric_weights_and_conversions_only_at_the_ends():
    result, report = rewritten(None, classifier(), target="micro")
    assert not report.refusals and report.validation.snr > 30
    assert op_counts(result)["QUANTIZE"] == 2


def test_the_parts_of_a_join_are_brought_to_its_scale():
    parts = u8("x", 2, 3), u8("y", 2, 3, scale=0.01, zero_point=7)
    assert_rewrites("uint8_to_int8", scaled(op.CONCATENATION(*parts, axis=0), 0.02, 100))


def test_a_softmax_at_a_scale_that_the_int8_kernel_lacks():
    result, report = rewritten(None, scaled(op.SOFTMAX(u8("x", 8, 4)), 1 / 255, 0), target="micro")
    assert not report.refusals and report.validation.snr > 30
    assert result.main.outputs[0].type.quant == quantization(np.float32(1 / 255), 0)


def test_plain_bytes_and_floats_stay():
    assert_declines("uint8_to_int8", op.TANH(f32("x", 3)), "does not compute in uint8")
    plain = tensor("UINT8", "x", 3)
    assert_declines("uint8_to_int8", op.MAXIMUM(plain, plain), "not exactly one scale")


def test_the_rounding_errors_of_a_row_cancel():
    steps = weights(20, 27) * 30
    errors = balanced(steps) - steps
    assert np.abs(errors.sum(1)).max() <= 0.5 and np.abs(errors).max() < 1
    assert np.abs((np.rint(steps) - steps).sum(1)).max() > 2
