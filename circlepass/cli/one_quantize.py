"""The command line of ONE's one-quantize, with a verdict from simulating the result in floats."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from circlepass.cli.one_options import apply_config, one_parser
from circlepass.cli.options import Parser
from circlepass.cli.run import add_run_options, rewrite_file
from circlepass.compat.one.profile import profiler
from circlepass.errors import UsageError
from circlepass.formats import format_for
from circlepass.formats.files import user_path
from circlepass.pipeline.one_quantize import convert_as_one, quantize_as_one
from circlepass.pipeline.quantizing import OPENING
from circlepass.pipeline.settings import Settings
from circlepass.quantize.calibrate import Summary
from circlepass.quantize.one import conversions
from circlepass.quantize.one.metrics import METRICS
from circlepass.quantize.one.request import (
    Config,
    Request,
    moving_average,
    percentiles,
    read_quant_config,
    scheme_named,
)
from circlepass.quantize.simulation import simulated
from circlepass.validate.sources import Records, blamed_on, read_list, read_samples

JOBS = {
    "ampq": "widen the most harmful layers to int16 until the budget is met",
    "force_quantparam": "give each --tensor_name its --scale and --zero_point",
    "copy_quantparam": "give each --dst_tensor_name the scale of its --src_tensor_name",
    "fake_quantize": "write a quantised model in floats, with each tensor rounded",
    "requantize": "from int8 to uint8",
    "quantize_weights": "only the weights, by channel, to int4, int8 or int16",
}
SWITCHES = JOBS | {
    "TF-style_maxpool": "MAX_POOL_2D keeps its input's scale, as it does without this",
    "evaluate_result": "print the errors of the outputs on --test_data",
    **{f"print_{name}": f"with --evaluate_result: {title}" for name, (title, _) in METRICS.items()},
}
TEXTS = {
    "input_data_format": "h5 (default), list or dir",
    "input_data": "the samples; without them it calibrates on random numbers",
    "test_data": "samples for the verdict and for --evaluate_result",
    "input_model_dtype": "float32 (default), or int8 with --requantize",
    "input_dtype": "the same",
    "quantized_dtype": "uint8 (default) or int16",
    "granularity": "layer (default) or channel",
    "input_type": "uint8, int16 or float32: one for all, or one for each with commas between",
    "output_type": "the same",
    "quant_config": "a JSON file that gives layers other types",
    "mode": "percentile (default) or moving_average",
    "min_percentile": "default: 1",
    "max_percentile": "default: 99",
    "moving_avg_batch": "default: 16",
    "moving_avg_const": "default: 0.1",
    "ampq_qerror_ratio": "the error to allow, from int16's at 0 to uint8's at 1",
    "ampq_algorithm": "bisection",
    "bisection_type": "auto",
}
LISTS = ("tensor_name", "scale", "zero_point", "src_tensor_name", "dst_tensor_name")
NOT_BUILT = (
    "save_intermediate",
    "save_min_max",
    "u8_layernorm_with_s16_variance",
    "u8_softmax_with_s16_sub_exp",
)
# What each job reads beside the paths. Any other option would be ignored, and so is refused.
_OF_CONVERSIONS = ("input_data", "input_data_format", "input_model_dtype", "input_dtype")
_READS = {
    "force_quantparam": LISTS[:3],
    "copy_quantparam": LISTS[3:],
    "fake_quantize": (),
    "requantize": ("quantized_dtype", "granularity"),
    "quantize_weights": ("quantized_dtype", "granularity"),
}
_OF_MODES = {
    "percentile": ("min_percentile", "max_percentile"),
    "moving_average": ("moving_avg_batch", "moving_avg_const"),
}
PIN_BATCH = "dynamic_batch_to_single_batch"  # ONE refuses an open batch; onert cannot resize uint8
_SHORT = {"input_data": ["-d"], "input_data_format": ["-f"]}


def main(arguments: list[str]) -> int:
    return prepared(arguments)()


def prepared(arguments: list[str]) -> Callable[[], int]:
    args = _parser().parse_args(arguments)
    switches = (*SWITCHES, *NOT_BUILT, "generate_profile_data")
    apply_config(args, switches, (*TEXTS, *LISTS, "ampq_bisection_visq"))
    job = _job(args)
    if format_for(args.output_path, "circle") != "circle":
        raise UsageError(f"{args.output_path}: only Circle holds ONE's schemes; try --quantize")
    with blamed_on(args.config or "one-quantize"):
        stage = (
            _conversion(job, args) if job in _READS else partial(quantize_as_one, _request(args))
        )
    passes = [] if job in _READS else [PIN_BATCH, *OPENING[:2], OPENING[-1]]
    settings = Settings(
        passes=[*[profiler()] * args.generate_profile_data, *passes],
        fixed_sizes=True,
        last_stage=stage,
    )
    return partial(rewrite_file, args.input_path, args.output_path, settings, args)


def _parser() -> Parser:
    parser = one_parser("one-quantize", __doc__, "a .circle or .tflite file", "a .circle file")
    add = parser.add_argument
    add("-V", dest="verbose", action="store_true", help="the same as --verbose")
    add(
        "-p",
        "--generate_profile_data",
        action="store_true",
        help="trace each operator to its sources",
    )
    for name, job in SWITCHES.items():
        add(f"--{name}", dest=name, action="store_true", help=job)
    for name, job in TEXTS.items():
        add(*_SHORT.get(name, []), f"--{name}", metavar="TEXT", help=job)
    for name in LISTS:
        add(f"--{name}", action="append", default=[], metavar="TEXT", help="repeatable")
    for name in NOT_BUILT:
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    add("--ampq_bisection_visq", help=argparse.SUPPRESS)
    add_run_options(parser)
    return parser


def _job(args: argparse.Namespace) -> str | None:
    """Raises UsageError for an option that the job would not act on."""
    given = [name for name in (*SWITCHES, *TEXTS, *LISTS) if getattr(args, name)]
    job = next((name for name in given if name in JOBS), None)
    for name in (name for name in (*NOT_BUILT, "ampq_bisection_visq") if getattr(args, name)):
        raise UsageError(f"--{name} is not built")
    if args.inputs or args.mean or args.std or args.runtime not in (None, "litert"):
        raise UsageError("one-quantize takes its samples with --input_data, and asks onert itself")
    for name in (name for name in given if name != job):
        if (job in _READS and name not in (*_OF_CONVERSIONS, *_READS[job])) or name in JOBS:
            raise UsageError(f"--{name} has no effect with --{job}")
        needs = "evaluate_result" if name.startswith("print_") else None
        needs = "ampq" if name.startswith(("ampq_", "bisection_")) else needs
        needs = next((each for each in _READS if name in LISTS and name in _READS[each]), needs)
        if needs and needs not in given:
            raise UsageError(f"--{name} has no effect without --{needs}")
    return job


def _one_of(args: argparse.Namespace, name: str, *known: str) -> str:
    """The first is the default."""
    text = str(getattr(args, name) or known[0]).lower()
    if text not in known:
        raise ValueError(f"{name} must be {' or '.join(known)}, not {text}")
    return text


def _number(name: str, text: Any, kind: Callable[[Any], Any], least: float, most: float) -> Any:
    try:
        if least <= (number := kind(text)) <= most:
            return number
    except ValueError:
        pass
    raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {text}")


def _require_source_type(args: argparse.Namespace, *known: str) -> None:
    for name in ("input_model_dtype", "input_dtype"):
        _one_of(args, name, *known)


def _samples(args: argparse.Namespace, name: str) -> Records:
    path = getattr(args, name)
    form = _one_of(args, "input_data_format", "h5", "hdf5", "list", "filelist", "dir", "directory")
    if path and form.startswith("dir") and os.path.isfile(user_path(path)):
        raise ValueError(f"{path} is no folder")
    return read_list(path) if path and "list" in form else read_samples(path)


def _request(args: argparse.Namespace) -> Request:
    _require_source_type(args, "float32")
    _one_of(args, "ampq_algorithm", "bisection")
    _one_of(args, "bisection_type", "auto")
    config = read_quant_config(args.quant_config) if args.quant_config else Config()
    dtype = args.quantized_dtype or config.dtype or "uint8"
    granularity = args.granularity or config.granularity or ("channel" if args.ampq else "layer")
    ratio = args.ampq_qerror_ratio and _number(
        "ampq_qerror_ratio", args.ampq_qerror_ratio, float, 0, 1
    )
    metrics = [name for name in METRICS if getattr(args, f"print_{name}")]
    return Request(
        scheme_named(dtype, granularity),
        _summary(args),
        _samples(args, "input_data"),
        _samples(args, "test_data"),
        config.layers,
        _types(args.input_type),
        _types(args.output_type),
        is_mixed=args.ampq,
        error_ratio=ratio,
        metrics=metrics or ["mae"] * args.evaluate_result,
    )


def _types(text: str | None) -> list[str]:
    return [each.strip().lower() for each in text.split(",")] if text else []


def _summary(args: argparse.Namespace) -> Summary:
    def number(
        name: str, default: float, kind: Callable[[Any], Any], least: float, most: float
    ) -> Any:
        return _number(name, getattr(args, name) or default, kind, least, most)

    mode = _one_of(args, "mode", "percentile", "moving_average")
    idle = (name for each, names in _OF_MODES.items() if each != mode for name in names)
    for name in (name for name in idle if getattr(args, name)):
        raise UsageError(f"--{name} has no effect with --mode {mode}")
    if mode == "percentile":
        low, high = (
            number("min_percentile", 1, float, 0, 100),
            number("max_percentile", 99, float, 0, 100),
        )
        return partial(percentiles, low, high)
    batch = number("moving_avg_batch", 16, int, 1, 1e6)
    return partial(moving_average, batch, number("moving_avg_const", 0.1, float, 0, 1))


def _conversion(job: str, args: argparse.Namespace) -> Callable[..., Any]:
    """What the user sets by hand is held to a budget only if one is given."""
    conversion: Callable[..., Any] = simulated
    columns = [getattr(args, name) for name in _READS[job] if name in LISTS]
    if columns and (len({*map(len, columns)}) > 1 or not columns[0]):
        raise ValueError(
            f"{job} needs as many of each of {', '.join(_READS[job])}, and at least one"
        )
    if job == "force_quantparam":
        scales = [_number("scale", each, float, 1e-38, 1e38) for each in args.scale]
        zero_points = [
            _number("zero_point", each, int, -1 << 15, 1 << 15) for each in args.zero_point
        ]
        conversion = partial(
            conversions.with_forced, settings=list(zip(args.tensor_name, scales, zero_points))
        )
    elif job == "copy_quantparam":
        conversion = partial(conversions.with_copied, pairs=list(zip(*columns)))
    elif job == "requantize":
        if not (args.quantized_dtype and (args.input_model_dtype or args.input_dtype)):
            raise ValueError("requantize needs input_model_dtype=int8 and quantized_dtype=uint8")
        _require_source_type(args, "int8")
        _one_of(args, "quantized_dtype", "uint8")
        conversion = conversions.in_uint8
    elif job == "quantize_weights":
        _require_source_type(args, "float32")
        _one_of(args, "granularity", "channel")
        dtype = _one_of(args, "quantized_dtype", "int8", "int4", "int16").upper()
        conversion = partial(conversions.with_quantized_weights, dtype=dtype)
    has_budget = not columns or hasattr(args, "min_snr")
    return partial(convert_as_one, conversion, has_budget, _samples(args, "input_data"))
