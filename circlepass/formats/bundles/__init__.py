"""Files that hold several models: MediaPipe's .task, and LiteRT-LM's .litertlm."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from circlepass.errors import ModelError
from circlepass.formats.bundles.container import Container
from circlepass.formats.bundles.litertlm import LiteRtLm
from circlepass.formats.bundles.task import Task
from circlepass.formats.files import IDENTIFIERS, atomic_output, source_file, user_path
from circlepass.formats.reader import read_model
from circlepass.ir import Model

MAX_DEPTH = 3  # of bundles in bundles; a gesture recogniser has two levels


@dataclass
class Bundle:
    """Its models and inner bundles are unpacked into `folder`; all else is only ever copied."""

    label: str
    container: Container
    folder: Path
    parts: dict[int, Path | Bundle] = field(default_factory=dict)  # by their place in it

    def models(self) -> dict[str, Path]:
        """By `BUNDLE:NAME`, in order."""
        found: dict[str, Path] = {}
        for at, part in self.parts.items():
            found |= part.models() if isinstance(part, Bundle) else {self.label_of(at): part}
        return found

    def label_of(self, at: int) -> str:
        names = self.container.names
        return f"{self.label}:{names[at]}" + f"#{at}" * (names.count(names[at]) > 1)

    def read(self, label: str) -> Model:
        path = self.models()[label]
        try:
            model = read_model(path)
        except ModelError as error:
            raise ModelError(str(error).replace(str(path), label, 1)) from None
        model.label = label
        return model

    def write(self, output: str | Path, changed: Mapping[str, Path]) -> None:
        """With the files of `changed` in place of those models."""
        new = {at: changed[self.label_of(at)] for at in self.parts if self.label_of(at) in changed}
        for at, part in self.parts.items():
            if isinstance(part, Bundle) and not changed.keys().isdisjoint(part.models()):
                part.write(new.setdefault(at, self.folder / f"{at}.new"), changed)
        with atomic_output(output, source_file(self.container.path)) as file:
            if new:
                self.container.write(file, new)
            else:
                with self.container.path.open("rb") as old:
                    shutil.copyfileobj(old, file)


@contextmanager
def opened_bundle(source: str) -> Iterator[Bundle | None]:
    """None for any other file, and for an archive that holds no model."""
    path = Path(user_path(source))
    if not path.is_file() or _kind_of(path) is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="circlepass-") as folder:
        yield _unpacked(source, path, Path(folder), 1)


def _kind_of(path: Path) -> type[Container] | None:
    try:
        with path.open("rb") as file:
            return _kind(file.read(64))
    except OSError:  # the reader of models says why
        return None


def _kind(head: bytes) -> type[Container] | None:
    is_model = head[4:8] in IDENTIFIERS.values()
    return next((each for each in (Task, LiteRtLm) if each.starts(head) and not is_model), None)


def _unpacked(label: str, path: Path, folder: Path, depth: int) -> Bundle | None:
    kind = _kind_of(path)
    assert kind is not None
    with kind.reading(label):
        bundle = Bundle(label, kind(path), folder)
        for at in range(len(bundle.container.names)):
            with bundle.container.open(at) as part:
                head = part.read(64)
                is_model = head[4:8] == IDENTIFIERS["tflite"]
                if not is_model and not (_kind(head) and depth < MAX_DEPTH):
                    continue
                with (stored := folder / f"{at}.part").open("wb") as file:
                    file.write(head)
                    shutil.copyfileobj(part, file)
            if not is_model:
                (folder / str(at)).mkdir()
            found = (
                stored
                if is_model
                else _unpacked(bundle.label_of(at), stored, folder / str(at), depth + 1)
            )
            bundle.parts |= {at: found} if found else {}
        if bundle.parts:
            bundle.container.check()
    return bundle if bundle.parts else None
