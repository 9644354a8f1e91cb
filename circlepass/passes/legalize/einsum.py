"""Einsum as SUM, TRANSPOSE, RESHAPE and BATCH_MATMUL."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from circlepass.ir import UNKNOWN, Value
from circlepass.ops.indexing import merged_size
from circlepass.rewrite import Operand, op, require
from circlepass.rewrite.build import reshaped

MAX_RANK = 6  # of TRANSPOSE
MAX_BATCH_AXES = 3  # of BATCH_MATMUL
_SUBSCRIPTS = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Labelled(NamedTuple):
    """A tensor with a letter for each axis. The axes of an ellipsis get digits."""

    term: Operand
    labels: str

    def sizes(self, labels: str) -> list[int]:
        return [self.term.shape[self.labels.index(label)] for label in labels]

    def summed_to(self, kept: str) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled(op.SUM(self.term, axes), _among(self.labels, kept)) if axes else self

    def arranged(self, labels: str) -> Operand:
        if labels == self.labels:
            return self.term
        require(len(labels) <= MAX_RANK, f"TRANSPOSE takes at most {MAX_RANK} axes")
        return op.TRANSPOSE(self.term, [self.labels.index(label) for label in labels])

    def matrices(self, batch: str, rows: str, columns: str) -> tuple[Operand, bool]:
        """A stack of matrices, and whether they are still to be transposed."""
        is_adjoint = batch + rows + columns != self.labels == batch + columns + rows
        groups = (columns, rows) if is_adjoint else (rows, columns)
        term = self.arranged(batch + "".join(groups))
        if len(rows) == len(columns) == 1:
            return term, is_adjoint
        merged = [merged_size(self.sizes(group)) for group in groups]
        return _reshaped(term, self.sizes(batch) + merged), is_adjoint


def einsum(equation: str, operands: Sequence[Value]) -> Operand:
    left, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = left.split(",")
    is_plain = all(re.fullmatch(_SUBSCRIPTS, each) for each in (*subscripts, result))
    require(arrow and is_plain, f"its equation '{equation}' is not understood")
    require(len(subscripts) == len(operands) <= 2, "its equation does not fit its operands")
    inputs = [_labelled(value, each) for value, each in zip(operands, subscripts)]
    every = "".join(each.labels for each in inputs)
    result = result.replace("...", "".join(sorted(set(filter(str.isdigit, every)))))
    require(len(set(result) & set(every)) == len(result), "its result repeats or invents an axis")
    if len(inputs) == 1:
        return inputs[0].summed_to(result).arranged(result)
    x, y = inputs
    return _contracted(x.summed_to(y.labels + result), y.summed_to(x.labels + result), result)


def _labelled(value: Value, subscripts: str) -> _Labelled:
    spare = value.type.rank - len(subscripts.replace("...", ""))
    labels = subscripts.replace("...", "0123456789"[10 - spare :])  # aligned as in broadcasting
    require(len(labels) == value.type.rank, "its equation does not fit its operands")
    require(len(set(labels)) == len(labels), "it takes a diagonal")
    return _Labelled(value, labels)


def _contracted(x: _Labelled, y: _Labelled, result: str) -> Operand:
    shared = _among(x.labels, y.labels)
    batch = _among(shared, result)
    depth, rows, columns = _but(shared, batch), _but(x.labels, shared), _but(y.labels, shared)
    require(len(batch) <= MAX_BATCH_AXES, f"it has over {MAX_BATCH_AXES} batch axes")
    left, adj_x = x.matrices(batch, rows, depth)
    right, adj_y = y.matrices(batch, depth, columns)
    product = op.BATCH_MATMUL(left, right, adj_x=adj_x, adj_y=adj_y)
    shape = [*product.shape[:-2], *x.sizes(rows), *y.sizes(columns)]
    term = product if len(rows) == len(columns) == 1 else _reshaped(product, shape)
    return _Labelled(term, batch + rows + columns).arranged(result)


def _reshaped(x: Operand, shape: list[int]) -> Operand:
    require(shape.count(UNKNOWN) <= 1, "several of its sizes are open; pin them with --input-shape")
    return reshaped(x, shape)


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _but(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)
