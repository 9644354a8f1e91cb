"""Each definition against TensorFlow's own kernel."""

import numpy as np
import pytest

from circlepass.ops.tensorflow.definitions import DEFINITIONS
from circlepass.passes.legalize.custom import BUILTINS
from tests.support import weights

X, Y, IMAGE = weights(2, 3, 4) * 4, weights(3, 1) * 4, weights(2, 7, 8, 4)
Z, W = (weights(2, 5, seed=n) + np.complex64(1j) * weights(2, 5, seed=n + 1) for n in (0, 2))
ITEM, WINDOW = np.int32([3, 4]), {"strides": [1, 2, 2, 1], "padding": "SAME"}
MARGINS = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 3, 0, 0, 0]}
# Operators, their operands and their attributes.
CASES = [
    ("Abs Ceil Cos Exp Floor Log Neg Round Sin Sqrt Square Tanh Identity StopGradient", [X], {}),
    ("Softmax Elu Relu Relu6 Rsqrt Sigmoid Erf Erfc", [X], {}),
    ("Add AddV2 Sub Mul RealDiv Div Maximum Minimum Pow SquaredDifference FloorDiv", [X, Y], {}),
    ("FloorMod Equal NotEqual Less LessEqual Greater GreaterEqual Complex", [X, X[::-1]], {}),
    ("FloorDiv FloorMod", [np.int32([7, -7, 7]), np.int32([2, 2, -2])], {}),
    ("BiasAdd", [X, weights(4)], {}),
    ("BiasAdd", [IMAGE, weights(7)], {"data_format": "NCHW"}),
    ("Sum Max Min Mean", [X, [0, -1]], {}),
    ("Sum Max Min Mean", [X, 1], {"keep_dims": True}),
    ("Cumsum", [X, -1], {"exclusive": True}),
    ("Cumsum", [X, 1], {"reverse": True}),
    ("Reshape", [X, [4, -1]], {}),
    ("Transpose", [X, [1, 2, 0]], {}),
    ("Tile", [X, [1, 2, 3]], {}),
    ("BroadcastTo", [Y, [2, 3, 4]], {}),
    ("ExpandDims", [X, -2], {}),
    ("Pad", [X, [[0, 0], [1, 2], [0, 3]]], {}),
    ("PadV2", [X, [[0, 0], [1, 2], [0, 3]], np.array(2, np.float32)], {}),
    ("Pack", [X, X[::-1]], {"axis": -2}),
    ("SelectV2", [Y > 0, X, Y], {}),
    ("GatherV2", [X, [[2, 0], [1, 1]], -1], {}),
    ("GatherV2", [X, [[2, 0], [1, 1]], 2], {"batch_dims": 1}),
    ("GatherV2", [X, [[2, 0], [1, 1]], 1], {"batch_dims": -1}),
    ("Slice", [X, [0, 1, 1], [-1, 2, 1]], {}),
    ("StridedSlice", [X, [1, 0, 1], [2, 0, 9], [1, -1, 2]], {"shrink_axis_mask": 1, "end_mask": 2}),
    ("StridedSlice", [X, [0, 0, 1], [0, 0, 3], [1] * 3], {"ellipsis_mask": 1, "new_axis_mask": 2}),
    ("StridedSlice", [X, [1], [0], [-1]], {"begin_mask": 1}),
    ("SplitV", [X, [1, -1, 1], -1], {"num_split": 3}),
    ("ConcatV2", [X, X[:, :1], -2], {}),
    ("MatMul", [weights(3, 2), weights(4, 3)], {"transpose_a": True, "transpose_b": True}),
    ("BatchMatMul BatchMatMulV2 BatchMatMulV3", [X, X[::-1]], {"adj_y": True}),
    ("Einsum", [X, weights(4, 5)], {"equation": "...b,bc->c..."}),
    ("Conv2D DepthwiseConv2dNative", [IMAGE, weights(3, 2, 4, 2)], WINDOW),
    ("Conv2D DepthwiseConv2dNative", [IMAGE, weights(3, 2, 4, 2)], WINDOW | MARGINS),
    ("Conv2D", [IMAGE, weights(2, 3, 2, 6)], WINDOW | {"padding": "VALID"}),
    ("Conv2D", [IMAGE, weights(2, 3, 4, 3)], WINDOW | {"dilations": [1, 2, 3, 1]}),
    ("MaxPoolWithArgmax", [IMAGE.round()], WINDOW | {"ksize": [1, 3, 2, 1]}),
    ("MaxPoolWithArgmax", [IMAGE], WINDOW | {"ksize": [1] * 4, "include_batch_in_index": True}),
    ("ComplexAbs Real Imag Conj Angle Exp Square FFT IFFT", [Z], {}),
    ("Mul RealDiv", [Z, W], {}),
    ("RFFT", [X, [4]], {}),
    ("RFFT", [X, [3]], {}),
    ("RFFT2D", [X, [2, 4]], {}),
    ("IRFFT", [Z, [8]], {}),
    ("IRFFT", [Z, [7]], {}),
]  # fmt: skip
LISTS = {name for name in DEFINITIONS if name.startswith("TensorList")}


@pytest.fixture(scope="module")
def raw():
    return pytest.importorskip("tensorflow").raw_ops


def test_all_that_is_resolved_is_defined_and_all_that_is_defined_is_tested():
    assert {name for names, *_ in CASES for name in names.split()} == DEFINITIONS.keys() - LISTS
    assert len(BUILTINS.keys() - DEFINITIONS.keys()) == 2  # MediaPipe's, which XNNPACK runs


@pytest.mark.parametrize(
    ("name", "operands", "attributes"),
    [(name, *rest) for names, *rest in CASES for name in names.split()],
)
def test_a_definition_gives_what_tensorflow_does(raw, name, operands, attributes):
    arrays = [
        each if isinstance(each, np.ndarray) else np.array(each, np.int32) for each in operands
    ]
    lists = {"Einsum": [arrays], "Pack": [arrays], "ConcatV2": [arrays[:-1], arrays[-1]]}
    grouped = lists.get(name, arrays)
    typed = {"Tout": np.float32} if name == "BatchMatMulV3" else {}
    theirs = getattr(raw, name).__wrapped__(*grouped, **attributes, **typed)
    with np.errstate(all="ignore"):
        ours = DEFINITIONS[name](*arrays, **attributes)
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
    for actual, expected in pairs:
        assert actual.shape == tuple(expected.shape)
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=1e-5)


def test_tensor_lists(raw):
    ours, known = DEFINITIONS, {"element_shape": ITEM, "element_dtype": np.float32}
    pairs = [
        (ours["TensorListReserve"](ITEM, 2), raw.TensorListReserve(num_elements=2, **known)),
        (
            ours["TensorListFromTensor"](X, ITEM),
            raw.TensorListFromTensor(tensor=X, element_shape=ITEM),
        ),
    ]
    for items, handle in pairs:
        grows = {"item": X[0], "resize_if_index_out_of_bounds": True}
        items = ours["TensorListSetItem"](items, 3, **grows)
        handle = raw.TensorListSetItem(input_handle=handle, index=3, **grows)
        assert ours["TensorListLength"](items) == raw.TensorListLength(input_handle=handle)
        stack = raw.TensorListStack(input_handle=handle, **known)
        np.testing.assert_array_equal(ours["TensorListStack"](items, ITEM), stack)
        item = raw.TensorListGetItem(input_handle=handle, index=1, **known)
        np.testing.assert_array_equal(ours["TensorListGetItem"](items, 1, ITEM), item)
