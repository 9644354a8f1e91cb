"""Crashes, signals and a full disk leave no stray process, temporary file or damaged output."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import circlepass
from circlepass.formats import model_bytes, write_model
from circlepass.ir import Model, Node, TensorType, Value
from circlepass.rewrite import build_graph, op
from circlepass.validate import runnable
from circlepass.validate.compare import compare_models
from circlepass.validate.runnable import Runnable
from circlepass.validate.sandbox import RunError, RunTimeoutError, Sandbox
from tests.support import ROOT, f32, model_of, reloaded
from tests.validate.subjects import endless

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
# The command, with every model sent through a temporary file as large ones are.
COMMAND = (
    "import sys; from circlepass.validate import runnable; runnable.MAX_PIPED_BYTES = 0;"
    "from circlepass.cli.main import main; sys.exit(main())"
)


@pytest.fixture
def sandbox():
    box = Sandbox()
    yield box
    box.stop()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (("os:_exit", 9), RunError, "crashed .exit status 9"),
        (("math:sqrt", -1), RunError, "math domain|nonnegative"),
        (("time:sleep", 60), RunTimeoutError, "did not finish in 0.5 s"),
    ],
)
def test_a_failure_is_reported_and_the_next_call_works(sandbox, call, error, message):
    with pytest.raises(error, match=message):
        sandbox.call(*call, seconds=0.5)
    assert sandbox.call("math:sqrt", 4, seconds=1e300) == 2


def test_a_crash_is_named(sandbox):
    with pytest.raises(RunError, match="crashed"):
        sandbox.call("os:abort", seconds=30)


def test_a_crash_is_not_blamed_on_a_model_that_runs_in_a_fresh_child():
    """As when an earlier model has overwritten the child's heap."""
    model = model_of(op.TANH(f32("x", 3)))
    poison = "import os, circlepass.validate.litert as module; module.run = lambda *_: os.abort()"
    runnable.interpreter.call("builtins:exec", poison, {}, seconds=30)
    assert compare_models(model, model).equal


def test_xnnpack_never_gets_a_resized_input_of_a_model_with_state(monkeypatch):
    """It writes past the end of a variable that has grown."""
    x, handle = f32("x", 2, 3), Value(TensorType("RESOURCE", ()), "handle")
    graph = build_graph([x], [op.TANH(x)])
    graph.add(Node("VAR_HANDLE", [], [handle], {"container": "", "shared_name": "v"}))
    graph.add(Node("ASSIGN_VARIABLE", [handle, x], [], {}))
    model, shapes, run = reloaded(Model([graph])), {True: set(), False: set()}, Runnable.run

    def spy(self, calls, delegated, *arguments, **options):
        shapes[delegated].update(arrays[0].shape for _, arrays in calls)
        return run(self, calls, delegated, *arguments, **options)

    monkeypatch.setattr(Runnable, "run", spy)
    assert circlepass.compare(model_bytes(model), model_bytes(model) + bytes(16)).equal
    assert shapes[True] == {(2, 3)} and (3, 3) in shapes[False]


def test_what_the_child_prints_does_not_reach_the_replies(sandbox):
    assert sandbox.call("os:write", 1, b"noise", seconds=30) == 5


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def status_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None


def is_gone(pid):
    return (status_of(pid) or "Z")[0] == "Z"


def validator_of(process, other_than=None):
    """The command's child, once that has been given the model."""

    def find():
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            is_child = (status_of(pid) or [0, 0])[1] == str(process.pid) and pid != other_than
            if is_child and "/scratch/" in Path(f"/proc/{pid}/maps").read_text():
                return pid

    return wait_for(find)


@pytest.fixture
def hanging(tmp_path):
    """The command, stuck in validation, with an output that exists already."""
    write_model(model_of(endless(op.RESHAPE(f32("x", 3), [3]))), tmp_path / "m.tflite")
    (tmp_path / "out.tflite").write_bytes(b"old")
    (tmp_path / "scratch").mkdir()
    arguments = ["m.tflite", "-o", "out.tflite", "--pass", "inline_composites"]
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND, *arguments],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "scratch"), "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        yield process
        process.kill()
    assert sorted(p.name for p in tmp_path.rglob("*")) == ["m.tflite", "out.tflite", "scratch"]


@on_linux
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_command_leaves_nothing_behind(hanging, tmp_path, name):
    child = validator_of(hanging)
    hanging.send_signal(getattr(signal, name))
    _, err = hanging.communicate(timeout=60)
    wait_for(lambda: is_gone(child))
    assert (tmp_path / "out.tflite").read_bytes() == b"old"
    assert name == "SIGKILL" or (hanging.returncode, err) == (130, "circlepass: interrupted\n")


@on_linux
def test_a_killed_validator_is_replaced_once_and_then_reported(hanging):
    first = validator_of(hanging)
    os.kill(first, signal.SIGKILL)
    os.kill(validator_of(hanging, other_than=first), signal.SIGKILL)
    out, err = hanging.communicate(timeout=60)
    assert (hanging.returncode, err) == (0, "") and "stopped from outside" in out


def test_a_full_disk_is_a_reason_and_no_crash(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(runnable, "MAX_PIPED_BYTES", 0)
    monkeypatch.setattr(runnable, "write_pieces", full)
    model = model_of(op.ABS(f32("x", 3)))
    assert str(compare_models(model, model)).endswith("copy to run: No space left on device")


def test_a_broken_installation_validates_nothing(tmp_path):
    (tmp_path / "ai_edge_litert.py").write_text("raise ImportError('libLiteRt.so is missing')")
    for name, function in (("a", op.ABS), ("b", op.SIN)):
        write_model(model_of(function(f32("x", 3))), tmp_path / name)
    done = subprocess.run(
        [sys.executable, "-m", "circlepass", "compare", "a", "b"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3 and "libLiteRt.so is missing" in done.stdout, done.stderr
