"""Terms: the one expression language of both patterns and replacements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from circlepass.errors import InternalError, did_you_mean
from circlepass.ir import Array, Graph, TensorType, Value
from circlepass.ir.arithmetic import Arithmetic
from circlepass.ir.dtypes import NUMPY_DTYPES
from circlepass.ir.node import SUBGRAPH_OPTIONS
from circlepass.ops.infer import infer
from circlepass.ops.options import checked_options, default_options
from circlepass.ops.table import BINARY, JOINS

# A Term, a Value, a number, a list, an array or None (absent). In a pattern also `...` (the rest).
Operand: TypeAlias = Any

_SAME_TYPE_OPERANDS = BINARY | JOINS | {"ADD_N"}
# The format's default for these is 0, which no kernel accepts.
_USUAL_OPTIONS = {
    "stride_w": 1,
    "stride_h": 1,
    "stride_d": 1,
    "depth_multiplier": 1,
    "beta": 1.0,
    "out_type": "INT32",
    "output_type": "INT32",
    "idx_out_type": "INT32",
}


class Term(Arithmetic):
    parts: Sequence[Operand] = ()  # what it is made of

    def __or__(self, other: Term) -> Term:
        """In a pattern: this, or else the other."""
        return Either(self, other)

    def __matmul__(self, other: Term) -> Term:
        """In a pattern: `name @ term` gives the rule the value that the term matched."""
        return Both(self, other)

    @property
    def type(self) -> TensorType:
        raise InternalError("a pattern has no type")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def array(self) -> Array | None:
        return None


class Var(Term):
    """A parameter of a pattern. It matches any value, or as an option any setting."""

    def __init__(self, name: str) -> None:
        self.name = name


class Either(Term):
    def __init__(self, first: Term, second: Term) -> None:
        self.parts = self.choices = first, second


class Both(Term):
    def __init__(self, name: Term, term: Term) -> None:
        self.parts = self.name, self.term = name, term


class Constant(Term):
    def __init__(self, term: Term) -> None:
        self.term, self.parts = term, (term,)


class Optional(Term):
    def __init__(self, term: Term) -> None:
        self.term, self.parts = term, (term,)


def const(term: Term) -> Term:
    """In a pattern: only a constant, also one behind DEQUANTIZE."""
    return Constant(term)


def optional(term: Term) -> Term:
    """In a pattern: an operand that may be absent. Its variables are then None."""
    return Optional(term)


class Apply(Term):
    """An operator applied to operands. As a value it stands for the first result."""

    def __init__(self, ops: Iterable[str], /, *operands: Operand, **options: Any) -> None:
        self.ops = frozenset(ops)
        self.parts = self.operands = operands
        self.options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
        self.given_types: list[TensorType] | None = None
        self.reference: Graph | None = None
        self._inputs: list[Term | Value | None] | None = None
        self._types: list[TensorType] | None = None

    def typed(self, *types: TensorType) -> Apply:
        """State the result types: for a quantised result, or where they cannot be inferred."""
        self.given_types = list(types)
        return self

    def computes(self, *results: Operand) -> Apply:
        """For a custom operator: its results as terms of its operands, which validation runs."""
        from circlepass.rewrite.build import reference_graph

        self.reference = reference_graph(self, results)
        return self.typed(*(value.type for value in self.reference.outputs))

    def __getitem__(self, index: int) -> Result:
        return Result(self, index)

    def results(self) -> list[Term]:
        return [Result(self, index) for index in range(len(self.types))]

    __iter__ = None  # indexing has no end in a pattern; use `results`

    @property
    def op(self) -> str:
        if len(self.ops) != 1:
            raise InternalError("a replacement must name one operator")
        return next(iter(self.ops))

    @property
    def inputs(self) -> list[Term | Value | None]:
        """The operands, with numbers and arrays made constants."""
        if self._inputs is None:
            siblings = self.operands if self.op in _SAME_TYPE_OPERANDS else ()
            self._inputs = [as_input(operand, siblings) for operand in self.operands]
        return self._inputs

    @property
    def full_options(self) -> dict[str, Any]:
        if self.op == "CUSTOM":
            return _custom_options(self.options)
        defaults = default_options(self.op)
        if not defaults and not self.options:
            return defaults
        own = {key: value for key, value in defaults.items() if "subgraph" not in key}
        unknown = self.options.keys() - own.keys() - SUBGRAPH_OPTIONS
        if unknown:
            name = min(unknown)
            raise InternalError(f"{self.op} has no option {name}{did_you_mean(name, own)}")
        own |= {key: usual for key, usual in _USUAL_OPTIONS.items() if key in own}
        is_typed_cast = self.op == "CAST" and self.given_types
        stated = {"out_data_type": self.types[0].dtype} if is_typed_cast else {}
        return own | self.options | repeated_options(self.op, self.inputs) | stated

    def inferred_types(self) -> list[TensorType] | None:
        if self.given_types is None and self._types is None:
            for term in _untyped_below(self):
                try:
                    term._types = infer(term.op, term.inputs, term.full_options)
                except ValueError as error:
                    raise InternalError(f"an ill-typed term: {error}") from None
        return self._types if self.given_types is None else self.given_types

    @property
    def types(self) -> list[TensorType]:
        types = self.inferred_types()
        if types is None:
            raise InternalError(f"the type of {self.op} cannot be inferred; state it with .typed()")
        return types

    @property
    def type(self) -> TensorType:
        return self.types[0]


Arithmetic.build = Apply


class Result(Term):
    """One of the results of an operator that has several."""

    def __init__(self, source: Apply, index: int) -> None:
        self.source, self.index, self.parts = source, index, (source,)

    @property
    def type(self) -> TensorType:
        return self.source.types[self.index]


def _custom_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """No validation would miss a misspelt option, since it runs the reference instead."""
    try:
        checked_options("CUSTOM", options, {})
    except ValueError as error:
        raise InternalError(str(error)) from None
    if "custom_code" not in options:
        raise InternalError("CUSTOM needs a custom_code")
    return dict(options)


def repeated_options(op: str, inputs: Sequence[Term | Value | None]) -> dict[str, Any]:
    """Options that repeat what the operands say. Some runtimes read only these."""
    first, second, *_ = [*inputs, None, None]
    if op == "RESHAPE" and second is not None and second.array is not None:
        return {"new_shape": tuple(second.array.ravel().tolist())}
    if op == "PACK":
        return {"values_count": len(inputs)}
    return {"in_data_type": first.type.dtype} if op == "CAST" and first is not None else {}


def applications(roots: Iterable[Operand], skip: Callable[[Apply], bool]) -> list[Apply]:
    """The operators below `roots`, operands first. No recursion: unrolled loops are deep."""
    order: list[Apply] = []
    seen: set[Apply] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, is_finished = stack.pop()
        term = term.source if isinstance(term, Result) else term
        if is_finished:
            order.append(term)
        elif isinstance(term, Apply) and term not in seen and not skip(term):
            seen.add(term)
            stack.append((term, True))
            stack += [(operand, False) for operand in reversed(term.operands)]
    return order


def leaves(roots: Iterable[Operand]) -> list[Value]:
    """The values that the terms read."""
    roots = list(roots)
    operands = (
        operand for term in applications(roots, lambda _: False) for operand in term.operands
    )
    return list(dict.fromkeys(each for each in (*roots, *operands) if isinstance(each, Value)))


def with_leaves(roots: Sequence[Operand], swaps: Mapping[Any, Value]) -> list[Operand]:
    """The same terms, with these values or terms in them swapped for others of their types."""
    new: dict[object, Operand] = dict(swaps)

    def swapped(operand: Operand) -> Operand:
        if isinstance(operand, Result) and operand not in new:
            return new[operand.source][operand.index]
        return new.get(operand, operand) if isinstance(operand, Term | Value) else operand

    for term in applications(roots, swaps.__contains__):
        twin = new[term] = Apply(term.ops, *map(swapped, term.operands), **term.options)
        twin.given_types, twin.reference = term.given_types, term.reference
    return list(map(swapped, roots))


def _untyped_below(root: Apply) -> list[Apply]:
    return applications(
        [root], lambda term: term._types is not None or term.given_types is not None
    )


def as_input(operand: Operand, siblings: Iterable[Operand] = ()) -> Term | Value | None:
    """A literal becomes a constant: of its siblings' type, else with 64-bit numbers narrowed."""
    if operand is None or isinstance(operand, Term | Value):
        return operand
    array = np.asarray(operand)
    typed = next((other for other in siblings if isinstance(other, Term | Value)), None)
    if typed is not None:
        if typed.type.quant is not None:
            raise InternalError("a constant beside a quantised value needs its own quantisation")
        return _beside(array, typed.type.dtype)
    if array.dtype == np.int64 or (array.size == 0 and not isinstance(operand, np.ndarray)):
        return Value.constant(array.astype(np.int32))
    return Value.constant(array.astype(np.float32) if array.dtype == np.float64 else array)


def _beside(array: Array, dtype: str) -> Value:
    cast = array.astype(NUMPY_DTYPES[dtype], copy=False)
    if cast.dtype.kind in "iu" and not np.array_equal(cast, array):
        raise InternalError(f"a constant beside a tensor of {dtype.lower()} does not fit that type")
    return Value.constant(cast)
