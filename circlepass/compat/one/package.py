"""An nnpackage, the folder that onert loads."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from circlepass.errors import UsageError
from circlepass.formats import read_model
from circlepass.formats.files import atomic_output, user_path

TYPES = ("circle", "tflite", "tvn")
VERSION = {"major-version": "1", "minor-version": "2", "patch-version": "0"}


def pack(source: str, output: str) -> Path:
    """Writes OUTPUT/NAME/NAME.ENDING and OUTPUT/NAME/metadata/MANIFEST. Returns OUTPUT/NAME."""
    path = Path(user_path(source))
    kind, folder = path.suffix[1:].lower(), Path(user_path(output), path.stem)
    if kind not in TYPES:
        raise UsageError(f"{source}: its ending gives its type, and must be .{', .'.join(TYPES)}")
    if kind != "tvn" and (found := read_model(source).format) != kind:
        raise UsageError(f"{source}: it holds a .{found} model; `circlepass convert` mends that")
    manifest = VERSION | {"configs": [""], "models": [path.name], "model-types": [kind]}
    try:
        with path.open("rb") as model:
            (folder / "metadata").mkdir(parents=True, exist_ok=True)
            with atomic_output(folder / path.name) as file:
                shutil.copyfileobj(model, file)
        with atomic_output(folder / "metadata" / "MANIFEST") as file:
            file.write(json.dumps(manifest, indent=2).encode())
    except OSError as error:
        raise UsageError(f"{error.filename or output}: {error.strerror}") from None
    return folder
