import io
import json
import zipfile
from pathlib import Path

import pytest

from circlepass.formats import model_bytes, read_model
from circlepass.rewrite import op
from tests.support import ROOT, f32, model_of, op_counts

WASTEFUL = model_bytes(model_of(op.GELU(f32("x", 2, 3) * 1.0)))
LEAN = model_bytes(model_of(op.TANH(f32("x", 2, 3))))


def task(parts, alignment=64):
    """As MediaPipe writes one: stored, with zeros before each part's header."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in parts.items():
            file.write(bytes(-(file.tell() + 30 + len(name)) % alignment))
            archive.start_dir = file.tell()
            archive.writestr(zipfile.ZipInfo(name, (2024, 5, 6, 7, 8, 10)), data)
    return file.getvalue()


def zipped(parts, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.comment = b"a comment"
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def parts_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inner = task({"DETECTOR": WASTEFUL, "labels.txt": b"cat\n"})
    parts = {"a.tflite": WASTEFUL, "geometry.pb": b"\1\2\3", "b.tflite": LEAN, "inner.task": inner}
    Path("m.task").write_bytes(task(parts))


def test_each_model_is_rewritten_and_all_else_stays_where_it_is_aligned(cli):
    status, out, _ = cli("m.task")
    assert status == 0 and out.count("\nvalidated") == 3 and "m.task:inner.task:DETECTOR:" in out
    data = Path("m.opt.task").read_bytes()
    before, after = parts_of(Path("m.task").read_bytes()), parts_of(data)
    assert list(after) == list(before)
    assert [name for name in after if after[name] != before[name]] == ["a.tflite", "inner.task"]
    inner = parts_of(after["inner.task"])
    assert (
        op_counts(read_model(inner["DETECTOR"])) == {"GELU": 1} and inner["labels.txt"] == b"cat\n"
    )
    assert all(data.index(part) % 64 == 0 for part in (*after.values(), inner["labels.txt"]))
    assert (
        cli("m.opt.task", "-o", "again.task").status == 0
        and Path("again.task").read_bytes() == data
    )


def test_an_archive_that_zip_made_keeps_its_folders_comment_and_names(cli):
    data = zipped({"sub/": b"", "sub/XX.tflite": WASTEFUL})
    Path("z.task").write_bytes(data.replace(b"XX.", "é.".encode()))  # with no flag for UTF-8
    status, out, _ = cli("z.task")
    assert status == 0 and "z.task:sub/é.tflite:" in out
    data = Path("z.opt.task").read_bytes()
    assert list(parts_of(data)) == ["sub/", "sub/é.tflite"] and data.endswith(b"a comment")


def test_show_check_and_the_reports_cover_each_model(cli):
    labels = ["m.task:a.tflite", "m.task:b.tflite", "m.task:inner.task:DETECTOR"]
    for command in (["show"], ["check", "--target", "edgetpu"], ["--dry-run"]):
        found = json.loads(cli(*command[:1], "m.task", *command[1:], "--json").out)
        assert [each["model"] for each in found["models"]] == labels
    status, out, _ = cli("check", "m.task", "--target", "micro")
    assert status == 1 and out.count("GELU (1x)") == 2
    assert cli("m.task", "--report", "r.html").status == 0
    assert Path("r.html").read_text(encoding="utf-8").count("<h1>") == 3


def test_one_wrong_model_keeps_the_whole_bundle_from_being_written(cli):
    Path("wrong.py").write_text(
        "from circlepass import op, rule\n@rule(lambda x: op.TANH(x))\ndef bad(x):\n    return -x\n"
    )
    status, _, err = cli("m.task", "--plugin", "wrong.py")
    assert (
        status == 1 and "m.task:b.tflite: outputs differ" in err and not Path("m.opt.task").exists()
    )


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (task({"a": LEAN})[:-30], [], "bad.task: this ZIP archive or bundle is damaged"),
        (task({"a": LEAN[:40]}), [], "bad.task:a: "),
        (task({"a": WASTEFUL, "b": bytes(9999) + b"cat"}).replace(b"cat", b"dog"), [], "Bad CRC"),
        (zipped({"a": LEAN}, zipfile.ZIP_BZIP2), [], "neither stored nor deflated"),
        (task({"config.json": b"{}"}), [], "not a TFLite model"),
        (task({"a": LEAN}), ["-o", "x.tflite"], "the result of a bundle is a bundle"),
        (task({"a": LEAN, "b": LEAN}), ["--input-shape", "2,3"], "for one model"),
    ],
    ids=range(7),
)
def test_what_cannot_be_done_is_named(cli, content, flags, cause):
    Path("bad.task").write_bytes(content)
    status, _, err = cli("bad.task", *flags)
    assert (status, err.count("\n")) == (2, 1) and cause in err


def test_a_litertlm_file_still_opens_in_its_own_reader(cli):
    library = pytest.importorskip("litert_lm_builder")
    Path("a.tflite").write_bytes(WASTEFUL + bytes(20_000))
    Path("tokens.model").write_bytes(b"pieces" * 999)
    builder = library.LitertLmFileBuilder()
    builder.add_tflite_model("a.tflite", library.TfLiteModelType.PREFILL_DECODE)
    builder.add_sentencepiece_tokenizer("tokens.model")
    builder.add_tflite_model(
        str(ROOT / "docs/examples/classifier.tflite"), library.TfLiteModelType.EMBEDDER
    )
    with open("m.litertlm", "wb") as file:
        builder.build(file)
    status, out, _ = cli("m.litertlm")
    assert status == 0 and "m.litertlm:tf_lite_prefill_decode:" in out
    library.peek_litertlm_file("m.opt.litertlm", "parts", io.StringIO())
    first, second = map(read_model, sorted(Path("parts").glob("*.tflite")))
    assert op_counts(first) == {"GELU": 1} and len(second.main.nodes) < 11
    data = Path("m.opt.litertlm").read_bytes()
    assert data.index(b"pieces" * 999) % (1 << 14) == 0
    Path("cut.litertlm").write_bytes(data[:20_000])
    assert "a section lies outside the file" in cli("show", "cut.litertlm").err
