"""The attributes of a TensorFlow operator that a converter stored as a custom or Flex operator."""

from __future__ import annotations

from functools import cache
from typing import Any

from circlepass.ir import Node

FLEX = "Flex"

# As much of TensorFlow's NodeDef and AttrValue messages as is read.
_SCHEMA = """
    name: "node_def.proto"
    message_type { name: "Node"
        field { name: "attributes" number: 5 type_name: "Attribute" label: LABEL_REPEATED } }
    message_type { name: "Attribute"
        field { name: "key" number: 1 type: TYPE_STRING }
        field { name: "value" number: 2 type_name: "Value" } }
    message_type { name: "Value"
        field { name: "list" number: 1 type_name: "List" }
        field { name: "text" number: 2 type: TYPE_BYTES }
        field { name: "integer" number: 3 type: TYPE_INT64 }
        field { name: "truth" number: 5 type: TYPE_BOOL } }
    message_type { name: "List"
        field { name: "integers" number: 3 type: TYPE_INT64 label: LABEL_REPEATED } }
"""


def tensorflow_name(node: Node) -> str:
    """AddV2 for both the custom operator AddV2 and FlexAddV2; empty for a builtin."""
    return str(node.options.get("custom_code") or "").removeprefix(FLEX)


def tensorflow_attributes(node: Node) -> dict[str, Any] | None:
    """Strings, integers, booleans and lists of integers by name, or None if they are damaged.

    An attribute of another kind is None.
    """
    from flatbuffers import flexbuffers

    stored = node.options.get("custom_options")
    try:
        if not node.options["custom_code"].startswith(FLEX):
            return dict(flexbuffers.Loads(stored).items()) if stored else {}
        node_def = flexbuffers.GetRoot(stored).AsVector[1].AsStringBytes
        attributes = _node_message().FromString(node_def).attributes
        return {each.key: _value(each.value) for each in attributes}
    except Exception:  # the library has no error type of its own for damaged input
        return None


@cache
def _node_message() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Node"]


def _value(message: Any) -> Any:
    if message.HasField("list"):
        return list(message.list.integers)
    if message.HasField("text"):
        return message.text.decode(errors="replace")
    return next((held for _, held in message.ListFields()), None)
