"""Where a runtime's packages are: beside circlepass, or in an environment of their own."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from circlepass.errors import UsageError
from circlepass.validate.sandbox import Sandbox

HOME_VARIABLE = "CIRCLEPASS_RUNTIMES"
# The child imports circlepass, and the two exchange pickled arrays: it gets the parent's versions.
_SHARED = ("numpy", "ml_dtypes", "flatbuffers")
_FINISHED = "requirements.txt"  # written last, so an interrupted set-up does not count
_REQUIREMENT = re.compile(r"([\w.-]+)(?:(==|>=)([\d.]+))?")


def environments_folder() -> Path:
    if folder := os.environ.get(HOME_VARIABLE):
        return Path(folder).absolute()
    data = os.environ.get("XDG_DATA_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(data or os.path.expanduser("~/.local/share"), "circlepass", "runtimes")


class Installation:
    """The packages of one runtime, and the child process that has them."""

    def __init__(
        self,
        name: str,
        requirements: Sequence[str],
        also_needs: str = "",
        variables: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`also_needs`: what pip cannot install. `variables`: of the child's environment."""
        self.name, self.requirements, self.also_needs = name, tuple(requirements), also_needs
        self.child = Sandbox(python=lambda: self.python() or sys.executable, variables=variables)

    @property
    def folder(self) -> Path:
        return environments_folder() / self.name

    @property
    def command(self) -> str:
        return f"circlepass install {self.name}"

    def python(self) -> str | None:
        """The interpreter that has the packages, if one does."""
        try:
            if (self.folder / _FINISHED).read_text().split() == list(self.requirements):
                return self._own_python
        except (OSError, ValueError):
            pass
        return sys.executable if all(map(_is_met, self.requirements)) else None

    def install(self) -> None:
        """Make the environment anew. pip prints its progress. Raises UsageError if it fails."""
        shared = [f"{name}=={importlib.metadata.version(name)}" for name in _SHARED]
        self.remove()
        try:
            _run([sys.executable, "-m", "venv", str(self.folder)], "venv")
            _run(
                [self._own_python, "-I", "-m", "pip", "install", *self.requirements, *shared], "pip"
            )
            (self.folder / _FINISHED).write_text("\n".join(self.requirements) + "\n")
        except OSError as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise UsageError(f"{self.folder}: cannot install {self.name}: {error}") from None

    def remove(self) -> None:
        """Delete the environment, and never a folder that is something else."""
        self.child.stop()
        if (self.folder / "pyvenv.cfg").is_file():
            shutil.rmtree(self.folder, ignore_errors=True)
        if os.path.lexists(self.folder):
            raise UsageError(f"{self.folder} is in the way; move it, or set {HOME_VARIABLE}")

    @property
    def _own_python(self) -> str:
        return str(self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def _run(command: list[str], tool: str) -> None:
    if status := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise OSError(f"{tool} ended with status {status}")


def _is_met(requirement: str) -> bool:
    match = _REQUIREMENT.fullmatch(requirement)
    assert match is not None, requirement
    name, relation, wanted = match.groups()
    try:
        found = _numbers(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False
    return not relation or (
        found == _numbers(wanted) if relation == "==" else found >= _numbers(wanted)
    )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
