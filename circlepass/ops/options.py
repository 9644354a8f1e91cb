"""Which options table belongs to which operator, and its defaults."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from circlepass.errors import did_you_mean
from circlepass.ir.options import Options, frozen_options
from circlepass.ops.table import FUSED_CLAMPS, HOSTS, ROWS
from circlepass.schema import FORMATS, Field, Schema, schema_of

# The operators whose table is not named after them.
_TABLE_USERS = {
    "Pool2DOptions": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "L2NormOptions": "L2_NORMALIZATION",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "ReducerOptions": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "RandomOptions": "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL",
}
_IRREGULAR = {op: table for table, users in _TABLE_USERS.items() for op in users.split()}
# An option that holds subgraph indices in the file, and its name in the IR.
SUBGRAPH_FIELDS = {
    "cond_subgraph_index": "cond",
    "body_subgraph_index": "body",
    "then_subgraph_index": "then_branch",
    "else_subgraph_index": "else_branch",
    "init_subgraph_index": "init",
    "decomposition_subgraph_index": "decomposition",
    "comparator_subgraph_index": "comparator",
    "update_computation_subgraph_index": "update_computation",
    "branch_subgraph_indices": "branches",
    "called_computations": "called_computations",
    "subgraph": "subgraph",
}
# A custom operator has no table; these stand in its entry of the operator codes and beside it.
_CUSTOM_FIELDS = {
    name: Field(name, 0, kind, None, None)
    for name, kind in (("custom_code", "string"), ("custom_options", "[uint8]"))
}
_PYTHON_TYPES: dict[str, Any] = {
    "bool": bool,
    "string": str,
    "float32": int | float,
    "[uint8]": bytes,
}


@cache
def _schema_with(op: str) -> Schema | None:
    schemas = map(schema_of, FORMATS)
    return next((schema for schema in schemas if op in schema.enums["BuiltinOperator"]), None)


def is_operator(name: str) -> bool:
    return _schema_with(name) is not None


def is_circle_only(op: str) -> bool:
    return _schema_with(op) is schema_of("circle")


def operator_names() -> list[str]:
    return sorted({op for format in FORMATS for op in schema_of(format).enums["BuiltinOperator"]})


@cache
def options_table_of(op: str) -> str | None:
    schema = _schema_with(op)
    if schema is None:
        return None
    wanted = op.replace("_", "").lower() + "options"
    return _IRREGULAR.get(op) or next((t for t in schema.tables if t.lower() == wanted), None)


@cache
def option_fields(op: str) -> dict[str, Field]:
    """By the names that rules use. One that holds a subgraph has the kind "graph"."""
    schema, table = _schema_with(op), options_table_of(op)
    if schema is None or table is None:
        return _CUSTOM_FIELDS if op == "CUSTOM" else {}
    return {
        SUBGRAPH_FIELDS.get(name, name): (
            field._replace(kind=field.kind.replace("int32", "graph"))
            if name in SUBGRAPH_FIELDS
            else field
        )
        for name, field in schema.tables[table].items()
    }


def settings_of(op: str, option: str) -> set[str]:
    """The names that an option can hold in either format; none unless it is an enum."""
    enum = option_fields(op)[option].enum or ""
    return {name for format in FORMATS for name in schema_of(format).enums.get(enum, ())}


def checked_options(op: str, changes: Mapping[str, Any], old: Mapping[str, Any]) -> Options:
    """The old options with a user's changes. Raises ValueError for one that cannot be right."""
    fields, changes = option_fields(op), frozen_options(changes)
    for key, setting in changes.items():
        if key not in fields:
            hint = did_you_mean(key, fields) or f"; it has {', '.join(fields) or 'none'}"
            raise ValueError(f"{op} has no option {key}{hint}")
        if setting != old.get(key) and (problem := _problem(op, fields[key], setting)):
            raise ValueError(f"{key} cannot be {setting!r}: {problem}")
    return Options({**old, **changes})


def _problem(op: str, field: Field, setting: Any) -> str:
    if field.name == "fused_activation_function" and op in ROWS:
        known = FUSED_CLAMPS if op in HOSTS else {"NONE"}  # kernels ignore any other in silence
        return "" if setting in known else f"the kernels of {op} apply {', '.join(known)}"
    if field.enum:
        names = settings_of(op, field.name)
        return "" if setting in names else f"it is one of {', '.join(sorted(names))}"
    if "graph" in field.kind:
        return "edit the graph that it holds"
    if field.kind.startswith("[") and field.kind != "[uint8]":
        item = field._replace(kind=field.kind[1:-1])
        fits = isinstance(setting, tuple) and not any(_problem(op, item, x) for x in setting)
    else:
        fits = isinstance(setting, _PYTHON_TYPES.get(field.kind, int))
        fits = fits and (type(setting) is not int or -(2**31) <= setting < 2**31)
    return "" if fits else f"it is of type {field.kind}"


@cache
def default_options(op: str) -> Options:
    """Every option of the operator, by its name in the file, at its default."""
    schema, table = _schema_with(op), options_table_of(op)
    if schema is None or table is None:
        return Options()
    return Options({field.name: field.default for field in schema.tables[table].values()})
