"""The classes of the user's samples, and how often a model names them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import UsageError
from circlepass.formats.files import decoded, user_path
from circlepass.ir import Array
from circlepass.validate.sources import blamed_on, read_samples


class TopOne(NamedTuple):
    """Shares of the rows of an output of scores. Those that need labels are None without."""

    rows: int
    agreement: float
    before: float | None
    after: float | None

    def __str__(self) -> str:
        if self.before is None or self.after is None:
            return f"top-1 agreement: {self.agreement:.1%}"
        return f"top-1 accuracy: {self.before:.1%} -> {self.after:.1%} on {self.rows:,} samples"


def read_labels(source: Any) -> Array | None:
    """From an array, a .npy file, FILE.npz:KEY, or text with a number on each line."""
    if source is None:
        return None
    is_file = isinstance(source, str | os.PathLike)
    with blamed_on(source if is_file else "labels"):
        if is_file and Path(source).suffix.lower() in (".txt", ".csv"):
            words = decoded(Path(user_path(source)).read_bytes()).replace(",", " ").split()
            source = [float(word) for word in words]
        elif is_file:
            records = list(read_samples(source))
            if any(len(record.arrays) != 1 for record in records):
                raise ValueError("it holds several arrays; FILE.npz:KEY takes one")
            source = np.concatenate(
                [np.array(a, ndmin=1) for r in records for a in r.arrays.values()]
            )
        array = np.asarray(source if hasattr(source, "__len__") else list(source))
        array = array.argmax(1) if array.ndim == 2 and array.shape[1] > 1 else array.ravel()
        if array.dtype.kind not in "biuf" or not np.array_equal(array, np.abs(array // 1)):
            raise ValueError("classes are whole numbers from 0, or one-hot rows")
    return array.astype(np.int64)


def top_one(
    pairs: Iterable[tuple[list[Array], list[Array]]], labels: Array | None
) -> TopOne | None:
    """From the outputs of two models on each sample. The scores are the first that has classes."""
    found: tuple[list[Array], list[Array]] = [], []
    for pair in pairs:
        at = next((i for i, array in enumerate(pair[0]) if _has_classes(array)), None)
        if at is None and labels is not None:
            raise UsageError("--labels: no output of the model holds a score for each class")
        if at is None:
            return None
        if labels is not None and labels.max() >= pair[0][at].shape[-1]:
            raise UsageError(f"--labels: the model has no class {labels.max()}")
        for classes, outputs in zip(found, pair):
            classes.append(outputs[at].argmax(-1).ravel())
    before, after = map(np.concatenate, found)
    if labels is not None and len(labels) != len(before):
        raise UsageError(f"--labels: {len(labels):,} classes for {len(before):,} rows of scores")
    shares = (
        None if labels is None else float((each == labels).mean()) for each in (before, after)
    )
    return TopOne(len(before), float((before == after).mean()), *shares)


def _has_classes(array: Array) -> bool:
    return array.dtype.kind in "iuf" and array.ndim > 0 and array.shape[-1] > 1 and array.size > 0
