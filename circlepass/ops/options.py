"""Which options table belongs to which operator, and its defaults."""

from __future__ import annotations

from functools import cache

from circlepass.ir.options import Options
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


@cache
def default_options(op: str) -> Options:
    """Every option of the operator, by its name in the file, at its default."""
    schema, table = _schema_with(op), options_table_of(op)
    if schema is None or table is None:
        return Options()
    return Options({field.name: field.default for field in schema.tables[table].values()})
