"""The promises of the default pipeline as a whole."""

import os

import pytest

from circlepass.formats import model_bytes
from circlepass.rewrite import build_graph, op
from tests.random_graphs import random_model
from tests.resizing import assert_same_resized, other_sizes
from tests.support import (
    MODELS,
    as_model,
    assert_agrees,
    f32,
    i32,
    interface,
    op_counts,
    reloaded,
    rewritten,
    text,
)

SEEDS = range(int(os.environ.get("CIRCLEPASS_SEEDS", "60")))


def assert_settled(result, resizable):
    data = model_bytes(result)
    again, report = rewritten(None, data, resizable, validate=False)
    assert not report.applied, text(result)
    assert model_bytes(again) == data


@pytest.mark.parametrize("resizable", [False, True], ids=["pinned", "resizable"])
@pytest.mark.parametrize("kind", ["float", "int8", "open", "sized"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_computes_the_same(seed, kind, resizable):
    model = random_model(seed, kind)
    result, report = rewritten(None, model, resizable)
    if resizable:
        assert_same_resized(model, result, other_sizes(model.main.inputs[0].shape), must_run=False)
    assert_agrees(report, model)
    assert interface(reloaded(result)) == interface(model)
    assert [v.type for v in result.main.outputs] == [v.type for v in model.main.outputs]
    assert len(result.main) <= len(model.main), text(model)
    assert_settled(result, resizable)


def test_random_graphs_give_the_passes_work():
    fired = set()
    for seed in range(60):
        fired.update(rewritten(None, random_model(seed), validate=False)[1].applied)
    assert fired >= {"merge_views", "propagate_layout", "remove_identities", "slices_to_split"}


@pytest.mark.parametrize("resizable", [False, True], ids=["pinned", "resizable"])
@pytest.mark.parametrize("path", sorted(MODELS.rglob("*.tflite")), ids=lambda path: path.name)
def test_exported_model_settles_and_gains_no_exotic_operator(path, resizable):
    result, _ = rewritten(None, path, resizable, validate=False)
    before, after = op_counts(as_model(path)), op_counts(result)
    assert all(after[name] <= before[name] for name in ("CUSTOM", "STABLEHLO_COMPOSITE"))
    assert_settled(result, resizable)


def test_no_rewrite_makes_litert_overwrite_a_live_tensor():
    shared = op.SIN(f32("x", 4, 4)) * 3
    # The two TRANSPOSEs are all that keeps the MUL out of the memory of `shared`.
    copied = op.TRANSPOSE(op.TRANSPOSE(op.RESHAPE(shared, [2, 8]), [1, 0]), [1, 0])
    outputs = [op.CUMSUM(copied * f32("y", 8), 1), op.COS(shared)]
    assert rewritten(None, outputs)[1].validation.status == "validated"


def test_layout_stays_where_the_other_would_be_slower():
    x = op.TRANSPOSE(f32("x", 1, 32, 32, 6), [0, 3, 1, 2])
    graph = op.TRANSPOSE(op.GATHER(x, [0, 3, 1, 4, 2, 5], axis=1), [0, 2, 3, 1])
    assert op_counts(rewritten(None, graph)[0])["TRANSPOSE"] == 2
    assert op_counts(rewritten("propagate_layout", graph)[0]) == {"GATHER": 1}


@pytest.mark.parametrize("seed", SEEDS)
def test_layout_propagation_alone_computes_the_same(seed):
    """Alone it meets the chains that other passes would have merged, and ignores speed."""
    model = random_model(seed, ["float", "int8", "open"][seed % 3])
    assert_agrees(rewritten("propagate_layout", model)[1], model)


def test_static_shape_that_a_loop_outgrows_is_not_folded():
    def variables():
        return i32("count"), f32("state", 1)

    count, state = variables()
    grown = op.CONCATENATION(state, op.CAST(op.SHAPE(state), out_data_type="FLOAT32"), axis=0)
    body = build_graph([count, state], [op.ADD(count, 1), grown])
    count, state = variables()
    cond = build_graph([count, state], [op.LESS(count, 3)])
    final = op.WHILE(0, f32("x", 1), cond=cond, body=body)[1]
    result, report = rewritten(None, [op.SUM(final, [0]), op.SHAPE(final)])
    assert report.validation.equal and op_counts(result)["SHAPE"] == 2


def test_a_tensor_may_be_overwritten_once_its_other_readers_have_run():
    shared = op.SIN(f32("x", 4, 4)) * 3
    copied = op.TRANSPOSE(op.TRANSPOSE(op.RESHAPE(shared, [2, 8]), [1, 0]), [1, 0])
    graph = op.CUMSUM(copied * op.SUM(shared, [0, 1]), 1)
    result, report = rewritten("remove_identities", graph)
    assert report.validation.equal and op_counts(result)["TRANSPOSE"] == 0
