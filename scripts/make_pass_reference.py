"""Write docs/reference/passes.md from the registry.

    python -m scripts.make_pass_reference [--examples]

The page keeps its examples. `--examples` runs the tests, and takes anew for each pass the smallest
graph on which a test shows it to fire. A pass that has none yet brings that about too.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from circlepass.formats import model_bytes
from circlepass.ir import Model
from circlepass.ir.printer import format_lines
from circlepass.ops.options import default_options
from circlepass.pipeline.default import is_default
from circlepass.pipeline.registry import builtin_passes
from circlepass.rewrite import Pass

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference" / "passes.md"
RECORD = "CIRCLEPASS_EXAMPLES"  # names the file to which the tests add what they rewrote
MAX_LINES = 16  # a longer graph is shown as a count of its operators
_FLOATS = re.compile(r"(float\d+\[[\d,]+\])\([^)]{24,}\)")
INTRODUCTION = """\
# Passes

`circlepass passes NAME` prints the same text. Set an option with `--pass NAME:option=value`.
Each example is a graph from the pass's tests, as `circlepass show --ops` prints it, with its sizes
pinned. `python -m scripts.make_pass_reference` writes this page.
"""


def record(name: str, before: Model, after: Model) -> None:
    """The tests call this with each model that one pass changed."""
    if path := os.environ.get(RECORD):
        old, new = _lines(before), _lines(after)
        if old == new:
            old, new = ([*_lines(model, names=True), _storage(model)] for model in (before, after))
        size = sum(map(len, before.graphs())) + sum(map(len, after.graphs()))
        is_count = len(old) == 1 or len(new) == 1
        text = "\n".join(["before:", *_indented(old), "after:", *_indented(new)])
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps([name, (old == new, is_count, size, len(text), text)]) + "\n")


def _lines(model: Model, names: bool = False) -> list[str]:
    lines = [_FLOATS.sub(r"const \1", line) for line in format_lines(model, default_options, names)]
    if len(lines) > MAX_LINES and all(node.op != "WHILE" for node in model.main.nodes):
        lines = lines[: len(model.main) + 2]  # without what its composites hold
    if len(lines) <= MAX_LINES:
        return lines
    counts = Counter(node.title for node in model.nodes())
    return [", ".join(f"{count} {title}" for title, count in counts.most_common())]


def _storage(model: Model) -> str:
    data = {value.data for graph in model.graphs() for value in graph.values() if value.data}
    versions = ", ".join(f"{node.op} v{node.version}" for node in model.nodes() if node.version)
    outside = sum(each.outside for each in data)
    size = len(model_bytes(model))
    return f"{size:,} bytes; buffers: {len(data)}, of which {outside} outside; {versions}"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}".rstrip("; ") for line in lines]


def examples_from_tests() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "examples.jsonl")
        folders = [f"tests/{each}" for each in ("passes", "surgery", "compat")]
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", *folders]
        subprocess.run(command, cwd=ROOT, env=os.environ | {RECORD: str(path)}, check=True)
        rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        return {name: example[-1] for name, example in sorted(rows, reverse=True)}


def examples_on_page() -> dict[str, str]:
    sections = PAGE.read_text(encoding="utf-8").split("\n### ")[1:]
    return {each.split()[0]: each.split("```text\n")[1].split("\n```")[0] for each in sections}


def section(each: Pass, example: str) -> str:
    notes = [" ".join(each.doc.split())]
    if each.approximate:
        notes.append("**Changes results on purpose.**")
    if each.options:
        notes.append(f"Options: {', '.join(f'`{k}={v}`' for k, v in each.options.items())}.")
    if each.aliases:
        notes.append(f"Also named {', '.join(f'`{alias}`' for alias in each.aliases)}.")
    return f"### {each.name}\n\n{' '.join(notes)}\n\n```text\n{example}\n```\n"


def reference(examples: dict[str, str]) -> str:
    passes = sorted(builtin_passes(), key=lambda each: each.name)
    parts = [INTRODUCTION]
    for title, is_in in (("In the default pipeline", True), ("On request", False)):
        chosen = [each for each in passes if is_default(each.name) == is_in]
        parts += [f"## {title}\n", *(section(each, examples[each.name]) for each in chosen)]
    return "\n".join(parts)


if __name__ == "__main__":
    found = examples_on_page()
    if "--examples" in sys.argv or any(each.name not in found for each in builtin_passes()):
        found = examples_from_tests()
    PAGE.write_text(reference(found), encoding="utf-8")
