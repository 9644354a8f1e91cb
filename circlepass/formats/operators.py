"""Operator and operator-code tables to nodes and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from circlepass.errors import ModelError
from circlepass.formats.decoder import FOREIGN, Table
from circlepass.formats.stored import OPTION_FIELDS, StoredOperator
from circlepass.ir import Graph, Node, Value
from circlepass.ir.options import Options
from circlepass.ops import mediapipe
from circlepass.ops.options import SUBGRAPH_FIELDS, default_options, options_table_of
from circlepass.schema import Schema

PLACEHOLDER_CODE = 127  # in the one-byte field: "see the four-byte field"
_FILE_NAMES = {name: field for field, name in SUBGRAPH_FIELDS.items()}


def operator_name(code: Table, schema: Schema, format: str) -> str:
    name = code.get("builtin_code", "ADD")
    number = int(name[1:]) if name.startswith("#") else schema.enums["BuiltinOperator"][name]
    short = code.get("deprecated_builtin_code", 0)
    # Circle's own operators are negative, so there the larger field is not the right one.
    if format == "tflite":
        number = max(number, short)
    elif short not in (0, PLACEHOLDER_CODE):
        number = short
    return schema.enum_names["BuiltinOperator"].get(number) or f"#{number}"


def code_table(op: str, custom_code: str | None, version: int, schema: Schema) -> Table:
    number = int(op[1:]) if op.startswith("#") else schema.enums["BuiltinOperator"].get(op, 0)
    short = number if -128 <= number < PLACEHOLDER_CODE else PLACEHOLDER_CODE
    table = {"deprecated_builtin_code": short, "builtin_code": op, "version": version}
    return table if custom_code is None else table | {"custom_code": custom_code}


def read_node(
    op: str,
    inputs: list[Value | None],
    outputs: list[Value],
    table: Table,
    code: Table,
    graph_at: Callable[[int], Graph],
) -> Node:
    options, is_understood = _stored_options(op, table, code)
    if not SUBGRAPH_FIELDS.keys().isdisjoint(options):
        options = {
            SUBGRAPH_FIELDS.get(key, key): _mapped(held, graph_at)
            if key in SUBGRAPH_FIELDS
            else held
            for key, held in options.items()
        }
    if op == "CAST" and inputs and (source := inputs[0]) and outputs:
        # The runtime goes by the tensors, and most files leave these options out.
        types = source.type.dtype, outputs[0].type.dtype
        options = options | dict(zip(("in_data_type", "out_data_type"), types))
    # The decoder's values are read-only already, and so are the defaults.
    node = Node(op, inputs, outputs, options if type(options) is Options else Options(options))
    if op == "CUSTOM" and (implied := mediapipe.implied_options(node)):
        node = Node(op, inputs, outputs, options | implied)
    node.pinned = not is_understood
    return node


def _stored_options(op: str, table: Table, code: Table) -> tuple[Table, bool]:
    """The stored options over the operator's defaults, and whether that is all the file says."""
    options: Table = default_options(op)
    if op == "CUSTOM":
        options = {
            "custom_code": code.get("custom_code"),
            "custom_options": table.get("custom_options"),
        }
    is_understood = op == "CUSTOM" or not table.get("custom_options")
    for field in OPTION_FIELDS:
        stored = table.get(field)
        if stored is None:
            continue
        if table[f"{field}_type"] == options_table_of(op):
            options = options | stored
            is_understood &= options.pop(FOREIGN, None) is None
        elif stored or default_options(op):
            is_understood = False  # options that are not this operator's
    return options, is_understood


def operator_table(node: Node, schema: Schema, graph_index: Callable[[Graph], int]) -> Table:
    """The table of a node, without its code and tensors."""
    stored: StoredOperator | None = node.stored
    table = dict(stored.table) if stored else {}
    if stored and not node.subgraphs:
        return table
    if node.op == "CUSTOM":
        custom = node.options.get("custom_options")
        return {"custom_options": custom} if custom else {}
    name = options_table_of(node.op)
    if name is None:
        return table
    if name not in schema.tables:
        raise ModelError(f"{schema.title} has no operator {node.op}")
    field = OPTION_FIELDS[0] if name in schema.enums["BuiltinOptions"] else OPTION_FIELDS[1]
    if FOREIGN not in table.get(field, ()):
        table |= {f"{field}_type": name, field: _options_table(node, graph_index)}
    return table


def _options_table(node: Node, graph_index: Callable[[Graph], int]) -> Table:
    defaults = default_options(node.op)
    table = {}
    for key, held in node.options.items():
        if key in _FILE_NAMES and held is not None:
            table[_FILE_NAMES[key]] = _mapped(held, graph_index)
        elif held != defaults.get(key):
            table[key] = held
    return table


def _mapped(held: Any, convert: Callable[[Any], Any]) -> Any:
    if held is None:
        return None
    return tuple(map(convert, held)) if isinstance(held, tuple) else convert(held)
