"""What one-quantize is asked for, and the JSON file that gives layers other types."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import did_you_mean
from circlepass.formats.files import decoded, user_path
from circlepass.ir import Array
from circlepass.ops.integers import SCHEMES
from circlepass.quantize.calibrate import Summary
from circlepass.validate.sources import Records, blamed_on

# A string, which stays; or a comment, or a comma before a closing bracket, which go.
_NOT_JSON = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/|,(?=\s*[\]}])', re.DOTALL)


def scheme_named(dtype: str, granularity: str) -> str:
    """Raises ValueError for one that ONE lacks."""
    name = f"{dtype} by {granularity}".lower()
    if name not in SCHEMES:
        known = ", ".join(each for each in SCHEMES if " by " in each)
        raise ValueError(f"there is no {name}; ONE has {known}")
    return name


def percentiles(low: float, high: float, extremes: Array) -> Array:
    shares = enumerate((100 - low, high))
    return np.stack([np.percentile(extremes[..., at], share, 0) for at, share in shares], -1)


def moving_average(batch: int, weight: float, extremes: Array) -> Array:
    average = extremes[:batch].max(0)
    for at in range(batch, len(extremes), batch):
        average = average + weight * (extremes[at : at + batch].max(0) - average)
    return np.asarray(average)


class Override(NamedTuple):
    spellings: list[list[str]]  # of the same layers, as releases of a converter name them
    scheme: str


class Config(NamedTuple):
    dtype: str | None = None
    granularity: str | None = None
    layers: Sequence[Override] = ()


@dataclass(frozen=True)
class Request:
    scheme: str
    summary: Summary
    samples: Records
    tests: Records
    layers: Sequence[Override] = ()
    input_types: Sequence[str] = ()  # in lower case: none, one for all, or one for each
    output_types: Sequence[str] = ()
    is_mixed: bool = False  # widen to int16 until the budget is met
    error_ratio: float | None = None  # also until the error is this far from int16's to uint8's
    metrics: Sequence[str] = ()


def read_quant_config(path: str) -> Config:
    with blamed_on(path):
        text = _NOT_JSON.sub(
            lambda found: found[1] or "", decoded(Path(user_path(path)).read_bytes())
        )
        root = _fields(json.loads(text), "default_quantization_dtype default_granularity layers")
        defaults = (root.get(f"default_{key}") for key in ("quantization_dtype", "granularity"))
        dtype, granularity = (None if each is None else str(each) for each in defaults)
        return Config(dtype, granularity, list(_overrides(root.get("layers", []))))


def _overrides(layers: Any) -> Iterator[Override]:
    for layer in _listed(layers, dict):
        _fields(layer, "name names alternate dtype granularity")
        if missing := {"dtype", "granularity"} - layer.keys():
            raise ValueError(f"a layer has no {min(missing)}")
        names = _listed(layer.get("names", []), str) + [layer.get("name")] * ("name" in layer)
        others = _fields(layer.get("alternate", {}), None).values()
        if not names:
            raise ValueError("a layer has no name")
        spellings = [_listed(each, str) for each in (names, *others)]
        yield Override(spellings, scheme_named(layer["dtype"], layer["granularity"]))


def _fields(found: Any, known: str | None) -> dict[str, Any]:
    if not isinstance(found, dict):
        raise ValueError(f"{json.dumps(found)[:40]} is no object")
    for key in found.keys() - (found if known is None else known.split()):
        raise ValueError(
            f"it has the unknown key '{key}'{did_you_mean(key, (known or '').split())}"
        )
    return found


def _listed(found: Any, kind: type) -> list[Any]:
    if not isinstance(found, list) or not all(isinstance(each, kind) for each in found):
        raise ValueError(
            f"{json.dumps(found)[:40]} is no list of {'names' if kind is str else 'layers'}"
        )
    return found
