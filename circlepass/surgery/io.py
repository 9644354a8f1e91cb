"""Renames, reorders, adds, drops and converts the inputs and outputs of a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from circlepass.ir import Array
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.node import is_name
from circlepass.rewrite import Context, Declined
from circlepass.surgery import conversions
from circlepass.surgery.boundary import Boundary
from circlepass.surgery.interface import signature_for
from circlepass.surgery.names import title
from circlepass.surgery.port import Port

Conversion = Callable[[Boundary, Port], None]
_CONVERSIONS: dict[tuple[str, str], Conversion] = {
    ("input", "integer"): conversions.integer_input,
    ("output", "integer"): conversions.integer_output,
    ("input", "channels-last"): conversions.channels_last_input,
    ("output", "channels-last"): conversions.channels_last_output,
}


@dataclass(frozen=True)
class SideEdits:
    """What to do to the inputs, or to the outputs. Names are those of the original."""

    add: Sequence[str] = ()
    drop: Sequence[tuple[str, Array | None]] = ()  # an input that is read needs a constant
    integer: Sequence[str | None] = ()  # None: every one where it applies
    channels_last: Sequence[str | None] = ()
    order: Sequence[str] = ()  # these come first


def edit_io(
    ctx: Context,
    inputs: SideEdits,
    outputs: SideEdits,
    renames: Sequence[tuple[str, str]] = (),
    signature: str | None = None,
    add_signature: str | None = None,
) -> None:
    boundary = Boundary(ctx, signature)
    _add(boundary, inputs.add, outputs.add)
    _drop(boundary, inputs.drop, [name for name, _ in outputs.drop])
    _convert_and_order(boundary, boundary.inputs, "input", inputs)
    _convert_and_order(boundary, boundary.outputs, "output", outputs)
    for old, new in renames:
        named = boundary.port(old, boundary.inputs + boundary.outputs, "input or output")
        for port in boundary.inputs + boundary.outputs:
            if port.value is named.value:
                port.new_name = new
    boundary.commit()
    if add_signature is not None:
        _add_signature(boundary, add_signature)


def _add_signature(boundary: Boundary, key: str) -> None:
    if not is_name(key):
        raise boundary.error("a signature needs a name")
    for each in boundary.model.signatures:
        if each.graph is boundary.graph or each.key == key:
            raise boundary.error(f"it has the signature '{each.key}' already")
    boundary.model.signatures.append(signature_for(boundary.graph, key))
    boundary.model.edits += 1


def _add(boundary: Boundary, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    new_inputs, new_outputs = (list(map(boundary.tensor, names)) for names in (inputs, outputs))
    for kind, ports, values, as_port in (
        ("output", boundary.outputs, new_outputs, boundary.as_output),
        ("input", boundary.inputs, new_inputs, boundary.as_input),
    ):
        for value in values:
            if any(port.source is value for port in ports):
                raise boundary.error(f"{title(value)} is an {kind} already")
            ports.append(as_port(value))


def _drop(
    boundary: Boundary, inputs: Sequence[tuple[str, Array | None]], outputs: Sequence[str]
) -> None:
    gone = {boundary.port(name, boundary.outputs, "output").source for name in outputs}
    boundary.outputs = [port for port in boundary.outputs if port.source not in gone]
    boundary.settle()
    dropped = {boundary.port(name, boundary.inputs, "input"): given for name, given in inputs}
    for port, given in dropped.items():
        if port.value.uses and given is None:
            raise boundary.error(
                f"the input {title(port.value)} is still read; give its value, as in NAME=0"
            )
        if port.was is None:
            raise boundary.error(f"the input {title(port.value)} is both added and dropped")
        if port.value.uses and given is not None:
            boundary.freeze(port, _as_constant(boundary, port, given))
    boundary.inputs = [port for port in boundary.inputs if port not in dropped]
    boundary.settle()


def _as_constant(boundary: Boundary, port: Port, given: Array) -> Array:
    """One number fills the input. A quantised input takes its stored numbers."""
    wanted = port.value.type
    dtype = NUMPY_DTYPES.get(wanted.dtype)
    if given.ndim == 0 and wanted.is_static:
        given = np.full(wanted.shape, given)
    fits = given.dtype.kind in "biufc" and wanted.admits_shape(wanted.with_shape(given.shape))
    if dtype is not None and fits:
        array = given.astype(dtype)
        if dtype.kind in "fc" or np.array_equal(array, given):
            return array
    raise boundary.error(f"the value given for {title(port.value)} does not fit {wanted}")


class _Request:
    """One conversion, of one port or of every port that allows it."""

    def __init__(
        self, boundary: Boundary, ports: list[Port], kind: str, name: str | None, goal: str
    ) -> None:
        self.boundary, self.conversion = boundary, _CONVERSIONS[kind, goal]
        self.waiting = list(ports) if name is None else [boundary.port(name, ports, kind)]
        self.failure = f"cannot make {'any' if name is None else 'the'} {kind} {goal}"
        self.reasons: dict[Port, str] = {}

    def attempt(self, done: set[tuple[Conversion, Port]]) -> None:
        for port in self.waiting:
            if (self.conversion, port) not in done:
                try:
                    self.conversion(self.boundary, port)
                except Declined as declined:
                    self.reasons[port] = f"{title(port.was or port.source)}: {declined}"
                    continue
                done.add((self.conversion, port))
                self.boundary.settle()
            self.reasons.pop(port, None)

    def report(self) -> None:
        reasons = list(self.reasons.values())
        if len(reasons) == len(self.waiting):
            raise self.boundary.error(f"{self.failure}: {'; '.join(reasons[:3])}")
        for reason in reasons:
            self.boundary.ctx.warn(f"left as it is: {reason}")


def _convert_and_order(boundary: Boundary, ports: list[Port], kind: str, edits: SideEdits) -> None:
    requests = [
        _Request(boundary, ports, kind, name, goal)
        for goal, names in (("integer", edits.integer), ("channels-last", edits.channels_last))
        for name in names
    ]
    done: set[tuple[Conversion, Port]] = set()
    for request in [*requests, *requests]:  # a TRANSPOSE may hide a QUANTIZE, or the reverse
        request.attempt(done)
    for request in requests:
        request.report()
    first = list(dict.fromkeys(boundary.port(name, ports, kind) for name in edits.order))
    ports[:] = first + [port for port in ports if port not in first]
