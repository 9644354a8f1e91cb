"""Write the types of `op` from the schema tables: `python -m scripts.make_operator_types`."""

from __future__ import annotations

from pathlib import Path

from circlepass.ops.options import operator_names, option_fields
from circlepass.ops.table import ROWS
from circlepass.schema import Field

STUB = Path(__file__).resolve().parent.parent / "circlepass" / "rewrite" / "operators.pyi"
HEAD = """\
# Written by scripts/make_operator_types.py. In a pattern, an option may be a variable (a Term),
# and `...` may stand for the last operands.
from collections.abc import Callable, Iterable, Sequence

from circlepass.ir import Graph
from circlepass.rewrite.terms import Apply, Operand, Term

class Operators:
    def __call__(self, names: str | Iterable[str]) -> Callable[..., Apply]: ...
"""
TYPES = {"bool": "bool", "string": "str", "float32": "float", "[uint8]": "bytes", "graph": "Graph"}


def option_type(field: Field) -> str:
    if field.kind.startswith("[") and field.kind not in TYPES:
        return f"Sequence[{option_type(field._replace(kind=field.kind[1:-1]))}]"
    return "str" if field.enum else TYPES.get(field.kind, "int")


def operands(op: str) -> list[str]:
    first, *rest = ROWS[op].operands if op in ROWS else ("operands*",)
    if first.endswith("*"):
        return [f"*{first[:-1]}: Operand"]
    return [f"{first}: Operand", *(f"{name.rstrip('?')}: Operand = ..." for name in rest), "/"]


def method(op: str) -> str:
    positional = operands(op)
    options = [f"{k}: {option_type(field)} | Term = ..." for k, field in option_fields(op).items()]
    star = ["*"] if options and positional[-1] == "/" else []
    return f"    def {op}({', '.join(['self', *positional, *star, *options])}) -> Apply: ...\n"


def stub() -> str:
    return HEAD + "".join(map(method, operator_names())) + "\nop: Operators\n"


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
