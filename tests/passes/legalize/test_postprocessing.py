import numpy as np
import pytest

from circlepass.ir import TensorType, Value
from circlepass.rewrite import op
from tests.compat.one.builders import custom
from tests.support import (
    assert_declines,
    assert_rewrites,
    f32,
    needs_micro,
    quantization,
    rewritten,
    tensor,
)

OPTIONS = {
    "max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2, "use_regular_nms": False,
    "nms_score_threshold": -1.0, "nms_iou_threshold": 0.9,
    "x_scale": 10.0, "y_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0,
}  # fmt: skip


def detections(**changes):
    boxes = tensor("UINT8", "boxes", 1, 8, 4, scale=0.02, zero_point=128)
    scores = tensor("UINT8", "scores", 1, 8, 3, scale=1 / 256)
    numbers = np.arange(20, 244, 7, dtype=np.uint8).reshape(8, 4)
    operands = [boxes, scores, Value.constant(numbers, quant=quantization(1 / 256))]
    unknown = [TensorType("FLOAT32", ())._replace(ranked=False)] * 4
    return custom("TFLite_Detection_PostProcess", operands, *unknown, **OPTIONS | changes).results()


def top(k, *shape):
    return op.TOPK_V2(op.FLOOR(f32("x", *shape)), k).results()  # with ties


def test_detection_gets_floats_and_sizes():
    result = assert_rewrites("detect_in_float", detections())
    assert [value.shape for value in result.main.outputs] == [(1, 3, 4), (1, 3), (1, 3), (1,)]
    assert_declines("detect_in_float", detections(max_detections=0), "unusual")


@pytest.mark.parametrize(("k", "shape"), [(1, [9]), (3, [2, 9]), (4, [2, 3, 4])])
def test_top_k(k, shape):
    assert_rewrites("decompose_top_k", top(k, *shape))


def test_a_long_top_k_stays():
    assert_declines("decompose_top_k", top(200, 300), "max_k=128")


@needs_micro
@pytest.mark.parametrize("subject", [detections(), top(3, 2, 9)])
def test_they_run_in_micro(subject):
    _, report = rewritten(None, subject, target="micro")
    assert not report.refusals and report.validation.runs[0].is_good, str(report)
