import flatbuffers
import numpy as np
import pytest

import circlepass
from circlepass.formats import read_model, write_model
from circlepass.formats.decoder import Decoder
from circlepass.formats.encoder import Encoder, join
from circlepass.ir import Graph, Node, Signature, TensorType, Value
from circlepass.rewrite import op
from circlepass.schema import Schema
from circlepass.surgery import boundary
from circlepass.validate import litert
from tests.support import f32, model_of, outputs_of, quantization, weights

# The part of the metadata schema that these tests use, read by the codec and not by the editor.
DESCRIPTION = Schema(
    "metadata",
    {
        "enums": {},
        "tables": {
            "Model": {"name": [0, "string", None], "subgraphs": [3, "[Graph]", None]},
            "Graph": {
                "inputs": [2, "[Tensor]", None],
                "outputs": [3, "[Tensor]", None],
                "groups": [8, "[Group]", None],
            },
            "Tensor": {"name": [0, "string", None], "about": [1, "string", None]},
            "Group": {"name": [0, "string", None], "members": [1, "[uint32]", None]},
        },
    },
)


def named(model, *names):
    """Names the results of the operators in order, and adds a signature."""
    graph = model.main
    for node, name in zip(graph.nodes, names, strict=True):
        graph.rename(node.output, name)
    sides = ([(f"sig_{v.name}", v) for v in side] for side in (graph.inputs, graph.outputs))
    model.signatures.append(Signature("serve", graph, *sides))
    return model


def two_heads():
    hidden = op.TANH(op.FULLY_CONNECTED(f32("a", -1, 3), weights(4, 3), weights(4)))
    model = model_of(op.SOFTMAX(hidden), hidden * f32("b", 4))
    return named(model, "net/dense;net/bias", "embedding", "scores", "scaled")


@pytest.fixture
def edit(cli, tmp_path):
    """Runs a command on a model. Returns the result, which was validated, or else the error."""

    def run(command, model, *arguments, fails=0):
        write_model(model, tmp_path / "in.tflite")
        out = tmp_path / "out.tflite"
        outcome = cli(command, tmp_path / "in.tflite", "-o", out, "--strict", *arguments)
        assert outcome.status == fails, outcome
        if fails:
            assert not out.exists() and outcome.err.count("\n") == 1
            return outcome.err
        run.err = outcome.err
        return read_model(out.read_bytes())

    return run


def sides(model):
    return [[value.name for value in side] for side in (model.main.inputs, model.main.outputs)]


def signature(model):
    (only,) = model.signatures
    return [[(name, value.name) for name, value in side] for side in (only.inputs, only.outputs)]


def ops(model):
    return [node.op for node in model.main.nodes]


def test_extract_exposes_an_embedding(edit):
    result = edit("extract", two_heads(), "--to", "embedding")
    assert ops(result) == ["FULLY_CONNECTED", "TANH"]
    assert signature(result) == [[("sig_a", "a")], [("embedding", "embedding")]]


def test_extract_from_a_tensor_keeps_the_inputs_that_are_still_needed(edit):
    result = edit("extract", two_heads(), "--from", "embedding")
    assert ops(result) == ["SOFTMAX", "MUL"]
    assert sides(result) == [["embedding", "b"], ["scores", "scaled"]]
    assert "also needs the input 'b'" in edit.err


def test_extract_takes_indices_and_signature_names(edit):
    model = two_heads()
    index = model.main.nodes[0].output.stored.position
    result = edit("extract", model, "--from", f"#{index}", "--to", "sig_scores")
    assert ops(result) == ["TANH", "SOFTMAX"]


def test_extract_cuts_off_a_custom_operator_that_cannot_run(edit):
    x = f32("x", 2)
    unknown = op.CUSTOM(op.TANH(x), custom_code="Post", custom_options=None).typed(x.type)
    result = edit("extract", named(model_of(unknown), "raw", "boxes"), "--to", "raw")
    assert ops(result) == ["TANH"]


def test_extract_cuts_at_one_result_of_several(edit):
    halves = op.SPLIT(0, op.TANH(f32("x", 4)), num_splits=2)
    model = named(model_of(halves[0] - halves[1]), "t", "half", "y")
    result = edit("extract", model, "--from", "half")
    names = [value.name for value in result.main.values()]
    assert sides(result)[0] == ["half", "x"] and names.count("half") == 1


