import pytest

from circlepass.errors import UsageError
from circlepass.ir import Signature, TensorType, Value
from circlepass.rewrite import build_graph, op
from tests.support import f32, i32, model_of, op_counts, reloaded, rewritten, weights


def pinned(model, **settings):
    result, report = rewritten([], model, **settings)
    assert report.validation.equal, report
    return reloaded(result), report.warnings


def flattened(x):
    batch = op.SLICE(op.SHAPE(x), [0], [1])
    return op.RESHAPE(op.TANH(x), op.CONCATENATION(batch, [-1], axis=0))


def is_static(model):
    return all(value.type.is_static for graph in model.graphs() for value in graph.values())


def test_shape_arithmetic_folds_away():
    result, warnings = pinned(
        model_of(flattened(f32("x", -1, -1, 3))), input_shapes={None: (2, 5, 3)}
    )
    assert op_counts(result) == {"TANH": 1, "RESHAPE": 1} and not warnings
    assert result.main.outputs[0].shape == (2, 15)


def test_the_batch_reaches_into_a_loop():
    def parameters():
        return [Value(TensorType("INT32", ())), Value(TensorType("FLOAT32", (-1, 3)))]

    (step, state), (count, unused) = parameters(), parameters()
    body = build_graph([step, state], [op.ADD(step, 1), op.TANH(state)])
    cond = build_graph([count, unused], [op.LESS(count, 3)])
    loop = op.WHILE(0, f32("x", -1, 3), cond=cond, body=body).typed(step.type, state.type)
    result, warnings = pinned(model_of(loop[1]), batch=4)
    assert is_static(result) and not warnings and result.main.outputs[0].shape == (4, 3)


def two_signatures():
    model, other = (model_of(op.TANH(f32(name, -1, 3))) for name in ("first:0", "second:0"))
    other.main.stored = None
    model.entries += other.entries
    for key, graph in zip(("a", "b"), model.entries):
        model.signatures.append(
            Signature(key, graph, [("x", *graph.inputs)], [("y", *graph.outputs)])
        )
    model.edits += 1
    return reloaded(model)


@pytest.mark.parametrize(
    ("settings", "batches"),
    [
        ({"batch": 2}, [2, 2]),
        ({"input_shapes": {"x": (2, 3)}}, [2, 2]),
        ({"input_shapes": {"b/x": (5, 3)}, "batch": 2}, [2, 5]),
        ({"input_shapes": {"first:0": (5, -1)}}, [5, -1]),
    ],
)
def test_every_signature_is_pinned(settings, batches):
    result, _ = pinned(two_signatures(), **settings)
    assert [graph.outputs[0].shape[0] for graph in result.entries] == batches


def test_only_the_operator_that_makes_a_tensor_dynamic_is_named():
    picked = op.SLICE(f32("x", -1, 9), [0, 0], op.MINIMUM(i32("size", 2), [1, 9]))
    _, (warning,) = pinned(model_of(op.NEG(op.TANH(picked))), batch=1)
    assert warning.startswith("SLICE") and "its size at run time" in warning


def test_an_input_that_stays_open_is_named_and_nothing_after_it():
    _, (warning,) = pinned(model_of(flattened(f32("x", -1, -1, 3))), batch=1)
    assert "the input 'x' is still float32[1,?,3]" in warning


def test_a_batch_that_cannot_be_set_is_not_passed_over():
    assert "the batch is not 4" in pinned(model_of(op.TANH(f32("x", 3))), batch=4)[1][0]


def test_shapes_that_an_operator_cannot_take_are_refused():
    model = model_of(op.ADD(op.TANH(f32("x", -1)), weights(3)))
    with pytest.raises(UsageError, match="do not fit ADD 'out0'"):
        rewritten([], model, batch=2, validate=False)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("imgae", (1, 3), "did you mean image"),
        ("image", (1, 3, 1), "it has 2 dimensions"),
        ("image", (1, 4), r"cannot take \[1, 4\]: ADD.*another input"),
        ("image", (0, 3), "a dimension is 1 to"),
        (None, (1, 3), "NAME=DIMS, for 'image', 'mask'"),
    ],
)
def test_a_shape_that_the_model_cannot_take_is_refused(name, shape, message):
    model = model_of(op.ADD(f32("image", -1, 3), f32("mask", -1, 3)))
    with pytest.raises(UsageError, match=message):
        rewritten([], model, input_shapes={name: shape})
