"""Argument parsing that the commands share."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from circlepass.errors import UsageError

if TYPE_CHECKING:
    from circlepass.validate.compare import CompareSettings

TARGET_REFUSES = 1  # the exit status


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        # No abbreviations: a new option must never make a script's old one ambiguous.
        super().__init__(
            prog=f"circlepass {command}".strip(),
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def at_least(minimum: float, kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not minimum <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more, not {text}")
        return value

    return number


def pair(text: str) -> tuple[str, str]:
    first, _, second = text.rpartition("=")
    if not (first and second):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=NAME")
    return first, second


def numbers(text: str) -> list[float]:
    return [float(each) for each in re.split(r"[, ]+", text.strip("[](), "))]


def decibels(text: str) -> float | None:
    if text.lower() == "none":
        return None
    number = float(text.lower().removesuffix("db"))
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def add_inputs_option(parser: Any, purpose: str) -> None:
    sources = (
        ".npy, .npz, FILE.npz:KEY, ONE's .h5, images, raw files, or a folder, glob or .txt list"
    )
    parser.add_argument(
        "--inputs", action="append", metavar="SOURCE", help=f"{purpose}: {sources}; repeatable"
    )


def add_comparison_options(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("validation")
    add = group.add_argument
    add_inputs_option(group, "samples to run, beside the generated ones")
    add(
        "--mean",
        type=numbers,
        metavar="M",
        help="subtract this from the samples: 127.5, or 124,116,104",
    )
    add("--std", type=numbers, metavar="S", help="and then divide them by this")
    add(
        "--rtol",
        type=at_least(0, float),
        help="allowed float error, as a share of the output's scale",
    )
    add("--atol", type=at_least(0, float), help="allowed float error, added to that")
    add("--seed", type=at_least(0, int), default=0, help="seed of the generated inputs")
    add("--timeout", type=at_least(0.01, float), metavar="SECONDS", help="time limit of each call")
    add(
        "--runtime",
        metavar="NAME",
        default="litert",
        help="also run the result there; `circlepass install` lists them",
    )
    return group


def comparison_settings(args: argparse.Namespace) -> CompareSettings:
    from circlepass.targets import find_runtime
    from circlepass.validate.compare import CompareSettings
    from circlepass.validate.sources import read_samples

    samples, runtime = read_samples(args.inputs, args.mean, args.std), find_runtime(args.runtime)
    return CompareSettings(args.rtol, args.atol, args.seed, samples, args.timeout, runtime)


def add_target_options(parser: argparse.ArgumentParser, purpose: str) -> None:
    add = parser.add_argument
    targets = "tflite, circle, onert, micro, ethos-u, gpu, hexagon, edgetpu, exynos, or a plugin's"
    add("--target", metavar="T", help=f"{purpose}: {targets}")
    job = "load rules and targets from a Python file"
    add("--plugin", action="append", default=[], metavar="FILE", help=job)


def add_shape_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--input-shape",
        action="append",
        default=[],
        type=_input_shape,
        metavar="[NAME=]DIMS",
        help="pin or change the size of an input, as in 1,224,224,3",
    )
    add(
        "--batch",
        type=at_least(1, int),
        metavar="N",
        help="pin or change the first dimension of the inputs",
    )


def _input_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, _, dims = text.rpartition("=")
    try:
        return name or None, tuple(map(int, re.split(r"[,x ]+", dims.strip("[](), "))))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not of the form [NAME=]1,224,224,3"
        ) from None
