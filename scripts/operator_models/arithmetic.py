"""Operators that work element by element, or along axes."""

from __future__ import annotations

import numpy as np

from circlepass.ir import TensorType, Value
from circlepass.ops.table import ARITHMETIC, BINARY, REDUCTIONS, UNARY
from circlepass.rewrite import op
from circlepass.rewrite.terms import Apply
from scripts.operator_models.kit import DTYPES, QUANTISED, Forms, Kit

_FIXED_RANGES = {"LOGISTIC": (0, 1), "TANH": (-1, 1)}
_REACHES = {
    "EXP": 55.0,
    "SQUARE": 16.0,
    "MUL": 16.0,
    "SQUARED_DIFFERENCE": 64.0,
    "ADD": 8,
    "SUB": 8,
}


def unary(kit: Kit) -> Forms:
    def applied(name: str, shape: tuple[int, ...], **options: object) -> Apply:
        term = Apply([name], kit.input(*shape), **options)
        if name in _FIXED_RANGES:
            return kit.between(term, *_FIXED_RANGES[name])
        return kit.result(term, _REACHES.get(name, 4.0))

    for name in sorted(UNARY):
        if (name == "LOGICAL_NOT") == (kit.dtype == "BOOL"):
            options = {"alpha": 0.2} if name == "LEAKY_RELU" else {}
            for label, shape in kit.ranks(*((1, 3, 5) if kit.dtype == "FLOAT32" else (3,))):
                yield label, applied(name, shape, **options)
    if kit.is_real:
        yield "approximate", applied("GELU", kit.shape(3), approximate=True)
        yield "scalar", applied("TANH", ())
        yield "rank 6", applied("RELU", kit.shape(6))
        for alpha in (2.0, -0.5):
            yield f"alpha {alpha}", applied("LEAKY_RELU", kit.shape(4, 1), alpha=alpha)


def binary(kit: Kit) -> Forms:
    for name in sorted(BINARY):
        if kit.dtype == "BOOL" and not name.startswith(("LOGICAL", "EQUAL", "NOT_EQUAL")):
            continue
        for label, x, y in _operand_pairs(kit, name):
            keeps_scale = name in ("MAXIMUM", "MINIMUM")
            yield (
                label,
                kit.result(Apply([name], x, y), 4 if keeps_scale else _REACHES.get(name, 4)),
            )
        if name in ARITHMETIC:
            for activation in ("RELU", "RELU6", "RELU_N1_TO_1"):
                x, y = (
                    kit.input(*(shape := kit.shape(4, 1))),
                    kit.constant(kit.numbers(*shape) * -1.3),
                )
                yield (
                    activation,
                    kit.result(Apply([name], x, y, fused_activation_function=activation)),
                )
    if kit.is_quantised:
        x, y = kit.input(*(shape := kit.shape(3))), kit.input(*shape, name="y", reach=3)
        yield "two scales", op.MAXIMUM(x, y)
    for count in (2, 3):
        shape = kit.shape(3)
        terms = (kit.input(*shape, name=f"x{i}") for i in range(count))
        yield f"of {count}", kit.result(op.ADD_N(*terms), 12)


def _operand_pairs(kit: Kit, name: str) -> list[tuple[str, Value, Value]]:
    def pair(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[Value, Value]:
        return kit.input(*first), kit.input(*second, name="y")

    def constant(*shape: int) -> Value:
        numbers = kit.numbers(*shape)
        return kit.constant(np.abs(numbers).round() if name in ("POW", "RIGHT_SHIFT") else numbers)

    _, h, w, c = image = kit.shape(4, 1)
    pairs = [("constant channels", kit.input(*image), constant(c))]
    divides = name in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "POW")
    if not divides or not kit.is_real:  # a random divisor near 0 magnifies any rounding
        pairs.append(("two inputs", *pair(image, image)))
    if kit.dtype == "FLOAT32" or (
        name in ("ADD", "SUB", "MUL", "MAXIMUM", "LESS") and kit.dtype != "INT64"
    ):
        five, six = kit.shape(5), kit.shape(6)
        pairs += [
            ("constant scalar", kit.input(h, w), constant()),
            ("constant column", kit.input(h, w), constant(h, 1)),
            ("both broadcast", kit.input(h, 1, c), constant(1, w, c)),
            ("rank 5", kit.input(*five), constant(five[1], 1, five[3], 1)),
        ]
        if not divides:
            pairs.append(("constant first", constant(c), kit.input(2, h, w, c)))
        if name in ("ADD", "SUB", "MUL"):
            pairs += [
                ("scalars", *pair((), ())),
                ("one operand twice", x := kit.input(*image), x),
                ("rank 6", kit.input(*six), constant(six[2], 1, six[4], 1)),
                ("broadcast input", *pair(image, (1, 1, 1, c))),
            ]
    return pairs


def unscaled(kit: Kit) -> Forms:
    """Small integers with no scale."""
    if kit.is_quantised:
        plain = TensorType(kit.dtype, kit.shape(3))
        yield "no scale", op.RESHAPE(Value(plain, "x"), [-1])
        yield "no scale", op.TRANSPOSE(Value(plain, "x"), [1, 0, 2])
        yield "no scale", op.MAXIMUM(Value(plain, "x"), Value(plain, "y"))


