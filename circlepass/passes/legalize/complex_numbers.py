"""Complex tensors as pairs of real ones, and Fourier transforms as matrix products."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from circlepass.ir import UNKNOWN, Array, Graph, Node, Value
from circlepass.ops.table import COPIES, PADS
from circlepass.ops.tensorflow.definitions import is_complex, name_of
from circlepass.passes.legalize.custom import builtin_results
from circlepass.passes.legalize.regions import regions, require_closed, unchecked
from circlepass.passes.legalize.shaping import constant_ints
from circlepass.rewrite import Context, Operand, graph_pass, known, op, require
from circlepass.rewrite.inline import reapplied
from circlepass.rewrite.terms import with_leaves

MAX_TRANSFORM = 4096  # its two matrices then take 64 MiB


class Pair(NamedTuple):
    real: Operand
    imaginary: Operand


@graph_pass()
def decompose_complex(graph: Graph, ctx: Context) -> None:
    """Compute the real and the imaginary part of complex tensors apart, in float32.

    A Fourier transform of n points becomes FULLY_CONNECTED, with about n * n weights.
    """
    for nodes in regions(graph, is_complex):
        root = next((node for node in nodes if node.op == "CUSTOM"), nodes[0])
        with ctx.attempt(root):
            require_closed(nodes, is_complex, "a complex tensor")
            terms: dict[Value, Operand] = {}
            for node in nodes:
                with unchecked(node.title):
                    terms.update(zip(node.outputs, _results(node, terms), strict=True))
            real = {value: term for value, term in terms.items() if not is_complex(value)}
            ctx.replace(root, real, nodes)


def _results(node: Node, terms: dict[Value, Operand]) -> list[Operand]:
    require(node.activation == "NONE", f"{node.op} has a fused activation")
    require(all(v.type.ranked for v in node.operands), "an operand has an unknown rank")
    operands = [_operand(value, terms) for value in node.operands]
    name = name_of(node)
    if name in _LINEAR:
        return _part_by_part(node, operands)
    if name == "CAST":
        require(node.output.type.dtype in ("FLOAT32", "COMPLEX64"), "CAST is not in 32 bits")
    result = known(_FUNCTIONS.get(name), f"{node.title} reads or writes complex numbers")(*operands)
    for part in result if isinstance(result, Pair) else [result]:
        require(part.type.dtype == "FLOAT32", f"{node.title} is not in 32 bits")
    return [result]


def _operand(value: Value, terms: dict[Value, Operand]) -> Operand:
    if is_complex(value) and value.is_constant:
        array = known(value.array, "a complex constant cannot be read")
        return Pair(Value.constant(array.real.copy()), Value.constant(array.imag.copy()))
    return terms.get(value, value)


def _part_by_part(node: Node, operands: list[Operand]) -> list[Operand]:
    def applied(at: int) -> list[Operand]:
        parts = [each[at] if isinstance(each, Pair) else each for each in operands]
        types = [value.type._replace(dtype="FLOAT32") for value in node.outputs]
        if node.op != "CUSTOM":
            return list(reapplied(node, *parts).typed(*types).results())
        stand_ins = [each if isinstance(each, Value) else Value(each.type) for each in parts]
        results = builtin_results(node.clone(stand_ins, map(Value, types)))
        return with_leaves(results, dict(zip(stand_ins, parts)))

    return list(map(Pair, applied(0), applied(1)))


def _times(x: Operand, matrix: Array) -> Operand:
    """Along the last axis, by a matrix of [inputs, results]."""
    weights = np.ascontiguousarray(matrix.T, np.float32)
    return op.FULLY_CONNECTED(x, weights, None, keep_num_dims=x.type.rank != 2)


def _basis(x: Operand, length: int, transform: Callable[..., Array], unit: complex = 1) -> Array:
    """What each element of the last axis adds to the result. This also crops and pads."""
    require(x.shape and x.shape[-1] != UNKNOWN, "the length that it transforms is open")
    require(max(length, x.shape[-1]) <= MAX_TRANSFORM, f"it has over {MAX_TRANSFORM} points")
    return transform(unit * np.eye(x.shape[-1]), length)


def _rfft(x: Operand, size: Value) -> Pair:
    *rows, length = constant_ints(size, "sizes")
    require(not rows or rows[0] == x.shape[-2] == 1, "its transform has two dimensions")
    basis = _basis(x, length, np.fft.rfft)
    return Pair(_times(x, basis.real), _times(x, basis.imag))


def _irfft(z: Pair, size: Value) -> Operand:
    (length,) = constant_ints(size, "sizes")
    real, imaginary = (_times(x, _basis(x, length, np.fft.irfft, u)) for x, u in zip(z, (1, 1j)))
    return real + imaginary


def _fft(z: Pair, transform: Callable[..., Array]) -> Pair:
    basis = _basis(z.real, z.real.shape[-1], transform)
    return _product(z, Pair(basis.real, basis.imag), _times)


def _product(a: Pair, b: Pair, times: Callable[..., Operand] = op.MUL) -> Pair:
    real = times(a.real, b.real) - times(a.imaginary, b.imaginary)
    return Pair(real, times(a.real, b.imaginary) + times(a.imaginary, b.real))


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, z.imaginary * -1)


def _power(z: Pair) -> Operand:
    return z.real * z.real + z.imaginary * z.imaginary


def _exp(z: Pair) -> Pair:
    size = op.EXP(z.real)
    return Pair(size * op.COS(z.imaginary), size * op.SIN(z.imaginary))


def _complex(real: Operand, imaginary: Operand) -> Pair:
    if real.shape == imaginary.shape and real.type.is_static:  # an open size may be 1 in one part
        return Pair(real, imaginary)
    return Pair(real + op.ZEROS_LIKE(imaginary), imaginary + op.ZEROS_LIKE(real))


def _cast(x: Operand) -> Operand:
    if isinstance(x, Pair):
        return x.real
    real = x if x.type.dtype == "FLOAT32" else op.CAST(x, out_data_type="FLOAT32")
    return Pair(real, op.ZEROS_LIKE(real))


_LINEAR = COPIES | PADS | {
    "ADD", "SUB", "SUM", "Add", "AddV2", "Sub", "Neg", "Sum", "Identity", "Reshape", "Transpose",
    "ExpandDims", "Slice", "StridedSlice", "SplitV", "ConcatV2", "Pad", "Tile", "BroadcastTo",
    "Mean", "Pack", "GatherV2", "PadV2", "SelectV2",
}  # fmt: skip
_ROWS: dict[str, Callable[..., Operand]] = {
    "RFFT RFFT2D": _rfft,
    "IRFFT": _irfft,
    "FFT": lambda z: _fft(z, np.fft.fft),
    "IFFT": lambda z: _fft(z, np.fft.ifft),
    "REAL Real": lambda z: z.real,
    "IMAG Imag": lambda z: z.imaginary,
    "COMPLEX_ABS ComplexAbs": lambda z: op.SQRT(_power(z)),
    "Angle": lambda z: op.ATAN2(z.imaginary, z.real).typed(z.real.type),
    "Exp": _exp,
    "Conj": _conjugate,
    "Complex": _complex,
    "CAST": _cast,
    "MUL Mul": _product,
    "Square": lambda z: _product(z, z),
    "RealDiv Div": lambda a, b: Pair(*(part / _power(b) for part in _product(a, _conjugate(b)))),
}
_FUNCTIONS = {name: function for names, function in _ROWS.items() for name in names.split()}
