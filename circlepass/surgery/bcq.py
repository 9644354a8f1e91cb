"""Binary-coded quantisation (BCQ), from the codes that `one-import-bcq` leaves in a model.

Such a model's first output is a header. Its real outputs follow, and then one bundle of constant
outputs for each weight matrix that has a code.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from circlepass.ir import UNKNOWN, Array, Graph, Model, Node, TensorType, Value
from circlepass.ir.copy import copy_model
from circlepass.ops.constants import ints
from circlepass.rewrite import Context, Declined, Operand, known, model_pass, op, require
from circlepass.rewrite.build import reshaped

FIRST_MAGIC, LAST_MAGIC = -1_999_999_973, 1_999_999_973
VERSION = 1
# Whether the weights multiply from the left; scales; bits; number, sizes and bit counts of the
# clusters of rows; the float weights. The weights that the code stands for may follow.
BUNDLE = ("bool", "float32", "int32", "int32", "int32", "int32", "float32")
NO_KERNEL = (
    "fuse_bcq: no public kernel reads BCQ codes, so validation ran the float weights that the "
    "model gives for them"
)


class Code(NamedTuple):
    """The code of a matrix whose rows are the units."""

    is_left: bool
    scales: Array
    bits: Array
    clusters: Array
    weights: Array  # as TensorFlow had them
    decoded: Array

    def fits(self, matrix: Array) -> bool:
        if matrix.size != self.weights.size or self.clusters[:, 1].sum() != len(matrix):
            return False
        return np.array_equal(self.as_matrix(self.weights, len(matrix)), matrix)

    def as_matrix(self, array: Array, rows: int) -> Array:
        return array.reshape(rows, -1) if self.is_left else array.reshape(-1, rows).T


@model_pass(approximate=True, is_surgery=True)
def fuse_bcq(model: Model, ctx: Context) -> None:
    """Use the binary codes that a model carries for its weights, in Circle's BCQ operators.

    FULLY_CONNECTED becomes BCQ_FULLY_CONNECTED and GATHER becomes BCQ_GATHER. The outputs that
    held the codes are dropped.
    """
    if not model.main.nodes:
        return
    with ctx.attempt(model.main.nodes[0]):
        count, codes = _read_codes(model.main)
        require(ctx.format == "circle", "TFLite has no BCQ operators; write a .circle file")
        for node in list(model.nodes()):
            if node.op in ("FULLY_CONNECTED", "GATHER"):
                with ctx.attempt(node):
                    ctx.replace(node, {node.output: _coded(node, codes)})
        _keep_real_outputs(model, count)
        ctx.expect.adapters.append(partial(_runnable_pair, count, codes))
        ctx.warn(NO_KERNEL)


def _read_codes(graph: Graph) -> tuple[int, list[Code]]:
    """The number of real outputs, and the codes."""
    outputs = graph.outputs
    header = (ints(outputs[0]) if outputs else None) or ()
    is_header = len(header) > 4 and (header[0], header[-1]) == (FIRST_MAGIC, LAST_MAGIC)
    require(is_header, "the model carries no BCQ codes; one-import-bcq adds them")
    version, count, size = header[1:4]
    require(version == VERSION, f"its BCQ codes have version {version}, not {VERSION}")
    rest = outputs[1 + count :]
    is_whole = 0 < count < len(outputs) and size >= len(BUNDLE) and len(rest) % size == 0
    require(is_whole, "its BCQ header does not fit its outputs")
    return count, [_code(rest[i : i + size]) for i in range(0, len(rest), size)]


def _code(bundle: list[Value]) -> Code:
    arrays = [_array(value) for value in bundle]
    is_left, scales, bits, _, sizes, widths, weights, *decoded = arrays
    fits = all(array.dtype == dtype and array.size for array, dtype in zip(arrays, BUNDLE))
    fits = fits and bits.ndim == 2 and sizes.size == widths.size
    require(fits and all(each.size == weights.size for each in decoded), "a BCQ code is damaged")
    clusters = np.stack([widths.ravel(), sizes.ravel()], axis=1)
    stands_for = (decoded or [weights])[0].astype(np.float32)
    return Code(bool(is_left.flat[0]), scales.ravel(), bits, clusters, weights, stands_for)


def _array(value: Value) -> Array:
    source = value.made_by("RESHAPE")  # as TensorFlow 1 writes some constants
    return known((source.input(0) if source else value).array, "a BCQ code is not constant")


def _coded(node: Node, codes: list[Code]) -> Operand:
    require(not node.pinned and node.output.type.dtype == "FLOAT32", "it is not a float operator")
    if node.op == "GATHER":
        return _gather(node, codes)
    require(node.options["weights_format"] == "DEFAULT", "its weights are shuffled")
    x, weights, bias = node.input(0), node.input(1), node.optional_input(2)
    if weights.array is None and x.array is not None and bias is None:  # the code is the left side
        return _product(node, _matrix(x), weights, None, codes)
    shape = node.output.shape
    require(node.output.type.ranked and shape.count(UNKNOWN) <= 1, "several of its sizes are open")
    return reshaped(op.TRANSPOSE(_product(node, _matrix(weights), x, bias, codes), [1, 0]), shape)


def _matrix(value: Value) -> Array:
    array = known(value.array, "its weights are not constant")
    require(array.ndim == 2, "its weights are no matrix")
    return array


def _code_of(matrix: Array, codes: list[Code]) -> Code:
    return known(next((c for c in codes if c.fits(matrix)), None), "its weights have no BCQ code")


def _product(node: Node, matrix: Array, x: Value, bias: Value | None, codes: list[Code]) -> Operand:
    """The matrix times x, whose rows the operator wants as columns."""
    code, (units, depth) = _code_of(matrix, codes), matrix.shape
    require(x.type.ranked, "its input has an unknown rank")
    is_rows = x.type.rank == 2 and x.shape[1] == depth
    columns = op.TRANSPOSE(x if is_rows else op.RESHAPE(x, [-1, depth]), [1, 0])
    return op.BCQ_FULLY_CONNECTED(
        *(columns, code.scales, code.bits, bias, code.clusters),
        weights_hidden_size=depth,
        fused_activation_function=node.activation,
    ).typed(TensorType("FLOAT32", (units, columns.shape[1])))


def _gather(node: Node, codes: list[Code]) -> Operand:
    table, indices, out = _matrix(node.input(0)), node.input(1), node.output.type
    require(not node.options["batch_dims"] and out.ranked, "it is no plain look-up")
    axis = node.options["axis"] % 2
    try:
        code, is_flipped = _code_of(table, codes), False
    except Declined:  # the table of a tied embedding is coded as the weights that it also is
        code, is_flipped = _code_of(table.T, codes), True
    gather = op.BCQ_GATHER(
        *(code.scales, code.bits, indices, code.clusters),
        input_hidden_size=table.shape[0 if is_flipped else 1],
        axis=axis ^ is_flipped,
    )
    if not is_flipped:
        return gather.typed(out)
    shift = 1 if axis == 0 else -1  # the axis that was not indexed is at the other end
    gather.typed(out.with_shape(np.roll(out.shape, shift)))
    return op.TRANSPOSE(gather, np.roll(range(out.rank), -shift))


def _keep_real_outputs(model: Model, count: int) -> None:
    graph = model.main
    kept, dropped = graph.outputs[1 : 1 + count], graph.outputs[1 + count :]
    graph.set_outputs(kept, graph.exposed)
    graph.erase(*{v.producer: None for v in dropped if v.producer is not None and not v.uses})
    for signature in model.signatures:
        if signature.graph is graph:
            known_values = {*kept, *graph.exposed}
            signature.outputs = [pair for pair in signature.outputs if pair[1] in known_values]


def _runnable_pair(
    count: int, codes: list[Code], original: Model, result: Model
) -> tuple[Model, Model]:
    original, result = copy_model(original), copy_model(result)
    _keep_real_outputs(original, count)
    ctx = Context(result)
    for node in list(result.nodes()):
        if node.op.startswith("BCQ_") and (term := _decoded(node, codes)) is not None:
            ctx.replace(node, {node.output: term})
    return original, result


def _decoded(node: Node, codes: list[Code]) -> Operand:
    """A BCQ operator as float ones; None if its code is not among these."""
    scales, bits = map(_array, node.operands[:2] if node.op == "BCQ_GATHER" else node.operands[1:3])
    for code in codes:
        if np.array_equal(code.scales, scales) and np.array_equal(code.bits, bits):
            matrix = code.as_matrix(code.decoded, code.clusters[:, 1].sum())
            if node.op == "BCQ_GATHER":
                return op.GATHER(matrix, node.input(2), axis=node.options["axis"])
            rows = op.TRANSPOSE(node.input(0), [1, 0])
            product = op.FULLY_CONNECTED(
                rows, matrix, node.inputs[3], fused_activation_function=node.activation
            )
            return op.TRANSPOSE(product, [1, 0])
    return None
