"""Run the commands of the guides, and write what they print into them.

    python -m scripts.run_guides

A `console` block holds commands behind `$ `, and a `python` block a program. Each page runs in
its own copy of docs/examples, from top to bottom. A command that would use a device's runtime
keeps the output that the page shows if that runtime does not work here.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from circlepass.targets import find_target, runtimes, target_names
from circlepass.validate.runtimes import breakage

ROOT = Path(__file__).resolve().parent.parent
GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
_BLOCK = re.compile(r"^```(console|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# What differs from one processor to the next: rounding errors and times. And from one build of a
# runtime to the next: its memory.
_VARYING = re.compile(
    r"worst error .*|harm it most .*|[\d.]+%|\d[\d.]*e-\d+|[\d.]+ dB|[\d.]+ ms .*|is [\d.]+x .*"
    r"|(arena|SRAM in Vela): .*|computed \d+ .*|least reached is [\d,]+"
)
# Absent where no bit differs; and the quantiser's techniques, each kept if it measures better.
_OPTIONAL = re.compile(r", at [\d.]+ dB|(?<= samples), with .*")


def with_outputs(page: Path) -> str:
    """The page, with what its commands print now. Raises CalledProcessError if a program fails."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "docs" / "examples", folder, dirs_exist_ok=True)

        def run(block: re.Match[str]) -> str:
            if block[1] == "python":
                _run(shlex.join([sys.executable, "-c", block[2]]), folder).check_returncode()
                return block[0]
            shown = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block[2], re.MULTILINE)
            sessions = (_session(command, output, folder) for command, output in shown)
            return f"```console\n{''.join(sessions)}```"

        return _BLOCK.sub(run, page.read_text(encoding="utf-8"))


def steady(text: str) -> str:
    return _VARYING.sub("#", _OPTIONAL.sub("", text))


def _session(command: str, shown: str, folder: str) -> str:
    launcher = shlex.join([sys.executable, "-m", "circlepass"])
    line = re.sub(r"^circlepass\b", lambda _: launcher, command)
    done = _run(re.sub(r"^python\b", lambda _: shlex.quote(sys.executable), line), folder)
    if _lacks_runtime(command):
        return f"$ {command}\n{shown}"
    status = f"[exit status {done.returncode}]\n" if done.returncode else ""
    return f"$ {command}\n{done.stdout}{status}"


def _lacks_runtime(command: str) -> bool:
    named = re.findall(r"--target ([\w-]+)", command)
    named += ["micro"] * command.startswith("circlepass firmware")
    if command.startswith("circlepass check") and named != ["micro"]:  # it reads only the table
        return False
    used = [find_target(name).runtime for name in named if name in target_names()]
    used += [runtimes().get(name) for name in re.findall(r"--runtime (\w+)", command)]
    return any(not each.is_installed or breakage(each) for each in used if each)


def _run(command: str, folder: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


if __name__ == "__main__":
    for guide in GUIDES:
        text = with_outputs(guide)
        if steady(text) != steady(guide.read_text(encoding="utf-8")):
            guide.write_text(text, encoding="utf-8")
