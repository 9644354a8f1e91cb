"""Rename, reorder, add, drop or convert inputs and outputs, and check against the original.

Every option can be repeated. Names are those of MODEL: a tensor's name, its name in a signature,
or its index in the file, as in '#12'.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from circlepass.cli.run import add_run_options
from circlepass.cli.surgery import run_surgery, surgery_parser
from circlepass.errors import UsageError
from circlepass.formats.files import user_path

if TYPE_CHECKING:
    from circlepass.ir import Array

_OPTIONS = (
    ("--rename", "OLD=NEW", "rename an input or output, in the signature too"),
    ("--input-order", "A,B", "put these inputs first, in this order"),
    ("--output-order", "A,B", "put these outputs first, in this order"),
    ("--add-input", "T", "let the caller supply this tensor"),
    ("--add-output", "T", "also return this tensor"),
    ("--drop-input", "NAME[=VALUE]", "one that is read needs a number or a .npy file"),
    ("--drop-output", "NAME", "and whatever only it needs"),
)
_CONVERSIONS = (
    ("--integer-input", "strip the QUANTIZE after this input, or after each"),
    ("--integer-output", "strip the DEQUANTIZE before this output, or before each"),
    ("--nhwc-input", "absorb the TRANSPOSE after this channels-first input, or after each"),
    ("--nhwc-output", "absorb the TRANSPOSE before this channels-first output, or before each"),
)


def main(arguments: list[str]) -> int:
    parser = surgery_parser("io", __doc__)
    group = parser.add_argument_group("edits")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    edits = [group.add_argument(f, metavar=m, help=job, **repeated) for f, m, job in _OPTIONS]
    edits += [
        group.add_argument(flag, nargs="?", metavar="NAME", help=job, **repeated)
        for flag, job in _CONVERSIONS
    ]
    job = "give a model without a signature one of this name"
    edits.append(group.add_argument("--add-signature", metavar="KEY", help=job))
    add_run_options(parser)
    args = parser.parse_args(arguments)
    if all(getattr(args, edit.dest) == edit.default for edit in edits):
        parser.error("give at least one edit")
    return _run(args)


def _run(args: argparse.Namespace) -> int:
    from circlepass.surgery.io import SideEdits, edit_io

    inputs = SideEdits(
        args.add_input,
        [_with_value(text) for text in args.drop_input],
        args.integer_input,
        args.nhwc_input,
        [name for names in args.input_order for name in names.split(",")],
    )
    outputs = SideEdits(
        args.add_output,
        [(name, None) for name in args.drop_output],
        args.integer_output,
        args.nhwc_output,
        [name for names in args.output_order for name in names.split(",")],
    )
    renames = [_renaming(text) for text in args.rename]
    return run_surgery(
        "io",
        lambda ctx: edit_io(ctx, inputs, outputs, renames, args.signature, args.add_signature),
        args,
    )


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not (old and new):
        raise UsageError(f"--rename: '{text}' is not of the form OLD=NEW")
    return old, new


def _with_value(text: str) -> tuple[str, Array | None]:
    import numpy as np

    name, has_value, given = text.rpartition("=")
    if not has_value:
        return text, None
    try:
        array = np.load(user_path(given)) if given.endswith(".npy") else np.array(float(given))
    except (OSError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "it is neither a number nor a .npy file"
        raise UsageError(f"{given}: cannot read the value of '{name}': {cause}") from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise UsageError(f"{given}: it does not hold numbers")
    return name, array
