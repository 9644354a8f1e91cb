"""--target, --max-runtime and `check`, and the guards of the default pipeline."""

import json

import numpy as np
import pytest

from circlepass.errors import UsageError
from circlepass.formats import read_model, write_model
from circlepass.ir import Value
from circlepass.ops.options import is_operator
from circlepass.ops.releases import min_runtime, parse_release
from circlepass.passes.recurrent.sequence_ops import to_sequence_ops
from circlepass.pipeline.registry import Registry
from circlepass.rewrite import op, rule
from circlepass.targets import find_target, replacers, target_names
from circlepass.targets.target import ANY
from tests.passes.recurrent.layers import simple
from tests.support import (
    as_model,
    f32,
    i8,
    i32,
    op_counts,
    rewritten,
    scaled,
    tensor,
    text,
    weights,
)


def refused(name, subject):
    return [each.node.op for each in find_target(name).refusals(as_model(subject))]


def gelu_block():
    hidden = op.FULLY_CONNECTED(f32("x", 1, 3, 4), weights(5, 4), weights(5), keep_num_dims=True)
    return op.REVERSE_V2(op.GELU(hidden), [1])


@pytest.fixture
def saved(tmp_path):
    def save(subject, name="model.tflite"):
        write_model(as_model(subject), tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", target_names())
def test_the_data_names_real_operators_and_passes(name):
    target = find_target(name)
    lists = [*target.operators.values(), *(limit.operators for limit in target.limits)]
    named = {each.partition("(")[0] for each in " ".join(lists).split()} - {ANY}
    assert [each for each in named if not is_operator(each)] == []
    specs = [limit.passes for limit in target.limits if isinstance(limit.passes, str)]
    passes = Registry().parse(" ".join([target.prepare, *specs, *replacers._ROWS]).split())
    assert not any(each.approximate for each in passes), "those run only on request"


def test_each_target_loses_only_what_it_refuses():
    on_micro, _ = rewritten(None, gelu_block(), target="micro")
    on_gpu, _ = rewritten(None, op.LOG_SOFTMAX(gelu_block()), target="gpu")
    assert {"GELU", "REVERSE_V2"} & op_counts(on_micro).keys() == {"REVERSE_V2"}
    assert {"GELU", "LOG_SOFTMAX"} & op_counts(on_gpu).keys() == {"GELU"}


def test_of_two_operators_of_one_kind_only_the_refused_one_changes():
    x = f32("x", 2, 3, 4)
    result, _ = rewritten([], [op.SOFTMAX(x), op.SOFTMAX(x, beta=2.0)], target="gpu")
    assert (op_counts(result)["SOFTMAX"], op_counts(result)["EXP"]) == (1, 1)


@pytest.mark.parametrize("name", ["micro", "gpu"])
def test_a_second_run_changes_nothing(name):
    graph = [gelu_block(), op.GELU(f32("y", 4), approximate=True)]
    once, report = rewritten(None, graph, target=name)
    assert report.validation.equal and not report.refusals
    assert text(rewritten(None, once, target=name, validate=False)[0]) == text(once)


def test_what_is_left_is_listed_and_the_rest_is_written(cli, saved, tmp_path):
    model = saved([gelu_block(), op.TILE(f32("y", 2), i32("z", 1))])
    status, _, err = cli(model, "--target", "micro", "-o", tmp_path / "out.tflite")
    assert status == 1
    assert "still refused: TILE" in err and "decompose_tile declined" in err
    assert "GELU" not in op_counts(read_model(tmp_path / "out.tflite"))


def test_packed_weights_are_expanded_for_the_operator_that_they_make_illegal():
    table = op.DEQUANTIZE(weights(5, 4).astype(np.float16))
    result, _ = rewritten([], op.GATHER(table, i32("ids", 3), axis=0), target="gpu")
    assert op_counts(result).keys() == {"GATHER"}


def test_skip_holds_back_a_mend():
    _, report = rewritten(None, gelu_block(), target="micro", skip=["decompose_gelu"])
    assert [line.split()[0] for line in report.refusals] == ["GELU"]


def test_a_layer_loses_its_state_only_on_request(cli, saved, tmp_path):
    path, out = saved(to_sequence_ops(simple("lstm"))), tmp_path / "out.tflite"
    advice = "--pass unroll_sequence_ops,default"
    status, _, err = cli(path, "--target", "gpu", "-o", out)
    assert status == 1 and advice in err and "zero state" in err
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in op_counts(read_model(out))
    assert advice in cli("check", path, "--target", "gpu")[1]
    status, _, err = cli(path, "--target", "gpu", "-o", out, *advice.split())
    assert status == 0 and "zero state" in err


def test_the_gpu_takes_an_embedding_that_wraps_negative_indices():
    ids = i32("ids", 1, 7)
    lookup = op.GATHER(weights(70, 4), op.SELECT_V2(op.LESS(ids, 0), op.ADD(ids, 70), ids), axis=0)
    _, report = rewritten(None, lookup, target="gpu")
    assert report.validation.equal and not report.refusals


def test_a_quantised_select_on_a_computed_mask_is_mended():
    masked = op.SELECT_V2(tensor("BOOL", "c", 2, 3, 4), i8("x", 2, 3, 4), i8("y", 2, 3, 4))
    _, report = rewritten(None, scaled(masked, 0.05), target="gpu")
    assert report.validation.equal and not report.refusals


def test_a_high_rank_between_two_reshapes_goes():
    x = op.RESHAPE(f32("x", 4, 3, 4), [1, 4, 3, 2, 2])
    centred = x - op.MEAN(x, [1, 2, 4], keep_dims=True)
    scale = op.RSQRT(op.MEAN(centred * centred, [1, 2, 4], keep_dims=True) + 0.1)
    _, report = rewritten([], op.RESHAPE(centred * scale, [4, 3, 4]), target="gpu")
    assert report.validation.equal and not report.refusals


def test_a_float_model_is_not_torn_up_for_an_npu():
    result, report = rewritten([], gelu_block(), target="ethos-u")
    assert not report.applied and len(report.refusals) == len(result.main)


def test_a_circle_model_for_micro_becomes_a_tflite_file(cli, saved):
    path = saved(op.TANH(f32("x", 4)), "model.circle")
    status, out, _ = cli("check", path, "--target", "micro")
    assert status == 1 and "write a .tflite" in out
    assert rewritten(None, path, target="micro")[0].format == "tflite"


def test_check_names_a_pass_only_where_it_mends(cli, saved):
    x = f32("x", 2)
    path = saved([op.TILE(x, [2]), op.TILE(x, i32("z", 1))])
    status, out, _ = cli("check", path, "--target", "micro", "--json")
    report = json.loads(out)
    assert status == 1 and not report["accepted"] and report["register"] == ["TILE"]
    assert [(each["tensor"], each["mend"]) for each in report["refusals"]] == [
        ("out0", "decompose_tile"),
        ("out1", None),
    ]


@pytest.mark.parametrize(("shape", "flag"), [((-1, 3), "--batch"), ((1, -1), "--input-shape")])
def test_check_names_the_pinning_that_mends(cli, saved, shape, flag):
    x = f32("x", *shape)
    path = saved(op.BROADCAST_TO(op.MEAN(x, [0, 1]), op.SHAPE(x)).typed(x.type))
    status, out, _ = cli("check", path, "--target", "gpu")
    assert status == 1 and f"optimising with {flag}" in out and "no pass" not in out


def test_check_pins_shapes_first(cli, saved):
    path = saved(op.RESHAPE(f32("x", -1, 3, 4), [-1, 4]))
    status, out, _ = cli("check", path, "--target", "micro")
    assert status == 1 and "--batch" in out
    status, out, _ = cli("check", path, "--target", "micro", "--batch", 2)
    assert status == 0 and "register (1): RESHAPE" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs --target"),
        (["--target", "mikro"], "micro"),
        (["--max-runtime", "new"], "no TFLite release"),
    ],
)
def test_check_rejects_bad_usage(cli, saved, arguments, message):
    status, _, err = cli("check", saved(gelu_block()), *arguments)
    assert status == 2 and message in err


