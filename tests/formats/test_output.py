"""Where a model may be written, and who may read it there."""

import gc
import os
import shutil
import stat
from pathlib import Path

import pytest
from ai_edge_litert import schema_py_generated as fb

import circlepass
from circlepass.formats import files, mapping
from circlepass.rewrite import op
from tests.formats.files import pack, small_model
from tests.support import f32, model_bytes, model_of, weights

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs file modes")
PLAIN = pack(small_model())
WRONG_RULE = '''
from circlepass import op, rule

@rule(lambda x: op.TANH(x))
def wrong(x):
    """Not the same function."""
    return op.LOGISTIC(x)
'''


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def source(tmp_path):
    previous = os.umask(0o022)
    (path := tmp_path / "in.tflite").write_bytes(PLAIN)
    yield path
    os.umask(previous)


@posix_only
@pytest.mark.parametrize(
    ("given", "old", "written"),
    [
        (0o600, None, 0o600),
        (0o640, None, 0o640),
        (0o444, None, 0o644),
        (0o777, None, 0o644),
        (0o600, 0o666, 0o600),
        (0o644, 0o600, 0o600),
        (0o644, 0o664, 0o664),
    ],
)
def test_the_output_is_no_more_readable_than_the_input(cli, source, given, old, written):
    source.chmod(given)
    output = source.with_name("out.tflite")
    if old:
        output.touch()
        output.chmod(old)
    assert cli("convert", source, output).status == 0
    assert mode_of(output) == written


@posix_only
def test_all_that_is_made_from_a_private_model_is_private(cli, source, tmp_path):
    source.chmod(0o600)
    (tmp_path / "rules.py").write_text(WRONG_RULE)
    assert cli(source, "--report", tmp_path / "report.json").status == 0
    assert cli(source, "--plugin", tmp_path / "rules.py", "--pass", "wrong").status == 1
    circlepass.optimize(source, validate=False).model.save(tmp_path / "saved.circle")
    for name in ("in.opt.tflite", "report.json", "in.fault.tflite", "saved.circle"):
        assert mode_of(tmp_path / name) == 0o600
    with files.atomic_output(tmp_path / "other", files.source_file(source)) as file:
        assert mode_of(Path(file.name)) == 0o600


@posix_only
def test_another_group_may_not_read_what_only_the_group_of_the_input_may(source):
    source.chmod(0o640)
    foreign = files.source_file(source)._replace(group=source.stat().st_gid + 1)
    with files.atomic_output(output := source.with_name("out"), foreign):
        pass
    assert mode_of(output) == 0o600


def test_a_tilde_is_the_home_folder(cli, source, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "a.cfg").write_text(
        "[one-optimize]\ninput_path=~/in.tflite\noutput_path=~/a.circle"
    )
    assert cli("one-optimize", "-C", "~/a.cfg", "--report=~/a.json", "--no-validate").status == 0
    assert cli("~/in.tflite", "--no-validate").status == 0
    circlepass.load("~/a.circle").save(Path("~/b.tflite"))
    assert {"a.circle", "a.json", "in.opt.tflite", "b.tflite"} < set(os.listdir(tmp_path))


@pytest.fixture
def with_weights_beside(tmp_path):
    model = small_model()
    model.subgraphs[0].tensors[4].buffer, model.subgraphs[0].tensors[4].externalBuffer = 0, 7
    model.externalBufferGroups = [fb.ExternalBufferGroupT(n) for n in ("unused.bin", "w.bin")]
    model.externalBuffers = [fb.ExternalBufferT(id=7, group=1, length=24)]
    (tmp_path / "w.bin").write_bytes(bytes(range(24)))
    (tmp_path / "elsewhere").mkdir()
    (path := tmp_path / "in.tflite").write_bytes(pack(model))
    return path


def test_weights_in_another_file_stay_reachable(cli, with_weights_beside, tmp_path):
    source, away = with_weights_beside, tmp_path / "elsewhere" / "out.tflite"
    for command in (("convert", source, away), (source, "-o", away, "--no-validate")):
        status, _, err = cli(*command)
        assert (status, err.count("\n")) == (2, 1) and "w.bin" in err and not away.exists()
    away.with_name("w.bin").write_bytes(bytes(24))
    with pytest.raises(circlepass.ModelError, match="out of its reach"):
        circlepass.optimize(source, validate=False).model.save(away)
    shutil.copy(tmp_path / "w.bin", away.parent)
    assert cli("convert", source, away).status == 0
    assert cli(source, "--no-validate").status == 0


def test_the_output_does_not_replace_the_weights(cli, with_weights_beside, tmp_path):
    status, _, err = cli("convert", with_weights_beside, tmp_path / "w.bin")
    assert status == 2 and "holds the weights" in err


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """A model that is mapped, on a system that refuses to replace it meanwhile, as Windows does."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    replace = os.replace

    def replace_unless_held(temporary, target):
        held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        if str(target) in held + Path("/proc/self/maps").read_text().split():
            raise PermissionError(13, "it is in use")
        replace(temporary, target)

    monkeypatch.setattr(os, "replace", replace_unless_held)
    monkeypatch.setattr(files, "MAP_ABOVE", 0)
    hidden = op.FULLY_CONNECTED(op.RESHAPE(f32("x", 2, 512), [2, 512]), weights(512, 512))
    graph = op.FULLY_CONNECTED(op.TANH(hidden), weights(256, 512), weights(256)) * weights(256)
    (path := tmp_path / "model.tflite").write_bytes(model_bytes(model_of(graph)))
    gc.disable()  # as the command does
    yield path
    gc.enable()


@pytest.mark.parametrize(
    "command", ["convert IN IN", "IN -o IN", "IN -o IN --no-validate", "IN -o IN --validate-each"]
)
def test_a_mapped_input_is_closed_before_it_is_replaced(cli, mapped, command):
    before = mapped.read_bytes()
    outcome = cli(*(mapped if word == "IN" else word for word in command.split()))
    assert outcome.status == 0, outcome.err
    assert circlepass.compare(before, mapped).equal


def test_models_stay_usable_when_their_file_is_replaced(mapped):
    before = mapped.read_bytes()
    model, twin = circlepass.load(mapped), circlepass.load(mapped)
    result = circlepass.optimize(model)
    result.model.save(mapped)
    assert mapped.read_bytes() == result.model.to_bytes() != before
    assert circlepass.compare(twin, result.model).equal
    model.save(mapped)
    assert mapped.read_bytes() == twin.to_bytes() == before
    assert os.listdir(mapped.parent) == [mapped.name]


def test_a_disk_that_fills_while_the_input_is_let_go_of(cli, mapped, monkeypatch):
    def fail(file, buffer):
        raise OSError(28, "No space left on device")

    before = mapped.read_bytes()
    monkeypatch.setattr(mapping, "write_buffer", fail)
    status, _, err = cli("convert", mapped, mapped)
    assert (status, err.count("\n")) == (2, 1) and "No space left" in err
    assert mapped.read_bytes() == before and os.listdir(mapped.parent) == [mapped.name]
