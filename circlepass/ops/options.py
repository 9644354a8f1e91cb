"""Which options table belongs to which operator, and its defaults."""

from __future__ import annotations

from functools import cache

from circlepass.ir.options import Options
from circlepass.schema import FORMATS, Schema, schema_of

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
def default_options(op: str) -> Options:
    """Every option of the operator, by its name in the file, at its default."""
    schema, table = _schema_with(op), options_table_of(op)
    if schema is None or table is None:
        return Options()
    return Options({field.name: field.default for field in schema.tables[table].values()})
