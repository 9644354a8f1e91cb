"""Validation runs TensorFlow's operators by their definitions, and MediaPipe's in XNNPACK."""

import math

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from circlepass.errors import OutputsDifferError
from circlepass.formats import model_bytes
from circlepass.ir import Value
from circlepass.passes.legalize.custom import BUILTINS
from circlepass.rewrite import build_graph, op
from tests.compat.one.builders import custom, outputs_of
from tests.support import (
    assert_declines,
    assert_rewrites,
    corpus,
    f32,
    i32,
    op_counts,
    rewritten,
    tensor,
    weights,
)

PASS = "resolve_custom_ops"
LIST = tensor("VARIANT", "list").type


def floats(*shape):
    return f32("", *shape).type


def complexes(*shape):
    return tensor("COMPLEX64", "", *shape).type


def legalised(subject, target="tflite", **settings):
    result, report = rewritten(None, subject, target=target, **settings)
    assert report.validation.status == "validated" and not report.refusals, str(report)
    return result


@pytest.mark.parametrize("name", ["Erf", "Erfc"])
def test_erf_alone(name):
    assert_rewrites(PASS, custom(name, [f32("x", 4, 50)], floats(4, 50)))


def test_a_wrong_resolution_is_caught(monkeypatch):
    monkeypatch.setitem(BUILTINS, "Erf", BUILTINS["Tanh"])
    with pytest.raises(OutputsDifferError, match=PASS):
        rewritten(PASS, custom("Erf", [f32("x", 4, 5)], floats(4, 5)))


def test_one_that_stays_is_named():
    x = custom("Lgamma", [op.TANH(f32("x", 3))], floats(3))
    _, report = rewritten(None, x, target="tflite")
    assert "Lgamma" in report.refusals[0]


def parted_gelu(front, after, inner=0.5**0.5):
    x, w, b = f32("x", 2, 5), weights(6, 5), weights(6)
    z = op.FULLY_CONNECTED(x, w * inner, b / math.sqrt(2))
    return op.FULLY_CONNECTED(x, w * front, b * front) * after(custom("Erf", [z], z.type))


@pytest.mark.parametrize(
    ("front", "after"),
    [(1, lambda e: (e + 1) * 0.5), (1, lambda e: e * 0.5 + 0.5), (0.5, lambda e: e + 1)],
)
def test_gelu_wherever_its_half_stands(front, after):
    assert op_counts(assert_rewrites("fuse_scaled_gelu", parted_gelu(front, after)))["GELU"] == 1
    assert op_counts(legalised(parted_gelu(front, after))) == {"FULLY_CONNECTED": 1, "GELU": 1}


def test_what_only_looks_like_gelu():
    assert_declines("fuse_scaled_gelu", parted_gelu(1, lambda e: e + 1, inner=1), "layers differ")
    assert_declines("fuse_scaled_gelu", parted_gelu(1, lambda e: e + 2), "not added to 1")


@pytest.mark.parametrize(
    ("name", "shape", "depth", "result", "attributes"),
    [
        ("Conv2D", (2, 7, 8, 4), 2, (2, 4, 8, 6), {"strides": [1, 2, 1, 1]}),
        ("Conv2D", (1, 7, 8, 4), 4, (1, 3, 6, 6), {"padding": "VALID", "dilations": [1, 2, 2, 1]}),
        ("Conv2D", (1, 4, 7, 8), 2, (1, 6, 7, 4), {"data_format": "NCHW", "strides": [1, 1, 1, 2]}),
        ("DepthwiseConv2dNative", (1, 7, 8, 2), 2, (1, 8, 7, 12),
         {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 0, 0, 0]}),
    ],
)  # fmt: skip
def test_convolutions(name, shape, depth, result, attributes):
    attributes = {"padding": "SAME", "strides": [1] * 4} | attributes
    operands = [f32("x", *shape), weights(3, 2, depth, 6)]
    assert_rewrites(PASS, custom(name, operands, floats(*result), **attributes))


