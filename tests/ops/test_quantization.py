import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from circlepass.formats import model_bytes
from circlepass.ir import Buffer, Quantization, TensorType, Value
from circlepass.ops.constants import real_values
from circlepass.ops.quantization import grid_of, packed, scales_at, stored_numbers
from circlepass.rewrite import op
from tests.support import assert_rewrites, f32, model_of, quantization

NIBBLES = np.arange(-8, 7).reshape(3, 5)  # a row ends in the middle of a byte


def in_litert(model, x):
    interpreter = Interpreter(model_content=model_bytes(model))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize(
    ("numbers", "quant"),
    [
        (NIBBLES.astype(ml_dtypes.int4), quantization(0.5, 1)),
        (NIBBLES.astype(ml_dtypes.int4), quantization([0.5, 0.25, 3])),
        ((NIBBLES + 8).astype(ml_dtypes.uint4), quantization(0.5, 8)),
        ((NIBBLES % 4 - 2).astype(ml_dtypes.int2), quantization(0.5)),
    ],
)
def test_narrow_integers_are_read_as_litert_reads_them(numbers, quant):
    stored = packed(numbers, quant)
    assert len(stored.data) <= 8 and np.array_equal(stored_numbers(stored), numbers)
    model = model_of(f32("x", 1) + op.DEQUANTIZE(stored))
    assert np.array_equal(in_litert(model, np.zeros(1, np.float32)), real_values(stored))


def test_bfloat16_is_the_upper_half_of_float32():
    stored = Value(TensorType("BFLOAT16", (2,)), data=Buffer(bytes([0xC0, 0x3F, 0x00, 0xC0])))
    assert stored_numbers(stored).tolist() == [1.5, -2.0]


def test_too_few_bytes_are_no_numbers():
    assert stored_numbers(Value(TensorType("INT4", (5,)), data=Buffer(bytes(2)))) is None


def test_int4_weights_are_transposed_while_packed():
    stored = packed(NIBBLES.astype(ml_dtypes.int4), quantization([0.5, 0.25, 3]))
    graph = f32("x", 1) + op.TRANSPOSE(op.DEQUANTIZE(stored), [1, 0])
    result = assert_rewrites("fold_constants", graph, ops=["DEQUANTIZE", "ADD"])
    assert result.main.nodes[0].input(0).type.dtype == "INT4"


def test_blockwise_scales_count_as_used_and_are_read_as_litert_reads_them():
    random = np.random.default_rng(0)
    scales = Value.constant(np.float16([[0.5, 0.25], [2, 1], [4, 0.125]]), "scales")
    fields = ("block_size", 32), ("scales", scales), ("zero_points", -1)
    quant = Quantization((), (), 0, ("BlockwiseQuantization", fields))
    stored = packed(random.integers(-8, 8, (3, 64)).astype(ml_dtypes.int4), quant)
    model = model_of(op.FULLY_CONNECTED(f32("x", 64, 64), stored, None))
    weights = model.main.nodes[0].input(1)
    assert weights.scale_tensors["scales"] in model.main.values()
    expected = in_litert(model, np.eye(64, dtype=np.float32)).T
    np.testing.assert_allclose(real_values(weights), expected, rtol=1e-5, atol=1e-5)


def test_scales_follow_only_their_own_axis():
    quant = quantization([1, 2, 3], axis=1)
    assert scales_at(quant, [2, 0], axis=1) == quantization([3, 1], axis=1)
    assert scales_at(quant, [2, 0], axis=0) == quant


def test_grid_needs_one_positive_scale():
    grid = grid_of(TensorType("INT8", (2,), quantization(0.5, 2)))
    assert (grid.low, grid.high) == (-65, 62.5)
    for quant in (None, quantization(0), quantization([1, 2])):
        assert grid_of(TensorType("INT8", (2,), quant)) is None
