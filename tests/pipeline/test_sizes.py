"""What the original gives for a resized input, the result gives too."""

import numpy as np
import pytest

from circlepass.analysis.resizing import misfits_at, possible_types
from circlepass.errors import UsageError
from circlepass.formats import model_bytes
from circlepass.ir import Graph, Model, Node, TensorType, Value
from circlepass.pipeline.sizes import ONLY_AT_STATED_SIZES
from circlepass.rewrite import build_graph, op, require, rule
from circlepass.targets import find_target
from tests.formats import files
from tests.passes.recurrent.layers import simple
from tests.passes.recurrent.spellings import Speller
from tests.resizing import assert_same_resized
from tests.support import (
    MODELS,
    as_model,
    assert_declines,
    f32,
    i32,
    model_of,
    op_counts,
    reloaded,
    rewritten,
    text,
    weights,
)


def optimised(subject, passes=None, **settings):
    return rewritten(passes, subject, resizable=True, validate=False, **settings)


def padded_convolution(x, stride=2):
    padded = op.PAD(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    filters, bias = weights(4, 3, 3, 3), weights(4)
    return op.CONV_2D(padded, filters, bias, padding="VALID", stride_h=stride, stride_w=stride)


def dense(x, **options):
    return op.FULLY_CONNECTED(x, weights(5, x.shape[-1]), weights(5), **options)


def halves(x):
    return op.SLICE(x, [0, 0], [2, 2]) * op.SLICE(x, [0, 2], [-1, 2])


def counted(x):
    return op.MUL(x, op.CAST(op.GATHER(op.SHAPE(x), 1), out_data_type="FLOAT32"))


# The pass that gains at the stated shape, the graph, that shape, and one where it is wrong.
SIZE_DEPENDENT = {
    "pad": ("fuse_pad", padded_convolution, (1, 9, 9, 3), (1, 16, 16, 3)),
    "sum": ("remove_identities", lambda x: op.SUM(x, [1], keep_dims=True), (2, 1, 3), (2, 4, 3)),
    "batch": ("remove_identities", lambda x: op.MEAN(x, [0], keep_dims=True), (1, 3), (2, 3)),
    "slice": ("remove_identities", lambda x: op.SLICE(x, [0, 0], [2, 3]), (2, 3), (2, 5)),
    "gather": ("remove_identities", lambda x: op.GATHER(x, [0, 1, 2], axis=1), (2, 3), (2, 5)),
    "resize": (
        "remove_identities",
        lambda x: op.RESIZE_BILINEAR(x, [4, 4]),
        (1, 4, 4, 2),
        (1, 6, 6, 2),
    ),
    "transpose": ("merge_views", lambda x: op.TRANSPOSE(x, [0, 2, 1]), (2, 1, 3), (2, 4, 3)),
    "reshape": ("remove_unnecessary_reshape", lambda x: op.RESHAPE(x, [-1, 3]), (2, 3), (2, 6)),
    "shape": ("fold_shapes", counted, (2, 3), (2, 5)),
    "split": ("slices_to_split", halves, (2, 4), (2, 6)),
    "rows": ("remove_identities", lambda x: op.SUM(dense(x), [0], keep_dims=True), (1, 4), (1, 8)),
}


@pytest.mark.parametrize("is_named", [False, True], ids=["default", "named"])
@pytest.mark.parametrize("kind", SIZE_DEPENDENT)
def test_a_rewrite_that_needs_the_stated_size_waits_for_a_pin(kind, is_named):
    name, body, stated, resized = SIZE_DEPENDENT[kind]
    model = model_of(op.TANH(body(f32("x", *stated))))
    passes = [name] if is_named else None
    result, report = optimised(model, passes)
    assert_same_resized(model, result, [stated, resized])
    assert ONLY_AT_STATED_SIZES in [miss.reason for miss in report.near_misses]
    assert not result.edited and model_bytes(result) == model_bytes(model)
    for pin in ({"batch": stated[0]}, {"input_shapes": {"x": stated}}):
        pinned, report = optimised(model, passes, **pin)
        assert pinned.edited and not report.warnings


def test_a_batch_that_is_not_taken_pins_nothing():
    model = model_of(op.TANH(op.SLICE(f32("x", 3), [0], [3])))
    assert_same_resized(model, optimised(model, batch=4)[0], [(4,)])


def test_a_target_that_compiles_for_fixed_sizes_pins_them():
    model = model_of(padded_convolution(f32("x", 1, 9, 9, 3)))
    assert "PAD" not in op_counts(optimised(model, target="micro")[0])
    assert "PAD" in op_counts(optimised(model, target="tflite")[0])


def test_a_rewrite_that_holds_at_any_size_is_made_and_shapes_stay_stated():
    model = model_of(op.TANH(padded_convolution(f32("x", 1, 9, 9, 3), stride=1) + 1))
    result = reloaded(optimised(model)[0])
    assert op_counts(result) == {"CONV_2D": 1, "TANH": 1}
    assert all(value.type.is_static for value in result.main.values())
    assert_same_resized(model, result, [(2, 16, 7, 3)])


@pytest.mark.parametrize(
    ("body", "stated", "possible"),
    [
        (lambda x: op.RESHAPE(x, [2, 3, 1]), (2, 3), (-1, -1)),
        (lambda x: op.RESHAPE(x, [2, 3, 1]), (6,), (6,)),
        (lambda x: x * op.RSQRT(op.RESHAPE(op.MEAN(x, [2]), [1, 5, 1])), (1, 5, 8), (1, 5, -1)),
        (lambda x: x + op.RESHAPE(x, [6, 1, 1]), (2, 3), (-1, -1)),  # an outer product as it is
        (lambda x: op.RESHAPE(x, [-1, 3]), (2, 3), (-1, -1)),
        (lambda x: dense(x, keep_num_dims=True), (2, 3, 4), (-1, -1, 4)),
        (dense, (2, 4), (-1, -1)),  # it flattens whatever it gets
        (lambda x: op.ADD(x, weights(3)), (2, 3), (-1, -1)),  # one column would be broadcast
        (lambda x: op.CONCATENATION(x, weights(2, 1), axis=1), (2, 3), (2, -1)),
        (lambda x: op.SQUEEZE(x, squeeze_dims=[0]), (1, 3), (1, -1)),
    ],
)
def test_a_size_stays_fixed_only_where_the_graph_forces_it(body, stated, possible):
    model = model_of(body(f32("x", *stated)))
    (x,) = model.main.inputs
    assert possible_types(model, resizable=True).get(x, x.type).shape == possible


def test_a_reshape_to_the_shape_that_it_forces_goes():
    model = model_of(op.TANH(op.RESHAPE(f32("x", 6), [6])))
    assert op_counts(optimised(model, ["remove_unnecessary_reshape"])[0]) == {"TANH": 1}


@pytest.mark.parametrize(
    "body",
    [
        lambda x: op.REVERSE_V2(op.RESHAPE(op.RESHAPE(x, [5, 8]), [1, 5, 8]), [1]),
        lambda x: op.SOFTMAX(op.RESHAPE(x, [1, 5, 8])),
        lambda x: op.RESHAPE(dense(op.RESHAPE(op.SIN(x), [5, 8])), [1, 5, 5]),
    ],
)
def test_a_reshape_still_takes_its_elements_in_any_arrangement(body):
    model = model_of(body(f32("x", 1, 5, 8)))
    assert_same_resized(model, optimised(model)[0], [(5, 1, 8), (1, 8, 5), (2, 10, 2)])


def test_a_new_slice_can_be_resized():
    """LiteRT keeps the result of a SLICE at the size that the file states."""
    model = model_of(op.TANH(op.GATHER(op.RESHAPE(f32("x", 2, 6), [-1, 6]), [1, 2], axis=1)))
    result, report = optimised(model, ["gather_to_slice", "infer_types"])
    assert "SLICE" in op_counts(result) and not report.warnings
    assert_same_resized(model, result, [(2, 6), (3, 6)])


def test_a_slice_that_stays_open_keeps_the_sizes_that_micro_plans_with():
    cut = op.SLICE(f32("x", 2, 6), [0, 1], [-1, 3]).typed(f32("", -1, -1).type)
    stored = files.unpack(model_bytes(model_of(op.TANH(cut).typed(f32("", 2, 3).type))))
    (graph,) = stored.subgraphs
    graph.tensors[graph.operators[0].outputs[0]].shape = [2, 3]
    result = reloaded(optimised(files.pack(stored))[0])
    assert result.main.nodes[0].output.shape == (-1, 3) and find_target("micro").takes(result)


def test_a_lowering_that_needs_the_stated_size_pins_it_and_says_so():
    model = model_of(op.REVERSE_V2(f32("x", 2, 3), [1]))
    result, report = rewritten("decompose_reverse", model, resizable=True)
    assert "REVERSE_V2" not in op_counts(result) and report.validation.equal
    assert "decompose_reverse pinned the input sizes" in report.warnings[0]


def test_a_plug_in_rule_sees_what_is_open():
    @rule(lambda x: op.SUM(x, ..., keep_dims=True))
    def drop_sum(x, out):
        require(x.type.is_static and x.shape == out.shape, "it sums several numbers")
        return x

    subject = op.TANH(op.SUM(f32("x", 2, 1), [1], keep_dims=True))
    assert_declines(drop_sum, subject, "--batch or --input-shape", resizable=True)


def test_a_loop_body_is_resized_with_its_operand():
    def variables():
        return i32("count"), f32("state", 2, 1)

    count, state = variables()
    summed = op.TANH(state + op.SUM(state, [1], keep_dims=True))
    body = build_graph([count, state], [op.ADD(count, 1), summed])
    count, state = variables()
    cond = build_graph([count, state], [op.LESS(count, 2)])
    model = model_of(op.SIN(op.WHILE(0, f32("x", 2, 1), cond=cond, body=body)[1]))
    assert "SUM" not in op_counts(rewritten(None, model, validate=False)[0])
    assert_same_resized(model, optimised(model)[0], [(2, 3)])


def test_a_variable_is_resized_with_what_it_is_assigned():
    x, read, total, out = (f32(name, 2, 1) for name in ("x", "read", "total", "out"))
    handle, graph = Value(TensorType("RESOURCE", ()), "handle"), Graph([x])
    graph.add(Node("VAR_HANDLE", [], [handle], {"container": "", "shared_name": "v"}))
    graph.add(Node("ASSIGN_VARIABLE", [handle, x], [], {}))
    graph.add(Node("READ_VARIABLE", [handle], [read], {}))
    graph.add(Node("SUM", [read, Value.constant(np.int32([1]))], [total], {"keep_dims": True}))
    graph.add(Node("TANH", [total], [out], {}))
    graph.set_outputs([out])
    model = reloaded(Model([graph]))
    assert "SUM" not in op_counts(rewritten(None, model, validate=False)[0])
    assert_same_resized(model, optimised(model)[0], [(2, 3)])


@pytest.mark.parametrize("name", ["keras3_bigru", "keras3_gru_backwards_no_bias"])
def test_a_loop_of_fixed_sizes_is_fused_and_reads_what_it_read(name):
    model = as_model(MODELS / "recurrent" / f"{name}.tflite")
    result, report = optimised(model)
    assert "fuse_gru" in report.applied and "WHILE" not in op_counts(result)
    assert find_target("micro").takes(result)
    assert_same_resized(model, result, [(2, 5, 3), (2, 8, 3), (1, 5, 3)])


def test_unrolled_steps_are_fused_and_slice_what_they_sliced():
    layer, x = simple(features=4), f32("x", 1, 7, 4)
    speller, states = Speller(layer), [Value.constant(weights(1, 4))]
    for step in range(7):
        row = op.RESHAPE(op.SLICE(x, [0, step, 0], [1, 1, 4]), [1, 4])
        states = speller.step(layer.directions[0], row, states)
    model = model_of(states[0])
    result, report = optimised(model, ["fuse_gru"])
    assert "STABLEHLO_COMPOSITE" in op_counts(result) and not report.warnings
    assert_same_resized(model, result, [(1, 7, 4), (2, 9, 5)])


def test_a_named_pass_fuses_both_directions_at_the_stated_sizes():
    result, report = optimised(MODELS / "recurrent" / "keras3_bigru.tflite", ["fuse_gru"])
    assert len(result.main) == 1 and "fuse_gru pinned the input sizes" in report.warnings[0]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("stated", "reader"),
    [
        ((2, 1), lambda y: op.SUM(y, [1], keep_dims=True)),
        ((1, 1), lambda y: op.MEAN(op.ABS(y), [1], keep_dims=True)),
        ((1,), lambda y: op.RESHAPE(y, [-1])),  # the rank of a placeholder is a guess too
        ((2, 3), counted),
    ],
)
def test_the_stated_shape_of_a_custom_result_is_not_believed(stated, reader, pinned):
    made = op.CUSTOM(f32("x", 1, 8), custom_code="vendor").typed(f32("", *stated).type)
    model = model_of(op.TANH(reader(made)))
    result, _ = optimised(model, batch=1 if pinned else None)
    assert text(result) == text(model) and not result.edited


