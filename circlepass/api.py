"""The Python interface. `circlepass.__all__` names what is public."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from circlepass import formats, ir
from circlepass.errors import UsageError
from circlepass.formats.reader import Source
from circlepass.ir.printer import format_model
from circlepass.ops.options import default_options
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from circlepass.report.summary import Report
from circlepass.rewrite import Pass
from circlepass.schema import FORMATS
from circlepass.targets import find_runtime
from circlepass.validate.compare import CompareSettings
from circlepass.validate.runtimes import compare_in_full
from circlepass.validate.sources import Samples, read_samples
from circlepass.validate.trial import DEFAULT_MIN_SNR
from circlepass.validate.verdict import Comparison


class Model:
    """A TFLite or Circle model, from `load` or `optimize`. Printing it shows its graphs."""

    def __init__(self, content: ir.Model) -> None:
        self._content = content

    @property
    def format(self) -> str:
        """Either "tflite" or "circle"."""
        return self._content.format

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. The ending .tflite or .circle picks the format; any other keeps it."""
        formats.write_model(self._content, path)

    def to_bytes(self, format: str | None = None) -> bytes:
        return formats.model_bytes(self._content, _checked_format(format))

    def __str__(self) -> str:
        return format_model(self._content, default_options)

    def __repr__(self) -> str:
        return f"<circlepass.Model {self._content.label}>"


@dataclass(frozen=True)
class Result:
    model: Model
    report: Report


def load(source: Source) -> Model:
    """Read a model from a path, or from bytes such as `converter.convert()` returns."""
    return Model(_content(source))


def optimize(
    model: Model | Source,
    passes: str | Pass | Iterable[str | Pass] | None = None,
    *,
    skip: str | Iterable[str] = (),
    format: str | None = None,
    target: str | None = None,
    max_runtime: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch: int | None = None,
    validate: bool = True,
    validate_each: bool = False,
    strict: bool = False,
    inputs: Samples | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    timeout: float | None = None,
    runtime: str = "litert",
    min_snr: float | None = DEFAULT_MIN_SNR,
) -> Result:
    """Rewrite and validate a model, which is left as it was. Arguments are as for the command.

    Raises OutputsDifferError if the result computes something else or misses `min_snr`, and
    NotValidatedError if nothing of a changed model could be checked, or under `strict` not all.
    """
    if min_snr is not None and not (isinstance(min_snr, int | float) and math.isfinite(min_snr)):
        raise UsageError(f"min_snr must be a number of decibels or None, not {min_snr!r}")
    comparison = _comparison(rtol, atol, seed, inputs, timeout, runtime)
    settings = Settings(
        passes=None
        if passes is None
        else [passes]
        if isinstance(passes, str | Pass)
        else list(passes),
        skip=[skip] if isinstance(skip, str) else list(skip),
        format=_checked_format(format),
        target=target,
        max_runtime=max_runtime,
        input_shapes=dict((input_shapes or {}).items()),
        batch=batch,
        explains=False,
        validate=validate,
        validate_each=validate_each,
        strict=strict,
        comparison=replace(comparison, min_snr=min_snr),
    )
    result, report = run(_content(model), settings)
    return Result(Model(result), report)


def compare(
    a: Model | Source,
    b: Model | Source,
    *,
    inputs: Samples | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    timeout: float | None = None,
    runtime: str = "litert",
    fixed_sizes: bool = False,
) -> Comparison:
    """Run both models on the same inputs. `a` is the reference."""
    settings = _comparison(rtol, atol, seed, inputs, timeout, runtime)
    return compare_in_full(_content(a), _content(b), replace(settings, fixed_sizes=fixed_sizes))


def _content(model: Model | Source) -> ir.Model:
    if isinstance(model, Model):
        return model._content
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        raise UsageError(f"expected a model, a path or bytes, not {type(model).__name__}")
    return formats.read_model(model)


def _checked_format(format: str | None) -> str | None:
    if format is not None and format not in FORMATS:
        raise UsageError(f"the format must be one of {', '.join(FORMATS)}, not '{format}'")
    return format


def _comparison(
    rtol: float | None,
    atol: float | None,
    seed: int,
    inputs: Samples | None,
    timeout: float | None,
    runtime: str,
) -> CompareSettings:
    # A NaN tolerance would let everything pass.
    for name, number in (("rtol", rtol), ("atol", atol), ("seed", seed), ("timeout", timeout)):
        if number is not None and not 0 <= number < math.inf:
            raise UsageError(f"{name} must be 0 or more, not {number}")
    return CompareSettings(rtol, atol, seed, read_samples(inputs), timeout, find_runtime(runtime))
