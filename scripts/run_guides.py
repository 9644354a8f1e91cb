"""Run the commands of the guides, and write what they print into them.

    python -m scripts.run_guides

A `console` block holds commands behind `$ `, and a `python` block a program. Each page runs in
its own copy of docs/examples, from top to bottom.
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

ROOT = Path(__file__).resolve().parent.parent
GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
_BLOCK = re.compile(r"^```(console|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# What differs from one processor to the next: rounding errors and times.
_VARYING = re.compile(r"worst error .*|\d[\d.]*e-\d+|[\d.]+ dB|[\d.]+ ms .*|is [\d.]+x .*")


def with_outputs(page: Path) -> str:
    """The page, with what its commands print now. Raises CalledProcessError if a program fails."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "docs" / "examples", folder, dirs_exist_ok=True)

        def run(block: re.Match[str]) -> str:
            if block[1] == "python":
                _run(shlex.join([sys.executable, "-c", block[2]]), folder).check_returncode()
                return block[0]
            commands = re.findall(r"^\$ (.*)$", block[2], re.MULTILINE)
            return f"```console\n{''.join(_session(each, folder) for each in commands)}```"

        return _BLOCK.sub(run, page.read_text(encoding="utf-8"))


def steady(text: str) -> str:
    return _VARYING.sub("#", text)


def _session(command: str, folder: str) -> str:
    launcher = shlex.join([sys.executable, "-m", "circlepass"])
    done = _run(re.sub(r"^circlepass\b", lambda _: launcher, command), folder)
    status = f"[exit status {done.returncode}]\n" if done.returncode else ""
    return f"$ {command}\n{done.stdout}{status}"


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
