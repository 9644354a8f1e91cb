"""Write docs/passes.md from the registry: `python scripts/make_pass_reference.py`."""

from __future__ import annotations

from pathlib import Path

from circlepass.pipeline.default import is_default
from circlepass.pipeline.registry import builtin_passes
from circlepass.rewrite import Pass

PAGE = Path(__file__).resolve().parent.parent / "docs" / "passes.md"
INTRODUCTION = """\
# Passes

`python scripts/make_pass_reference.py` writes this page from the passes' own descriptions.
`circlepass passes NAME` prints the same text. Set an option with `--pass NAME:option=value`.
"""


def row(each: Pass) -> str:
    notes = [" ".join(each.doc.split()).replace("|", r"\|")]
    if each.approximate:
        notes.append("**Changes results on purpose.**")
    if each.options:
        notes.append(f"Options: {', '.join(f'`{k}={v}`' for k, v in each.options.items())}.")
    if each.aliases:
        notes.append(f"Also named {', '.join(f'`{alias}`' for alias in each.aliases)}.")
    return f"| `{each.name}` | {' '.join(notes)} |"


def reference() -> str:
    passes = sorted(builtin_passes(), key=lambda each: each.name)
    lines = [INTRODUCTION]
    for title, is_in in (("In the default pipeline", True), ("On request", False)):
        rows = [row(each) for each in passes if is_default(each.name) == is_in]
        lines += [f"## {title}\n", "| Pass | What it does |", "|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
