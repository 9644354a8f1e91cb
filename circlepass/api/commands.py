"""`optimize`, `compare`, `check` and `firmware`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from circlepass.api.model import Model, checked_format, content_of
from circlepass.codegen.firmware import Firmware, write_firmware
from circlepass.errors import UsageError
from circlepass.formats.reader import Source
from circlepass.pipeline.budget import parse_size
from circlepass.pipeline.check import check_model
from circlepass.pipeline.plugins import Plugin, load_plugins
from circlepass.pipeline.run import run
from circlepass.pipeline.settings import Settings
from circlepass.report.check import Check
from circlepass.report.summary import Report
from circlepass.rewrite import Pass
from circlepass.targets import find_runtime
from circlepass.targets.target import Target
from circlepass.validate.compare import CompareSettings
from circlepass.validate.labels import read_labels
from circlepass.validate.runtimes import compare_in_full
from circlepass.validate.sources import Records, Samples, read_samples
from circlepass.validate.trial import DEFAULT_MIN_SNR
from circlepass.validate.verdict import Comparison

Numbers = float | Sequence[float]


@dataclass(frozen=True)
class Result:
    model: Model
    report: Report


def optimize(
    model: Model | Source,
    passes: str | Pass | Iterable[str | Pass] | None = None,
    *,
    skip: str | Iterable[str] = (),
    format: str | None = None,
    plugins: Plugin | Iterable[Plugin] = (),
    target: str | Target | None = None,
    max_runtime: str | None = None,
    max_ram: int | str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch: int | None = None,
    quantize: str | None = None,
    labels: Any = None,
    validate: bool = True,
    validate_each: bool = False,
    strict: bool = False,
    inputs: Samples | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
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
    Raises DoesNotFitError if it misses `max_ram`.
    """
    if min_snr is not None and not (isinstance(min_snr, int | float) and math.isfinite(min_snr)):
        raise UsageError(f"min_snr must be a number of decibels or None, not {min_snr!r}")
    comparison = _comparison(rtol, atol, seed, read_samples(inputs, mean, std), timeout, runtime)
    own = load_plugins(listed(plugins))
    settings = Settings(
        passes=None if passes is None else listed(passes),
        skip=listed(skip),
        plugins=own.rules,
        format=checked_format(format),
        target=own.target(target),
        max_runtime=max_runtime,
        max_ram=parse_size(max_ram),
        input_shapes=_checked_shapes(input_shapes),
        batch=_checked_batch(batch),
        explains=False,
        quantize=quantize,
        labels=read_labels(labels),
        validate=validate,
        validate_each=validate_each,
        strict=strict,
        comparison=replace(comparison, min_snr=min_snr),
    )
    result, report = run(content_of(model), settings)
    return Result(Model(result), report)


def compare(
    a: Model | Source,
    b: Model | Source,
    *,
    inputs: Samples | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    timeout: float | None = None,
    runtime: str = "litert",
    fixed_sizes: bool = False,
) -> Comparison:
    """Run both models on the same inputs. `a` is the reference."""
    settings = _comparison(rtol, atol, seed, read_samples(inputs, mean, std), timeout, runtime)
    return compare_in_full(content_of(a), content_of(b), replace(settings, fixed_sizes=fixed_sizes))


def check(
    model: Model | Source,
    target: str | Target | None = None,
    *,
    max_runtime: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch: int | None = None,
    plugins: Plugin | Iterable[Plugin] = (),
) -> Check:
    """What the target, or an old release of the runtime, would refuse. No model is called."""
    own = load_plugins(listed(plugins))
    settings = Settings(
        plugins=own.rules,
        target=own.target(target),
        max_runtime=max_runtime,
        input_shapes=_checked_shapes(input_shapes),
        batch=_checked_batch(batch),
    )
    return check_model(content_of(model), settings)


def firmware(
    model: Model | Source,
    output: str | os.PathLike[str],
    *,
    name: str | None = None,
    strip: bool = False,
    inputs: Samples | None = None,
) -> Firmware:
    """Write the model as C++ for TFLite Micro, with a header beside it.

    Raises DoesNotFitError if TFLite Micro refuses the model.
    """
    return write_firmware(content_of(model), output, name, strip, read_samples(inputs))


def listed(items: object) -> list[Any]:
    """A list, also of one name or one pass."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def _checked_shapes(shapes: Mapping[str, Sequence[int]] | None) -> dict[str | None, Sequence[int]]:
    if not isinstance(shapes, Mapping | None):
        raise UsageError(f"input_shapes must be a dict by the inputs' names, not {shapes!r}")
    return dict((shapes or {}).items())


def _checked_batch(batch: int | None) -> int | None:
    if batch is not None and not (isinstance(batch, Integral) and batch > 0):
        raise UsageError(f"batch must be a whole number of 1 or more, not {batch!r}")
    return batch and int(batch)


def _comparison(
    rtol: float | None,
    atol: float | None,
    seed: int,
    inputs: Records,
    timeout: float | None,
    runtime: str,
) -> CompareSettings:
    # A NaN tolerance would let everything pass.
    for name, number in (("rtol", rtol), ("atol", atol), ("seed", seed), ("timeout", timeout)):
        if number is not None and not 0 <= number < math.inf:
            raise UsageError(f"{name} must be 0 or more, not {number}")
    return CompareSettings(rtol, atol, seed, inputs, timeout, find_runtime(runtime))
