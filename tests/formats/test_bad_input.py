import io
import os
import zipfile

import pytest
from ai_edge_litert import schema_py_generated as fb

import circlepass
from circlepass.formats import writer
from tests.formats.files import OPS, code, pack, small_model, tensor

GOOD = pack(small_model())


def changed(change):
    model = small_model()
    change(model, model.subgraphs[0])
    return pack(model)


def nested(depth, cycle=False):
    def graph(callee):
        options = fb.CallOnceOptionsT(initSubgraphIndex=callee)
        tag = fb.BuiltinOptions.CallOnceOptions
        return fb.SubGraphT(
            operators=[fb.OperatorT(builtinOptionsType=tag, builtinOptions=options)]
        )

    graphs = [graph(i + 1) for i in range(depth)] + [graph(0) if cycle else fb.SubGraphT()]
    return pack(fb.ModelT(version=3, operatorCodes=[code(OPS.CALL_ONCE)], subgraphs=graphs))


class Shared:
    """One table, however often it is referred to."""

    def __init__(self, table):
        self.table, self.position = table, None

    def Pack(self, builder):
        self.position = self.position or self.table.Pack(builder)
        return self.position


def referred_to_many_times():
    graph = fb.SubGraphT(tensors=[Shared(tensor("t"))] * 2000)
    return pack(fb.ModelT(version=3, subgraphs=[Shared(graph)] * 2000))


def with_archive(content, compression=zipfile.ZIP_DEFLATED, claimed_size=None):
    file = io.BytesIO(GOOD)
    with zipfile.ZipFile(file, "a", compression) as archive:
        archive.writestr("../labels.txt", content)
        archive.infolist()[0].file_size = claimed_size or len(content)
    return file.getvalue()


BAD = {
    "empty": (b"", "empty"),
    "truncated": (GOOD[: len(GOOD) // 2], "truncated"),
    "header only": (GOOD[:8], "truncated"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    "web page": (b"\n\n<!DOCTYPE html><html>", "web page"),
    "onnx": (b"\x08\x08\x12\x07pytorch", "ONNX"),
    "h5": (b"\x89HDF\r\n\x1a\n" + bytes(64), "Keras"),
    "keras": (b"PK\x03\x04" + bytes(64) + b"PK\x05\x06" + bytes(18), "keras"),
    "text": (b"hello, world", "identifier"),
    "no graph": (pack(fb.ModelT(version=3)), "no graph"),
    "tensor index": (changed(lambda m, g: g.operators[0].inputs.append(99)), "tensor 99"),
    "negative index": (changed(lambda m, g: g.outputs.append(-2)), "tensor -2"),
    "buffer index": (changed(lambda m, g: setattr(g.tensors[4], "buffer", 50)), "buffer 50"),
    "code index": (changed(lambda m, g: m.operatorCodes.pop()), "operator code 2"),
    "short constant": (
        changed(lambda m, g: setattr(g.tensors[4], "shape", [1 << 30] * 2)),
        "needs",
    ),
    "empty and huge": (
        changed(lambda m, g: setattr(g.tensors[4], "shape", [0] + [1 << 30] * 3)),
        "impossible",
    ),
    "out of order": (changed(lambda m, g: g.operators.reverse()), "before it is computed"),
    "two producers": (changed(lambda m, g: g.operators.append(g.operators[-1])), "overwrites"),
    "offset past the end": (
        changed(lambda m, g: m.buffers.append(fb.BufferT(offset=64, size=1 << 40))),
        "outside",
    ),
    "rank": (changed(lambda m, g: g.tensors.append(tensor("t", [1] * 1000))), "limit"),
    "cycle": (nested(2, cycle=True), "cycle"),
    "deep": (nested(2000), "nest"),
    "referred to many times": (referred_to_many_times(), "far more often"),
    "zip bomb": (with_archive(b"x", claimed_size=1 << 31), "unpack to over"),
    "zip that lies": (with_archive(bytes(1 << 20), claimed_size=10), "ZIP"),
    "zip in bzip2": (with_archive(b"x", zipfile.ZIP_BZIP2), "neither"),
    "truncated zip": (with_archive(b"labels")[:-30], "truncated"),
}


@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize("command", [(), ("show",)])
def test_bad_file_gets_one_line(cli, tmp_path, case, command):
    data, cause = BAD[case]
    path = tmp_path / "model.tflite"
    path.write_bytes(data)
    status, out, err = cli(*command, path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert str(path) in err and cause in err.replace(str(path), "")
    assert os.listdir(tmp_path) == ["model.tflite"]


def test_nesting_that_real_models_have_is_read():
    assert circlepass.load(nested(30)).format == "tflite"


@pytest.mark.parametrize(("name", "cause"), [("", "folder"), ("missing.tflite", "No such file")])
def test_bad_path(cli, tmp_path, name, cause):
    status, _, err = cli(tmp_path / name)
    assert status == 2 and cause in err and str(tmp_path) in err


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "folder"), ("missing/out.tflite", "does not exist"), ("x" * 300, "too long")],
)
def test_unwritable_output(cli, tmp_path, name, cause):
    (tmp_path / "in.tflite").write_bytes(GOOD)
    status, _, err = cli("convert", tmp_path / "in.tflite", tmp_path / name)
    assert (status, err.count("\n")) == (2, 1) and cause in err
    assert os.listdir(tmp_path) == ["in.tflite"]


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(28, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_failed_write_leaves_the_old_file_whole(cli, tmp_path, monkeypatch, failure, status):
    def write_half(file, pieces):
        file.write(b"half")
        raise failure

    path = tmp_path / "model.tflite"
    path.write_bytes(GOOD)
    monkeypatch.setattr(writer, "write_pieces", write_half)
    assert cli(path, "-o", path, "--no-validate").status == status
    assert path.read_bytes() == GOOD and os.listdir(tmp_path) == ["model.tflite"]
