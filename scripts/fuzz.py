"""Fuzz the model reader or the .cfg parser with atheris (`pip install atheris`).

    python scripts/fuzz.py reader -runs=1000000
    python scripts/fuzz.py cfg -runs=1000000

Other arguments go to libFuzzer. An input that raises anything but a CirclepassError, takes over
10 s or needs over 1 GB stops the run, and is saved in the current folder.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_SEED_BYTES = 6000
LIMITS = ["-timeout=10", "-rss_limit_mb=1024", "-malloc_limit_mb=1024", "-max_len=8192"]


def try_model(data: bytes) -> None:
    """A file is refused in one line, or it can be shown, and written so that it reads again."""
    from circlepass.errors import ModelError
    from circlepass.formats import model_bytes, read_model
    from circlepass.ir.printer import format_model
    from circlepass.ir.verify import verify

    try:
        model = read_model(data)
    except ModelError:
        return
    verify(model)
    format_model(model)
    model.edits += len(data) % 2  # the writer's other path, which numbers everything anew
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            written = model_bytes(model, "circle" if len(data) % 3 == 0 else None)
    except ModelError:
        return
    read_model(written)


def model_seeds() -> list[bytes]:
    paths = sorted(
        path for folder in ("tests", "docs") for path in (ROOT / folder).rglob("*.tflite")
    )
    return [path.read_bytes() for path in paths if path.stat().st_size <= MAX_SEED_BYTES]


def try_config(data: bytes) -> None:
    from circlepass.compat.one.config import read_config
    from circlepass.errors import UsageError

    with contextlib.suppress(UsageError):
        read_config(data)


def config_seeds() -> list[bytes]:
    text = (
        "[onecc]\none-optimize=True\n\n; a comment\n[one-optimize]\ninput_path = in.circle\n"
        "output_path: out%.circle\nfuse_activation_function=True  # on\nchange_outputs=a,b\n"
    )
    return [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]


TARGETS: dict[str, tuple[Callable[[bytes], None], Callable[[], list[bytes]]]] = {
    "reader": (try_model, model_seeds),
    "cfg": (try_config, config_seeds),
}


def main() -> None:
    import atheris

    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        raise SystemExit(__doc__)
    attempt, seeds = TARGETS[sys.argv[1]]
    with atheris.instrument_imports(include=["circlepass", "configparser"]):
        attempt(b"")
    with tempfile.TemporaryDirectory() as folder:
        for index, seed in enumerate(seeds()):
            Path(folder, str(index)).write_bytes(seed)
        atheris.Setup([sys.argv[0], *LIMITS, folder, *sys.argv[2:]], attempt)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
