"""Fills in the templates. No name from the model reaches them except as an identifier."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from circlepass.codegen.resolver import registrations, resource_variables
from circlepass.formats.tensors import planned_shape
from circlepass.ir import Array, Model, Value
from circlepass.memory.lifetimes import byte_size
from circlepass.targets.micro.arena import ArenaSize
from circlepass.version import __version__

BYTES_PER_LINE = 16
MAX_IDENTIFIER = 40
FLOAT_TOLERANCE = 1e-3  # of the output's largest magnitude: boards have other maths libraries
_C_TYPES = {"FLOAT32": "float", "FLOAT64": "double", "BOOL": "uint8_t"} | {
    f"{sign}INT{bits}": f"{sign.lower()}int{bits}_t"
    for sign in ("", "U")
    for bits in (8, 16, 32, 64)
}
_SELF_TEST_DECLARATION = """
// Whether a stored input gives the stored outputs. It uses the arena, so set up again after it.
bool {name}_self_test(uint8_t* arena, size_t size);
"""


class Call(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]


def identifier(text: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))[:MAX_IDENTIFIER].rstrip("_").lower()


def header_text(model: Model, name: str, arena: ArenaSize, call: Call | None) -> str:
    count = len(registrations(model))
    source = "Measured in" if arena.is_measured else "Estimated, and not measured, for"
    return _filled(
        "header.h",
        name,
        arena=arena.size,
        arena_source=f"{source} a 64-bit build with the reference kernels.",
        operator_count=count,
        resolver_size=max(count, 1),
        variable_count=resource_variables(model),
        interface="\n".join(_interface(model, name)),
        self_test_declaration=_SELF_TEST_DECLARATION.format(name=name) if call else "",
    )


def source_text(model: Model, data: bytes, name: str, header: str, call: Call | None) -> str:
    added = (f"  TF_LITE_ENSURE_STATUS(resolver.{each}());\n" for each in registrations(model))
    return _filled(
        "source.cc",
        name,
        header=header,
        data=_listed(data),
        size=len(data),
        registrations="".join(added),
        self_test=_self_test(model, name, call) if call else "",
    )


def _filled(template: str, name: str, **fields: object) -> str:
    text = Path(__file__).with_name(f"{template}.in").read_text(encoding="utf-8")
    return Template(text).substitute(fields, name=name, NAME=name.upper(), version=__version__)


def _listed(data: bytes) -> str:
    lines = (data[at : at + BYTES_PER_LINE].hex(",") for at in range(0, len(data), BYTES_PER_LINE))
    return "".join(f"  0x{line.replace(',', ', 0x')},\n" for line in lines)


def _interface(model: Model, name: str) -> Iterator[str]:
    main = model.main
    signed = [each for each in model.signatures if each.graph is main][:1]
    for side, values in (("input", main.inputs), ("output", main.outputs)):
        public = {value: key for each in signed for key, value in getattr(each, f"{side}s")}
        taken = set[str]()
        for index, value in enumerate(values):
            own = identifier(public.get(value) or value.name or "") or str(index)
            while own in taken:
                own += f"_{index}"
            taken.add(own)
            yield _described(value, f"{name}_{side}_{own}", index)


def _described(value: Value, prefix: str, index: int) -> str:
    shape, quant = planned_shape(value), value.type.quant
    facts = {
        "INDEX": index,
        "RANK": len(shape),
        "SHAPE": "{" + ", ".join(map(str, shape)) + "}",
        "BYTES": byte_size(value),
    }
    if quant and quant.per_tensor and value.type.is_quantized:
        facts |= {"SCALE": _float(quant.scale[0]), "ZERO_POINT": f"({(*quant.zero_point, 0)[0]})"}
    lines = [f"#define {prefix.upper()}_{key} {fact}\n" for key, fact in facts.items()]
    if value.type.dtype in _C_TYPES:
        lines.append(f"typedef {_C_TYPES[value.type.dtype]} {prefix}_t;\n")
    return "".join(lines)


def _float(number: float) -> str:
    return f"{np.nan_to_num(np.float32(number)):.8e}f"  # nine digits name one float32


def _self_test(model: Model, name: str, call: Call) -> str:
    arrays = {f"test_input_{i}": array for i, array in enumerate(call.inputs) if array.size}
    feeds = [
        f"  memcpy(interpreter->input({i})->data.raw, test_input_{i}, {array.nbytes});\n"
        for i, array in enumerate(call.inputs)
        if array.size
    ]
    checks = []
    for i, (value, array) in enumerate(zip(model.main.outputs, call.outputs)):
        if array.size:
            arrays[f"test_output_{i}"] = array
            arguments = f"test_output_{i}, {array.nbytes}, {_float(_tolerance(value, array))}"
            kind = _C_TYPES.get(value.type.dtype, "uint8_t")
            checks.append(f"  if (!is_close<{kind}>(interpreter->output({i}), {arguments}))")
    return _filled(
        "self_test.cc",
        name,
        arrays="".join(
            f"const unsigned char {key}[] = {{\n{_listed(array.tobytes())}}};\n"
            for key, array in arrays.items()
        ),
        feeds="".join(feeds),
        checks="".join(f"{check}\n    return false;\n" for check in checks),
    )


def _tolerance(value: Value, expected: Array) -> float:
    """One step of a quantised result, also after its DEQUANTIZE. Other integers must be equal."""
    if not value.type.is_float:
        return float(value.type.is_quantized)
    quant = node.input(0).type.quant if (node := value.made_by("DEQUANTIZE")) else None
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return FLOAT_TOLERANCE * largest + (max(quant.scale, default=0) if quant else 0)
