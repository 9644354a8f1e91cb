import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from circlepass.errors import UsageError
from circlepass.validate import installation
from circlepass.validate.installation import HOME_VARIABLE, Installation


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME_VARIABLE, str(tmp_path))
    found = Installation("mock", ["only-there==1.0"], variables=lambda: {"MOCK": "set"})
    yield found
    found.child.stop()


def without_downloads(own, monkeypatch, status=0):
    """In place of pip, the environment gets a module of its own and sees our NumPy."""

    def run(command, **_):
        if "venv" in command:
            venv.create(own.folder, symlinks=sys.platform != "win32")
            return subprocess.CompletedProcess(command, 0)
        assert "only-there==1.0" in command and any(c.startswith("numpy==") for c in command)
        packages = next(own.folder.glob("[Ll]ib/**/site-packages"))
        (packages / "ours.pth").write_text(sysconfig.get_path("platlib"))
        (packages / "only_there.py").write_text("import os\ndef ask(): return os.environ['MOCK']")
        return subprocess.CompletedProcess(command, status)

    monkeypatch.setattr(installation.subprocess, "run", run)


def test_the_child_runs_in_the_environment(own, monkeypatch):
    without_downloads(own, monkeypatch)
    assert own.python() is None
    own.install()
    assert own.folder in Path(own.python()).parents
    assert own.child.call("only_there:ask", seconds=120) == "set"
    assert Installation("mock", ["only-there==2.0"]).python() is None
    own.remove()
    assert own.python() is None and not own.folder.exists()


def test_a_failed_installation_leaves_nothing(own, monkeypatch):
    without_downloads(own, monkeypatch, status=1)
    with pytest.raises(UsageError, match="cannot install mock: pip ended with status 1"):
        own.install()
    assert own.python() is None and not own.folder.exists()


def test_a_folder_that_is_no_environment_is_never_deleted(own):
    own.folder.mkdir()
    (own.folder / "thesis.tex").write_text("mine")
    for action in (own.install, own.remove):
        with pytest.raises(UsageError, match="is in the way"):
            action()
    assert (own.folder / "thesis.tex").exists()


def test_the_command_lists_each_runtime(cli, own):
    status, out, _ = cli("install")
    assert status == 0 and {"micro", "vela", "onert"} <= {s.split(":")[0] for s in out.splitlines()}
    assert cli("install", "nothing").status == cli("install", "--remove").status == 2
