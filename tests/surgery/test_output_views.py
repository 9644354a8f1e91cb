from circlepass.rewrite import op
from tests.support import assert_declines, f32, interface, model_of, reloaded, rewritten


def test_views_before_an_output_go_and_its_name_stays():
    y = op.TANH(f32("x", -1, 6))
    model = model_of(op.EXPAND_DIMS(op.RESHAPE(y, [-1, 2, 3]), 1), op.NEG(y))
    result, report = rewritten("drop_output_views", model)
    result = reloaded(result)
    assert report.validation.equal and "is now float32[?,6]" in report.warnings[-1]
    assert [node.op for node in result.main.nodes] == ["TANH", "NEG"]
    assert interface(result) == interface(model)


def test_an_output_needs_a_tensor_of_its_own():
    x = f32("x", 6)
    y = op.TANH(x)
    assert_declines("drop_output_views", op.RESHAPE(x, [2, 3]), "no inner tensor")
    assert_declines("drop_output_views", [y, op.RESHAPE(y, [2, 3])], "no inner tensor")


def test_a_transpose_goes_only_on_request():
    model = model_of(op.RESHAPE(op.TRANSPOSE(op.TANH(f32("x", 3, 3, 3)), [1, 2, 0]), [27]))
    for option, left in (("", ["TANH", "TRANSPOSE"]), (":transposes", ["TANH"])):
        result, report = rewritten(f"drop_output_views{option}", model)
        assert report.validation.equal and [node.op for node in result.main.nodes] == left
