import numpy as np
import pytest

from circlepass.ops.quantization import stored_as
from circlepass.rewrite import op
from tests.support import f32, i32, quantization, rewritten


@pytest.mark.parametrize("dtype", ["INT8", "INT4", "UINT4"])
def test_a_dequantize_folds_through_a_gather(dtype):
    table = stored_as(np.arange(12).reshape(6, 2) % 7, dtype, quantization(0.5, 0))
    rows = op.GATHER(table, i32("ids", 3))
    rows.typed(rows.type._replace(quant=table.type.quant))
    result, _ = rewritten("fold_dequantize", op.DEQUANTIZE(rows), validate=dtype == "INT8")
    (gather,) = result.main.nodes
    assert np.array_equal(gather.input(0).array, np.arange(12).reshape(6, 2) % 7 / 2)
    result, _ = rewritten("fold_dequantize", op.DEQUANTIZE(table) + f32("x", 6, 2), validate=False)
    assert result.main.nodes[0].input(0).array[2, 1] == 2.5
