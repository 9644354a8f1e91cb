"""ONE's onecc: run the stages that [onecc] switches on in a .cfg file, in ONE's order.

    circlepass onecc -C model.cfg [-O1]
    circlepass onecc optimize|quantize|pack|import tflite ARGUMENTS

A stage that is not ours runs ONE's own tool, if that is on the path.
"""

from __future__ import annotations

import argparse
import importlib
import os
import shutil
import subprocess
from collections.abc import Callable
from configparser import ConfigParser
from functools import partial

from circlepass.cli.console import say
from circlepass.cli.options import Parser
from circlepass.compat.one.config import included, read_config, read_sections
from circlepass.errors import UsageError, did_you_mean
from circlepass.formats.files import user_path

OURS = ("one-import-tflite", "one-optimize", "one-quantize", "one-pack")
IMPORTS = ("one-import-bcq", "one-import-onnx", "one-import-pytorch", "one-import-tf")
ORDER = (*IMPORTS, *OURS, "one-codegen", "one-profile", "one-partition", "one-infer")
VALIDATING = ("one-optimize", "one-quantize")
FOR_A_BACKEND = ("one-codegen", "one-profile")

Stage = Callable[[], int]


def main(arguments: list[str]) -> int:
    for words in (1, 2):
        if (name := "-".join(["one", *arguments[:words]])) in ORDER:
            return _stage(name, arguments[words:], {})()
    args = _parser().parse_args(arguments)
    if args.config is None or args.workflow is not None:
        raise UsageError("give a .cfg file with -C; a workflow (-W) is not read")
    if levels := {*included(args.config), args.level} - {None, "1"}:
        raise UsageError(f"{args.config}: O{min(levels)}: the only set of flags is O1")
    sections = read_sections(args.config)
    environment, stages = sections.get("Environment", {}), {}
    args.target = args.target or sections.get("backend", {}).get("target")
    for name in _switched_on(args.config):  # all are checked before the first writes anything
        read_config(args.config, name)
        stages[name] = _stage(name, _arguments(name, args), environment)
    for name, run in stages.items():
        say(f"[{name}]")
        if status := run():
            return status
    return 0


def _parser() -> Parser:
    parser = Parser("onecc", __doc__)
    add = parser.add_argument
    add("-C", "--config", metavar="FILE", help="a .cfg file")
    add("-O", dest="level", metavar="1", help="-O1: also ONE's set of passes that keep results")
    add("-W", "--workflow", help=argparse.SUPPRESS)
    add("-b", "--backend", help="for one-codegen and one-profile")
    add("-T", "--target", help="for the same")
    add("-V", "--verbose", action="store_true", help="for each stage")
    add("--min-snr", metavar="DB", help="the budget of optimising and quantising; default: 20")
    add("--no-validate", action="store_true", help="skip validation")
    return parser


def _switched_on(config: str) -> list[str]:
    states = {}
    for name, text in read_config(config, "onecc").items():
        states[name] = ConfigParser.BOOLEAN_STATES.get(text.strip("\"'").lower())
        if name != "include" and states[name] is None:
            raise UsageError(f"{config}: [onecc] has {name}={text}; write True or False")
        if name != "include" and states[name] and name not in ORDER:
            raise UsageError(f"{config}: there is no stage '{name}'{did_you_mean(name, ORDER)}")
    if not (names := [name for name in ORDER if states.get(name)]):
        raise UsageError(f"{config}: [onecc] switches no stage on")
    return names


def _arguments(name: str, args: argparse.Namespace) -> list[str]:
    options = {"--config": user_path(args.config), "--section": name}
    options |= {"-O": args.level} if name == "one-optimize" else {}
    options |= {"--min-snr": args.min_snr} if name in VALIDATING else {}
    options |= {"-b": args.backend, "-T": args.target} if name in FOR_A_BACKEND else {}
    flags = ["--verbose"] * args.verbose + ["--no-validate"] * (
        args.no_validate and name in VALIDATING
    )
    return [*(part for pair in options.items() if pair[1] is not None for part in pair), *flags]


def _stage(name: str, arguments: list[str], environment: dict[str, str]) -> Stage:
    if name in OURS:
        stage: Stage = importlib.import_module(f"circlepass.cli.{name.replace('-', '_')}").prepared(
            arguments
        )
        return stage
    tool = shutil.which(name)  # before the file's own environment can name another PATH
    if tool is None:
        raise UsageError(f"{name} is a tool of ONE's that is not on the path; nothing was written")
    return partial(subprocess.call, [tool, *arguments], env=os.environ | environment)
