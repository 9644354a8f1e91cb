"""Operator versions, `min_runtime_version`, and what `--max-runtime` makes of them."""

import numpy as np
import pytest

import circlepass
from circlepass.ir import Buffer, Graph, Model, Node, TensorType, Value
from circlepass.ops import versions
from circlepass.ops.options import default_options
from circlepass.ops.releases import first_release, type_release
from circlepass.rewrite import op
from circlepass.schema import schema_of
from tests.formats.files import add_metadata, metadata_of, pack, unpack
from tests.support import f32, model_bytes, model_of, quantization, reloaded, rewritten, tensor

NAME = "min_runtime_version"
INT4_WEIGHTS = Value(TensorType("INT4", (4, 8), quantization([1, 2, 3, 4])), "w", Buffer(bytes(16)))


def single(name, inputs, outputs, version=None):
    """A model of one operator."""
    inputs = [value.clone() for value in inputs]
    graph = Graph(value for value in inputs if not value.is_constant)
    node = graph.add(Node(name, inputs, [v.clone() for v in outputs], default_options(name)))
    node.version = version
    graph.set_outputs(node.outputs)
    return reloaded(Model([graph]))


def of(dtype, *shape, **quant):
    return tensor(dtype, None, *shape or (4,), **quant)


# An operator, the version that it needs, and the first release that has both it and its types.
CASES = {
    "cast from int2": ("CAST", [of("INT2")], [of("FLOAT32")], 8, "2.21"),
    "cast to float8": ("CAST", [of("FLOAT32")], [of("FLOAT8_E5M2")], 9, "2.23"),
    "int16 indices": (
        "TOPK_V2",
        [of("FLOAT32"), Value.constant(np.int32(2))],
        [of("FLOAT32", 2), of("INT16", 2)],
        3,
        "2.13",
    ),
    "from int4": ("QUANTIZE", [of("INT4", scale=1)], [of("INT8", scale=0.5)], 4, "2.21"),
    "hybrid int4": (
        "FULLY_CONNECTED",
        [of("FLOAT32", 1, 8), INT4_WEIGHTS],
        [of("FLOAT32", 1, 4)],
        12,
        "2.17",
    ),
    "float16 sum": ("ADD", [of("FLOAT16")] * 2, [of("FLOAT16")], 6, "2.23"),
    "uint32 choice": ("SELECT_V2", [of("BOOL"), *[of("UINT32")] * 2], [of("UINT32")], 2, "2.12"),
    "unversioned type": ("NEG", [of("BFLOAT16")], [of("BFLOAT16")], 1, "2.17"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_understated", [False, True])
def test_an_older_runtime_refuses_what_it_lacks(case, is_understated):
    name, inputs, outputs, needed, release = CASES[case]
    assert single(name, inputs, outputs).main.nodes[0].version == needed
    model = single(name, inputs, outputs, 1 if is_understated else needed)
    unmended = {"validate": False, "skip": ["expand_quantized_weights"]}
    result, report = rewritten([], model, max_runtime="2.8", **unmended)
    assert len(report.refusals) == 1 and model_bytes(result) == model_bytes(model)
    assert not rewritten([], model, max_runtime=release, validate=False)[1].refusals


def test_a_version_that_no_rule_explains_is_not_lowered():
    model = single("QUANTIZE", [of("FLOAT32")], [of("INT8", scale=1)], version=6)
    assert not rewritten("lower_versions", model, validate=False)[1].applied
    assert "version 6 needs" in rewritten([], model, max_runtime="2.8")[1].refusals[0]


def test_every_type_and_every_version_that_a_type_needs_has_a_release():
    assert all(map(type_release, schema_of("tflite").enums["TensorType"]))
    assert set(versions.HISTORY["operators"]) <= set(schema_of("tflite").enums["BuiltinOperator"])
    for name, row in versions._BY_TYPE.items():
        assert all(type_release(dtype) and first_release(name, row[dtype]) for dtype in row), name


def declared_after_a_rewrite(graph, declared, version=None):
    model = model_of(graph)
    if version:
        model.main.nodes[-1].version = version
        model.edits += 1
    add_metadata(stored := unpack(model_bytes(model)), NAME, declared.encode().ljust(16, b"\0"))
    result = circlepass.optimize(pack(stored), validate=False)
    assert result.report.applied
    written = metadata_of(result.model.to_bytes())[NAME]
    assert written.rstrip(b"\0").decode() == result.report.after.min_runtime
    return result.report.after.min_runtime


@pytest.mark.parametrize(
    ("dtype", "version", "declared", "written"),
    [
        ("FLOAT16", None, "2.23.0", "2.23.0"),
        ("FLOAT32", None, "", "1.5.0"),
        ("FLOAT32", 99, "2.40.0", "2.40.0"),
        ("FLOAT32", 99, "1.5.0", "2.23.0"),
        ("FLOAT32", None, "2.40.1-rc1", "2.40.1"),
    ],
)
def test_the_minimum_runtime_is_never_lowered_for_want_of_knowledge(
    dtype, version, declared, written
):
    x, y = tensor(dtype, "x", 4), tensor(dtype, "y", 4)
    assert declared_after_a_rewrite(op.RESHAPE(x, [4]) + y, declared, version) == written


def test_the_minimum_runtime_falls_when_its_cause_goes():
    graph = op.TANH(op.BROADCAST_TO(op.RESHAPE(f32("x", 2, 2), [4]), [4]))
    assert declared_after_a_rewrite(graph, "2.5.0") == "1.14.0"