def test_a_wrong_cut_is_caught(edit, monkeypatch):
    real = boundary.Boundary.substitute

    def also_swaps(self, old, new):
        real(self, old, new)
        (user,) = new.users
        first, second = user.inputs
        self.graph.set_input(user, 0, second)
        self.graph.set_input(user, 1, first)

    monkeypatch.setattr(boundary.Boundary, "substitute", also_swaps)
    model = named(model_of(op.TANH(f32("x", 4)) - weights(4)), "t", "y")
    assert "differ" in edit("extract", model, "--from", "t", fails=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("extract --to embeding", "did you mean embedding"),
        ("extract --to net/bias", "did you mean net/dense;net/bias"),
        ("extract --from scaled --to scores", "computed from 'scaled'"),
        ("extract --signature other", "it has serve"),
        ("extract", "give --from"),
        ("io", "at least one edit"),
        ("io --rename scores=a", "would be named 'a'"),
        ("io --rename embedding=e", "no input or output is named"),
        ("io --rename scores", "OLD=NEW"),
        ("io --drop-input b", "still read"),
        ("io --drop-input a=1", "does not fit"),
        ("io --drop-input b=missing.npy", "No such file"),
        ("io --drop-output scores --drop-output scaled", "no output would be left"),
        ("io --add-output scores", "an output already"),
        ("io --integer-input", "no QUANTIZE reads it"),
        ("io --nhwc-output scores", "rank"),
    ],
)
def test_bad_requests_get_one_line(edit, arguments, message):
    command, *rest = arguments.split()
    assert message in edit(command, two_heads(), *rest, fails=2)


def test_io_renames_reorders_and_adds(edit):
    arguments = "--rename sig_a=x --rename scores=p --input-order b --add-output embedding"
    result = edit("io", two_heads(), *arguments.split(), "--output-order", "embedding,scaled")
    assert sides(result) == [["b", "x"], ["embedding", "scaled", "p"]]
    assert signature(result) == [
        [("sig_b", "b"), ("x", "x")],
        [("embedding", "embedding"), ("sig_scaled", "scaled"), ("p", "p")],
    ]


def test_io_swaps_two_names(edit):
    assert sides(edit("io", two_heads(), "--rename", "a=b", "--rename", "b=a"))[0] == ["b", "a"]


def test_io_drops_an_output_and_the_input_that_only_it_needed(edit):
    result = edit("io", two_heads(), "--drop-output", "scaled", "--drop-input", "b")
    assert sides(result) == [["a"], ["scores"]] and "MUL" not in ops(result)


def test_io_makes_an_input_constant(edit, tmp_path):
    np.save(tmp_path / "b.npy", weights(4))
    for given, expected in ((2, np.full(4, 2)), (tmp_path / "b.npy", weights(4))):
        result = edit("io", two_heads(), "--drop-input", f"b={given}")
        assert np.array_equal(result.main.nodes[-1].input(1).array, expected)


def quantized(x):
    return op.QUANTIZE(x).typed(TensorType("INT8", x.shape, quantization(0.05, 3)))


def dequantized(x):
    return op.DEQUANTIZE(x).typed(TensorType("FLOAT32", x.shape))


@pytest.mark.parametrize("is_quantize_outside", [True, False])
def test_io_gives_integer_channels_last_tensors(edit, is_quantize_outside):
    def to_last(x):
        return op.TRANSPOSE(x, [0, 2, 3, 1])

    def to_first(x):
        return op.TRANSPOSE(x, [0, 3, 1, 2])

    x = f32("x", 1, 2, 3, 4)
    inner = to_last(quantized(x)) if is_quantize_outside else quantized(to_last(x))
    inner = op.REVERSE_V2(inner, [1])
    y = dequantized(to_first(inner)) if is_quantize_outside else to_first(dequantized(inner))
    flags = ["--integer-input", "--integer-output", "--nhwc-input", "--nhwc-output"]
    result = edit("io", named(model_of(y), *"abcdy"), *flags)
    assert ops(result) == ["REVERSE_V2"]
    assert signature(result) == [[("sig_x", "x")], [("sig_y", "y")]]
    assert result.main.inputs[0].type == TensorType("INT8", (1, 3, 4, 2), quantization(0.05, 3))


def test_io_serves_channels_first_readers_of_a_channels_last_input(edit, tmp_path):
    model = model_of(op.TRANSPOSE(op.MUL(f32("x", 1, 3, 3, 3), weights(3, 1, 1)), [0, 2, 3, 1]))
    edit("io", model, "--nhwc-input")
    assert "a TRANSPOSE was added" in edit.err
    image = weights(1, 3, 3, 3)
    (outputs,) = litert.run(str(tmp_path / "out.tflite"), [(None, {0: image})], False)
    np.testing.assert_allclose(outputs[0], image * weights(3, 1, 1).ravel())


def test_io_does_not_transpose_what_is_channels_last_already(edit):
    model = model_of(op.TRANSPOSE(f32("x", 1, 3, 3, 3), [0, 3, 1, 2]))
    assert "no TRANSPOSE" in edit("io", model, "--nhwc-input", fails=2)


def described(model, inputs, outputs):
    graph = {
        side: [{"name": name, "about": f"about {name}"} for name in names]
        for side, names in (("inputs", inputs), ("outputs", outputs))
    }
    root = {"name": "demo", "subgraphs": [graph | {"groups": [{"name": "all"}]}]}
    model.set_metadata("TFLITE_METADATA", join(Encoder(DESCRIPTION).finish("Model", root, b"M001")))
    return model


