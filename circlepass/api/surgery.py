"""`extract`, `io` and `merge`. Each also takes the validation options of `optimize`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from circlepass import ir
from circlepass.api.commands import Result, listed, optimize
from circlepass.api.model import Model, content_of
from circlepass.errors import UsageError
from circlepass.formats import model_bytes, read_model
from circlepass.formats.reader import Source
from circlepass.rewrite import Context
from circlepass.surgery import as_pass
from circlepass.surgery.extract import extract as cut_out
from circlepass.surgery.io import SideEdits, edit_io
from circlepass.surgery.merge import merge as join

Name = str | ir.Value  # a value stands for its name
Names = Name | Iterable[Name]
Pairs = Mapping[Any, Name] | Iterable[tuple[Name, Name]]


def extract(
    model: Model | Source,
    *,
    from_: Names = (),
    to: Names = (),
    signature: str | None = None,
    **options: Any,
) -> Result:
    """The part between tensors: by default from the model's inputs, or to its outputs."""
    starts, ends = _names(from_), _names(to)
    return _run("extract", model, lambda ctx: cut_out(ctx, starts, ends, signature), options)


def io(
    model: Model | Source,
    *,
    rename: Pairs | None = None,
    input_order: Names = (),
    output_order: Names = (),
    add_input: Names = (),
    add_output: Names = (),
    drop_input: Names | Mapping[str, Any] = (),
    drop_output: Names = (),
    integer_input: bool | Names = False,
    integer_output: bool | Names = False,
    nhwc_input: bool | Names = False,
    nhwc_output: bool | Names = False,
    add_signature: str | None = None,
    signature: str | None = None,
    **options: Any,
) -> Result:
    """Edit the inputs and outputs. True stands for each one where a conversion applies.

    An input that is dropped while it is read needs its value: `drop_input={"mask": 1}`.
    """
    inputs = _side(add_input, drop_input, integer_input, nhwc_input, input_order)
    outputs = _side(add_output, drop_output, integer_output, nhwc_output, output_order)
    renames = _pairs(rename or {}, "rename")

    def edit(ctx: Context) -> None:
        edit_io(ctx, inputs, outputs, renames, signature, add_signature)

    return _run("io", model, edit, options)


def merge(
    a: Model | Source,
    b: Model | Source,
    *,
    connect: Pairs = (),
    **options: Any,
) -> Result:
    """One model that feeds the outputs of `a` to `b`: in order, or each output to that input."""
    second, pairs = _as_in_a_file(b), _pairs(connect, "connect")
    return _run("merge", a, lambda ctx: join(ctx, second, pairs), options)


def _name(given: object) -> str:
    name = given.name if isinstance(given, ir.Value) else given
    if not isinstance(name, str):
        raise UsageError(f'expected the name of a tensor, or its index as in "#12", not {given!r}')
    return name


def _names(given: object) -> list[str]:
    return list(map(_name, listed(given)))


def _pairs(given: Pairs, option: str) -> list[tuple[str, str]]:
    pairs = listed(given.items() if isinstance(given, Mapping) else given)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise UsageError(f"{option} must be a dict from names to names, not {given!r}")
    return [(_name(first), _name(second)) for first, second in pairs]


def _side(
    add: Names,
    drop: Names | Mapping[str, Any],
    integer: bool | Names,
    nhwc: bool | Names,
    order: Names,
) -> SideEdits:
    def chosen(names: bool | Names) -> list[str | None]:
        return [None] * names if isinstance(names, bool) else [*_names(names)]

    values = drop if isinstance(drop, Mapping) else dict.fromkeys(_names(drop))
    dropped = [(_name(name), None if x is None else np.asarray(x)) for name, x in values.items()]
    return SideEdits(_names(add), dropped, chosen(integer), chosen(nhwc), _names(order))


def _run(
    name: str, model: Model | Source, edit: Callable[[Context], None], options: dict[str, Any]
) -> Result:
    return optimize(Model(_as_in_a_file(model)), [as_pass(name, edit)], **options)


def _as_in_a_file(model: Model | Source) -> ir.Model:
    """Surgery tells tensors apart by their places in the file, which new ones do not have yet."""
    content = content_of(model)
    if content.stored is not None and not content.edited:
        return content
    again = read_model(model_bytes(content))
    again.label, again.source = content.label, content.source
    return again