def spectrum(length):
    return custom("RFFT", [f32("x", 2, 3, 12), [length]], complexes(2, 3, length // 2 + 1))


@pytest.mark.parametrize(("length", "uses"), [(16, "RFFT2D"), (8, "RFFT2D"), (10, "SQRT")])
def test_a_spectrogram(length, uses):
    z = spectrum(length)
    assert uses in op_counts(legalised(custom("ComplexAbs", [z], floats(*z.shape))))


def test_a_filter_in_the_frequency_domain():
    z = spectrum(12)
    z = custom("Transpose", [z, [1, 0, 2]], complexes(3, 2, 7))
    gain = custom("Complex", [op.COMPLEX_ABS(z), weights(7)], z.type)
    z = custom("Mul", [custom("Conj", [z], z.type), gain], z.type)
    z = op.RESHAPE(custom("RealDiv", [z, weights(7) + np.complex64(2j)], z.type), [6, 7])
    outputs = [
        custom("IRFFT", [z, [12]], floats(6, 12)),
        op.IMAG(custom("IFFT", [z], z.type)),
        custom("Real", [custom("FFT", [z], z.type)], floats(6, 7)),
    ]
    assert "CUSTOM" not in op_counts(assert_rewrites("decompose_complex", outputs))


def test_bins_are_picked_masked_and_averaged():
    z, keep = spectrum(12), op.GREATER(f32("keep", 7), 0.0)
    z = custom("Mul", [z, op.CAST(keep, out_data_type="COMPLEX64")], z.type)
    z = custom("SelectV2", [keep, z, np.complex64(1j)], z.type)
    z = custom("Pack", [z, custom("Square", [z], z.type)], complexes(2, 2, 3, 7), axis=1)
    z = custom("Mean", [z, [1, 2]], complexes(2, 7))
    z = custom("GatherV2", [z, [[6, 0, 2], [1, 1, 3]], 1], complexes(2, 3), batch_dims=1)
    z = custom("PadV2", [z, [[0, 0], [1, 1]], np.complex64(1 + 2j)], complexes(2, 5))
    assert "CUSTOM" not in op_counts(legalised(custom("IRFFT", [z, [8]], floats(2, 8))))


def test_a_refusal_points_to_the_operator_that_holds_the_others_back():
    z = spectrum(12)
    signal = custom("IRFFT", [custom("Roll", [z, 1, 2], z.type), [12]], floats(2, 3, 12))
    refusals = rewritten(None, signal, target="tflite")[1].refusals
    assert any("CUSTOM(Roll) reads or writes complex" in each for each in refusals)
    assert not any("no builtin is known" in each for each in refusals)


def test_a_builtin_transform_of_a_length_that_litert_lacks():
    z = op.RFFT2D(f32("x", 3, 1, 20), [1, 20])
    assert "RFFT2D" not in op_counts(legalised(op.COMPLEX_ABS(z)))


def test_a_phase_and_back():
    phase = custom("Angle", [spectrum(16)], floats(2, 3, 9))
    z = custom("Exp", [custom("Complex", [0.0, phase], complexes(2, 3, 9))], complexes(2, 3, 9))
    legalised(custom("IRFFT", [z, [16]], floats(2, 3, 16)))


@pytest.mark.parametrize("gain", [None, np.complex64(2)])
@pytest.mark.parametrize("is_builtin", [False, True])
@pytest.mark.parametrize("n", [8, 12])
def test_the_phase_of_a_negative_real_bin_is_pi(n, is_builtin, gain):
    x, bins = f32("x", 1, n), complexes(1, n // 2 + 1)
    z = op.RFFT2D(x, [1, n]) if is_builtin else custom("RFFT", [x, [n]], bins)
    z = z if gain is None else op.MUL(z, Value.constant(np.array([gain])))
    result = legalised(custom("Angle", [z], floats(*bins.shape)))
    (phases,) = outputs_of(result, -np.eye(1, n, dtype=np.float32))
    assert phases[0, [0, -1]] == pytest.approx([math.pi] * 2)


def test_the_phase_of_a_conjugate_keeps_its_sign():
    z = spectrum(16)
    legalised(custom("Angle", [custom("Conj", [z], z.type)], floats(2, 3, 9)))


def test_parts_of_open_sizes_are_broadcast():
    z = custom("Complex", [f32("x", -1, 4), f32("y", -1, 4)], complexes(-1, 4))
    result = legalised(custom("Real", [z], floats(-1, 4)))
    interpreter = Interpreter(model_content=model_bytes(result))
    interpreter.resize_tensor_input(interpreter.get_input_details()[1]["index"], [3, 4])
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [3, 4]


def test_complex_outputs_stay():
    assert_declines("decompose_complex", spectrum(12), "an input or an output")


def running_sums(batch, reserved=5, **attributes):
    """As `tf.scan` over five steps."""
    x, item, shape = f32("x", 5, batch, 3), floats(batch, 3), [batch, 3]

    def state():
        return [i32("i"), Value(item), Value(LIST), Value(LIST)]

    tested, (i, total, source, sink) = state(), (carried := state())
    total = op.TANH(total + custom("TensorListGetItem", [source, i, shape], item))
    written = custom("TensorListSetItem", [sink, i, total], LIST, **attributes)
    loop = op.WHILE(
        0,
        op.GATHER(x, 0, axis=0),
        custom("TensorListFromTensor", [x, shape], LIST),
        custom("TensorListReserve", [shape, reserved], LIST),
        cond=build_graph(tested, [op.LESS(tested[0], 5)]),
        body=build_graph(carried, [i + 1, total, source, written]),
    )
    return custom("TensorListStack", [loop[3], shape], x.type)


@pytest.mark.parametrize("batch", [2, -1])
def test_tensor_lists(batch):
    assert "CUSTOM" not in op_counts(assert_rewrites("lists_to_tensors", running_sums(batch)))
    legalised(running_sums(batch), resizable=True)


@pytest.mark.parametrize(("batch", "reserved"), [(2, 0), (-1, 0), (2, 3)])
def test_a_list_that_grows(batch, reserved):
    growing = running_sums(batch, reserved, resize_if_index_out_of_bounds=True)
    assert_rewrites("lists_to_tensors", growing)


def test_a_list_that_is_an_output_stays():
    items = custom("TensorListFromTensor", [f32("x", 2, 3), [3]], LIST)
    assert_declines("lists_to_tensors", items, "an input or an output")


def unpooling(size, window, padding=1):
    """After a RELU, where maxima tie."""

    def applied(name, padding, *operands):
        options = np.array([padding, *window[::-1] * 2, 0, 0, 0, 0, 0], "<i4").tobytes()
        return op.CUSTOM(*operands, custom_code=name, custom_options=options)

    pool = applied("MaxPoolingWithArgmax2D", padding, op.RELU(f32("x", 1, *size, 3) - 1))
    return pool, applied("MaxUnpooling2D", 2, pool[0] + 1, pool[1])


@pytest.mark.parametrize(
    ("size", "window", "padding"),
    [
        ((8, 6), (2, 2), 1),
        ((6, 8), (3, 2), 2),
        ((7, 5), (2, 2), 2),
        ((7, 5), (2, 2), 1),
        ((7, 7), (3, 3), 1),
    ],
)
def test_mediapipes_unpooling(size, window, padding):
    result = assert_rewrites(PASS, unpooling(size, window, padding)[1])
    assert "CUSTOM" not in op_counts(result)


def test_mediapipes_indices_go_nowhere_else():
    pool, unpooled = unpooling((4, 4), (2, 2))
    assert_declines(PASS, [unpooled, pool[1]], "its indices are used")


@pytest.mark.parametrize("path", corpus("hair_segmentation.*"))
def test_hair_segmentation(path):
    assert "CUSTOM" not in op_counts(legalised(path))


def test_a_power_law_without_pow():
    compressed = op.POW(op.ABS(f32("x", 3, 9)), 0.4)
    assert_rewrites("decompose_square", compressed, ops=["ABS", "LOG", "MUL", "EXP"])
