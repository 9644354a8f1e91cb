"""Tensor tables to values and back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from circlepass.errors import ModelError
from circlepass.formats.decoder import Table
from circlepass.formats.stored import TENSOR_FIELDS_OF_DETAILS, StoredTensor
from circlepass.ir import UNKNOWN, Buffer, Quantization, Shape, TensorType, Value
from circlepass.ir.types import ITEM_SIZES

MAX_RANK = 32
MAX_EMPTY_EXTENT = 1 << 40  # NumPy cannot make even an empty array of any shape
_SCHEMES_WITH_TENSORS = ("BlockwiseQuantization", "MultiAxisQuantization")
_TYPE_FIELDS = ("type", "shape", "shape_signature", "has_rank", "sparsity")


def read_tensor(table: Table, data: Buffer, graph: int, position: int) -> Value:
    shape = table.get("shape", ())
    if len(shape) > MAX_RANK:
        raise ModelError(f"tensor {position} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    signature = table.get("shape_signature")
    if signature and len(signature) == len(shape) and not len(data):
        shape = tuple(UNKNOWN if open_dim < 0 else dim for dim, open_dim in zip(shape, signature))
    if shape and min(shape) < UNKNOWN:
        raise ModelError(f"damaged: tensor {position} has a negative dimension")
    quantization, sparsity = table.get("quantization"), table.get("sparsity")
    tensor_type = TensorType(
        table.get("type", "FLOAT32"),
        shape,
        _read_quantization(quantization) if quantization else None,
        _frozen(sparsity) if sparsity else None,
        bool(shape or len(data) or table.get("has_rank")),
    )
    value = Value(tensor_type, table.get("name"), data if len(data) else None)
    value.is_variable = table.get("is_variable", False)
    if table.get("external_buffer") or table.get("compression_type", "NONE") != "NONE":
        value.opaque = True
    value.stored = StoredTensor(table, tensor_type, graph, position)
    return value


def take_as_input(value: Value) -> None:
    """The caller may set it, so the data that it holds makes it no constant."""
    if value.data is not None and not value.opaque and not value.type.sparsity:
        check_size(value)
        value.stored, value.data = value.stored._replace(default=value.data), None


def data_in_file(value: Value) -> Buffer | None:
    """A constant's data, or the default of an input that still has the type it was read with."""
    if value.data is None and value.stored and value.stored.type == value.type:
        default: Buffer | None = value.stored.default
        return default if value.producer is None else None
    return value.data


def _read_quantization(table: Table) -> Quantization | None:
    scale = table.get("scale", ())
    details = (table["details_type"], _frozen(table["details"])) if "details" in table else None
    if not scale and details is None:
        return None  # at most a calibrated range, which does not change what the numbers mean
    zero_point = table.get("zero_point") or (0,) * len(scale)
    axis = table.get("quantized_dimension", 0) if len(scale) > 1 else 0
    return Quantization(scale, zero_point, axis, details)


def link_details(value: Value, tensor: Callable[[int], Value]) -> None:
    """Blockwise scales and zero points are tensors: hold them as values, not as indices."""
    quant = value.type.quant
    if quant is None or quant.details is None or quant.details[0] not in _SCHEMES_WITH_TENSORS:
        return
    fields = dict(quant.details[1])
    for key in TENSOR_FIELDS_OF_DETAILS:
        index = fields.get(key, 0)
        fields[key] = tensor(index) if index >= 0 else index
    linked = quant._replace(details=(quant.details[0], tuple(fields.items())))
    value.type = value.type._replace(quant=linked)
    value.stored = value.stored._replace(type=value.type)
    for held in value.scale_tensors.values():
        if held.producer is not None:
            held.producer.pinned = True  # no operator shows that its result is read


