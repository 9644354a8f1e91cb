from circlepass.analysis.resizing import misfits_at
from circlepass.rewrite import op
from tests.support import f32, model_of, weights


def test_more_boxes_than_anchors_do_not_fit():
    boxes = op.RESHAPE(f32("x", 1, 6, 4), [1, -1, 4])
    found = op.CUSTOM(boxes, boxes, weights(6, 4), custom_code="TFLite_Detection_PostProcess")
    graph = model_of(found.typed(f32("", 1).type)).main
    assert not misfits_at(graph, [(1, 6, 4)])
    assert list(misfits_at(graph, [(2, 6, 4)]).values()) == ["it has not one anchor for each box"]
