"""The fusions on models that scripts/models/fusions.py had TensorFlow convert."""

import pytest

from circlepass.pipeline.registry import builtin_passes
from tests.support import MODELS, as_model, assert_rewrites, corpus, op_counts, rewritten

COMPOSITE = "STABLEHLO_COMPOSITE"


def converted(name):
    return as_model(MODELS / "fusions" / f"{name}.tflite")


@pytest.mark.parametrize("name", ["any_batch", "any_length", "two_axes", "middle_axis", "fp16"])
def test_keras_layer_norm(name):
    model = converted(f"layer_norm_{name}")
    assert_rewrites("fuse_layer_norm", model, ops=[COMPOSITE])
    counts = op_counts(assert_rewrites(None, model))
    assert counts.total() - counts["DEQUANTIZE"] == 9


def test_int8_layer_norm_keeps_its_own_operators():
    model = converted("layer_norm_int8")
    result = assert_rewrites("fuse_layer_norm", model, ops=["QUANTIZE", COMPOSITE, "DEQUANTIZE"])
    assert op_counts(result) - op_counts(model) == {COMPOSITE: 1}


@pytest.mark.parametrize(
    ("name", "fusion", "made"),
    [
        ("norms", "fuse_rms_norm", COMPOSITE),
        ("norms", "fuse_instance_norm", COMPOSITE),
        ("activations", "fuse_gelu", "GELU"),
        ("activations", "fuse_hard_swish", "HARD_SWISH"),
        ("activations", "fuse_prelu", "PRELU"),
        ("activations", "fuse_leaky_relu", "LEAKY_RELU"),
        ("activations", "fuse_softmax", "SOFTMAX"),
        ("attention", "fuse_sibling_fc", "SPLIT"),
        ("attention", "fuse_add_n", "ADD_N"),
    ],
)
def test_makes_its_operator(name, fusion, made):
    assert op_counts(assert_rewrites(fusion, converted(name)))[made]


@pytest.mark.parametrize(
    ("fusion", "gone"),
    [("fuse_activation", "RELU"), ("bmm_to_fc", "BATCH_MATMUL"), ("fuse_relu6", "MINIMUM")],
)
def test_what_the_converter_left_unfused(fusion, gone):
    model = converted("unfused")
    assert op_counts(assert_rewrites(fusion, model))[gone] < op_counts(model)[gone]


def test_flex_erf_goes_with_its_gelu():
    result, _ = rewritten("fuse_gelu", converted("gelu_erf"), validate=False)
    assert [(n.op, n.options["approximate"]) for n in result.main.nodes] == [("GELU", False)]


def test_temporal_convolutions_with_an_open_batch():
    passes = ["fuse_dilation", "fuse_pad", "fuse_affine_after", "fuse_affine_before"]
    counts = op_counts(assert_rewrites(passes, converted("temporal")))
    assert counts.keys() <= {"CONV_2D", "RESHAPE", "EXPAND_DIMS"}


def test_every_fusion_keeps_the_quantisation_of_an_int8_model():
    fusions = [
        each for each in builtin_passes() if ".fuse." in each.module and not each.approximate
    ]
    result, report = rewritten(fusions, converted("layer_norm_int8"))
    assert report.validation.status == "validated"
    assert all(v.type.quant for n in result.nodes() for v in n.outputs if v.type.dtype == "INT8")


# TensorFlow's converter mostly makes these fusions itself, so the models come from the corpus.
FROM_THE_CORPUS = {
    "fuse_activation": "onnx2tf_conv1d.*",
    "fuse_rsqrt": "onnx2tf_rmsnorm.*",
    "bmm_to_fc": "onnx2tf_llama.*",
    "fuse_transpose_into_bmm": "tf215_encoder.*",
    "fuse_pad": "onnx2tf_deconv.*",
    "fuse_dilation": "dilated_conv.*",
}


@pytest.mark.parametrize(
    ("fusion", "path"),
    [(name, *each.values) for name, pattern in FROM_THE_CORPUS.items() for each in corpus(pattern)],
)
def test_on_the_corpus(fusion, path):
    assert_rewrites(fusion, path)


def test_constant_chain_of_a_bias_and_a_batch_norm():
    model = converted("temporal")
    assert len(assert_rewrites("merge_affine", model).main) == len(model.main) - 1