@pytest.mark.parametrize("release", ["1.14", "2.8"])
def test_max_runtime_legalises_what_is_too_new(release):
    product = op.BATCH_MATMUL(gelu_block(), f32("y", 1, 5, 2))
    result, report = rewritten(None, product, max_runtime=release)
    assert report.validation.equal and not report.refusals
    assert parse_release(min_runtime(result)) <= parse_release(release)


@pytest.mark.parametrize(
    ("name", "other", "aborts"),
    [
        ("MUL", (1, 3, 1, 1, 1), True),
        ("MUL", (2,), False),
        ("ADD", (1, 3, 1, 1, 1), False),
        ("GREATER", (2,), True),
        ("GREATER", (2, 3, 2, 3, 2), False),
    ],
)
def test_max_runtime_knows_broadcasts_that_no_version_records(name, other, aborts):
    """As in tflite-runtime 2.14."""
    graph = op(name)(f32("x", 2, 3, 2, 3, 2), f32("y", *other))
    _, report = rewritten([], graph, max_runtime="2.14")
    assert ("reduce_rank" in report.applied) == aborts
    assert report.validation.equal and not report.refusals


def test_max_runtime_holds_back_a_named_pass():
    graph = op.FULLY_CONNECTED(f32("x", 3, 4), f32("y", 5, 4), None)
    _, report = rewritten("fc_to_bmm", graph, max_runtime="2.2")
    assert not report.applied and "needs TFLite 2.3" in report.near_misses[0].reason
    with pytest.raises(UsageError):
        rewritten(None, graph, max_runtime="2.x")


@rule(lambda x: op.MUL(x, x), quantized=True)
def to_power(x, out):
    return op.POW(x, Value.constant(np.array(2, np.float32))) if x.type.is_float else op.DIV(x, x)


to_power.name = "merge_affine"  # so that it takes that pass's place in the default pipeline


def test_the_default_pipeline_spares_a_model_that_micro_took():
    x = f32("x", 4)
    settings = {"plugins": [to_power], "validate": False}
    assert "POW" not in op_counts(rewritten("default", op.MUL(x, x), **settings)[0])
    never_ran = [op.MUL(x, x), op.SIGN(x)]
    assert refused("micro", never_ran) == ["SIGN"]
    assert "POW" in op_counts(rewritten("default", never_ran, **settings)[0])


def test_the_default_pipeline_leaves_on_the_npu_what_was_there():
    x = i8("x", 4)
    _, report = rewritten("default", scaled(op.MUL(x, x), 0.1), plugins=[to_power], validate=False)
    assert not report.applied and "Ethos-U would refuse" in report.near_misses[0].reason


def test_only_a_target_that_runs_xnnpack_declines_for_its_sake():
    x = f32("x", 2, 8)
    parts = [op.SIN(op.SLICE(x, [0, 0], [2, 3])), op.COS(op.SLICE(x, [0, 3], [2, 5]))]
    result, report = rewritten(None, parts)
    assert "SPLIT_V" not in op_counts(result) and "XNNPACK" in "".join(report.explanation())
    result, report = rewritten(None, parts, target="micro")
    assert "SPLIT_V" in op_counts(result) and "XNNPACK" not in "".join(report.explanation())