def check_size(value: Value) -> None:
    """A dense constant must hold as many bytes as its type needs."""
    item_size = ITEM_SIZES.get(value.type.dtype)
    if value.data is None or item_size is None or value.opaque or value.type.sparsity:
        return
    needed = value.type.size * item_size
    if not needed and math.prod(filter(None, value.shape)) > MAX_EMPTY_EXTENT:
        raise ModelError(f"damaged: constant '{value.name}' has the impossible type {value.type}")
    if len(value.data) < needed:
        raise ModelError(
            f"damaged: constant '{value.name}' of type {value.type} needs {needed} bytes "
            f"and has {len(value.data)}"
        )


def tensor_table(value: Value, index_of: Callable[[Value], int]) -> Table:
    """The table of a value, without its buffer. What did not change is written as it was read."""
    stored: StoredTensor | None = value.stored
    table = dict(stored.table) if stored else {}
    tensor_type = value.type
    was, now = _without_details(stored.type) if stored else None, _without_details(tensor_type)
    if was is None or was[:4] != now[:4]:
        for field in _TYPE_FIELDS:
            table.pop(field, None)
        table |= _type_fields(tensor_type, _placeholders(stored, tensor_type))
    quant = tensor_type.quant
    if now.quant != (was.quant if was else None):
        table.pop("quantization", None)
        if quant is not None:
            table["quantization"] = _quantization_table(quant)
    if quant is not None and quant.details is not None:
        details = {k: index_of(v) if isinstance(v, Value) else v for k, v in quant.details[1]}
        table["quantization"] = table["quantization"] | {"details": details}
    if value.name is not None:
        table["name"] = value.name
    else:
        table.pop("name", None)
    if value.is_variable != table.get("is_variable", False):
        table["is_variable"] = value.is_variable
    return table


def _without_details(tensor_type: TensorType) -> TensorType:
    """The fields of a scheme are always written anew, and a copy has its own tensors in them."""
    quant = tensor_type.quant
    if quant is None or quant.details is None:
        return tensor_type
    return tensor_type._replace(quant=quant._replace(details=(quant.details[0], ())))


def _placeholders(stored: StoredTensor | None, new: TensorType) -> Shape:
    """The sizes to write for open dimensions. TFLite Micro plans with them, so the file's stay."""
    old = stored.type.shape if stored else ()
    is_refined = len(old) == new.rank and all(a in (b, UNKNOWN) for a, b in zip(old, new.shape))
    return stored.table.get("shape", ()) if stored and is_refined else (1,) * new.rank


def _type_fields(tensor_type: TensorType, placeholders: Shape) -> Table:
    fields: Table = {"shape": tensor_type.shape}
    if tensor_type.dtype != "FLOAT32":
        fields["type"] = tensor_type.dtype
    if UNKNOWN in tensor_type.shape:
        fields["shape"] = tuple(
            max(size, 1) if dim == UNKNOWN else dim
            for dim, size in zip(tensor_type.shape, placeholders)
        )
        fields["shape_signature"] = tensor_type.shape
    if tensor_type.ranked:
        fields["has_rank"] = True
    if tensor_type.sparsity:
        fields["sparsity"] = _sparsity_table(tensor_type.sparsity)
    return fields


def _quantization_table(quant: Quantization) -> Table:
    table: Table = {"scale": quant.scale, "zero_point": quant.zero_point} if quant.scale else {}
    if quant.axis:
        table["quantized_dimension"] = quant.axis
    if quant.details:
        table["details_type"] = quant.details[0]
    return table


def _sparsity_table(sparsity: Any) -> Table:
    table = dict(sparsity)
    table["dim_metadata"] = [
        {k: dict(v) if k in ("array_segments", "array_indices") else v for k, v in dimension}
        for dimension in table.get("dim_metadata", ())
    ]
    return table


def _frozen(item: Any) -> Any:
    if isinstance(item, dict):
        return tuple((key, _frozen(held)) for key, held in sorted(item.items()))
    return tuple(map(_frozen, item)) if isinstance(item, list) else item


def planned_shape(value: Value) -> Shape:
    """The shape in the file, which is all that a runtime with a fixed memory plan reads."""
    if UNKNOWN not in value.shape:
        return value.shape
    return tuple(tensor_table(value, lambda _: 0).get("shape", ()))