def selects(kit: Kit) -> Forms:
    for label, shape in kit.ranks(1, 2, 4, 5):
        for name in ("SELECT", "SELECT_V2"):
            branches = kit.input(*shape), kit.input(*shape, name="y")
            yield label, Apply([name], kit.input(*shape, name="c", dtype="BOOL"), *branches)
    a, b, c = shape = kit.shape(3)
    rows = kit.input(a, name="c", dtype="BOOL")
    yield "of rows", op.SELECT(rows, kit.input(*shape), kit.input(*shape, name="y"))
    mask = kit.input(b, c, name="c", dtype="BOOL")
    yield "broadcast", op.SELECT_V2(mask, kit.input(*shape), kit.constant(2.0))


def conversions(kit: Kit) -> Forms:
    shape = kit.shape(3)
    for dtype in (*DTYPES, "FLOAT16"):
        if dtype != kit.dtype:
            x = Value(TensorType(kit.dtype, shape), "x")
            yield f"to {dtype}", op.CAST(x).typed(TensorType(dtype, shape))
        if dtype in QUANTISED and kit.is_real:
            yield f"to {dtype}", op.QUANTIZE(kit.input(*shape)).typed(kit.type(shape, 3, dtype))
    if kit.is_quantised:
        yield "of an input", op.DEQUANTIZE(kit.input(*shape))


def reductions(kit: Kit) -> Forms:
    for name in sorted(REDUCTIONS):
        if (name in ("REDUCE_ANY", "REDUCE_ALL")) != (kit.dtype == "BOOL"):
            continue
        image = kit.shape(4, 1)
        cases = [(image, [1, 2], True), (kit.shape(3), [-1], False)]
        if kit.dtype in ("FLOAT32", "INT8", "BOOL") or name == "MEAN":
            cases += [
                (image, [3], True),
                (image, [1], False),
                (kit.shape(4, 2), [1, 2], False),
                (kit.shape(2), [0], False),
                (kit.shape(2), [0, 1], False),
                (kit.shape(5), [1, 3], True),
            ]
        if name == "MEAN" and kit.is_quantised:
            cases += [((1, 4100, 2), [1], True), ((1, 1, 4100, 2), [2], True)]
            cases += [((1, 260, 260, 2), [1, 2], True), ((1, 70, 70, 2), [1, 2], True)]
        for shape, axes, keeps in cases:
            term = Apply([name], kit.input(*shape), axes, keep_dims=keeps)
            count = int(np.prod([shape[axis] for axis in axes]))
            reach = {"SUM": 6 * count**0.5, "MEAN": 6 / count**0.5}.get(name, 4)
            yield f"{axes} of {list(shape)}", kit.result(term, reach)


def along_an_axis(kit: Kit) -> Forms:
    for label, shape in kit.ranks(1, 2, 3, 4, 5):
        if kit.is_real:
            yield label, kit.between(op.SOFTMAX(kit.input(*shape)), 0, 1)
            yield label, kit.between(op.L2_NORMALIZATION(kit.input(*shape)), -1, 1)
            yield label, kit.between(op.LOG_SOFTMAX(kit.input(*shape)), -16, 0)
        yield label, op.ARG_MAX(kit.input(*shape), len(shape) - 1, output_type="INT32")
    image = kit.shape(4, 1)
    yield "inner axis", op.ARG_MAX(kit.input(*image), 1, output_type="INT32")
    yield "to int64", op.ARG_MAX(kit.input(*image), -1, output_type="INT64")
    yield "many channels", op.ARG_MAX(kit.input(1, 130), -1, output_type="INT32")
    yield "last axis", op.ARG_MIN(kit.input(*image), 3, output_type="INT32")
    best = kit.type((2, 3)), TensorType("INT32", (2, 3))
    yield "of rows", op.TOPK_V2(kit.input(2, kit.size(5, 9)), 3).typed(*best)
    for axis, options in [(0, {}), (2, {}), (1, {"reverse": True}), (1, {"exclusive": True})]:
        term = op.CUMSUM(kit.input(*kit.shape(3)), axis, **options)
        yield " ".join([f"axis {axis}", *options]), kit.result(term, 16)
    if kit.is_real:
        yield "beta 2", kit.between(op.SOFTMAX(kit.input(*image), beta=2.0), 0, 1)
    if kit.dtype == "FLOAT32":
        x = kit.input(*image)
        yield (
            "radius 2",
            op.LOCAL_RESPONSE_NORMALIZATION(x, radius=2, bias=1.0, alpha=0.1, beta=0.5),
        )


def extremes(kit: Kit) -> Forms:
    if kit.is_real:
        yield "scalar input", kit.result(op.ADD(kit.input(*kit.shape(2)), kit.input(name="y")), 8)
        yield "many rows", kit.between(op.SOFTMAX(kit.input(1, 260, 260, 2)), 0, 1)


FAMILIES = [extremes, unary, binary, unscaled, selects, conversions, reductions, along_an_axis]