def test_the_description_follows(edit):
    model = described(two_heads(), ["a", "gain"], ["probability", "scaled"])
    arguments = "--rename a=x --rename scores=p --input-order b --drop-output scaled"
    result = edit("io", model, *arguments.split(), "--add-output", "embedding")
    data = result.find_metadata("TFLITE_METADATA").view
    assert flatbuffers.util.BufferHasIdentifier(bytes(data), 0, b"M001")
    graph = {
        "inputs": [{"name": "gain", "about": "about gain"}, {"name": "x", "about": "about a"}],
        "outputs": [{"name": "probability", "about": "about probability"}, {"name": "embedding"}],
        "groups": [{"name": "all", "members": ()}],
    }
    assert Decoder(data, DESCRIPTION).root("Model") == {"name": "demo", "subgraphs": [graph]}


def test_a_description_that_does_not_fit_is_dropped_with_a_warning(edit):
    damaged = two_heads()
    damaged.set_metadata("TFLITE_METADATA", b"\xff" * 24)
    for model in (damaged, described(two_heads(), ["a"], ["scores"])):
        assert edit("extract", model, "--to", "embedding").find_metadata("TFLITE_METADATA") is None
        assert "dropped the TFLITE_METADATA" in edit.err


def test_one_signature_of_several(edit):
    model, other = two_heads(), named(model_of(op.ABS(op.NEG(f32("z", 2)))), "minus", "size")
    other.main.stored, other.signatures[0].key = None, "second"
    model.entries += other.entries
    model.signatures += other.signatures
    assert "--signature" in edit("extract", model, "--to", "minus", fails=2)
    result = edit("io", model, "--signature", "second", "--rename", "z=w")
    assert [each.inputs[0][0] for each in result.signatures] == ["sig_a", "w"]
    result = edit("extract", model, "--signature", "second", "--to", "minus")
    assert ops(result) == ["NEG"] and signature(result)[0] == [("sig_z", "z")]


def test_state_is_written_only_where_the_part_reads_it(edit):

    x, handle = f32("x", 2), Value(TensorType("RESOURCE", ()), "handle")
    early, old, total, late = (f32(name, 2) for name in ("early", "old", "total", "late"))
    init, first = Graph(), Value(handle.type)
    variable = {"container": "", "shared_name": "v"}
    init.add(Node("VAR_HANDLE", [], [first], variable))
    init.add(Node("ASSIGN_VARIABLE", [first, Value.constant(weights(2))], [], {}))
    model = model_of(op.TANH(f32("unused", 1)))
    model.entries = [graph := Graph([x])]
    for node in (
        Node("CALL_ONCE", [], [], {"init": init}),
        Node("TANH", [x], [early], {}),
        Node("VAR_HANDLE", [], [handle], variable),
        Node("READ_VARIABLE", [handle], [old], {}),
        Node("SQUARED_DIFFERENCE", [old, early], [total], {}),
        Node("ASSIGN_VARIABLE", [handle, total], [], {}),
        Node("NEG", [total], [late], {}),
    ):
        graph.add(node)
    graph.set_outputs([late])
    assert ops(edit("extract", model, "--to", "early")) == ["TANH"]
    assert ops(edit("extract", model, "--from", "total")) == ["NEG"]
    assert ops(edit("extract", model, "--to", "old")) == ops(model)[:-1]


def test_io_adds_a_signature_once(cli, tmp_path):
    write_model(model_of(op.SUB(f32("a", 2), f32("b", 2))), source := tmp_path / "m.tflite")
    out = tmp_path / "s.tflite"
    assert cli("io", source, "--add-signature", "run", "-o", out).status == 0
    model = circlepass.load(out)
    found = outputs_of(model, a=np.float32([3, 5]), b=np.float32([1, 1]))
    assert list(model.signatures) == ["run"] and list(found["out0"]) == [2, 4]
    assert "'run' already" in cli("io", out, "--add-signature", "other", "-o", source).err


@pytest.mark.parametrize("first_has_one", [False, True])
def test_each_tensor_of_a_merged_model_keeps_its_description(edit, tmp_path, first_has_one):
    first = model_of(op.SIN(f32("x", 1, 3)))
    write_model(described(two_heads(), ["a", "gain"], ["p", "q"]), second := tmp_path / "b.tflite")
    result = edit("merge", described(first, ["in"], ["mid"]) if first_has_one else first, second)
    (graph,) = Decoder(result.find_metadata("TFLITE_METADATA").view, DESCRIPTION).root("Model")[
        "subgraphs"
    ]
    assert [each["name"] for each in graph["inputs"]] == ["in" if first_has_one else "x", "gain"]
    assert [each["about"] for each in graph["outputs"]] == ["about p", "about q"]