def test_what_follows_a_custom_operator_is_still_optimised():
    made = op.CUSTOM(f32("x", 1, 8), custom_code="vendor").typed(f32("", 1, 1).type)
    subject = op.RELU(
        dense(op.SUM(op.RESHAPE(made, [1, 4]).typed(f32("", 1, 4).type), [0], keep_dims=True))
    )
    assert op_counts(optimised(subject)[0]) == {"CUSTOM": 1, "RESHAPE": 1, "FULLY_CONNECTED": 1}


@pytest.mark.parametrize("batch", [-1, 1])
def test_a_squeeze_without_axes_also_drops_a_batch_of_one(batch):
    squeezed = op.SQUEEZE(f32("x", batch, 1, 3)).typed(f32("", *[-1] * (batch < 0), 3).type)
    model = model_of(op.TANH(op.EXPAND_DIMS(squeezed, int(batch < 0))))
    assert_same_resized(model, optimised(model)[0], [(1, 1, 3), (2, 1, 3)])


def test_an_input_that_holds_data_is_an_input_and_keeps_it():
    ones = np.ones((1, 4), np.float32)
    stored = files.unpack(model_bytes(model_of(op.RELU(op.MUL(f32("x", 1, 4), ones)))))
    (graph,) = stored.subgraphs
    graph.inputs = list(graph.operators[0].inputs)
    result, _ = optimised(files.pack(stored))
    assert op_counts(result) == {"MUL": 1} and all(x.uses for x in result.main.inputs)
    written = files.unpack(model_bytes(result))
    (graph,) = written.subgraphs
    assert bytes(written.buffers[graph.tensors[graph.inputs[1]].buffer].data) == ones.tobytes()


def test_a_pinned_shape_that_cannot_run_names_the_operator():
    model = model_of(op.TANH(op.RESHAPE(f32("x", -1, 6), [2, 3])))
    with pytest.raises(UsageError, match=r"do not fit RESHAPE.*cannot be reshaped"):
        optimised(model, batch=4)


def test_a_part_of_a_row_is_a_misfit():
    graph = model_of(op.TANH(dense(f32("x", 1, 4)))).main
    assert not misfits_at(graph, [(1, 8)])
    assert [node.op for node in misfits_at(graph, [(1, 5)])] == ["FULLY_CONNECTED"]


def test_an_index_past_the_end_is_a_misfit():
    column = op.STRIDED_SLICE(f32("x", 2, 3), [0, 2], [2, 3], [1, 1], shrink_axis_mask=2)
    graph = model_of(column).main
    assert not misfits_at(graph, [(2, 4)])
    assert [node.op for node in misfits_at(graph, [(2, 2)])] == ["STRIDED_SLICE"]
